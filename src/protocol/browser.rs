//! What a sandbox's browser can be asked.

use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub struct Browse {
    /// Without it, the session's page stays.
    pub url: Option<String>,
    /// After the page has loaded. Without `url`, after the actions.
    pub wait_ms: u64,
    pub actions: Vec<Action>,
    /// What is not given stays as the session has it.
    pub width: Option<u16>,
    pub height: Option<u16>,
    /// With it, the sandbox's one lasting browser is used, and closed after this long without a request.
    pub session_idle_ms: Option<u64>,
    /// For the whole request.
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

/// The page as it is, also after an action has failed.
#[derive(Serialize, Deserialize)]
pub struct Browsed {
    pub text: String,
    /// Its media type, and its base64.
    pub screenshot: Option<(String, String)>,
    pub has_failed: bool,
    /// As the text lists them, each with its URL.
    pub failed_requests: Vec<String>,
}
