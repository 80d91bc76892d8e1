//! Work that several calls wait for, and that goes on when all of them have given up.

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};

use crate::protocol::error::{Error, Result};

/// Each clone gives the same result.
pub type SharedTask<T> = Shared<BoxFuture<'static, Result<T>>>;

pub fn spawn<T: Clone + Send + 'static>(work: impl Future<Output = Result<T>> + Send + 'static) -> SharedTask<T> {
    let task = tokio::spawn(work);
    task.map(|ended| ended.unwrap_or_else(|panic| Err(Error::internal(panic.to_string())))).boxed().shared()
}
