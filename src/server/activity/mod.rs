//! The audit trail in plain words: one entry for each thing that happened, with its outcome.
//!
//! Nothing is stored for it. Entries are made as the trail is read, from the newest record back.

pub mod calls;
mod entry;
pub mod events;
mod outcome;
mod reader;
mod search;

pub use entry::{Entry, Kind};
pub use outcome::{Outcome, Tone, duration};
pub use reader::{Names, Reader};
pub use search::Search;
