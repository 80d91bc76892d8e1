//! The `<gateway>_…` tools. They only carry requests: the gate decides.

mod actions;
mod carry;
mod standard;

pub use actions::actions;
pub use standard::standard;
