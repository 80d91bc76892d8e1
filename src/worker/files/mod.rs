//! The file operations. Each fails whole, with the cause and the fix, or does what it says.

pub mod charset;
mod diff;
mod edit;
mod list;
mod media;
mod near_match;
mod paths;
mod read;
pub mod replace;
mod temporary;
mod write;

pub use edit::edit;
pub use list::list;
pub use paths::{exists, explain, is_directory, kind, open, probe, require_regular, resolve};
pub use read::read;
pub use temporary::remove_unfinished_writes;
pub use write::{Replacement, check_writable, lock_writes, write};

use crate::protocol::error::{Error, Result};

/// Runs a file operation on a thread that may block.
pub async fn blocking<T: Send + 'static>(operation: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    let done = tokio::task::spawn_blocking(operation).await;
    done.map_err(|error| Error::internal(format!("The file operation failed: {error}")))?
}
