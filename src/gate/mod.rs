//! `mcp-sandbox-gate`: decides what may run on production, and runs it.
//!
//! It is the forced command of the gateway key. It trusts nothing that arrives, shows its input to
//! no shell, and imports nothing of the server.

mod answer;
mod command;
pub(crate) mod config;
mod confined;
mod git;
mod helper;
mod jobs;
mod ledger;
pub(crate) mod passkey;
mod record;
pub(crate) mod request;
mod rollout;
pub(crate) mod step;
pub(crate) mod template;

use std::io::Write;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, anyhow, ensure};
use clap::{Parser, Subcommand};
use serde_json::{Value, json};

use crate::common::one_line;
use crate::privilege::{become_owner_of, is_root};
use config::Config;
use jobs::Decision;

/// Of the requests and replies. The two hosts upgrade separately.
pub const PROTOCOL: u32 = 1;
/// EX_NOPERM.
pub const REFUSED: u8 = 77;

/// The forced command of mcp-sandbox's SSH key. Without a subcommand, it answers the request in SSH_ORIGINAL_COMMAND.
#[derive(Parser)]
#[command(name = "mcp-sandbox-gate", version)]
struct Cli {
    #[arg(long, value_name = "FILE")]
    config: PathBuf,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Check the configuration
    Check,
    /// List the jobs that wait for approval
    Pending,
    /// Let a pending job run. Root only
    Approve { id: String },
    /// Refuse a pending job. Root only
    Deny { id: String },
    /// Run one command for the gate, which is on standard input. For a socket-activated unit
    Step {
        /// project:NAME, action:NAME or journal. No other's commands are run
        serves: String,
        /// Where the commands start, and where commits are unpacked
        directory: PathBuf,
    },
    #[command(hide = true)]
    Run { id: String },
}

/// Why a request got no ordinary reply.
#[derive(Debug)]
pub enum Error {
    /// It is not on the list, or not possible now. Nothing ran.
    Refused(String),
    Failed(anyhow::Error),
}

impl<E: Into<anyhow::Error>> From<E> for Error {
    fn from(error: E) -> Self {
        Self::Failed(error.into())
    }
}

fn refuse<T>(reason: impl Into<String>) -> Result<T, Error> {
    Err(Error::Refused(reason.into()))
}

pub struct Reply {
    body: Value,
    ok: bool,
}

pub fn main() -> ExitCode {
    let cli = Cli::parse();
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    let config = Config::load(&cli.config);
    let Some(command) = cli.command else { return serve(config) };
    match config.and_then(|config| administer(&config, command)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("mcp-sandbox-gate: {error:#}");
            ExitCode::FAILURE
        }
    }
}

/// One request, top to bottom: record it, check it against the list, act, record the outcome, reply.
fn serve(config: anyhow::Result<Config>) -> ExitCode {
    let line = std::env::var_os("SSH_ORIGINAL_COMMAND").unwrap_or_default().into_vec();
    let from = std::env::var("SSH_CONNECTION").unwrap_or_default();
    let recording = record::init(config.as_ref().ok());
    tracing::info!(
        "request from {}: {}",
        from.split(' ').next().unwrap_or_default(),
        one_line(&String::from_utf8_lossy(&line), 500)
    );

    let outcome = match config {
        Ok(config) => recording
            .map_err(Error::from)
            .and_then(|()| request::parse(&config, &line).map_err(Error::Refused))
            .and_then(|request| answer::answer(&config, request)),
        // The message quotes the file, which is not the caller's to read.
        Err(error) => {
            tracing::error!("{error:#}");
            Err(anyhow!("The gate's configuration is broken. On production, `mcp-sandbox-gate check` says where.")
                .into())
        }
    };

    let (status, body) = match outcome {
        Ok(Reply { body, ok }) => (u8::from(!ok), body),
        Err(Error::Refused(reason)) => (REFUSED, json!({ "error": reason, "refused": true })),
        Err(Error::Failed(error)) => (1, json!({ "error": format!("{error:#}") })),
    };
    let facts = ["job", "status", "error"]
        .into_iter()
        .filter_map(|name| body.get(name)?.as_str())
        .collect::<Vec<_>>()
        .join(" ");
    let word = match status {
        0 => "answered",
        REFUSED => "refused",
        _ => "failed",
    };
    tracing::info!("{word} {}", one_line(&facts, 500));
    let _ = writeln!(std::io::stdout(), "{body}");
    status.into()
}

fn administer(config: &Config, command: Command) -> anyhow::Result<()> {
    let decide = |id: &str, decision| {
        ensure!(is_root(), "only root can approve or deny here");
        become_owner_of(&config.state_dir)?;
        record::init(Some(config))?;
        match jobs::decide(config, id, decision, |_| Ok("root".into())) {
            Ok(()) => Ok(writeln!(
                std::io::stdout(),
                "Job {id} is {}.",
                if decision == Decision::Approve { "approved, and running" } else { "denied" }
            )?),
            Err(Error::Refused(reason)) => Err(anyhow!(reason)),
            Err(Error::Failed(error)) => Err(error),
        }
    };
    match command {
        Command::Check => Ok(writeln!(
            std::io::stdout(),
            "The configuration is valid: {} project(s), {} action(s).",
            config.projects.len(),
            config.actions.len()
        )?),
        Command::Pending => {
            become_owner_of(&config.state_dir)?;
            jobs::pending(config)?.iter().try_for_each(|line| writeln!(std::io::stdout(), "{line}")).map_err(Into::into)
        }
        Command::Approve { id } => decide(&id, Decision::Approve),
        Command::Deny { id } => decide(&id, Decision::Deny),
        Command::Step { serves, directory } => helper::serve(config, &serves, &directory),
        Command::Run { id } => {
            // In a session of its own, the job is not ended with the SSH connection.
            let _ = rustix::process::setsid();
            let _ = record::init(Some(config));
            rollout::run(config, &id)
                .with_context(|| format!("job {id} broke off"))
                .inspect_err(|error| tracing::error!("{error:#}"))
        }
    }
}
