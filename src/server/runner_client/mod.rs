//! The server's end of the runner.

mod client;
mod isolation;
mod jobs;
mod session;
mod settings;
mod standalone;
mod transfer;

pub use client::{NewSandbox, Runner};
pub use isolation::{check_isolation, check_read_only};
pub use jobs::{AllJobs, all_jobs, jobs_of, live_jobs};
pub use session::Role;
pub use transfer::Uploading;
