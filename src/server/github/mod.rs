//! GitHub, for listed repositories only.

mod commit;
mod names;
mod repository;

pub use commit::Change;
pub use names::{check_branch, check_path};
pub use repository::{Entry, GitHub, MAX_FILE};
