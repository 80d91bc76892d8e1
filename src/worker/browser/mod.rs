//! Headless Chromium, spoken to in the DevTools protocol over a pipe.

mod actions;
pub mod devtools;
mod element;
pub mod events;
pub mod keys;
mod outline;
mod page;
mod report;
mod session;

pub use session::Browser;
