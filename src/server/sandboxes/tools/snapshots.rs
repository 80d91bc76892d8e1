//! `sandbox_snapshot` and `sandbox_restore`.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;

use super::manage::required_name;
use crate::base::json::with;
use crate::base::text::list;
use crate::protocol::error::{Kind, Result};
use crate::protocol::names::{SandboxName, SnapshotName};
use crate::protocol::runner::{Changed, SandboxRef, Snapshot, SnapshotAction};
use crate::server::audit::activity::Category;
use crate::server::call::context::Context;
use crate::server::call::description::Description;
use crate::server::call::reply::Reply;
use crate::server::call::tool::{Effect, Tool};
use crate::server::names::Workspace;
use crate::server::oauth::scope::Scope;
use crate::server::sandboxes::described::{Consequences, Described};
use crate::server::sandboxes::state::Sandboxes;

const MAX_NAMED: usize = 20;

/// Save a sandbox's files for sandbox_restore or a fork, ending its jobs. Or delete a snapshot.
#[derive(Deserialize, JsonSchema)]
pub struct SandboxSnapshot {
    sandbox: String,
    name: String,
    #[serde(default)]
    delete: bool,
}

impl Tool for SandboxSnapshot {
    const NAME: &str = "sandbox_snapshot";
    const TITLE: &str = "Save a snapshot";
    const EFFECT: Effect = Effect::Changes;
    const SCOPE: Scope = Scope::Sandbox;
    type Feature = Sandboxes;
    type Target = SandboxName;

    fn target(&self) -> Result<SandboxName> {
        required_name(&self.sandbox)
    }

    fn describe(&self) -> Description {
        let description = if self.delete {
            Description::new(Category::Other, "Deleted", "delete", "a snapshot")
        } else {
            Description::new(Category::Other, "Saved", "save", "a snapshot")
        };
        description.subject(&self.name)
    }

    async fn run(self, sandbox: SandboxName, context: &Context<Sandboxes>) -> Result<Reply> {
        act(context, sandbox, self.name, if self.delete { SnapshotAction::Delete } else { SnapshotAction::Save }).await
    }
}

/// Put a sandbox's files back as in a snapshot. Its jobs end.
#[derive(Deserialize, JsonSchema)]
pub struct SandboxRestore {
    sandbox: String,
    name: String,
}

impl Tool for SandboxRestore {
    const NAME: &str = "sandbox_restore";
    const TITLE: &str = "Restore a snapshot";
    const EFFECT: Effect = Effect::Changes;
    const SCOPE: Scope = Scope::Sandbox;
    type Feature = Sandboxes;
    type Target = SandboxName;

    fn target(&self) -> Result<SandboxName> {
        required_name(&self.sandbox)
    }

    fn describe(&self) -> Description {
        Description::new(Category::Other, "Restored", "restore", "a snapshot").subject(&self.name)
    }

    async fn run(self, sandbox: SandboxName, context: &Context<Sandboxes>) -> Result<Reply> {
        act(context, sandbox, self.name, SnapshotAction::Restore).await
    }
}

async fn act(
    context: &Context<Sandboxes>,
    sandbox: SandboxName,
    name: String,
    action: SnapshotAction,
) -> Result<Reply> {
    let name = SnapshotName::try_from(name)?;
    let request = Snapshot { sandbox: SandboxRef::Name(sandbox.clone()), name: name.clone(), action };
    // A copy can outlast the call, which must still say where to look.
    let within = context.deadline.within(context.deadline.remaining().mul_f32(0.95));
    let changed = context.runner().ask(&request, within).await.map_err(|error| match error.kind {
        Kind::OutcomeUnknown => error.suffix("It may still be at work. sandbox_list shows the snapshots."),
        _ => error,
    })?;
    let summary = match action {
        SnapshotAction::Save => format!(
            "Saved the snapshot {name} of {sandbox}. It holds files, not processes. \
             sandbox_restore goes back to it, and sandbox_create forks it with from={sandbox}@{name}."
        ),
        SnapshotAction::Restore => format!(
            "The sandbox {sandbox} has the files of the snapshot {name} again. That holds no processes, so start any again."
        ),
        SnapshotAction::Delete => format!("Deleted the snapshot {name} of {sandbox}. Its forks keep their files."),
    };
    let (facts, notes) = consequences(&sandbox, &changed);
    let note = [vec![summary], notes].concat().join(" ");
    let more = with(json!({ "snapshot": name, "note": note }), json!(facts));
    Ok(Reply::both(note, with(json!(Described::of(&context.feature, &changed.info)), more)))
}

/// The jobs of `stopped` that a change has ended, and whether it was a copy: as facts, and in words.
pub fn consequences(stopped: &SandboxName, changed: &Changed) -> (Consequences, Vec<String>) {
    let workspace = Workspace::Sandbox(stopped.clone());
    let ended: Vec<_> = changed.ended.iter().map(|(job, command)| (workspace.job(*job).to_string(), command)).collect();
    let mut notes = Vec::new();
    if !ended.is_empty() {
        let named = list(ended.iter().take(MAX_NAMED).map(|(job, command)| format!("{job} ({command})")));
        let more =
            if ended.len() > MAX_NAMED { format!(", and {} more", ended.len() - MAX_NAMED) } else { String::new() };
        notes.push(format!("{stopped} was stopped for that, which ended these jobs: {named}{more}."));
    }
    if changed.was_copied {
        let lack =
            if changed.info.is_pod() { "The cluster's storage does not clone" } else { "This host has no overlays" };
        notes.push(format!("{lack}, so the files were copied, which takes time and disk."));
    }
    let jobs: Vec<String> = ended.into_iter().map(|(job, _)| job).collect();
    (Consequences { ended_jobs: jobs, copied: changed.was_copied }, notes)
}
