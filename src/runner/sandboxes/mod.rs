//! Sandboxes: which there are, when each starts, stops and goes, and what is stored of it.

mod activity;
mod disk_use;
pub mod installer;
mod lifecycle;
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

pub use lifecycle::Cause;
pub use registry::Registry;
pub use shared::Shared;
