//! What a job has run into in its workspace, or with git, that its own output does not explain.

use crate::base::text::list;
use crate::protocol::error::{Hint, NO_MORE_TASKS};
use crate::protocol::runner::{Describe, Notice, Notices, Spec};
use crate::protocol::worker::{JobReport, Reason, Status};
use crate::server::call::context::Context;
use crate::server::names::JobName;
use crate::server::workspaces::advice::{advice, busiest};
use crate::server::workspaces::settings::AgentNetwork;
use crate::server::workspaces::state::Workspaces;

const MAX_NOTICES: usize = 3;
const NO_SERVER: [&str; 4] = ["onnection refused", "ECONNREFUSED", "open display", "onnect to server"];
const OWN_SOCKETS: &str = "The host workspace has its own localhost and abstract sockets. For a service on the machine's, the \
                           owner can list localhost:PORT in sandboxes.private_hosts, or set agent.network = \"host\".";
const NO_SPACE: [&str; 2] = ["No space left on device", "ENOSPC"];
const BELOW_FLOOR: &str = "The host workspace kept growing while the host's disk was nearly full, so all its jobs were ended. \
                           Its files are kept. Delete files or sandboxes, or ask the owner to free space.";
const NO_PREALLOCATION: &str =
    "Space cannot be reserved here, only written. Use truncate for a sparse file, or write it.";
const CROSS_DEVICE: [&str; 2] = ["ross-device link", "EXDEV"];
const OLD_DIRECTORY: &str = "A directory from an image, a snapshot or a fork cannot be renamed in one step. mv copies it \
                             instead, and after that it can be. For git mv, use mv and git add.";

const OTHER_USER: [&str; 6] = ["setresuid(", "cannot set groups", "can't set groups", "setgid(", "setuid(", "sudo: "];
const ONE_USER: &str = "You are root already, and on this host an image has no other user. Leave out sudo and su, and set a \
                        server to run as root. `mcp-sandbox doctor` tells the owner how to change that.";
const NO_SUDO: &str = "You start as root, so leave out sudo. su changes to another user, who cannot become root again.";
const NEEDS_ROOT: [&str; 4] = ["Read-only file system", "sudo: ", "are you root?", "superuser privilege"];
const NOT_ROOT: &str = "In a pod you are not root, and can write only in /workspace, ~ and /tmp. Install into those, or \
                        make a sandbox from an image that has the program.";

/// The job's own result is worth more than these, so it is not failed for them.
pub async fn notes(context: &Context<Workspaces>, job: &JobName, report: &JobReport) -> Vec<String> {
    let sandbox = job.workspace.sandbox();
    // The host workspace has no limits of its own to run into.
    let may_have_notices = sandbox.is_some() || report.has_used_network || report.has_lost_packets;
    let notices = if may_have_notices { notices(context, job, report).await } else { Vec::new() };
    // A shell goes on after a fork has failed, so its job need not have.
    let is_crowded = has_printed(report, &[NO_MORE_TASKS, "Cannot fork", "can't start new thread", "spawn EAGAIN"]);
    let crowding = if is_crowded { busiest(&context.feature, &context.caller).await } else { None };
    if !report.ending.is_failure() {
        return without_advice(notices).into_iter().chain(crowding).collect();
    }

    let info = match sandbox {
        Some(name) => context.ask_runner(&Describe(name.clone())).await.ok(),
        None => None,
    };
    let (spec, disk) = info.map(|info| (info.spec, info.disk)).unwrap_or_default();
    let mut notes: Vec<String> = notices.iter().map(|notice| notice.text.clone()).collect();
    // Without cgroups, nothing counts the refusals, and the job's processes have gone by now.
    let is_unexplained = is_crowded && crowding.is_none() && notices.is_empty();
    notes.extend(crowding);
    if sandbox.is_none() && report.ending.reason == Some(Reason::Disk) {
        notes.push(BELOW_FLOOR.into());
    }
    let is_contained = context.feature.setup.settings.agent.network != Some(AgentNetwork::Host)
        && !context.feature.setup.settings.no_isolation;
    if sandbox.is_none() && is_contained && notices.is_empty() && has_printed(report, &NO_SERVER) {
        notes.push(OWN_SOCKETS.into());
    }
    if let Some(spec) = &spec {
        let mut hints: Vec<Hint> = notices.iter().filter_map(|notice| notice.hint).collect();
        if let Some(limit) = disk.limit_mb
            && disk.is_hard
            && has_printed(report, &NO_SPACE)
        {
            notes.push(format!("The sandbox may have reached its limit of {limit} MB of disk."));
            hints.push(Hint::FreeDisk);
        }
        if is_unexplained {
            let tasks = spec.limits.tasks;
            notes.push(format!("The sandbox may have reached its limit of {tasks} processes and threads."));
            hints.push(Hint::LargerSize);
        }
        notes.extend(explain_output(context, report, spec).await);
        if report.ending.reason == Some(Reason::Memory) {
            hints.push(Hint::LargerSize);
        }
        hints.dedup();
        notes.extend(hints.into_iter().map(|hint| advice_for(hint, spec).into()));
    }
    if has_printed(report, &["fallocate"]) && has_printed(report, &["not supported"]) {
        notes.push(NO_PREALLOCATION.into());
    }
    if let Some(git) = context.feature.git.get() {
        let given = spec.as_ref().map(|spec| spec.repositories.as_slice());
        notes.extend(
            [&report.stderr, &report.stdout].into_iter().find_map(|output| git.advice(&context.caller, output, given)),
        );
    }
    notes
}

/// The notes for a job that has not failed. Many programs try to check for updates, and work well when that is
/// refused, and a script may wait for a port of its own.
fn without_advice(notices: Vec<Notice>) -> Vec<String> {
    let mut notes = Vec::new();
    let mut refused = Vec::new();
    for notice in notices {
        match notice.refused {
            Some(target) if target.is_local() => {}
            Some(target) => refused.push(target.to_string()),
            None => notes.push(notice.text),
        }
    }
    if !refused.is_empty() {
        notes.push(format!("It could not reach {}.", list(refused)));
    }
    notes
}

/// Explains the error messages that come from how a sandbox differs from an ordinary machine.
async fn explain_output(context: &Context<Workspaces>, report: &JobReport, spec: &Spec) -> Vec<String> {
    let printed = |words: &[&str]| has_printed(report, words);
    let wants_other_user = spec.image.is_some() && printed(&OTHER_USER);
    let has_one_user = wants_other_user && context.runner().has_one_user().await;
    let cases = [
        (has_one_user, ONE_USER),
        (wants_other_user && !has_one_user && printed(&["sudo: "]), NO_SUDO),
        (spec.pod.is_some() && printed(&NEEDS_ROOT), NOT_ROOT),
        (printed(&CROSS_DEVICE), OLD_DIRECTORY),
    ];
    cases.into_iter().filter(|(applies, _)| *applies).map(|(_, note)| note.into()).collect()
}

/// Whether the output has any of these.
fn has_printed(report: &JobReport, words: &[&str]) -> bool {
    words.iter().any(|word| report.stderr.contains(word) || report.stdout.contains(word))
}

async fn notices(context: &Context<Workspaces>, job: &JobName, report: &JobReport) -> Vec<Notice> {
    let from_ms = report.started_ms;
    let to_ms =
        if report.ending.status == Status::Running { i64::MAX } else { from_ms.saturating_add(report.elapsed_ms) };
    let has_lost_packets = report.has_lost_packets;
    let notices =
        context.ask_runner(&Notices { workspace: (&job.workspace).into(), from_ms, to_ms, has_lost_packets }).await;
    notices.into_iter().flatten().take(MAX_NOTICES).collect()
}

/// A throw-away sandbox is gone by the time that it could be updated.
fn advice_for(hint: Hint, spec: &Spec) -> &'static str {
    match hint {
        Hint::MoreNetwork if spec.throwaway => "Give run_code network=public, or that name in domains.",
        Hint::LargerSize | Hint::FreeDisk if spec.throwaway => "sandbox_create can make a larger sandbox to run it in.",
        hint => advice(hint),
    }
}
