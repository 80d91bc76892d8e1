//! What shared links lead to. Nothing of the agent's is ever shown on the server's own origin.

mod access;
mod connector;
pub mod files;
pub mod preview;
