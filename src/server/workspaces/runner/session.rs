//! One connection to a runner: finding or starting it, greeting it, and configuring it.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, anyhow, ensure};
use tokio::net::UnixStream;
use tokio::time::timeout;

use super::standalone::{self, OwnRunner};
use crate::protocol::connection::Connection;
use crate::protocol::request::ANSWER_TIMEOUT;
use crate::protocol::runner::{Configure, Hello, VERSION, Welcome};
use crate::server::workspaces::settings::Setup;

/// What this process is to the runner.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    /// `serve`. Its settings are the ones that count.
    Owner,
    /// `stdio`. Its settings apply only while there are no others.
    Guest,
    /// `doctor`. It changes nothing.
    Observer,
}

pub struct Session {
    pub connection: Connection,
    pub welcome: Welcome,
    /// The paths of `agent.read_only` that the runner cannot reach.
    pub unreachable: Vec<PathBuf>,
    pub began: Instant,
    /// A runner that this process started.
    own_runner: Option<OwnRunner>,
}

impl Session {
    pub async fn open(setup: &Setup, role: Role) -> anyhow::Result<Self> {
        let (socket, own_runner) = match &setup.settings.runner_socket {
            Some(path) => (
                UnixStream::connect(path).await.with_context(|| format!("cannot connect to {}", path.display()))?,
                None,
            ),
            None => standalone::connect(setup).await?,
        };
        let restart = match (&setup.settings.runner_socket, &own_runner) {
            (Some(_), _) => "If it is from another release, restart it: systemctl restart mcp-sandbox-runner",
            (None, None) => "If an mcp-sandbox of another release uses this state directory, stop that one",
            (None, Some(_)) => "Its log says why",
        };
        let (reader, writer) = socket.into_split();
        let greeting = async {
            let connection = Connection::client(reader, writer).await.ok()?;
            Some((connection.call(&Hello).await.ok()?, connection))
        };
        let greeted = timeout(ANSWER_TIMEOUT, greeting).await.context("the runner does not answer")?;
        let (welcome, connection) =
            greeted.ok_or_else(|| anyhow!("the runner ended the connection at once. {restart}"))?;
        let theirs = welcome.version;
        ensure!(theirs == VERSION, "the runner speaks version {theirs} and the server {VERSION}. {restart}");
        standalone::check_is_ours(setup, &welcome)?;
        let unreachable = configure(&connection, setup, role).await?;
        Ok(Self { connection, welcome, unreachable, began: Instant::now(), own_runner })
    }

    /// Gives up a runner that has stopped answering. One that systemd started is left to its watchdog.
    pub async fn abandon(&self) {
        tracing::warn!("the runner does not answer, and is being replaced");
        match &self.own_runner {
            Some(runner) => {
                runner.kill();
                // The connection closes when it has died, and so has given up its socket.
                self.connection.closed().await;
            }
            None => self.connection.close(),
        }
    }

    pub async fn close(&self) {
        self.connection.close();
        if let Some(runner) = &self.own_runner {
            runner.wait_and_clean_up().await;
        }
    }
}

/// Returns the paths that the runner cannot reach.
async fn configure(connection: &Connection, setup: &Setup, role: Role) -> anyhow::Result<Vec<PathBuf>> {
    if role == Role::Observer {
        return Ok(Vec::new());
    }
    let settings = setup.for_runner();
    let request = Configure { settings, as_owner: role == Role::Owner, serves_git: setup.serves_git };
    let configured =
        timeout(ANSWER_TIMEOUT, connection.call(&request)).await.context("the runner does not answer")??;
    if role == Role::Owner && !configured.applied {
        tracing::warn!(
            "another server uses this runner, so its settings for the agent and for sandboxes stay in force"
        );
    }
    Ok(configured.unreachable)
}
