//! The command line, and the server put together. It is the only place that knows every feature.

pub mod cli;
mod doctor;
pub mod features;
mod health;
mod home;
mod router;
pub mod server;
mod wiring;
