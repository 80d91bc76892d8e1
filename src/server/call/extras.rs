//! What features give MCP clients beside tools.

use serde_json::{Map, Value};

use crate::server::oauth::scope::Scope;

#[derive(Default)]
pub struct Extras {
    /// Lines that a client tells its model about this server, before the model has seen any tool's description. Codex
    /// shows only the first at the start. claude.ai shows none, so the descriptions never depend on them.
    pub instructions: Vec<String>,
    pub prompts: Vec<Prompt>,
    pub resources: Vec<Resource>,
    pub job_finders: Vec<JobFinder>,
}

/// Finds a job by its [`JobHandle::id`].
pub type JobFinder = Box<dyn Fn(&str) -> Option<JobHandle> + Send + Sync>;

/// A way of working that a user can pick in a client.
pub struct Prompt {
    pub name: &'static str,
    pub title: &'static str,
    /// A caller that lacks this scope is not shown the prompt.
    pub scope: Scope,
    pub arguments: &'static [PromptArgument],
    pub text: &'static str,
}

pub struct PromptArgument {
    pub name: &'static str,
    pub description: &'static str,
    pub required: bool,
}

/// A tool call by another name. Its content is the structure of the tool's reply.
pub struct Resource {
    /// A URI with `{name}` in it is a template.
    pub uri: &'static str,
    pub name: &'static str,
    pub description: &'static str,
    /// A caller that lacks this scope is not shown the resource.
    pub scope: Scope,
    pub tool: &'static str,
    /// The tool's argument that gets what stands for `{name}`.
    pub argument: Option<&'static str>,
}

/// How a client can follow a job in its model's place, and end it. Both are calls of tools that take `job`.
#[derive(Clone)]
pub struct JobHandle {
    /// Unique among the jobs of all features.
    pub id: String,
    /// What its tools take as `job`.
    pub name: String,
    /// This tool takes `wait_seconds` too.
    pub read_tool: String,
    pub cancel_tool: String,
    pub cancel_arguments: Map<String, Value>,
    /// Once it runs, it cannot be cancelled.
    pub runs_to_its_end: bool,
    /// Tells the user that it runs.
    pub running_note: String,
    pub poll_ms: u64,
}
