//! What the trail has of git.

use serde::{Deserialize, Serialize};

use super::repository::Update;
use crate::base::json::unquoted;
use crate::protocol::error::Error;
use crate::server::audit::REFUSAL;
use crate::server::audit::activity::{Activity, Category, Outcome, Tone};
use crate::server::audit::event::{Completion, Event, Stored};
use crate::server::names::JobName;
use crate::server::store;

/// How many items of a list the trail keeps. For a longer list, it keeps the length too.
const MAX_RECORDED: usize = 50;

#[derive(Serialize, Deserialize)]
pub struct GitOperation {
    operation: Operation,
    repository: String,
    /// A push that a tool makes has none.
    #[serde(skip_serializing_if = "Option::is_none")]
    job: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    refs: Option<Vec<Ref>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    refs_in_all: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    commits: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    commits_in_all: Option<usize>,
    /// The ids of Git LFS objects.
    #[serde(skip_serializing_if = "Option::is_none")]
    objects: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    objects_in_all: Option<usize>,
    /// Why the rules do not allow it.
    #[serde(skip_serializing_if = "Option::is_none")]
    refused: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Operation {
    List,
    Fetch,
    Push,
    #[serde(rename = "lfs download")]
    LfsDownload,
    #[serde(rename = "lfs upload")]
    LfsUpload,
}

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum Ref {
    Fetched(String),
    Pushed(Update),
}

/// What upstream has made of a push.
#[derive(Serialize, Deserialize)]
#[serde(tag = "operation", rename = "push result")]
pub struct PushResult {
    pub repository: String,
    pub push: i64,
    pub ok: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

/// A job has no access, or its client no quota left.
#[derive(Serialize, Deserialize)]
pub struct GitRefused {
    pub git: Attempt,
    pub reason: String,
}

#[derive(Serialize, Deserialize)]
pub struct Attempt {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub operation: Option<Operation>,
    pub repository: String,
    pub job: Option<String>,
}

impl GitOperation {
    pub fn new(operation: Operation, repository: &str, job: Option<&str>) -> Self {
        Self {
            operation,
            repository: repository.into(),
            job: job.map(Into::into),
            refs: None,
            refs_in_all: None,
            commits: None,
            commits_in_all: None,
            objects: None,
            objects_in_all: None,
            refused: None,
            error: None,
        }
    }

    pub fn fetched(self, names: &[String]) -> Self {
        Self { refs: Some(start(names).map(Ref::Fetched).collect()), refs_in_all: length_if_cut(names), ..self }
    }

    pub fn updates(self, updates: &[Update]) -> Self {
        Self { refs: Some(start(updates).map(Ref::Pushed).collect()), refs_in_all: length_if_cut(updates), ..self }
    }

    pub fn commits(self, ids: &[String]) -> Self {
        Self { commits: Some(start(ids).collect()), commits_in_all: length_if_cut(ids), ..self }
    }

    pub fn objects(self, ids: &[String]) -> Self {
        Self { objects: Some(start(ids).collect()), objects_in_all: length_if_cut(ids), ..self }
    }

    pub fn refused(self, reason: &Error) -> Self {
        Self { refused: Some(reason.message.clone()), ..self }
    }

    pub fn error(self, error: Option<&Error>) -> Self {
        Self { error: error.map(|error| error.message.clone()), ..self }
    }

    fn push_activity(&self) -> Activity {
        let repository = &self.repository;
        let title = match self.commits_in_all.or(self.commits.as_ref().map(Vec::len)).unwrap_or(0) {
            0 => format!("Push to {repository}"),
            1 => format!("Push of 1 commit to {repository}"),
            count => format!("Push of {count} commits to {repository}"),
        };
        let branch = |pushed: &Ref| match pushed {
            Ref::Pushed(Update { name, new, .. }) => {
                format!("{} → {}", name.trim_start_matches("refs/heads/"), new.get(..8).unwrap_or_default())
            }
            Ref::Fetched(name) => name.clone(),
        };
        let branches: Vec<String> = self.refs.iter().flatten().map(branch).collect();
        Activity::new(Category::Push, title, branches.join("\n"))
    }
}

impl Event for GitOperation {
    const NAME: &str = "git";

    fn activity(self, stored: &Stored<'_>) -> store::Result<Option<Activity>> {
        let failure = self.refused.as_deref().map(Outcome::refused).or(self.error.as_deref().map(Outcome::failed));
        let activity = match self.operation {
            Operation::Push => self.push_activity(),
            Operation::Fetch => Activity::new(Category::Read, format!("Fetched {}", self.repository), ""),
            _ if failure.is_none() => return Ok(None),
            other => Activity::new(Category::Read, format!("Tried to use {}", self.repository), unquoted(other)),
        };
        let outcome = match failure {
            Some(failure) => failure,
            None if self.operation == Operation::Push => match stored.completion::<PushResult>()? {
                Some(PushResult { error: Some(error), .. }) => Outcome::failed(&error),
                Some(_) => Outcome::new(Tone::Good, "Pushed", ""),
                None => stored.unanswered(),
            },
            None => Outcome::default(),
        };
        let workspaces = self.job.iter().filter_map(|job| Some(JobName::parse(job).ok()?.workspace)).collect();
        Ok(Some(Activity { workspaces, outcome, ..activity }))
    }
}

impl Event for PushResult {
    const NAME: &str = GitOperation::NAME;
}

impl Completion for PushResult {
    const REFERS_BY: &str = "push";
}

impl Event for GitRefused {
    const NAME: &str = REFUSAL;

    fn activity(self, _: &Stored<'_>) -> store::Result<Option<Activity>> {
        let activity = Activity::new(Category::Other, format!("Tried to use {}", self.git.repository), "");
        Ok(Some(Activity { outcome: Outcome::refused(&self.reason), ..activity }))
    }
}

fn start<T: Clone>(items: &[T]) -> impl Iterator<Item = T> {
    items.iter().take(MAX_RECORDED).cloned()
}

fn length_if_cut<T>(items: &[T]) -> Option<usize> {
    (items.len() > MAX_RECORDED).then_some(items.len())
}
