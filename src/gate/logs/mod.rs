//! Searches a project's log, in bounded time and memory.
//!
//! The gate filters, after secrets are masked. So a pattern reaches no other program, and cannot probe for a secret.

mod excerpt;
mod journal;
mod own;
mod page;
mod query;
mod search;
mod stream;
pub mod times;

pub use excerpt::Excerpt;
pub use query::{Cursor, MAX_CONTEXT, Query, parse_pattern, parse_time};
pub use search::search;
