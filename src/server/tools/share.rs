//! `share`: a link to a file, a directory or a port.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;

use super::context::Context;
use super::reply::Reply;
use super::tool::{Effect, Tool};
use crate::base::time::{now, timestamp};
use crate::protocol::error::{Error, Result};
use crate::protocol::worker::{CheckWritable, Connect, Download, IsDirectory, Pack};
use crate::server::links::{self, Created, Link, Target};
use crate::server::oauth::scope::Scope;
use crate::server::workspace::Workspace;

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
    type Target = Workspace;

    fn target(&self) -> Result<Workspace> {
        Workspace::sandbox_or_host(&self.sandbox)
    }

    /// A link that could not work is refused now, not when the user clicks it.
    async fn run(self, workspace: Workspace, context: &Context) -> Result<Reply> {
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
        let Created { url, expires } = links::create(&context.services, link, expires).await?;
        let expires = timestamp(expires);
        Ok(Reply::both(
            format!("{url}\nGive this link to the user. {how} It expires at {expires}."),
            json!({ "url": url, "expires": expires, "note": how }),
        ))
    }
}
