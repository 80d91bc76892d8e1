//! The tab that is in front: its size, and going to another page.

use std::time::Duration;

use serde_json::json;
use tokio::time::Instant;

use super::devtools::DevTools;
use super::events::Events;
use super::outline::References;
use crate::base::json::text;
use crate::base::text::one_line;
use crate::protocol::error::{Error, Kind, Result};

const LOAD_TIME: Duration = Duration::from_secs(25);
/// How long to wait for the requests that an action has caused, or for a navigation that it has asked for to begin.
const SETTLE_TIME: Duration = Duration::from_secs(2);
const PAUSE: Duration = Duration::from_millis(100);
/// A narrower screen is a phone's, with touch and the page's own viewport.
const TABLET_WIDTH: u16 = 768;
const PHONE_AGENT: &str =
    "Mozilla/5.0 (Linux; Android 10; K) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/140.0.0.0 Mobile Safari/537.36";

pub struct Page {
    pub browser: DevTools,
    pub references: References,
    pub size: (u16, u16),
}

impl Page {
    pub async fn open(deadline: Instant) -> Result<Self> {
        let mut page =
            Self { browser: DevTools::start(deadline)?, references: References::default(), size: (1280, 800) };
        page.browser.call("Target.setDiscoverTargets", json!({ "discover": true })).await?;
        page.follow_tabs().await?;
        Ok(page)
    }

    pub fn is_phone(&self) -> bool {
        self.size.0 < TABLET_WIDTH
    }

    pub async fn resize(&mut self, size: (u16, u16)) -> Result<()> {
        self.size = size;
        let is_phone = self.is_phone();
        // An empty user agent restores the browser's own.
        let agent = if is_phone { PHONE_AGENT } else { "" };
        self.browser.call("Emulation.setUserAgentOverride", json!({ "userAgent": agent })).await?;
        let metrics = json!({ "width": size.0, "height": size.1, "deviceScaleFactor": 1, "mobile": is_phone });
        self.browser.call("Emulation.setDeviceMetricsOverride", metrics).await?;
        self.browser.call("Emulation.setTouchEmulationEnabled", json!({ "enabled": is_phone })).await.map(drop)
    }

    pub async fn go_to(&mut self, url: &str) -> Result<()> {
        let until = Instant::now() + LOAD_TIME;
        let did_not_open = |why: &str| format!("{} did not open: {why}", one_line(url, 200));
        let navigated = match self.browser.call_until(until, "Page.navigate", json!({ "url": url })).await {
            Err(error) if error.kind == Kind::Unavailable && !self.browser.has_gone => {
                self.browser.send("Page.stopLoading", json!({})).await?;
                return Err(Error::unavailable(did_not_open(
                    "its server gave no answer in time. If it is still compiling, try again.",
                )));
            }
            navigated => navigated?,
        };
        match text(&navigated, "/errorText") {
            "" | "net::ERR_HTTP_RESPONSE_CODE_FAILURE" => {}
            code => return Err(Error::invalid(did_not_open(&format!("{}. {}", one_line(code, 100), advice(code))))),
        }
        self.browser.wait_until(until - Instant::now(), |events| !events.is_loading).await
    }

    /// Waits for what an action has set off: another page or tab, and requests.
    pub async fn settle(&mut self, earlier_requests: &[String]) -> Result<()> {
        let has_loaded = |events: &Events| !events.is_loading || events.tabs.last() != Some(&events.tab);
        let browser = &mut self.browser;
        browser.pause(PAUSE).await?;
        browser.wait_until(SETTLE_TIME, |events| !events.is_about_to_load).await?;
        browser.events.is_about_to_load = false;
        browser.wait_until(LOAD_TIME, has_loaded).await?;
        let are_done = |events: &Events| events.requests.keys().all(|id| earlier_requests.contains(id));
        if !are_done(&browser.events) {
            browser.wait_until(SETTLE_TIME, are_done).await?;
            browser.pause(PAUSE).await?;
            browser.wait_until(LOAD_TIME, has_loaded).await?;
        }
        self.follow_tabs().await
    }

    /// Attaches to the newest tab, which is the one that a browser would show. Opens a tab if there is none.
    pub async fn follow_tabs(&mut self) -> Result<()> {
        let browser = &mut self.browser;
        if browser.events.tabs.is_empty() {
            let created = browser.call("Target.createTarget", json!({ "url": "about:blank" })).await?;
            browser.events.tabs.push(text(&created, "/targetId").into());
        }
        let Some(tab) = browser.events.tabs.last().filter(|tab| **tab != browser.events.tab).cloned() else {
            return Ok(());
        };
        let is_first = browser.events.tab.is_empty();
        if !is_first {
            let session = std::mem::take(&mut browser.events.session);
            browser.send("Target.detachFromTarget", json!({ "sessionId": session })).await?;
            let has_closed = browser.events.has_tab_closed();
            browser
                .events
                .notes
                .add(if has_closed { "The tab has closed." } else { "A new tab has opened, and is shown." }.into());
        }
        let attached = browser.call("Target.attachToTarget", json!({ "targetId": tab, "flatten": true })).await?;
        let events = &mut browser.events;
        events.session = text(&attached, "/sessionId").into();
        events.tab = tab;
        events.is_loading = false;
        events.documents += 1;
        events.requests.clear();
        for method in
            ["Page.enable", "Runtime.enable", "Log.enable", "Network.enable", "Inspector.enable", "Page.bringToFront"]
        {
            browser.send(method, json!({})).await?;
        }
        self.resize(self.size).await?;
        if !is_first {
            self.wait_for_new_tab().await?;
        }
        Ok(())
    }

    /// Polls until a new tab has loaded. It began to load before its events were enabled.
    async fn wait_for_new_tab(&mut self) -> Result<()> {
        let until = Instant::now() + 3 * SETTLE_TIME;
        let is_loaded =
            "document.readyState === 'complete' && (location.href !== 'about:blank' || !!document.body.innerText)";
        while Instant::now() < until && !self.browser.value_of(is_loaded).await.is_ok_and(|value| value == true) {
            self.browser.pause(PAUSE).await?;
        }
        Ok(())
    }
}

/// What to do about one of Chromium's network errors.
fn advice(code: &str) -> &'static str {
    match code.trim_start_matches("net::ERR_") {
        "CONNECTION_REFUSED" => "Nothing listens there: start the server in this workspace first, and check its port.",
        "EMPTY_RESPONSE" | "CONNECTION_RESET" | "CONNECTION_CLOSED" => {
            "The server hung up without an answer. It may have crashed, or want https://."
        }
        "INVALID_HTTP_RESPONSE" => "What listens there does not speak plain HTTP. It may want https://.",
        "SSL_PROTOCOL_ERROR" => "The server does not speak TLS there. Try http://.",
        "TOO_MANY_REDIRECTS" => "The server's redirects form a loop.",
        "UNSAFE_PORT" => "Browsers refuse that port. Run the server on another, such as 8000.",
        "ABORTED" => "It is a download, or has no content. Fetch it with curl.",
        "FILE_NOT_FOUND" => "There is no such file. The path must be absolute, as in file:///workspace/index.html.",
        "INVALID_AUTH_CREDENTIALS" => "It wants a password. Put that in the URL: http://user:password@host/.",
        "NAME_NOT_RESOLVED" => "There is no host of that name.",
        "TUNNEL_CONNECTION_FAILED" => "The proxy could not reach that host. Check its name and port.",
        code if code.starts_with("CERT_") => {
            "Its certificate is not trusted. Only one for localhost may be self-signed."
        }
        _ => "curl -v may say more.",
    }
}
