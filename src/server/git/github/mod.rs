//! GitHub's API, for the pull requests of listed repositories. Their files go by way of `git`.

mod api;
mod checks;
mod discussion;
mod pull_request;

pub use api::{Api, GitHub};
pub use checks::{Check, Checks};
pub use pull_request::{Merged, PullRequest};
