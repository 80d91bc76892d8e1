//! The state of the page, as the browser's events report it.

use std::collections::HashMap;

use serde_json::{Value, json};

use crate::base::json::text;
use crate::base::text::one_line;

/// How many console errors, failed requests or notes are kept between two reports.
const MAX_KEPT: usize = 20;
const MAX_REQUESTS: usize = 2000;

#[derive(Default)]
pub struct Events {
    /// The protocol's session with the tab that is attached, and that tab, whose id is also its main frame's.
    pub session: String,
    pub tab: String,
    /// The open tabs, oldest first. Chromium's own initial tab is not among them.
    pub tabs: Vec<String>,
    pub is_about_to_load: bool,
    pub is_loading: bool,
    /// How many documents the tab has had.
    pub documents: u64,
    pub has_crashed: bool,
    /// Whether dialogs are accepted, as they are during actions. Otherwise they are dismissed.
    pub accepts_dialogs: bool,
    /// Each request that is under way, by its id: the method and the URL.
    pub requests: HashMap<String, String>,
    /// The arguments of each error as `RemoteObject`s. Reading their fields takes calls, which the report makes.
    pub console_errors: Kept<Vec<Value>>,
    pub failed_requests: Kept<String>,
    pub notes: Kept<String>,
}

/// The first few, and how many followed.
#[derive(Default)]
pub struct Kept<T> {
    pub first: Vec<T>,
    pub more: usize,
}

impl<T> Kept<T> {
    pub fn add(&mut self, item: T) {
        if self.first.len() < MAX_KEPT { self.first.push(item) } else { self.more += 1 }
    }
}

impl Events {
    pub fn has_tab_closed(&self) -> bool {
        !self.tabs.contains(&self.tab)
    }

    /// Updates the state from a message. If that opens a dialog, returns the parameters with which to answer it.
    pub fn handle(&mut self, message: &Value) -> Option<Value> {
        let method = text(message, "/method");
        let params = message.get("params")?;
        let at = |pointer| text(params, pointer);
        let is_main_frame = at("/frameId") == self.tab;
        match method {
            "Target.targetCreated" if at("/targetInfo/type") == "page" && !at("/targetInfo/openerId").is_empty() => {
                self.tabs.push(at("/targetInfo/targetId").into());
            }
            "Target.detachedFromTarget" if at("/sessionId") == self.session => self.tabs.retain(|tab| *tab != self.tab),
            "Target.targetDestroyed" => self.tabs.retain(|tab| tab != at("/targetId")),
            _ if text(message, "/sessionId") != self.session && method != "Page.javascriptDialogOpening" => {}
            "Inspector.targetCrashed" => self.has_crashed = true,
            "Page.frameRequestedNavigation" if is_main_frame => {
                self.is_about_to_load = at("/disposition") == "currentTab"
            }
            "Page.frameStartedLoading" if is_main_frame => (self.is_about_to_load, self.is_loading) = (false, true),
            "Page.frameStoppedLoading" if is_main_frame => self.is_loading = false,
            "Page.frameNavigated" if at("/frame/id") == self.tab => self.documents += 1,
            "Page.downloadWillBegin" => {
                self.notes.add(format!("The page began a download, which is not kept: {}", one_line(at("/url"), 300)));
            }
            "Page.javascriptDialogOpening" => {
                let accept = self.accepts_dialogs || at("/type") == "beforeunload";
                let kind = one_line(at("/type"), 20);
                let said = one_line(at("/message"), 200);
                self.notes
                    .add(format!("A dialog ({kind}) was {}: {said}", if accept { "accepted" } else { "dismissed" }));
                return Some(json!({ "accept": accept, "promptText": at("/defaultPrompt") }));
            }
            "Runtime.exceptionThrown" => {
                let thrown = params.pointer("/exceptionDetails/exception").cloned();
                self.console_errors
                    .add([json!({ "value": at("/exceptionDetails/text") })].into_iter().chain(thrown).collect());
            }
            "Runtime.consoleAPICalled" if matches!(at("/type"), "error" | "assert") => {
                self.console_errors.add(params.get("args")?.as_array()?.iter().take(MAX_KEPT).cloned().collect());
            }
            // A failed request is listed as such.
            "Log.entryAdded" if at("/entry/source") == "network" && !at("/entry/networkRequestId").is_empty() => {}
            "Log.entryAdded" if at("/entry/level") == "error" => {
                self.console_errors
                    .add(vec![json!({ "value": at("/entry/text") }), json!({ "value": at("/entry/url") })]);
            }
            _ => self.handle_network_event(method, params),
        }
        None
    }

    fn handle_network_event(&mut self, method: &str, params: &Value) {
        let at = |pointer| text(params, pointer);
        let id = at("/requestId");
        let status = params.pointer("/response/status").and_then(Value::as_u64).unwrap_or(0);
        let failure = match method {
            "Network.requestWillBeSent"
                if self.requests.len() < MAX_REQUESTS && !at("/request/url").ends_with("/favicon.ico") =>
            {
                self.requests
                    .insert(id.into(), one_line(&format!("{} {}", at("/request/method"), at("/request/url")), 200));
                return;
            }
            "Network.responseReceived" if status >= 400 => Some(status.to_string()),
            // These may never end.
            "Network.responseReceived" if matches!(at("/type"), "EventSource" | "Media") => None,
            "Network.loadingFailed" if params.get("canceled") != Some(&true.into()) => {
                let reasons = ["/corsErrorStatus/corsError", "/blockedReason", "/errorText"].map(at);
                reasons.into_iter().find(|reason| !reason.is_empty()).map(|reason| one_line(reason, 100))
            }
            "Network.loadingFailed" | "Network.loadingFinished" => None,
            _ => return,
        };
        if let Some((request, failure)) = self.requests.remove(id).zip(failure) {
            self.failed_requests.add(format!("{request}: {failure}"));
        }
    }
}
