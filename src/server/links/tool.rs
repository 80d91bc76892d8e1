//! `share`: a link to a file, a directory or a port.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;

use super::state::{Created, Links};
use super::table::{Link, Target};
use crate::base::time::{now, timestamp};
use crate::protocol::error::{Error, Result};
use crate::protocol::worker::{CheckWritable, Connect, Download, IsDirectory, Pack};
use crate::server::audit::activity::Category;
use crate::server::call::context::Context;
use crate::server::call::description::Description;
use crate::server::call::reply::Reply;
use crate::server::call::tool::{Effect, Tool};
use crate::server::names::Workspace;
use crate::server::oauth::scope::Scope;

/// Give the user an expiring link to download a file or directory, upload a file, or open a web server. Anyone with it
/// can use it.
#[derive(Deserialize, JsonSchema)]
pub struct Share {
    /// Give this or port
    #[serde(default)]
    path: String,
    #[schemars(range(min = 1))]
    port: Option<u16>,
    #[serde(default)]
    upload: bool,
    /// Default: 60
    #[schemars(range(min = 1, max = 10_080))]
    minutes: Option<i64>,
    /// Omit for the host
    #[serde(default)]
    sandbox: String,
}

impl Tool for Share {
    const NAME: &str = "share";
    const TITLE: &str = "Share a link";
    const EFFECT: Effect = Effect::Runs;
    const SCOPE: Scope = Scope::Sandbox;
    type Feature = Links;
    type Target = Workspace;

    fn target(&self) -> Result<Workspace> {
        Workspace::sandbox_or_host(&self.sandbox)
    }

    fn describe(&self) -> Description {
        let shared = |what| Description::new(Category::Other, "Shared", "share", what);
        if self.path.is_empty() {
            shared("a preview").subject(format!("port {}", self.port.map(|port| port.to_string()).unwrap_or_default()))
        } else {
            shared(if self.upload { "a link for an upload" } else { "a download" }).subject(&self.path)
        }
    }

    /// A link that could not work is refused now, not when the user clicks it.
    async fn run(self, workspace: Workspace, context: &Context<Links>) -> Result<Reply> {
        let Self { path, port, upload, minutes, .. } = self;
        let mut replaces = None;
        let (target, how) = match (port, path.is_empty(), upload) {
            (Some(port), true, false) => {
                context.work(&workspace, &Connect(port)).await?;
                (Target::Preview(port), "It shows that port.")
            }
            (None, false, false) if context.work(&workspace, &IsDirectory(path.clone())).await? => {
                context.work(&workspace, &Pack { path: path.clone(), is_download: true }).await?;
                (Target::Archive(path), "It downloads the directory as it is at that moment, as a .tar.gz.")
            }
            (None, false, false) => {
                context.work(&workspace, &Download::whole(path.clone())).await?;
                (Target::Download(path), "It downloads the file as it is at that moment.")
            }
            (None, false, true) => {
                context.work(&workspace, &CheckWritable(path.clone())).await?;
                replaces = context.work(&workspace, &Download::whole(path.clone())).await.ok().map(|file| file.version);
                let note = match replaces {
                    Some(_) => {
                        "It takes one file, from a browser or from curl -T FILE URL. That replaces the existing file."
                    }
                    None => "It takes one file, from a browser or from curl -T FILE URL.",
                };
                (Target::Upload(path), note)
            }
            _ => return Err(Error::invalid("Give either port, or path with or without upload.")),
        };
        let expires = now() + 60 * minutes.unwrap_or(60);
        let link = Link { replaces, ..Link::new(&context.caller, workspace, target) };
        let Created { url, expires } = context.feature.create(link, expires).await?;
        let expires = timestamp(expires);
        Ok(Reply::both(
            format!("{url}\nGive this link to the user. {how} It expires at {expires}."),
            json!({ "url": url, "expires": expires, "note": how }),
        ))
    }
}
