//! MCP over Streamable HTTP and over stdio. Only this module knows rmcp.

mod exchange;
mod handler;
mod instructions;
mod result;
mod tasks;
mod transport;

pub use transport::{Http, MAX_BODY, serve_stdio};
