//! Pulls container images, and sends their layers to the runner. The server unpacks nothing.
//!
//! The server checks each blob's digest while it streams the blob to the runner, so the runner never sees the
//! registry's password.

mod config;
mod guard;
mod passwords;
mod pulls;
mod registry;
mod token;

pub use passwords::read_passwords;
pub use pulls::{Images, Wanted};
