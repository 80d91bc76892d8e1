//! The one path of every tool call, and how a tool is declared.

mod bound;
pub mod context;
pub mod description;
pub mod dispatcher;
pub mod endpoint;
pub mod events;
pub mod extras;
pub mod job_changes;
mod metrics;
pub mod paging;
pub mod params;
pub mod reply;
pub mod schema;
mod slots;
pub mod summary;
mod target;
pub mod tool;
pub mod toolbox;
