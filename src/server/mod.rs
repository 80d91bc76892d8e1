//! The server: HTTP, OAuth, MCP, the audit trail, and every outside service that takes a credential.
//!
//! It never opens a path or starts a command that the agent chose, and trusts no reply of a worker or a gate.

mod app;
mod audit;
mod call;
mod checkup;
mod config;
mod console;
mod feature;
mod git;
mod http;
mod limits;
mod links;
mod mcp;
mod names;
mod notify;
mod oauth;
mod parts;
mod production;
mod redact;
mod sandboxes;
mod services;
mod store;
mod workspaces;

#[cfg(any(test, feature = "fuzz"))]
#[path = "../../fuzz/server.rs"]
pub(crate) mod fuzz;

pub use app::cli::main;
