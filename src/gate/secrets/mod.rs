//! A project's secret variables: where they come from, and how they are kept out of replies.

pub mod env_file;
mod mask;
mod parts;

pub use mask::{Mask, Scrubber};
