//! The tools. Each is declared once, by the type of its arguments: `tool.rs` says how, and `toolbox.rs` lists them.

mod context;
mod copy;
pub mod crowding;
mod files;
mod gateway;
mod git;
mod github;
mod job_notes;
pub mod job_text;
mod output_schema;
mod paging;
pub mod params;
mod reply;
pub mod sandbox;
mod schema;
mod share;
mod shell;
pub mod summary;
mod tool;
mod toolbox;

pub use context::Context;
pub use reply::{Job, Reply, Unfinished};
pub use tool::Entry;
pub use toolbox::{Refusal, Toolbox};
