//! Packages: a sandbox's lists and their environments, and the installer that fetches them into the cache.

mod environment;
pub mod installer;
mod interpreter;
mod list;
pub mod migration;
mod node;
mod python;
mod request;
mod tree;

pub use environment::{Environment, Environments};
pub use installer::Installer;
pub use interpreter::{Interpreter, home};
