//! What a job has run into in its sandbox, or with git, that its own output does not explain.

use super::context::Context;
use super::reply::advice;
use crate::base::text::list;
use crate::protocol::error::Hint;
use crate::protocol::names::SandboxName;
use crate::protocol::runner::{Describe, Network, Notice, Notices, SandboxRef, Spec};
use crate::protocol::worker::{JobReport, Reason, Status};
use crate::server::git_service;
use crate::server::workspace::JobName;

const MAX_NOTICES: usize = 3;
const MISSED_PROXY: &str = "A program tried to reach the network by itself, but a sandbox's only way out is the HTTP proxy \
                            in $http_proxy. Set that as the program's proxy, or use one that takes it, such as curl.";
const NO_SPACE: [&str; 2] = ["No space left on device", "ENOSPC"];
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
pub async fn notes(context: &Context, job: &JobName, report: &JobReport) -> Vec<String> {
    let sandbox = job.workspace.sandbox();
    let notices = match sandbox {
        Some(name) => notices(context, name, report).await,
        None => Vec::new(),
    };
    // Programs check for updates and report home, and do without.
    if !report.ending.is_failure() {
        let refused: Vec<_> = notices.iter().filter_map(|notice| notice.refused.as_ref()).collect();
        let hosts = list(refused.iter().map(|(host, port)| format!("{host}:{port}")));
        let fact = (!refused.is_empty()).then(|| format!("The proxy did not let {hosts} through."));
        return notices
            .iter()
            .filter(|notice| notice.refused.is_none())
            .map(|notice| notice.text.clone())
            .chain(fact)
            .collect();
    }

    let info = match sandbox {
        Some(name) => context.ask_runner(&Describe(name.clone())).await.ok(),
        None => None,
    };
    let (spec, disk) = info.map(|info| (info.spec, info.disk)).unwrap_or_default();
    let mut notes: Vec<String> = notices.iter().map(|notice| notice.text.clone()).collect();
    let mut hints: Vec<Hint> = notices.iter().filter_map(|notice| notice.hint).collect();
    if let Some(spec) = &spec {
        if report.missed_proxy && notices.is_empty() {
            let has_none = spec.network == Network::None;
            notes.push(
                if has_none {
                    "A program tried to reach the network, and this sandbox has none."
                } else {
                    MISSED_PROXY
                }
                .into(),
            );
            hints.extend(
                (has_none && context.services.config.sandboxes.network != Network::None).then_some(Hint::MoreNetwork),
            );
        }
        let said =
            |words: &[&str]| words.iter().any(|word| report.stderr.contains(word) || report.stdout.contains(word));
        if let Some(limit) = disk.limit_mb.filter(|_| disk.is_hard && said(&NO_SPACE)) {
            notes.push(format!("The sandbox may have reached its limit of {limit} MB of disk."));
            hints.push(Hint::FreeDisk);
        }
        if spec.image.is_some() {
            notes.extend(said(&OTHER_USER).then(|| ONE_USER.into()));
            notes.extend((said(&["bind", "listen"]) && said(&["ermission denied"])).then(|| LOW_PORT.into()));
        }
        notes.extend((spec.pod.is_some() && said(&NEEDS_ROOT)).then(|| NOT_ROOT.into()));
        notes.extend(said(&CROSS_DEVICE).then(|| OLD_DIRECTORY.into()));
        hints.extend((report.ending.reason == Some(Reason::Memory)).then_some(Hint::LargerSize));
        hints.dedup();
        notes.extend(hints.into_iter().map(|hint| cure(hint, spec).into()));
    }
    let output = [&report.stderr, &report.stdout].into_iter().find(|text| git_service::has_failed_to_connect(text));
    let given = spec.as_ref().map(|spec| spec.repositories.as_slice());
    notes.extend(output.and_then(|output| git_service::advice(&context.services, &context.caller, output, given)));
    notes
}

async fn notices(context: &Context, sandbox: &SandboxName, report: &JobReport) -> Vec<Notice> {
    let from_ms = report.started_ms;
    let to_ms =
        if report.ending.status == Status::Running { i64::MAX } else { from_ms.saturating_add(report.elapsed_ms) };
    let notices = context.ask_runner(&Notices { sandbox: SandboxRef::Name(sandbox.clone()), from_ms, to_ms }).await;
    notices.into_iter().flatten().take(MAX_NOTICES).collect()
}

/// A throw-away sandbox is gone by the time that it could be updated.
fn cure(hint: Hint, spec: &Spec) -> &'static str {
    match hint {
        Hint::MoreNetwork if spec.throwaway => "Give run_code network=public, or that name in domains.",
        Hint::LargerSize | Hint::FreeDisk if spec.throwaway => "sandbox_create can make a larger sandbox to run it in.",
        hint => advice(hint),
    }
}
