//! Starts the runner's helper, and has it carry out one order.

use std::fs::File;
use std::io;
use std::path::Path;
use std::process::Stdio;

use serde::de::DeserializeOwned;
use tokio::io::AsyncWriteExt;
use tokio::process::{Child, ChildStdin};

use crate::base::text::one_line;
use crate::protocol::error::{Error, Result};
use crate::runner::backend::bubblewrap::command::BubblewrapCommand;
use crate::runner::helper::{Measure, Measured, Order};

const DIRECTORY: &str = "/files";

/// A helper process, which is killed if this value is dropped.
pub struct Helper(Child);

impl Helper {
    /// What it sees: the system read-only, and `directory`. It is root of the `users`, or else only of the runner's own.
    pub fn command(directory: &Path, users: Option<&File>) -> Result<BubblewrapCommand> {
        let mut command = BubblewrapCommand::new(&Default::default()).map_err(cannot_start)?;
        command.show_system();
        command.args(["--proc", "/proc", "--unshare-net", "--chdir", DIRECTORY]);
        match users {
            Some(namespace) => {
                command.pass("--userns", namespace.try_clone().map_err(cannot_start)?);
                command.args(["--uid", "0", "--gid", "0"]);
            }
            None => command.as_only_user(),
        }
        command.become_root(&["CAP_CHOWN", "CAP_FSETID", "CAP_SETFCAP", "CAP_SYS_CHROOT"]);
        command.mount("--bind", directory, DIRECTORY);
        Ok(command)
    }

    /// Returns its input too, on which more may follow.
    pub async fn start(mut command: BubblewrapCommand, order: &Order) -> Result<(Self, ChildStdin)> {
        let mut line = serde_json::to_vec(order).map_err(|error| cannot_start(error.into()))?;
        line.push(b'\n');
        let mut command = command.own_program().and_then(|()| command.into_command()).map_err(cannot_start)?;
        command.args(["runner", "helper"]).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.kill_on_drop(true).spawn().map_err(cannot_start)?;
        let mut input = child.stdin.take().ok_or_else(|| cannot_start(io::ErrorKind::BrokenPipe.into()))?;
        // If it has not read this, what it prints says why.
        let _ = input.write_all(&line).await;
        Ok((Self(child), input))
    }

    pub async fn result<T: DeserializeOwned>(self) -> Result<T> {
        let output = self.0.wait_with_output().await.map_err(cannot_start)?;
        serde_json::from_slice(&output.stdout).unwrap_or_else(|_| {
            let printed = one_line(String::from_utf8_lossy(&output.stderr).trim(), 500);
            Err(Error::unavailable(format!("The runner's helper failed, with {}. {printed}", output.status)))
        })
    }
}

pub async fn run<T: DeserializeOwned>(command: BubblewrapCommand, order: &Order) -> Result<T> {
    Helper::start(command, order).await?.0.result().await
}

/// Adds up the files below a plain directory.
pub async fn measure_directory(directory: &Path) -> Result<Measured> {
    let measure = Measure { layers: vec![".".into()], stacks: vec![vec![0]], prune: Default::default() };
    run(Helper::command(directory, None)?, &Order::Measure(measure)).await
}

fn cannot_start(error: io::Error) -> Error {
    Error::unavailable(format!("The runner's helper cannot be started: {error}."))
}
