//! What the trail has of the owner's sign-ins and actions.

use serde::{Deserialize, Serialize};

use crate::server::audit::activity::{Activity, Category, Outcome, Tone};
use crate::server::audit::event::{Completion, Event, EventReader, Stored};
use crate::server::names::{JobName, Workspace};
use crate::server::store;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, strum::EnumString)]
#[strum(serialize_all = "kebab-case")]
#[serde(rename_all = "kebab-case")]
pub enum Action {
    Pause,
    Resume,
    StopJob,
    StopSandbox,
    DeleteSandbox,
    EndLink,
    Narrow,
    Revoke,
    RemoveClient,
}

#[derive(Serialize, Deserialize)]
pub struct SignedIn {
    pub source: String,
}

/// The owner has asked for an action.
#[derive(Serialize, Deserialize)]
pub struct OwnerAction {
    pub action: Action,
    /// The id of the job, the sandbox, the link or the client.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
    /// The scopes that a client is narrowed to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scopes: Option<String>,
    /// An action from the command line has its report here, and no result follows.
    #[serde(flatten)]
    pub report: ActionReport,
}

#[derive(Serialize, Deserialize)]
pub struct ActionResult {
    pub console: i64,
    #[serde(flatten)]
    pub report: ActionReport,
}

/// What the owner was told.
#[derive(Default, Serialize, Deserialize)]
pub struct ActionReport {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub said: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

/// A stop that was in force on a full disk is in the database now.
#[derive(Serialize, Deserialize)]
pub struct StoredLate {
    pub action: Action,
    pub id: Option<String>,
}

impl Event for SignedIn {
    const NAME: &str = "sign-in";

    fn activity(self, _: &Stored<'_>) -> store::Result<Option<Activity>> {
        Ok(Some(Activity::new(Category::Other, "You signed in", self.source)))
    }
}

impl Event for OwnerAction {
    const NAME: &str = "console";

    fn activity(self, stored: &Stored<'_>) -> store::Result<Option<Activity>> {
        let (did, to_do, what) = match self.action {
            Action::Pause => ("paused", "pause", "all access"),
            Action::Resume => ("resumed", "resume", "access"),
            Action::Revoke => ("revoked", "revoke", "a client"),
            Action::Narrow => ("narrowed", "narrow", "a client's permissions"),
            Action::RemoveClient => ("removed", "remove", "a client"),
            Action::StopJob => ("stopped", "stop", "a job"),
            Action::StopSandbox => ("stopped", "stop", "a sandbox"),
            Action::DeleteSandbox => ("deleted", "delete", "a sandbox"),
            Action::EndLink => ("revoked", "revoke", "a link"),
        };
        let ActionReport { said, error } =
            stored.completion::<ActionResult>()?.map_or(self.report, |result| result.report);
        let title = if error.is_none() { format!("You {did} {what}") } else { format!("You tried to {to_do} {what}") };
        let mut activity = Activity::new(Category::Other, title, "");
        activity.outcome = match error {
            Some(error) => Outcome::failed(&error),
            None => Outcome::new(Tone::Plain, "", &said.unwrap_or_default()),
        };
        let id = self.id.unwrap_or_default();
        if self.action == Action::StopJob
            && let Ok(job) = JobName::parse(&id)
        {
            activity.job = Some(job.to_string());
            activity.workspaces.push(job.workspace);
        } else if matches!(self.action, Action::StopSandbox | Action::DeleteSandbox) {
            activity.workspaces.extend(Workspace::sandbox_or_host(&id));
        }
        Ok(Some(activity))
    }
}

impl Event for ActionResult {
    const NAME: &str = "console result";
}

impl Completion for ActionResult {
    const REFERS_BY: &str = "console";
}

impl Event for StoredLate {
    const NAME: &str = "stored late";

    fn activity(self, _: &Stored<'_>) -> store::Result<Option<Activity>> {
        let what = match self.action {
            Action::Pause => "Your pause",
            Action::Revoke => "Your revocation of a client",
            _ => "Your revocation of a link",
        };
        let title = format!("{what} was stored, now that the disk has room");
        Ok(Some(Activity::new(Category::Other, title, self.id.unwrap_or_default())))
    }
}

/// The readers of those of these events that the activity page shows.
pub fn readers() -> [EventReader; 3] {
    [EventReader::of::<SignedIn>(), EventReader::of::<OwnerAction>(), EventReader::of::<StoredLate>()]
}
