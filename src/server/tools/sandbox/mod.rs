//! The tools that make, list, stop and use sandboxes.

pub mod browse;
pub mod create;
pub mod manage;
pub mod packages;
pub mod run_code;
mod spec;
pub mod templates;
