//! The shell and file tools.

pub mod copy;
pub mod files;
mod job_notes;
pub mod job_text;
pub mod shell;
