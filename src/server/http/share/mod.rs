//! What shared links lead to. Nothing of the agent's is ever shown on the server's own origin.

mod access;
mod connector;
mod download;
pub mod files;
pub mod origins;
pub mod preview;
