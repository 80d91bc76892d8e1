//! MCP over Streamable HTTP and over stdio. Only this module knows rmcp.

mod exchange;
mod handler;
mod prompts;
mod resources;
mod result;
mod tasks;
mod transport;

pub use transport::{routes, serve_stdio};
