//! Commands that run as jobs, and their stored output.

mod job;
pub mod log;
pub mod output;
mod record;
mod spawn;
mod table;
pub mod terminal;

pub use table::Jobs;
