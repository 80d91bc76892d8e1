//! What the parts say to each other, and the connection that carries it between server, runner and worker.

#[cfg(feature = "server")]
pub mod browser;
#[cfg(feature = "server")]
pub mod code;
#[cfg(feature = "server")]
pub mod connection;
#[cfg(feature = "server")]
pub mod error;
pub mod gate;
#[cfg(feature = "server")]
pub mod git;
#[cfg(feature = "server")]
pub mod image;
#[cfg(feature = "server")]
pub mod names;
#[cfg(feature = "server")]
pub mod packages;
#[cfg(feature = "server")]
pub mod request;
#[cfg(feature = "server")]
pub mod runner;
#[cfg(feature = "server")]
pub mod stream;
#[cfg(feature = "server")]
pub mod worker;
