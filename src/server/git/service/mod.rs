//! Serves the git of a job: smart HTTP and Git LFS, on streams from its workspace.
//!
//! A job's git connects to a loopback port of its worker. Each connection becomes a stream, which the runner labels
//! with the workspace and its repositories. Unlike a remote helper, HTTP needs none of our programs in the workspace,
//! and also carries Git LFS. If `serve` and `stdio` share a runner, `serve` handles git for both.
//!
//! A fetch runs `git upload-pack` on the mirror. A push goes upstream from a quarantine, so the mirror only ever has
//! what upstream has.

mod access;
mod fetch;
mod http;
mod lfs;
pub mod packets;
mod push;
pub mod route;

pub use http::serve;
pub use push::forward;
