//! A worker that is a child process of the runner.

use std::fs::Permissions;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;
use tokio::process::{Child, Command};
use tokio::sync::Mutex;
use tokio::time::timeout;

use super::{Instance, Started};
use crate::base::text::one_line;
use crate::protocol::runner::Usage;
use crate::runner::machine::Exit;

/// A worker whose pipes have closed ends its jobs and exits. After this long, it is killed.
const EXIT_TIME: Duration = Duration::from_secs(2);
const MAX_PRINTED: usize = 2000;

pub struct Process {
    pub pid: u32,
    child: Mutex<Child>,
}

/// The runner's end of a process's standard input and output.
pub struct Pipes(pub UnixStream);

impl Process {
    pub fn spawn(mut command: Command) -> io::Result<(Self, Pipes)> {
        // Unlike a pipe, a socket cannot be opened again through /proc.
        let (near, far) = std::os::unix::net::UnixStream::pair()?;
        near.set_nonblocking(true)?;
        let pipes = Pipes(UnixStream::from_std(near)?);
        command.stdin(OwnedFd::from(far.try_clone()?)).stdout(OwnedFd::from(far)).stderr(Stdio::piped());
        let child = command.spawn()?;
        Ok((Self { pid: child.id().unwrap_or_default(), child: child.into() }, pipes))
    }

    pub fn is_alive(&self) -> bool {
        self.child.try_lock().is_ok_and(|mut child| matches!(child.try_wait(), Ok(None)))
    }
}

impl Pipes {
    /// Pairs the pipes with the instance whose worker is at their other end.
    pub fn lead_to(self, instance: impl Instance + 'static) -> Started {
        let (reader, writer) = self.0.into_split();
        Started { instance: Arc::new(instance), reader: Box::new(reader), writer: Box::new(writer) }
    }
}

#[async_trait]
impl Instance for Process {
    fn usage(&self) -> Usage {
        Usage::default()
    }

    fn exit(&self) -> Exit {
        Exit::Machine
    }

    fn resume(&self) {
        // The child has an id only until it has been reaped, so this cannot reach another process.
        if let Some(pid) = self.child.try_lock().ok().and_then(|child| child.id())
            && let Err(error) = kill(Pid::from_raw(pid as i32), Signal::SIGCONT)
        {
            tracing::warn!("cannot wake the worker {pid}: {error}");
        }
    }

    async fn stop(&self) -> String {
        let mut child = self.child.lock().await;
        if timeout(EXIT_TIME, child.wait()).await.is_err()
            && let Err(error) = child.kill().await
        {
            tracing::warn!("cannot kill the worker {}: {error}", self.pid);
        }
        let mut printed = Vec::new();
        if let Some(stderr) = child.stderr.take() {
            // A job may hold the pipe open. What has been read by then is all that is wanted.
            let _ = timeout(Duration::from_secs(1), stderr.take(MAX_PRINTED as u64).read_to_end(&mut printed)).await;
        }
        one_line(String::from_utf8_lossy(&printed).trim(), MAX_PRINTED)
    }
}

/// Makes a directory, or restores its mode: a job may have locked itself out.
pub fn usable_directory(path: &Path, mode: u32) -> io::Result<()> {
    std::fs::create_dir_all(path)?;
    std::fs::set_permissions(path, Permissions::from_mode(mode))
}
