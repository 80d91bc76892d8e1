//! Commands that run as jobs, and their stored output.

mod job;
pub mod log;
pub mod output;
mod record;
mod spawn;
mod table;
mod task;
pub mod terminal;
mod user;

pub use spawn::{Event, Shell, set_variables};
pub use table::Jobs;
pub use task::{Task, exited, killed};
