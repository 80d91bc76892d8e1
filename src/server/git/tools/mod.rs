//! The list of repositories, and GitHub's tools. The token stays in the server.

pub mod checkout;
pub mod commit;
mod listed;
mod local_files;
pub mod read_file;
pub mod read_pull_request;
pub mod repositories;
pub mod write_pull_request;
