//! The one path of every tool call, and how a tool is declared.
//!
//! A feature implements `tool::Tool`, and `schema` and `params` derive the tool's arguments from its struct. A transport
//! hands each call to `dispatcher`, which finds the tool in `toolbox`, and records the call as `summary` shortens it. The
//! tool runs with a `context`, and returns a `reply`, which `bound` keeps within its limit.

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
