//! Headless Chromium, spoken to in the DevTools protocol over a pipe.

mod actions;
mod devtools;
mod element;
mod events;
mod keys;
mod outline;
mod page;
mod report;
mod session;

pub use session::Browser;
