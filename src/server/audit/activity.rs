//! An entry of the owner's activity page. Its text is as the page shows it, so a search finds what the owner has seen.

use crate::base::text::{one_line, visible_lines};
use crate::server::names::Workspace;

#[derive(Clone, Default)]
pub struct Activity {
    /// The number of its first record in the trail.
    pub id: i64,
    pub time_ms: i64,
    pub client: String,
    /// Empty for the owner's own actions, whose titles say so.
    pub client_name: String,
    pub category: Category,
    pub title: String,
    /// Replaces `title` while the outcome is that it still runs.
    pub running_title: Option<String>,
    /// The command, the files or the like. The agent may have written it.
    pub subject: String,
    /// What else it was given, such as a command's directory and standard input.
    pub inputs: String,
    pub workspaces: Vec<Workspace>,
    pub outcome: Outcome,
    pub job: Option<String>,
    /// The other host on which it happened.
    pub gateway: Option<String>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Category {
    /// The call changes nothing.
    Read,
    Command,
    Files,
    Push,
    Deploy,
    #[default]
    Other,
}

impl Activity {
    pub fn new(category: Category, title: impl AsRef<str>, subject: impl AsRef<str>) -> Self {
        Self {
            category,
            title: one_line(title.as_ref(), 300),
            subject: visible_lines(subject.as_ref()),
            ..Self::default()
        }
    }

    pub fn title(&self) -> &str {
        match &self.running_title {
            Some(title) if self.outcome.tone == Tone::Running => title,
            _ => &self.title,
        }
    }

    /// All that a search looks through.
    pub fn texts(&self) -> Vec<String> {
        let Outcome { label, detail, took, .. } = &self.outcome;
        let own: [&str; 7] = [&self.client_name, self.title(), &self.subject, &self.inputs, label, detail, took];
        let own = own.into_iter().chain(self.job.as_deref()).map(String::from);
        own.chain(self.workspaces.iter().map(Workspace::label)).collect()
    }
}

/// How something went, in a word or two.
#[derive(Clone, Default)]
pub struct Outcome {
    pub tone: Tone,
    /// Empty if all went as usual.
    pub label: String,
    pub detail: String,
    /// How long it ran, if that was long enough to notice.
    pub took: String,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Tone {
    #[default]
    Plain,
    Good,
    Failed,
    Running,
    /// The job waits for the owner.
    Waiting,
}

impl Outcome {
    pub fn new(tone: Tone, label: impl Into<String>, detail: &str) -> Self {
        Self { tone, label: label.into(), detail: one_line(detail, 500), took: String::new() }
    }

    pub fn failed(detail: &str) -> Self {
        Self::new(Tone::Failed, "Failed", detail)
    }

    pub fn refused(reason: &str) -> Self {
        Self::new(Tone::Failed, "Refused", reason)
    }
}
