//! The tools that make, list, stop and use sandboxes.

pub mod browse;
pub mod create;
mod fill;
mod made;
pub mod manage;
pub mod packages;
pub mod run_code;
pub mod snapshots;
mod spec;
pub mod templates;
pub mod update;
