//! Tells a model what to do about an error of a workspace.

use std::time::Duration;

use async_trait::async_trait;

use super::state::Workspaces;
use crate::protocol::error::{Error, Hint};
use crate::protocol::rights::Rights;
use crate::protocol::runner::{Busiest, Tasks};
use crate::server::call::dispatcher::Adviser;
use crate::server::call::tool::Entry;
use crate::server::limits::deadline::Deadline;
use crate::server::oauth::grant::Caller;
use crate::server::oauth::scope::Scope;

/// A workspace with fewer processes and threads than this is not the cause.
const MANY: u64 = 20;

#[async_trait]
impl Adviser for Workspaces {
    async fn explain(&self, caller: &Caller, mut error: Error) -> Error {
        if error.hint == Some(Hint::FewerTasks)
            && let Some(sentence) = busiest(self, caller).await
        {
            error = error.suffix(&sentence);
        }
        with_advice(error)
    }

    /// A call that leaves out `sandbox` more likely forgot it than wants the host, and a model can fix that itself.
    fn without_scope(&self, caller: &Caller, tool: &Entry, missing: Scope) -> Option<Error> {
        let names = ["sandbox", "from_sandbox", "to_sandbox"].into_iter().filter(|name| tool.has_param(name));
        let arguments: Vec<String> = names.map(|name| format!("`{name}`")).collect();
        // A job's name says where it is.
        let can_name_a_sandbox =
            caller.scopes.allows(Scope::Sandbox) && !arguments.is_empty() && !tool.has_param("job");
        (missing == Scope::Host && can_name_a_sandbox && caller.scopes.allows(tool.scope)).then(|| {
            Error::invalid(format!(
                "This token can work only in sandboxes, as it lacks the scope `host`. Name one in {}. \
                 sandbox_list shows those that exist, and sandbox_create makes one.",
                arguments.join(" and ")
            ))
        })
    }
}

/// Ends the error's message with what its hint stands for.
pub fn with_advice(mut error: Error) -> Error {
    match error.hint.take() {
        Some(hint) => error.suffix(advice(hint)),
        None => error,
    }
}

pub fn advice(hint: Hint) -> &'static str {
    match hint {
        Hint::RunCommand => "Use run_command.",
        Hint::ReadFile => "Use read_file.",
        Hint::WriteFile => "To replace the whole file, use write_file.",
        Hint::ListDirectory => "list_directory shows what is there.",
        Hint::ListJobs => "Call read_job without a job to list them.",
        Hint::StopJob => "Stop a job with control_job.",
        Hint::FewerTasks => "read_job lists the jobs, and control_job stops one.",
        Hint::JustStarted => "If not, send it again in a second.",
        Hint::CreateSandbox => "Make a new one with sandbox_create.",
        Hint::DeleteSandbox => "To remove a sandbox and its files, call sandbox_stop with delete=true.",
        Hint::MoreNetwork => "sandbox_update can give it network=public, or network=domains with that name in domains.",
        Hint::AddPeer => "sandbox_update can add it to peers.",
        Hint::LargerSize => "sandbox_update can give the sandbox a larger size.",
        Hint::FreeDisk => {
            "Its files are kept. Delete files or snapshots, which it still can, or give it a larger size with sandbox_update."
        }
        Hint::DeleteSnapshot => "To remove a snapshot, call sandbox_snapshot with delete=true.",
    }
}

/// What to say of a sandbox that has come to need more rights.
pub fn restriction(before: Rights, after: Rights) -> Option<String> {
    (before != after).then(|| {
        let scopes = after.names().join(" and ");
        format!(
            "From now on, only a token with {scopes} sees the sandbox. Files that other tokens have left there stay."
        )
    })
}

/// A sentence that names the workspace with the most processes and threads. All draw on one limit of the host's, so that
/// one is at fault when a process cannot be started.
pub async fn busiest(workspaces: &Workspaces, caller: &Caller) -> Option<String> {
    let runner = workspaces.runner.on_behalf(caller.scopes);
    let busiest = runner.ask(&Busiest, Deadline::after(Duration::from_secs(3))).await.ok()?;
    let Tasks { sandbox, used } = busiest.filter(|tasks| tasks.used.count >= MANY)?;
    let workspace = match sandbox {
        Some(name) => format!("The sandbox {name}"),
        None if workspaces.setup.admits_to_host(caller.scopes.rights()) => "The host workspace".into(),
        None => "The host workspace, which this token cannot use,".into(),
    };
    let limit = used.limit.map(|limit| format!(", and may have {limit}")).unwrap_or_default();
    Some(format!("{workspace} has the most processes and threads on this host: it has {}{limit}.", used.count))
}
