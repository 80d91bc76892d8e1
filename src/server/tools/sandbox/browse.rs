//! `sandbox_browse`.

use schemars::JsonSchema;
use serde::Deserialize;
use url::Url;

use super::manage::required_name;
use crate::protocol::error::{Error, Result};
use crate::protocol::names::SandboxName;
use crate::protocol::runner::{SandboxRef, TakeNotices};
use crate::protocol::worker::Browse;
use crate::server::oauth::scope::Scope;
use crate::server::tools::context::Context;
use crate::server::tools::reply::Reply;
use crate::server::tools::tool::{Effect, Tool};
use crate::server::workspace::Workspace;

/// Open a URL in headless Chromium inside a sandbox, where localhost is the sandbox's own. Returns title, text, console
/// errors and a screenshot.
#[derive(Deserialize, JsonSchema)]
pub struct SandboxBrowse {
    sandbox: String,
    url: String,
    /// Extra time after it has loaded. Default: 1. Most: 15
    wait_seconds: Option<f64>,
}

impl Tool for SandboxBrowse {
    const NAME: &str = "sandbox_browse";
    const TITLE: &str = "Open a page in a sandbox";
    const EFFECT: Effect = Effect::Runs;
    const SCOPE: Scope = Scope::Sandbox;
    type Target = SandboxName;

    fn target(&self) -> Result<SandboxName> {
        required_name(&self.sandbox)
    }

    async fn run(self, name: SandboxName, context: &Context) -> Result<Reply> {
        let Self { url, wait_seconds, .. } = self;
        let url = if url.contains("://") || url.starts_with("data:") { url } else { format!("http://{url}") };
        let parsed = Url::parse(&url).map_err(|error| {
            Error::invalid(format!("url is not a URL: {error}. Write it like http://localhost:3000"))
        })?;
        let wait_ms = (wait_seconds.unwrap_or(1.0).min(15.0) * 1000.0) as u64;
        let browsed = context.work(&Workspace::Sandbox(name.clone()), &Browse { url, wait_ms }).await;

        // Chromium also tries sites of its own. Only a refusal of the page's host is news.
        let host = parsed.host_str().map(|host| host.trim_matches(['[', ']']));
        let notices = context.ask_runner(&TakeNotices(SandboxRef::Name(name))).await.unwrap_or_default();
        match notices.into_iter().find(|notice| host.is_some() && notice.host.as_deref() == host) {
            Some(refusal) => Err(Error::invalid(refusal.text)),
            None => Ok(browsed?.into()),
        }
    }
}
