//! What the trail has of the use of a link. The record's client is the one that made the link.

use serde::{Deserialize, Serialize};

use crate::base::text::one_line;
use crate::protocol::names::SandboxName;
use crate::server::audit::activity::{Activity, Category};
use crate::server::audit::event::{Event, Stored};
use crate::server::http::listen::Peer;
use crate::server::names::Workspace;
use crate::server::store;

#[derive(Clone, Serialize, Deserialize)]
pub struct Visit {
    path: String,
    /// `None` for the host workspace.
    sandbox: Option<SandboxName>,
    #[serde(default)]
    source: String,
}

/// A download has begun.
#[derive(Serialize, Deserialize)]
pub struct Downloaded(pub Visit);

#[derive(Serialize, Deserialize)]
pub struct DownloadCut {
    #[serde(flatten)]
    pub visit: Visit,
    /// How many had been sent.
    pub bytes: usize,
}

#[derive(Serialize, Deserialize)]
pub struct Uploaded {
    #[serde(flatten)]
    pub visit: Visit,
    pub bytes: usize,
}

impl Visit {
    pub fn new(workspace: &Workspace, path: &str, peer: &Peer) -> Self {
        Self { path: one_line(path, 300), sandbox: workspace.sandbox().cloned(), source: peer.source.clone() }
    }

    fn activity(self, category: Category, title: &str) -> store::Result<Option<Activity>> {
        let workspaces = vec![self.sandbox.map_or(Workspace::Host, Workspace::Sandbox)];
        Ok(Some(Activity { workspaces, ..Activity::new(category, title, self.path) }))
    }
}

impl Event for Downloaded {
    const NAME: &str = "download";

    fn activity(self, _: &Stored<'_>) -> store::Result<Option<Activity>> {
        self.0.activity(Category::Other, "A visitor began a download")
    }
}

impl Event for DownloadCut {
    const NAME: &str = "download cut";

    fn activity(self, _: &Stored<'_>) -> store::Result<Option<Activity>> {
        self.visit.activity(Category::Other, &format!("A download was cut off after {} bytes", self.bytes))
    }
}

impl Event for Uploaded {
    const NAME: &str = "upload";

    fn activity(self, _: &Stored<'_>) -> store::Result<Option<Activity>> {
        self.visit.activity(Category::Files, "A visitor uploaded a file")
    }
}
