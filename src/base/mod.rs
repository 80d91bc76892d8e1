//! Plumbing that has nothing to do with any one part.

#[cfg(feature = "server")]
pub mod address;
pub mod child;
pub mod crypto;
pub mod disk;
pub mod encoding;
pub mod fs;
#[cfg(feature = "server")]
pub mod json;
#[cfg(feature = "server")]
pub mod logging;
#[cfg(feature = "server")]
pub mod portable;
pub mod privilege;
pub mod process;
#[cfg(feature = "server")]
pub mod proxy_request;
pub mod remove_tree;
#[cfg(feature = "server")]
pub mod system;
pub mod text;
pub mod time;
pub mod toml;
