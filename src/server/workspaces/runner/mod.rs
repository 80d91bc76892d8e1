//! The server's end of the runner.

pub mod client;
pub mod isolation;
pub mod session;
mod standalone;
pub mod transfer;
