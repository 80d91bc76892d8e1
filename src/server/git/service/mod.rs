//! Serves the git of a job: smart HTTP and Git LFS, on streams from its workspace.

mod access;
mod fetch;
mod http;
mod lfs;
pub mod packets;
mod push;
pub mod route;

pub use http::serve;
pub use push::forward;
pub use route::route;
