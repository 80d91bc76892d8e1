//! Runs code in an interpreter of its own.

use std::path::Path;
use std::process::ExitStatus;
use std::time::Duration;

use tokio::io::AsyncWriteExt;
use tokio::time::timeout;

use super::driver::{Cell, Driver};
use crate::protocol::error::Result;
use crate::worker::jobs::{Shell, Task};
use crate::worker::packages::Interpreter;

/// A reply has been written before the program ends, but a child of its own may keep the socket open.
const REPLY_TIME: Duration = Duration::from_millis(50);

/// Returns the process, whose children may go on printing, and its exit status.
pub async fn run(
    task: &Task,
    interpreter: &Interpreter,
    root: &Path,
    cell: &Cell<'_>,
) -> Result<(Shell, Option<ExitStatus>)> {
    let request = cell.encode()?;
    let Driver { mut process, mut requests, mut replies, .. } = Driver::start(task, interpreter, root, false)?;
    // If the write fails, the interpreter has died, and its exit code and output say why.
    let (_, status) = tokio::join!(requests.write_all(&request), task.follow(&mut process));
    if let Ok(Some(reply)) = timeout(REPLY_TIME, replies.next()).await {
        reply.record(task);
    }
    for extension in ["py", "cjs", "mjs"] {
        // The driver has written only one of these files, so the others are missing.
        let _ = std::fs::remove_file(cell.file.with_added_extension(extension));
    }
    Ok((process, status))
}
