//! `mcp-sandbox-gate`: decides what may run on production, and runs it.
//!
//! It is the forced command of the gateway key. It trusts nothing that arrives, shows its input to
//! no shell, and imports nothing of the server.

mod approval;
mod check;
mod command;
mod config;
mod disk;
mod error;
mod git;
mod handler;
mod helper;
mod job;
mod jobs;
mod ledger;
mod leftovers;
mod logging;
mod logs;
mod passkey;
mod policy;
mod read_file;
mod refs;
mod rollout;
mod secrets;
mod setup;
mod step;
mod template;
mod uptime;

#[cfg(any(test, feature = "fuzz"))]
#[path = "../../fuzz/gate.rs"]
pub(crate) mod fuzz;

use std::io::{Write, stdout};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use clap::{Parser, Subcommand};

use crate::base::privilege::{become_owner_of, is_root};
use crate::base::text::one_line;
use crate::protocol::gate::request::Decision;
use crate::protocol::gate::{Failure, Level, REFUSED};
use config::Config;
use error::Error;
use handler::Reply;

/// The time limit for work on a repository that no request waits for.
const GIT_LIMIT: Duration = Duration::from_secs(600);

/// The forced command of mcp-sandbox's SSH key. Without a subcommand, it answers the request in SSH_ORIGINAL_COMMAND.
#[derive(Parser)]
#[command(name = "mcp-sandbox-gate", version)]
struct Cli {
    #[arg(long, value_name = "FILE", default_value = config::DEFAULT_FILE)]
    config: PathBuf,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Make the account, keys, sshd settings and helper units that the configuration needs. Root only, and not on NixOS
    Setup {
        /// The line that `mcp-sandbox gateway key` prints
        #[arg(long)]
        key: Option<String>,
        /// Only print what would change
        #[arg(long)]
        dry_run: bool,
    },
    /// Check the configuration
    Check {
        /// Also fetch each repository, and try each helper and program
        #[arg(long)]
        live: bool,
    },
    /// List the jobs that wait for approval, each with its diff
    Pending {
        /// Also show what is too large for the approval page
        #[arg(long)]
        full: bool,
    },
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
    /// Carry out a job, whose locked log is on standard input
    #[command(hide = true)]
    Run { id: String },
    /// Collect the garbage in the copy of a project's repository
    #[command(hide = true)]
    Tidy { project: String },
    /// Read standard input to its end
    #[command(hide = true)]
    Discard,
}

pub fn main() -> ExitCode {
    let cli = Cli::parse();
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    let config = Config::load(&cli.config);
    let Some(command) = cli.command else { return serve(config) };
    match run_subcommand(config, command) {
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
    let task = policy::allow(&config, line).map_err(Error::Refused)?;
    handler::handle(&config, task)
}

fn run_subcommand(config: anyhow::Result<Config>, command: Command) -> anyhow::Result<()> {
    match command {
        Command::Setup { key, dry_run } => setup::run(&config?, key.as_deref(), dry_run)?,
        Command::Check { live } => check(&config?, live)?,
        Command::Pending { full } => {
            let config = config?;
            become_owner_of(&config.state_dir)?;
            approval::list_pending(&config, full, &mut stdout().lock())?;
        }
        Command::Approve { id } => {
            decide_as_root(&config?, &id, Decision::Approve)?;
            writeln!(stdout(), "Job {id} is approved, and running.")?;
        }
        Command::Deny { id } => {
            decide_as_root(&config?, &id, Decision::Deny)?;
            writeln!(stdout(), "Job {id} is denied.")?;
        }
        Command::Step { serves, directory } => helper::serve(config, &serves, &directory)?,
        Command::Run { id } => detached(&config?, &format!("job {id}"), |config| rollout::run(config, &id))?,
        Command::Discard => std::io::copy(&mut std::io::stdin(), &mut std::io::sink()).map(drop)?,
        Command::Tidy { project } => {
            detached(&config?, &format!("tidying {project}"), |config| git::tidy(config, &project, GIT_LIMIT))?;
        }
    }
    Ok(())
}

fn check(config: &Config, is_live: bool) -> anyhow::Result<()> {
    let projects = config.projects.len();
    let actions = config.actions.len();
    writeln!(stdout(), "The file is well-formed: {projects} project(s), {actions} action(s).")?;
    let findings = if is_live {
        become_owner_of(&config.state_dir)?;
        Config::load(&config.file).context("the gate's account needs its file. Run chmod 644 on it")?;
        check::live(config, GIT_LIMIT)
    } else {
        writeln!(stdout(), "Only the file was read. `check --live` also fetches, and tries each helper and program.")?;
        check::of_file(config).into_iter().chain(check::without_helpers(config)).collect()
    };
    for finding in &findings {
        writeln!(stdout(), "{:<5} {}: {}", finding.level.label(), finding.target, finding.message)?;
    }
    let failed = findings.iter().filter(|finding| finding.level == Level::Fail).count();
    ensure!(failed == 0, "{failed} check(s) failed");
    Ok(())
}

fn decide_as_root(config: &Config, id: &str, decision: Decision) -> anyhow::Result<()> {
    ensure!(is_root(), "only root can approve or deny here");
    become_owner_of(&config.state_dir)?;
    logging::init(Some(config))?;
    jobs::decide(config, id, decision, |_| Ok("root".into())).map_err(|error| anyhow!(error.into_message()))
}

/// Work that goes on when the request that started it has ended.
fn detached(config: &Config, name: &str, work: impl FnOnce(&Config) -> anyhow::Result<()>) -> anyhow::Result<()> {
    // The request is on record already, and a job has a log of its own, so the work goes on without this log.
    let _ = logging::init(Some(config));
    if let Err(error) = rustix::process::setsid() {
        tracing::warn!("{name} has no session of its own, and may end with the SSH connection: {error}");
    }
    work(config).with_context(|| format!("{name} broke off")).inspect_err(|error| tracing::error!("{error:#}"))
}
