//! A running git, whose output is read as it comes.

use std::io::{self, BufReader, Read, Write};
use std::process::{ChildStdout, Command, ExitStatus, Stdio};
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

use anyhow::{Context, bail, ensure};

use crate::base::child::{Child, Deadline};
use crate::gate::command::Tail;

const MAX_OUTPUT: u64 = 64 << 20;
/// How long to wait for git's error messages, should an SSH master connection still hold the pipe.
const DRAIN: Duration = Duration::from_secs(1);

/// A git process that is killed at its deadline, or when this value is dropped.
pub struct Process {
    pub stdout: BufReader<ChildStdout>,
    /// The child is `None` only while this value is dropped.
    child: Option<Child>,
    ended: Receiver<Option<ExitStatus>>,
    messages: Receiver<String>,
}

impl Process {
    pub fn start(mut git: Command, input: Vec<u8>, deadline: &Deadline) -> anyhow::Result<Self> {
        git.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let (on_end, ended) = channel();
        let mut child = Child::start(&mut git, deadline, move |status| on_end.send(status).unwrap_or_default())
            .context("git could not be started. Install it on production")?;
        let pipes = child.stdin.take().zip(child.stdout.take()).zip(child.stderr.take());
        let ((mut stdin, stdout), mut stderr) = pipes.context("git has no pipes")?;
        std::thread::spawn(move || stdin.write_all(&input));
        let (sender, messages) = channel();
        std::thread::spawn(move || {
            let mut tail = Tail::new(4000);
            // After a failed read, the messages so far are all that there is to show.
            let _ = io::copy(&mut stderr, &mut tail);
            sender.send(tail.text())
        });
        Ok(Self { stdout: BufReader::new(stdout), child: Some(child), ended, messages })
    }

    pub fn output(mut self) -> anyhow::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.stdout.by_ref().take(MAX_OUTPUT).read_to_end(&mut bytes)?;
        ensure!((bytes.len() as u64) < MAX_OUTPUT, "git printed over {} MB", MAX_OUTPUT >> 20);
        self.finish().map(|()| bytes)
    }

    pub fn finish(mut self) -> anyhow::Result<()> {
        io::copy(&mut self.stdout, &mut io::sink())?;
        let status = self.ended.recv()?.context("git did not finish in time")?;
        if status.success() {
            return Ok(());
        }
        let messages = self.messages.recv_timeout(DRAIN).unwrap_or_default();
        ensure!(!messages.trim().is_empty(), "git ended with {status}");
        bail!(messages.split_whitespace().collect::<Vec<_>>().join(" "))
    }
}

impl Drop for Process {
    /// Waits for a git that it kills, so that the next one finds none of its files in use.
    fn drop(&mut self) {
        self.child = None;
        // If its end has been received already, this fails at once.
        let _ = self.ended.recv();
    }
}
