//! The installer's side: the one worker that can write the cache. It runs no package's code.

mod cache;
mod fetch;
mod index;
mod npm;
pub mod pages;
mod pip;

pub use fetch::Installer;
