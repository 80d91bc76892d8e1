//! Which version of a file, or of a pull request, each client last had from a tool. A commit goes by this to tell a
//! change from the undoing of someone else's.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;

use crate::base::fs::{create_private_directory, write_private};

/// This limit is for each repository. The oldest go first.
const MAX_VIEWS: usize = 5000;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct View {
    /// A client, or a checkout.
    pub viewer: String,
    /// Empty for all files. For something other than a file, such as a pull request, it starts with a slash.
    pub path: String,
    pub commit: String,
    /// The file's id, which still says something once the commit has been squashed away.
    pub blob: Option<String>,
}

pub struct Views {
    file: PathBuf,
    changing: Mutex<()>,
}

impl Views {
    pub(super) fn new(file: PathBuf) -> Self {
        Self { file, changing: Mutex::default() }
    }

    /// Oldest first. A file that is missing or damaged counts as empty, since it is only a cache.
    pub async fn all(&self) -> Vec<View> {
        serde_json::from_slice(&tokio::fs::read(&self.file).await.unwrap_or_default()).unwrap_or_default()
    }

    /// A view of all files replaces that viewer's earlier ones.
    pub async fn add(&self, new: Vec<View>) {
        if new.is_empty() {
            return;
        }
        let _changing = self.changing.lock().await;
        let mut views = self.all().await;
        if views.ends_with(&new) {
            return;
        }
        let replaces = |new: &View, old: &View| {
            new.viewer == old.viewer && (new.path == old.path || (new.path.is_empty() && !old.path.starts_with('/')))
        };
        views.retain(|old| !new.iter().any(|new| replaces(new, old)));
        views.extend(new);
        views.drain(..views.len().saturating_sub(MAX_VIEWS));
        let file = self.file.clone();
        let saved = tokio::task::spawn_blocking(move || {
            create_private_directory(file.parent().unwrap_or(&file))?;
            write_private(&file, &serde_json::to_vec(&views)?)
        });
        if let Err(error) = saved.await.unwrap_or_else(|panic| Err(panic.into())) {
            tracing::warn!("cannot save {}: {error}", self.file.display());
        }
    }
}

impl View {
    /// This viewer's newest view that covers the path.
    pub fn find<'a>(views: &'a [Self], viewer: &str, path: &str) -> Option<&'a Self> {
        views.iter().rfind(|view| view.viewer == viewer && (view.path == path || view.path.is_empty()))
    }
}
