//! How a tool describes a call of it, for the owner's activity page.

use std::fmt::Display;

use serde_json::{Map, Value};

use super::target::Target;
use crate::base::json::unquoted;
use crate::base::text::{list, one_line, visible_lines};
use crate::protocol::names::SandboxName;
use crate::server::audit::activity::{Activity, Category};
use crate::server::names::Workspace;

/// A tool makes this from the arguments that the trail has kept. There, a long text is cut, and one of which only the
/// size is kept reads "N bytes".
pub struct Description {
    activity: Activity,
    /// The title of a call that was refused, or has failed.
    tried: Option<String>,
    /// If this is set, the subject lists all arguments but these.
    unlisted: Option<&'static [&'static str]>,
}

impl Description {
    /// The title is "Wrote a file" or "Tried to write a file", from `did` "Wrote", `to_do` "write" and `what` "a file".
    pub fn new(category: Category, did: &str, to_do: &str, what: impl Display) -> Self {
        let mut description = Self::titled(category, format!("{did} {what}"));
        description.tried = Some(format!("Tried to {to_do} {what}"));
        if category == Category::Command {
            description.activity.running_title = Some(format!("Runs {what}"));
        }
        description
    }

    /// The title is the same however the call went.
    pub fn titled(category: Category, title: String) -> Self {
        Self { activity: Activity::new(category, title, ""), tried: None, unlisted: None }
    }

    /// What the call was about, such as a command or a path.
    pub fn subject(mut self, subject: impl AsRef<str>) -> Self {
        self.activity.subject = visible_lines(subject.as_ref());
        self
    }

    /// Makes the subject a list of the arguments, without those that the entry shows elsewhere.
    pub fn listing_arguments_except(self, unlisted: &'static [&'static str]) -> Self {
        Self { unlisted: Some(unlisted), ..self }
    }

    /// Something else that affects what a command does. An empty value is left out.
    pub fn input(mut self, label: &str, value: &str) -> Self {
        if !value.is_empty() {
            let separator = if self.activity.inputs.is_empty() { "" } else { " · " };
            self.activity.inputs += &format!("{separator}{}", one_line(&format!("{label}: {value}"), 300));
        }
        self
    }

    /// A sandbox that the call concerns, beside its target. What is no sandbox's name is left out.
    pub fn sandbox(mut self, name: &str) -> Self {
        self.activity.workspaces.extend(SandboxName::parse(name).map(Workspace::Sandbox));
        self
    }

    /// The job that the call is about, and that an earlier call has started.
    pub fn earlier_job(mut self, job: Option<String>) -> Self {
        self.activity.job = job;
        self
    }

    pub fn on_gateway(mut self, gateway: &str) -> Self {
        self.activity.gateway = Some(gateway.into());
        self
    }

    /// Puts the workspaces and the job of the call's target first.
    pub(super) fn with_target(mut self, target: &impl Target) -> Self {
        self.activity.workspaces.splice(..0, target.workspaces());
        self.activity.workspaces.dedup();
        self.earlier_job(target.job().map(ToString::to_string))
    }

    pub(super) fn into_activity(self, arguments: &Map<String, Value>, was_done: bool) -> Activity {
        let Self { mut activity, tried, unlisted } = self;
        if let Some(tried) = tried.filter(|_| !was_done) {
            activity.title = one_line(&tried, 300);
            activity.running_title = None;
        }
        if let Some(unlisted) = unlisted {
            let listed = arguments.iter().filter(|(name, _)| !unlisted.contains(&name.as_str()));
            let settings: Vec<String> =
                listed.filter_map(|(name, value)| Some(format!("{name}: {}", shown(value)?))).collect();
            activity.subject = visible_lines(&settings.join(" · "));
        }
        activity
    }
}

/// An argument as text, unless it is empty. A file that was given with its content is shown by its path.
fn shown(value: &Value) -> Option<String> {
    let text = match value {
        Value::Null => return None,
        Value::Array(items) if items.is_empty() => return None,
        Value::Array(items) => list(items.iter().map(|item| unquoted(item.get("path").unwrap_or(item)))),
        value => unquoted(value),
    };
    (!text.is_empty()).then_some(text)
}

/// Unlike [`list`], it has no word for an empty list.
pub fn list_or_nothing<'a>(items: impl IntoIterator<Item = &'a String>) -> String {
    items.into_iter().map(String::as_str).collect::<Vec<_>>().join(", ")
}
