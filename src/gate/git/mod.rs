//! The gate's own copy of a project's repository. No file of a commit is ever run, or checked out, here.

mod archive;
mod compare;
mod diff;
mod fetch;
pub mod lfs;
mod line_counts;
mod manifest;
mod process;
mod remote;
mod repository;
pub mod submodules;
mod tidy;
pub mod tree;
pub mod visible;

pub use archive::Archive;
pub use compare::changes;
pub use diff::{Budget, diff};
pub use fetch::{Fetched, Fetcher};
pub use repository::Repository;
pub use tidy::tidy;
pub use tree::mode_of;
