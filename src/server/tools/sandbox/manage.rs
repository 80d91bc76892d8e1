//! `sandbox_list`, `sandbox_status` and `sandbox_stop`.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::base::json::with;
use crate::base::text::{clip, list};
use crate::base::time::timestamp;
use crate::protocol::error::{Error, Result};
use crate::protocol::names::SandboxName;
use crate::protocol::runner::{Describe, Disk, SandboxInfo, SandboxRef, State, Stop, Survey, Surveyed};
use crate::protocol::worker::{LatestOutput, Reason};
use crate::server::deletion;
use crate::server::oauth::scope::Scope;
use crate::server::tools::context::Context;
use crate::server::tools::paging::{Page, bad_cursor};
use crate::server::tools::reply::Reply;
use crate::server::tools::tool::{Effect, Tool, non_empty};
use crate::server::workspace::Workspace;

/// List the sandboxes: state, use and snapshots. For jobs, use read_job.
#[derive(Deserialize, JsonSchema)]
pub struct SandboxList {
    /// Only this one
    #[serde(default)]
    sandbox: String,
    /// From an earlier reply
    #[serde(default)]
    cursor: String,
}

impl Tool for SandboxList {
    const NAME: &str = "sandbox_list";
    const TITLE: &str = "List sandboxes";
    const EFFECT: Effect = Effect::Reads;
    const SCOPE: Scope = Scope::Sandbox;
    type Target = ();

    fn target(&self) -> Result<()> {
        Ok(())
    }

    async fn run(self, (): (), context: &Context) -> Result<Reply> {
        let Surveyed { sandboxes: mut all, mut not_created } = context.ask_runner(&Survey).await?;
        let only = non_empty(self.sandbox).map(|name| SandboxName::parse(&name)).transpose()?;
        match &only {
            Some(name) => all.retain(|info| info.name == *name),
            None => all.retain(|info| !info.is_throwaway() || info.running_jobs > 0),
        }
        if !self.cursor.is_empty() && SandboxName::parse(&self.cursor).is_err() {
            return Err(bad_cursor());
        }
        not_created.retain(|failed| self.cursor.is_empty() && only.as_ref().is_none_or(|name| failed.name == *name));
        // They are in the order of their names, and the cursor is the first name of a page.
        all.retain(|info| info.name.as_str() >= self.cursor.as_str());
        let Page { items: facts, mut lines } = Page::fill(all.iter().map(|info| describe(context, info)));
        let cursor = all.get(facts.len()).map(|next| &next.name);
        let rest = all.len() - facts.len();
        let note = cursor.map(|cursor| format!("{rest} more sandboxes follow. List them with cursor={cursor}."));
        lines.extend(all.first().and_then(unenforced).into_iter().chain(note.clone()));
        if all.is_empty() {
            let none = if self.cursor.is_empty() { "There are no sandboxes." } else { "No more sandboxes follow." };
            lines.push(only.map_or(none.into(), |name| format!("There is no sandbox {name}.")));
        }
        lines.extend(not_created.iter().map(|failed| format!("{}: {}", failed.name, clip(&failed.reason, 800))));
        let not_created = (!not_created.is_empty()).then_some(not_created);
        let more = json!({ "cursor": cursor, "note": note, "not_created": not_created });
        Ok(Reply::both(lines.join("\n"), with(json!({ "sandboxes": facts }), more)))
    }
}

/// Show one sandbox, with its latest job's output while it runs.
#[derive(Deserialize, JsonSchema)]
pub struct SandboxStatus {
    sandbox: String,
}

impl Tool for SandboxStatus {
    const NAME: &str = "sandbox_status";
    const TITLE: &str = "Show a sandbox";
    const EFFECT: Effect = Effect::Reads;
    const SCOPE: Scope = Scope::Sandbox;
    type Target = SandboxName;

    fn target(&self) -> Result<SandboxName> {
        required_name(&self.sandbox)
    }

    async fn run(self, name: SandboxName, context: &Context) -> Result<Reply> {
        let mut info = context.ask_runner(&Describe(name.clone())).await?;
        let mut output = String::new();
        if info.is_running() {
            match context.work(&Workspace::Sandbox(name.clone()), &LatestOutput).await {
                Ok(latest) => output = clip(&latest, 25_000),
                Err(error) => {
                    // It may have stopped just now.
                    info = context.ask_runner(&Describe(name)).await?;
                    if info.is_running() {
                        return Err(error);
                    }
                }
            }
        }
        let facts = with(describe(context, &info), json!({ "recent_output": output }));
        Ok(Reply::both(facts.to_string(), facts))
    }
}

/// End all of a sandbox's jobs (for one, use control_job). Its files stay, and the next use starts it.
#[derive(Deserialize, JsonSchema)]
pub struct SandboxStop {
    sandbox: String,
    /// Remove it and its files
    #[serde(default)]
    delete: bool,
}

impl Tool for SandboxStop {
    const NAME: &str = "sandbox_stop";
    const TITLE: &str = "Stop a sandbox";
    const EFFECT: Effect = Effect::Changes;
    const SCOPE: Scope = Scope::Sandbox;
    type Target = SandboxName;

    fn target(&self) -> Result<SandboxName> {
        required_name(&self.sandbox)
    }

    fn is_stop(&self) -> bool {
        true
    }

    async fn run(self, name: SandboxName, context: &Context) -> Result<Reply> {
        let state = if self.delete {
            let sandbox = context.ask_runner(&Describe(name.clone())).await?;
            deletion::delete(&context.services, &sandbox, Reason::Stopped, context.deadline).await?;
            "deleted"
        } else {
            context.ask_runner(&Stop { sandbox: SandboxRef::Name(name.clone()), reason: Reason::Stopped }).await?;
            "stopped"
        };
        Ok(Reply::both(format!("The sandbox {name} is {state}."), json!({ "name": name, "state": state })))
    }
}

pub fn required_name(text: &str) -> Result<SandboxName> {
    if text.is_empty() {
        return Err(Error::invalid("sandbox is empty. Name one from sandbox_list."));
    }
    SandboxName::parse(text)
}

pub fn describe(context: &Context, info: &SandboxInfo) -> Value {
    let spec = info.spec.as_ref().map(|spec| {
        let domains = (!spec.domains.is_empty()).then_some(&spec.domains);
        let repositories = (!spec.repositories.is_empty()).then_some(&spec.repositories);
        json!({
            "size": spec.size,
            "network": spec.network,
            "domains": domains,
            "auto_stop_minutes": spec.idle_seconds / 60,
            "template": spec.template,
            "pod": spec.pod.as_ref().map(|_| true),
            "image": spec.image_name(),
            "digest": spec.image.as_ref().map(|image| &image.digest),
            "repositories": repositories,
        })
    });
    let state = match &info.state {
        State::Stopped => Value::Null,
        State::Starting { progress } => json!({ "progress": progress }),
        State::Running { uptime_seconds, usage } => {
            json!({ "uptime_seconds": uptime_seconds, "memory_bytes": usage.memory_bytes, "cpu_seconds": usage.cpu_seconds })
        }
        State::Broken { problem } => json!({ "problem": problem }),
    };
    let unenforced = (!info.unenforced.is_empty()).then_some(&info.unenforced);
    let Disk { bytes, limit_mb, is_hard, is_below_floor } = info.disk;
    let kind = limit_mb.map(|_| if is_hard { "hard" } else { "soft" });
    let snapshots =
        info.snapshots.iter().map(|saved| json!({ "name": saved.name, "created": timestamp(saved.created) }));
    let snapshots = Some(snapshots.collect::<Vec<_>>()).filter(|all| !all.is_empty());
    let parts = [
        spec.unwrap_or_default(),
        state,
        json!({ "disk_bytes": bytes, "disk_mb": limit_mb, "disk_limit": kind, "snapshots": snapshots }),
        json!({ "deletes_at": deletion::deletes_at(&context.services, info).map(timestamp) }),
        json!({ "host_disk_full": is_below_floor.then_some(true) }),
        json!({ "running_jobs": info.running_jobs, "unenforced_limits": unenforced }),
    ];
    parts.into_iter().fold(json!({ "name": info.name, "state": info.state.name() }), with)
}

/// A sentence that names the limits which do not hold for this sandbox, if there are any.
pub fn unenforced(info: &SandboxInfo) -> Option<String> {
    let place = if info.is_pod() { "The cluster" } else { "This host" };
    (!info.unenforced.is_empty()).then(|| format!("{place} cannot enforce the limits on {}.", list(&info.unenforced)))
}
