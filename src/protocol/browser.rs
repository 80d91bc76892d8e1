//! The request to a sandbox's browser, and its reply.

use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub struct Browse {
    /// The page to open. Without it, the session stays on its current page.
    pub url: Option<String>,
    /// A pause after the page has loaded or, without `url`, after the actions.
    pub wait_ms: u64,
    pub actions: Vec<Action>,
    /// The viewport. A dimension that is not given keeps its current value.
    pub width: Option<u16>,
    pub height: Option<u16>,
    /// If set, the request uses the sandbox's session, whose browser is closed after this long without a request.
    /// Otherwise it gets a fresh browser.
    pub session_idle_ms: Option<u64>,
    /// The time limit for the whole request.
    pub limit_ms: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Action {
    pub kind: ActionKind,
    /// A reference from an outline, or a CSS selector.
    pub target: Option<String>,
    pub text: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ActionKind {
    Click,
    Type,
    Select,
    Press,
    Scroll,
    Wait,
    Eval,
}

/// The state of the page at the end of the request, even if an action has failed.
#[derive(Serialize, Deserialize)]
pub struct Browsed {
    pub text: String,
    /// The image's media type, and its bytes in base64.
    pub screenshot: Option<(String, String)>,
    pub has_failed: bool,
    /// The failed requests as the text lists them, each with its URL.
    pub failed_requests: Vec<String>,
}
