//! `mcp-sandbox-gate`: decides what may run on production, and runs it.
//!
//! It is the forced command of the gateway key. It trusts nothing that arrives, shows its input to
//! no shell, and imports nothing of the server.

mod command;
mod config;
mod error;
mod git;
mod handler;
mod helper;
mod jobs;
mod ledger;
mod logging;
mod passkey;
mod read_file;
mod request;
mod rollout;
mod step;
mod template;

#[cfg(any(test, feature = "fuzz"))]
#[path = "../../fuzz/gate.rs"]
pub(crate) mod fuzz;

use std::io::{Write, stdout};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, anyhow, ensure};
use clap::{Parser, Subcommand};

use crate::base::privilege::{become_owner_of, is_root};
use crate::base::text::one_line;
use crate::protocol::gate::{Failure, REFUSED};
use config::Config;
use error::Error;
use handler::Reply;
use passkey::Decision;

/// The forced command of mcp-sandbox's SSH key. Without a subcommand, it returns the request in SSH_ORIGINAL_COMMAND.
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

/// One request, top to bottom: record it, check it against the configuration, act, record the outcome, reply.
fn serve(config: anyhow::Result<Config>) -> ExitCode {
    let line = std::env::var_os("SSH_ORIGINAL_COMMAND").unwrap_or_default().into_vec();
    let from = std::env::var("SSH_CONNECTION").unwrap_or_default();
    let recording = logging::init(config.as_ref().ok());
    tracing::info!(
        "request from {}: {}",
        from.split(' ').next().unwrap_or_default(),
        one_line(&String::from_utf8_lossy(&line), 500)
    );

    let (status, word, summary, reply) = match answer(config, recording, &line) {
        Ok(reply) if reply.is_ok() => (0, "answered", reply.summary(), serde_json::json!(reply)),
        Ok(reply) => (1, "failed", reply.summary(), serde_json::json!(reply)),
        Err(Error::Refused(error)) => {
            (REFUSED, "refused", error.clone(), serde_json::json!(Failure { error, refused: true }))
        }
        Err(Error::Failed(error)) => {
            let error = format!("{error:#}");
            (1, "failed", error.clone(), serde_json::json!(Failure { error, refused: false }))
        }
    };
    tracing::info!("{word} {}", one_line(&summary, 500));
    if let Err(error) = writeln!(stdout(), "{reply}") {
        tracing::warn!("the reply could not be sent: {error}");
    }
    status.into()
}

fn answer(config: anyhow::Result<Config>, recording: anyhow::Result<()>, line: &[u8]) -> Result<Reply, Error> {
    let config = config.map_err(|error| {
        // The message quotes the file, which is not the caller's to read.
        tracing::error!("{error:#}");
        anyhow!("The gate's configuration is broken. On production, `mcp-sandbox-gate check` says where.")
    })?;
    recording?;
    let request = request::parse(&config, line).map_err(Error::Refused)?;
    handler::handle(&config, request)
}

fn administer(config: &Config, command: Command) -> anyhow::Result<()> {
    match command {
        Command::Check => {
            let (projects, actions) = (config.projects.len(), config.actions.len());
            writeln!(stdout(), "The configuration is valid: {projects} project(s), {actions} action(s).")?;
        }
        Command::Pending => {
            become_owner_of(&config.state_dir)?;
            for line in jobs::pending(config)? {
                writeln!(stdout(), "{line}")?;
            }
        }
        Command::Approve { id } => {
            decide_as_root(config, &id, Decision::Approve)?;
            writeln!(stdout(), "Job {id} is approved, and running.")?;
        }
        Command::Deny { id } => {
            decide_as_root(config, &id, Decision::Deny)?;
            writeln!(stdout(), "Job {id} is denied.")?;
        }
        Command::Step { serves, directory } => helper::serve(config, &serves, &directory)?,
        Command::Run { id } => run_job(config, &id)?,
    }
    Ok(())
}

fn decide_as_root(config: &Config, id: &str, decision: Decision) -> anyhow::Result<()> {
    ensure!(is_root(), "only root can approve or deny here");
    become_owner_of(&config.state_dir)?;
    logging::init(Some(config))?;
    jobs::decide(config, id, decision, |_| Ok("root".into())).map_err(|error| match error {
        Error::Refused(reason) => anyhow!(reason),
        Error::Failed(error) => error,
    })
}

fn run_job(config: &Config, id: &str) -> anyhow::Result<()> {
    // The request is on record already, and the job has a log of its own, so it runs without this one too.
    let _ = logging::init(Some(config));
    if let Err(error) = rustix::process::setsid() {
        tracing::warn!("job {id} has no session of its own, and may end with the SSH connection: {error}");
    }
    rollout::run(config, id)
        .with_context(|| format!("job {id} broke off"))
        .inspect_err(|error| tracing::error!("{error:#}"))
}
