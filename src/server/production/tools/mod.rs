//! The `<gateway>_…` tools. They only carry requests: the gate decides.

pub mod actions;
pub mod carry;
pub mod standard;
