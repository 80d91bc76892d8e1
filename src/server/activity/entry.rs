//! One thing that happened. All its text is as the page shows it, so a search finds what the owner has seen.

use super::outcome::{Outcome, Tone};
use crate::base::text::{one_line, visible_lines};
use crate::server::workspace::Workspace;

#[derive(Clone, Default)]
pub struct Entry {
    /// The number of its first record in the trail.
    pub id: i64,
    pub time_ms: i64,
    pub client: String,
    /// Empty for the owner's own actions, whose titles say so.
    pub client_name: String,
    pub kind: Kind,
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
    pub gateway: Option<String>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Kind {
    /// It changes nothing.
    Read,
    Command,
    Files,
    Push,
    Deploy,
    #[default]
    Other,
}

impl Entry {
    pub fn new(kind: Kind, title: impl AsRef<str>, subject: impl AsRef<str>) -> Self {
        Self { kind, title: one_line(title.as_ref(), 300), subject: visible_lines(subject.as_ref()), ..Self::default() }
    }

    pub fn title(&self) -> &str {
        match &self.running_title {
            Some(title) if self.outcome.tone == Tone::Running => title,
            _ => &self.title,
        }
    }

    /// The path of the page that shows its job's output.
    pub fn job_path(&self) -> Option<String> {
        let job = self.job.as_ref()?;
        Some(match &self.gateway {
            Some(gateway) => format!("/admin/approve/{gateway}/{job}"),
            None => format!("/admin/jobs/{job}?call={}", self.id),
        })
    }

    /// All that a search looks through.
    pub fn texts(&self) -> Vec<String> {
        let Outcome { label, detail, took, .. } = &self.outcome;
        let own: [&str; 7] = [&self.client_name, self.title(), &self.subject, &self.inputs, label, detail, took];
        let own = own.into_iter().chain(self.job.as_deref()).map(String::from);
        own.chain(self.workspaces.iter().map(Workspace::label)).collect()
    }
}
