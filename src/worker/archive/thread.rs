//! What packing and unpacking share. Each has a thread of its own, since it lasts as long as its stream does.

use tokio::io::DuplexStream;
use tokio::sync::{Semaphore, SemaphorePermit, oneshot};
use tokio_util::io::SyncIoBridge;

use crate::protocol::error::{Error, Result};

/// The name of the top entry in the archive of a copy. That of a download has the file's own name.
pub const TOP: &str = "copy";
/// The prefix of the temporary directory into which a copy is unpacked.
pub const STAGING: &str = ".mcp-sandbox-copy-";
pub const CHUNK: usize = 256 << 10;
const MAX_AT_ONCE: usize = 32;

static THREADS: Semaphore = Semaphore::const_new(MAX_AT_ONCE);

pub type Pipe = SyncIoBridge<DuplexStream>;

pub fn reserve() -> Result<SemaphorePermit<'static>> {
    let reason = || format!("{MAX_AT_ONCE} copies and archives are under way in this workspace, which is the limit.");
    THREADS.try_acquire().map_err(|_| Error::retry_after(10, reason()))
}

/// Runs `work` on a thread, with one end of a pipe. Returns the other end, and a future of the work's result.
pub fn start<T: Send + 'static>(
    work: impl FnOnce(Pipe) -> Result<T> + Send + 'static,
) -> Result<(DuplexStream, impl Future<Output = Result<T>>)> {
    let ((near, far), (sender, receiver)) = (tokio::io::duplex(CHUNK), oneshot::channel());
    let pipe = SyncIoBridge::new(far);
    let started = std::thread::Builder::new().spawn(move || {
        // This fails only if the request has been dropped, and then nobody needs the result.
        let _ = sender.send(work(pipe));
    });
    started.map_err(|_| Error::limit("The workspace is at its limit of processes and threads."))?;
    Ok((near, async { receiver.await.unwrap_or_else(|_| Err(Error::internal("The file operation failed."))) }))
}
