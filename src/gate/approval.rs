//! What the owner is shown of a job that waits for approval.

use std::io::Write;
use std::path::Path;
use std::time::Duration;

use super::config::{Config, DEFAULT_FILE};
use super::error::{Error, refuse};
use super::git::{self, Budget, Repository};
use super::job::Job;
use super::jobs;
use super::ledger::Ledger;
use super::passkey::Approver;
use crate::base::encoding::base64url;
use crate::base::time::timestamp;
use crate::protocol::gate::request::Decision;
use crate::protocol::gate::{Approval, Diff, Passkey, Status};

const PAGE_LIMIT: Duration = Duration::from_secs(20);
const TERMINAL_LIMIT: Duration = Duration::from_secs(300);

pub fn passkeys(config: &Config) -> Vec<Passkey> {
    let public = |Approver { origin, credential, label, .. }: &Approver| Passkey {
        origin: origin.clone(),
        credential: base64url(credential),
        label: label.clone(),
    };
    config.approvers.iter().map(public).collect()
}

pub fn challenges(config: &Config, job: &Job) -> Approval {
    Approval {
        approve: job.challenge(Decision::Approve),
        deny: job.challenge(Decision::Deny),
        passkeys: passkeys(config),
        command: command_line(config),
    }
}

pub fn diff(config: &Config, id: &str) -> Result<Diff, Error> {
    let jobs::FoundJob { target, locked, job } = jobs::find_pending(config, id)?;
    let ledger = locked.unlock();
    match diff_of(config, target, &ledger, &job, false) {
        Some(diff) => Ok(diff?),
        None => refuse(format!("Job {id} deploys no commit, so it has no diff.")),
    }
}

/// A line for each job that waits, and below it, indented, what it would change.
pub fn list_pending(config: &Config, in_full: bool, out: &mut impl Write) -> anyhow::Result<()> {
    for target in config.targets() {
        let ledger = Ledger::read(config, target)?;
        for job in ledger.waiting.iter().filter(|job| job.status == Status::PendingApproval) {
            let facts = [
                ("ref", &job.name),
                ("revision", &job.revision),
                ("live", &ledger.live),
                ("expires", &job.expires.map(timestamp)),
                ("subject", &job.subject),
            ];
            write!(out, "{} {}", job.id, job.action)?;
            let facts = facts.into_iter().filter_map(|(name, value)| Some((name, value.as_ref()?)));
            for (name, value) in facts.chain(job.params.iter().map(|(name, value)| (name.as_str(), value))) {
                write!(out, " {name}={value:?}")?;
            }
            writeln!(out)?;
            let lines = match diff_of(config, target, &ledger, job, in_full) {
                Some(Ok(diff)) => diff_lines(&diff, &job.notes, in_full),
                Some(Err(error)) => vec![format!("WARNING: The change cannot be shown: {error:#}")],
                None => Vec::new(),
            };
            for line in lines {
                writeln!(out, "  {line}")?;
            }
        }
    }
    Ok(())
}

/// `None` if the job deploys no commit.
fn diff_of(config: &Config, target: &str, ledger: &Ledger, job: &Job, in_full: bool) -> Option<anyhow::Result<Diff>> {
    let (limit, budget) = if in_full { (TERMINAL_LIMIT, Budget::FULL) } else { (PAGE_LIMIT, Budget::PAGE) };
    let repository = Repository::open(config, target, limit).ok()?;
    let mut diff = git::diff(&repository, ledger, job.revision.as_ref()?, &budget);
    if let (Ok(diff), Some(running)) = (&mut diff, ledger.running()) {
        diff.warnings.insert(0, format!("{} is running, and may change what is live.", running.id));
    }
    Some(diff)
}

/// The warnings come last, where a terminal leaves them in sight.
fn diff_lines(diff: &Diff, notes: &[String], in_full: bool) -> Vec<String> {
    let mut lines = Vec::new();
    for (word, commits) in [("commit", &diff.commits), ("DROPS", &diff.dropped)] {
        lines.extend(
            commits.iter().map(|commit| format!("{word} {:.12} {} ({})", commit.id, commit.subject, commit.author)),
        );
    }
    for file in &diff.files {
        lines.push(format!("{}: {}", file.file.status, file.file.path));
        lines.extend(file.warnings.iter().map(|warning| format!("WARNING: {warning}")));
        lines.extend(file.patch.lines().map(|line| format!("  {line}")));
    }
    lines.extend(diff.warnings.iter().chain(notes).map(|warning| format!("WARNING: {warning}")));
    if !in_full && !diff.warnings.is_empty() {
        lines.push("If anything is left out for its size, `pending --full` shows it.".into());
    }
    lines
}

/// The shell command with which root on production runs this gate.
fn command_line(config: &Config) -> String {
    let quoted = |path: &Path| shlex::try_quote(&path.to_string_lossy()).map(String::from).unwrap_or_default();
    // NixOS has a wrapper on the PATH.
    let program = std::env::current_exe().ok().filter(|path| !path.starts_with("/nix/store"));
    let program = program.map_or("mcp-sandbox-gate".into(), |path| quoted(&path));
    match (config.file.canonicalize(), Path::new(DEFAULT_FILE).canonicalize()) {
        (Ok(file), Ok(default)) if file == default => program,
        _ => format!("{program} --config {}", quoted(&config.file)),
    }
}
