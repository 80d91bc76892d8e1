//! Writes a file inside a workspace, through its worker. The server opens none itself.

use bytes::Bytes;

use super::client::{Runner, late};
use crate::protocol::error::{Error, Result};
use crate::protocol::request::MAX_REPLY;
use crate::protocol::stream::Stream;
use crate::protocol::worker::Upload;
use crate::server::limits::deadline::Deadline;
use crate::server::names::Workspace;

/// Dropped before it is finished, it leaves nothing.
pub struct Uploading(Stream);

impl Uploading {
    pub async fn start(runner: &Runner, workspace: &Workspace, upload: &Upload, deadline: Deadline) -> Result<Self> {
        Ok(Self(runner.open(workspace, upload, deadline).await?.1))
    }

    pub async fn write(&mut self, bytes: Bytes, deadline: Deadline) -> Result<()> {
        if deadline.limit(self.0.writer.write(bytes)).await.ok_or_else(late)?.is_ok() {
            return Ok(());
        }
        Err(self.why_it_stopped(deadline).await)
    }

    /// Puts the file in its place.
    pub async fn finish(mut self, deadline: Deadline) -> Result<()> {
        if self.0.writer.finish().is_err() {
            return Err(self.why_it_stopped(deadline).await);
        }
        deadline.limit(self.0.reply_to::<Upload>()).await.ok_or_else(late)?
    }

    /// A worker that stops taking bytes says why, unless it was itself cut off.
    async fn why_it_stopped(&mut self, deadline: Deadline) -> Error {
        if let Some(Ok(reply)) = deadline.limit(self.0.reader.receive(MAX_REPLY)).await
            && let Err(error) = reply.reply_to::<Upload>()
        {
            return error;
        }
        Error::unavailable("The upload was cut off: its workspace was stopped, paused or deleted, or lost its worker.")
    }
}
