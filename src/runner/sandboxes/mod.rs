//! Sandboxes: which there are, when each starts, stops and goes, and what is stored of it.
//!
//! `registry` finds a sandbox by its name or id, `visible` does so for one token, and `lifecycle` has the sandbox itself.
//! The host workspace and the installer are sandboxes too, with another `Role`.
//!
//! A creation has two steps, on one stream of `runner::session`. First `Registry::create` writes a pending `record`, and
//! starts the sandbox. The server then sets it up, and sends `Commit`. If that does not come, the sandbox is deleted, so
//! a half-made one is never left.
//!
//! A request goes from `Sandbox::lease` down to `Backend::start`, if there is no worker. The `supervisor` between them
//! lets one change happen at a time, and connects to the new worker.

mod activity;
mod disk_use;
mod floor;
pub mod installer;
mod lifecycle;
mod peers;
#[cfg(test)]
#[cfg(feature = "kubernetes")]
mod pod_tests;
pub mod pods;
mod record;
mod registry;
mod removal;
mod sets;
mod shared;
#[cfg(test)]
mod tests;
mod visible;
mod visitors;

pub use lifecycle::Cause;
pub use registry::Registry;
pub use shared::{HostWorkspace, Shared};
pub use visible::Visible;
