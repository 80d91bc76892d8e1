//! Sandboxes: which there are, when each starts, stops and goes, and what is stored of it.

mod activity;
pub mod installer;
mod lifecycle;
mod record;
mod registry;
mod removal;
#[cfg(test)]
mod tests;

pub use lifecycle::{Cause, Shared};
pub use registry::Registry;
