//! `sandbox_browse`.

use schemars::JsonSchema;
use serde::Deserialize;
use url::Url;

use crate::base::time::now_ms;
use crate::protocol::browser::{self, ActionKind, Browse, Browsed};
use crate::protocol::error::{Error, Kind, Result};
use crate::protocol::runner::Notices;
use crate::protocol::worker::Block;
use crate::server::audit::activity::Category;
use crate::server::call::context::Context;
use crate::server::call::description::Description;
use crate::server::call::reply::Reply;
use crate::server::call::tool::{Effect, Tool, non_empty};
use crate::server::names::Workspace;
use crate::server::oauth::scope::Scope;
use crate::server::sandboxes::state::Sandboxes;
use crate::server::workspaces::advice::with_advice;

/// The part of the call's time that the browser does not get, so that the reply can still be made.
const MARGIN_MS: u64 = 3000;

/// Open a URL in a workspace's Chromium, even its localhost, and act on it. Returns text, errors, controls and a
/// screenshot. To show the user, use share.
#[derive(Deserialize, JsonSchema)]
pub struct SandboxBrowse {
    /// Omit for the host
    #[serde(default)]
    sandbox: String,
    #[serde(default)]
    url: String,
    /// Keep the page and cookies for later calls
    #[serde(default)]
    session: bool,
    #[serde(default)]
    #[schemars(length(max = 50))]
    actions: Vec<Action>,
    /// 390 for a phone
    #[schemars(range(min = 200, max = 2000))]
    width: Option<u16>,
    #[schemars(range(min = 200, max = 2000))]
    height: Option<u16>,
    /// After loading. Default: 1
    wait_seconds: Option<f64>,
}

#[derive(Deserialize, JsonSchema)]
struct Action {
    action: ActionKind,
    /// A CSS selector, or the session's reference, such as e3
    #[serde(default)]
    target: String,
    /// The text, option, key, pixels, awaited text or script
    // It is often a password.
    #[serde(default)]
    #[schemars(extend("x-audit" = "size"))]
    text: String,
}

impl Tool for SandboxBrowse {
    const NAME: &str = "sandbox_browse";
    const TITLE: &str = "Use a browser";
    const EFFECT: Effect = Effect::Runs;
    const SCOPE: Scope = Scope::Sandbox;
    type Feature = Sandboxes;
    type Target = Workspace;

    fn target(&self) -> Result<Workspace> {
        Workspace::sandbox_or_host(&self.sandbox)
    }

    fn describe(&self) -> Description {
        Description::new(Category::Other, "Used", "use", "the browser").subject(&self.url)
    }

    async fn run(self, workspace: Workspace, context: &Context<Sandboxes>) -> Result<Reply> {
        let url = non_empty(self.url).map(|url| parse(&url)).transpose()?;
        if url.is_none() && !self.session {
            return Err(Error::invalid(
                "`url` is missing. Only with session=true does a page stay from an earlier call.",
            ));
        }
        let action = |Action { action, target, text }| browser::Action {
            kind: action,
            target: non_empty(target),
            text: non_empty(text),
        };
        let browse = Browse {
            url: url.as_ref().map(Url::to_string),
            wait_ms: (self.wait_seconds.unwrap_or(if url.is_some() { 1.0 } else { 0.0 }).min(15.0) * 1000.0) as u64,
            actions: self.actions.into_iter().map(action).collect(),
            width: self.width,
            height: self.height,
            session_idle_ms: self
                .session
                .then_some(1000 * context.feature.settings.sandboxes.browser_idle_seconds.0 as u64),
            limit_ms: (context.deadline.remaining().as_millis() as u64).saturating_sub(MARGIN_MS),
        };
        let from_ms = now_ms();
        let browsed = context.work(&workspace, &browse).await;

        // Chromium also contacts sites of its own, so a refused host is reported only if the page asked for it.
        let asked = Notices { workspace: (&workspace).into(), from_ms, to_ms: i64::MAX, has_lost_packets: false };
        let notices = context.ask_runner(&asked).await;
        let refusal = |is_wanted: &dyn Fn(&str) -> bool| {
            let notice = notices
                .iter()
                .flatten()
                .find(|notice| notice.refused.as_ref().is_some_and(|refused| is_wanted(&refused.host)))?;
            Some(Error { hint: notice.hint, ..Error::invalid(&notice.text) })
        };
        let own_host = url.as_ref().and_then(Url::host_str).map(|host| host.trim_matches(['[', ']']));
        // A page of its own may have loaded, and have asked another port of `localhost` in vain.
        let is_loaded = browsed.is_ok() && own_host == Some("localhost");
        if let Some(refusal) = refusal(&|host| Some(host) == own_host).filter(|_| !is_loaded) {
            return Err(refusal);
        }
        let Browsed { text, screenshot, has_failed, failed_requests } = browsed?;
        let refusal = refusal(&|host| failed_requests.iter().any(|request| request.contains(&format!("://{host}"))))
            .map(|error| format!("[{}]", with_advice(error)));
        let image = screenshot.map(|(mime, base64)| Block::Image { mime, base64 });
        let content: Vec<Block> =
            [Block::Text(text)].into_iter().chain(image).chain(refusal.map(Block::Text)).collect();
        Ok(Reply { failure: has_failed.then_some(Kind::Invalid), ..content.into() })
    }
}

/// Adds the scheme if it is missing: `file` for an absolute path, and otherwise `http`.
fn parse(url: &str) -> Result<Url> {
    let url = url.trim();
    // A `://` further on belongs to another URL, in the path or the query.
    let has_scheme = url.split_once("://").is_some_and(|(start, _)| !start.contains(['/', '?', '#']));
    let is_whole = has_scheme || url.starts_with("data:") || url.starts_with("about:");
    let scheme = if is_whole {
        ""
    } else if url.starts_with('/') {
        "file://"
    } else {
        "http://"
    };
    Url::parse(&format!("{scheme}{url}"))
        .map_err(|error| Error::invalid(format!("url is not a URL: {error}. Write it like http://localhost:3000")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_in_the_query_is_not_taken_for_the_scheme() {
        for (given, expected) in [
            (
                "localhost:3000/login?next=http://localhost:3000/",
                "http://localhost:3000/login?next=http://localhost:3000/",
            ),
            ("example.com#https://a.example", "http://example.com/#https://a.example"),
            ("/workspace/a.html?api=http://b", "file:///workspace/a.html?api=http://b"),
            ("https://example.com/?a=ftp://b", "https://example.com/?a=ftp://b"),
            ("view-source:http://localhost/", "view-source:http://localhost/"),
            ("about:blank", "about:blank"),
        ] {
            assert_eq!(parse(given).unwrap().as_str(), expected);
        }
    }
}
