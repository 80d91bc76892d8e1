//! Pulls container images, and sends their layers to the runner. The server unpacks nothing.

mod guard;
mod passwords;
mod pulls;
mod registry;
mod token;

pub use passwords::read_passwords;
pub use pulls::{Images, Wanted};
