//! `sandbox_list`, `sandbox_status` and `sandbox_stop`.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;

use crate::base::json::with;
use crate::base::text::clip;
use crate::protocol::error::{Error, Result};
use crate::protocol::names::SandboxName;
use crate::protocol::runner::{Describe, SandboxRef, Stop, Survey, Surveyed};
use crate::protocol::worker::{LatestOutput, Reason};
use crate::server::audit::activity::Category;
use crate::server::call::context::Context;
use crate::server::call::description::Description;
use crate::server::call::paging::{Page, bad_cursor};
use crate::server::call::reply::Reply;
use crate::server::call::tool::{Effect, Tool, non_empty};
use crate::server::names::Workspace;
use crate::server::oauth::scope::Scope;
use crate::server::sandboxes::deletion;
use crate::server::sandboxes::described::{Described, Listing, unenforced};
use crate::server::sandboxes::state::Sandboxes;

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
    type Feature = Sandboxes;
    type Target = ();

    fn target(&self) -> Result<()> {
        Ok(())
    }

    fn describe(&self) -> Description {
        Description::new(Category::Read, "Looked", "look", "at the sandboxes").sandbox(&self.sandbox)
    }

    async fn run(self, (): (), context: &Context<Sandboxes>) -> Result<Reply> {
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
        let Page { items: sandboxes, mut lines } =
            Page::fill(all.iter().map(|info| Described::of(&context.feature, info)));
        let cursor = all.get(sandboxes.len()).map(|next| &next.name);
        let rest = all.len() - sandboxes.len();
        let note = cursor.map(|cursor| format!("{rest} more sandboxes follow. List them with cursor={cursor}."));
        lines.extend(all.first().and_then(unenforced).into_iter().chain(note.clone()));
        if all.is_empty() {
            let none = if self.cursor.is_empty() { "There are no sandboxes." } else { "No more sandboxes follow." };
            lines.push(only.map_or(none.into(), |name| format!("There is no sandbox {name}.")));
        }
        lines.extend(not_created.iter().map(|failed| format!("{}: {}", failed.name, clip(&failed.reason, 800))));
        Ok(Reply::both(lines.join("\n"), json!(Listing { sandboxes, cursor: cursor.cloned(), note, not_created })))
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
    type Feature = Sandboxes;
    type Target = SandboxName;

    fn target(&self) -> Result<SandboxName> {
        required_name(&self.sandbox)
    }

    fn describe(&self) -> Description {
        Description::new(Category::Read, "Looked", "look", "at the sandboxes")
    }

    async fn run(self, name: SandboxName, context: &Context<Sandboxes>) -> Result<Reply> {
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
        let facts = with(json!(Described::of(&context.feature, &info)), json!({ "recent_output": output }));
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
    type Feature = Sandboxes;
    type Target = SandboxName;

    fn target(&self) -> Result<SandboxName> {
        required_name(&self.sandbox)
    }

    fn is_stop(&self) -> bool {
        true
    }

    fn describe(&self) -> Description {
        if self.delete {
            Description::new(Category::Other, "Deleted", "delete", "a sandbox")
        } else {
            Description::new(Category::Other, "Stopped", "stop", "a sandbox")
        }
    }

    async fn run(self, name: SandboxName, context: &Context<Sandboxes>) -> Result<Reply> {
        let state = if self.delete {
            let sandbox = context.ask_runner(&Describe(name.clone())).await?;
            deletion::delete(&context.feature, &sandbox, Reason::Stopped, context.deadline).await?;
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
