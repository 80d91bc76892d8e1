//! What a job has run into in its sandbox, or with git, that its own output does not explain.

use crate::base::text::list;
use crate::protocol::error::{Hint, NO_MORE_TASKS};
use crate::protocol::names::SandboxName;
use crate::protocol::runner::{Describe, Network, Notice, Notices, SandboxRef, Spec};
use crate::protocol::worker::{JobReport, Reason, Status};
use crate::server::call::context::Context;
use crate::server::names::JobName;
use crate::server::workspaces::advice::{advice, busiest};
use crate::server::workspaces::state::Workspaces;

const MAX_NOTICES: usize = 3;
const MISSED_PROXY: &str = "A program tried to reach the network by itself, but a sandbox's only way out is the HTTP proxy \
                            in $http_proxy. Set that as the program's proxy, or use one that takes it, such as curl.";
const NO_NETWORK: &str = "A program tried to reach the network, and this sandbox has none.";
const NO_SPACE: [&str; 2] = ["No space left on device", "ENOSPC"];
const BELOW_FLOOR: &str = "The host workspace kept growing while the host's disk was nearly full, so all its jobs were ended. \
                           Its files are kept. Delete files or sandboxes, or ask the owner to free space.";
const NO_PREALLOCATION: &str =
    "Space cannot be reserved here, only written. Use truncate for a sparse file, or write it.";
const CROSS_DEVICE: [&str; 2] = ["ross-device link", "EXDEV"];
const OLD_DIRECTORY: &str = "A directory from an image, a snapshot or a fork cannot be renamed in one step. mv copies it \
                             instead, and after that it can be. For git mv, use mv and git add.";

const OTHER_USER: [&str; 5] = ["setresuid(", "cannot set groups", "setgid(", "setuid(", "sudo: "];
const ONE_USER: &str = "In an image you are root already, and there is no other user. Leave out sudo and su, and set a \
                        server to run as root.";
const NEEDS_ROOT: [&str; 4] = ["Read-only file system", "sudo: ", "are you root?", "superuser privilege"];
const NOT_ROOT: &str = "In a pod you are not root, and can write only in /workspace, ~ and /tmp. Install into those, or \
                        make a sandbox from an image that has the program.";
const LOW_PORT: &str = "A server in a sandbox needs a port from 1024 up, even as root.";

/// The job's own result is worth more than these, so it is not failed for them.
pub async fn notes(context: &Context<Workspaces>, job: &JobName, report: &JobReport) -> Vec<String> {
    let sandbox = job.workspace.sandbox();
    let notices = match sandbox {
        Some(name) => notices(context, name, report).await,
        None => Vec::new(),
    };
    // A shell goes on after a fork has failed, so its job need not have.
    let is_crowded = has_printed(report, &[NO_MORE_TASKS, "Cannot fork", "can't start new thread", "spawn EAGAIN"]);
    let crowding = if is_crowded { busiest(context.runner(), &context.caller).await } else { None };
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
    if let Some(spec) = &spec {
        let mut hints: Vec<Hint> = notices.iter().filter_map(|notice| notice.hint).collect();
        if report.missed_proxy && notices.is_empty() {
            let has_network = spec.network != Network::None;
            notes.push(if has_network { MISSED_PROXY } else { NO_NETWORK }.into());
            if !has_network && context.feature.setup.sandboxes.network != Network::None {
                hints.push(Hint::MoreNetwork);
            }
        }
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
        notes.extend(explain_output(report, spec));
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

/// The notes for a job that has not failed. Many programs try to check for updates, and work well when the proxy
/// refuses that.
fn without_advice(notices: Vec<Notice>) -> Vec<String> {
    let mut notes = Vec::new();
    let mut refused = Vec::new();
    for notice in notices {
        match notice.refused {
            Some((host, port)) => refused.push(format!("{host}:{port}")),
            None => notes.push(notice.text),
        }
    }
    if !refused.is_empty() {
        notes.push(format!("The proxy did not let {} through.", list(refused)));
    }
    notes
}

/// Explains the error messages that come from how a sandbox differs from an ordinary machine.
fn explain_output(report: &JobReport, spec: &Spec) -> Vec<String> {
    let printed = |words: &[&str]| has_printed(report, words);
    let cases = [
        (spec.image.is_some() && printed(&OTHER_USER), ONE_USER),
        (spec.image.is_some() && printed(&["bind", "listen"]) && printed(&["ermission denied"]), LOW_PORT),
        (spec.pod.is_some() && printed(&NEEDS_ROOT), NOT_ROOT),
        (printed(&CROSS_DEVICE), OLD_DIRECTORY),
    ];
    cases.into_iter().filter(|(applies, _)| *applies).map(|(_, note)| note.into()).collect()
}

/// Whether the output has any of these.
fn has_printed(report: &JobReport, words: &[&str]) -> bool {
    words.iter().any(|word| report.stderr.contains(word) || report.stdout.contains(word))
}

async fn notices(context: &Context<Workspaces>, sandbox: &SandboxName, report: &JobReport) -> Vec<Notice> {
    let from_ms = report.started_ms;
    let to_ms =
        if report.ending.status == Status::Running { i64::MAX } else { from_ms.saturating_add(report.elapsed_ms) };
    let notices = context.ask_runner(&Notices { sandbox: SandboxRef::Name(sandbox.clone()), from_ms, to_ms }).await;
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
