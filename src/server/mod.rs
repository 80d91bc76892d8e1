//! The server: HTTP, OAuth, MCP, the audit trail, and every outside service that takes a credential.
//!
//! It never opens a path or starts a command that the agent chose, and trusts no reply of a worker or a gate.

mod activity;
mod audit;
mod call;
mod cli;
#[cfg(feature = "kubernetes")]
mod cluster;
mod config;
mod deadline;
mod deletion;
mod doctor;
mod gate_client;
mod git;
mod git_service;
mod github;
mod http;
mod http_client;
mod images;
mod job_table;
mod job_watch;
mod limits;
mod links;
mod mcp;
mod metrics;
mod notify;
mod oauth;
mod prompts;
mod redact;
mod runner_client;
mod services;
mod shared_task;
mod ssh;
mod stops;
mod store;
mod tools;
mod workspace;

#[cfg(any(test, feature = "fuzz"))]
#[path = "../../fuzz/server.rs"]
pub(crate) mod fuzz;

pub use cli::main;
