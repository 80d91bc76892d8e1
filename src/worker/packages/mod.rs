//! Packages: a sandbox's lists and their environments, and the installer that fetches them into the cache.
//!
//! A sandbox's worker asks for packages itself, on a stream that the runner forwards to the installer. So an install
//! goes on after its call has returned, and fails at once if the installer dies.
//!
//! Shell commands find the listed packages through `usercustomize.py`, which a virtual environment does not load, and
//! through `/node_modules`, where Node looks last. Neither changes the project.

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
