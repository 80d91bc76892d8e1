//! Turns the records other than tool calls into entries. Routine ones, such as a token's refresh, get none.

use serde_json::Value;

use super::calls;
use super::entry::{Entry, Kind};
use super::outcome::{Outcome, Tone};
use crate::base::json::{text, unquoted};
use crate::protocol::gate::is_job_id;
use crate::server::oauth::scope::Scopes;
use crate::server::workspace::{JobName, Workspace};

pub fn describe(event: &str, detail: &Value) -> Option<Entry> {
    let at = |pointer| text(detail, pointer);
    let other = |title: &str, subject: &str| Entry::new(Kind::Other, title, subject);
    Some(match event {
        "git" => git(detail)?,
        "refusal" => refusal(detail)?,
        "more" if at("/event") == "refusal" => {
            let count = detail.get("count").map(unquoted).unwrap_or_default();
            other(&format!("{count} more refusals in a minute"), "")
        }
        "consent" => other("Was authorized", &Scopes::parse(at("/scopes")).titles()),
        "token" if !at("/name").is_empty() => {
            other("Was given a token on the server", &Scopes::parse(at("/scopes")).titles())
        }
        "revoke" if at("/by") == "client" => other("Signed out", ""),
        "revoke" => other("Was revoked on the server", ""),
        "download" | "download cut" | "upload" => {
            let (kind, title) = match event {
                "upload" => (Kind::Files, "A visitor uploaded a file".into()),
                "download" => (Kind::Other, "A visitor began a download".into()),
                _ => {
                    let bytes = detail.get("bytes").map(unquoted).unwrap_or_default();
                    (Kind::Other, format!("A download was cut off after {bytes} bytes"))
                }
            };
            let workspaces = Workspace::sandbox_or_host(at("/sandbox")).into_iter().collect();
            Entry { workspaces, ..Entry::new(kind, title, at("/path")) }
        }
        "sign-in" => other("You signed in", at("/source")),
        "password" => other("You changed the admin password", ""),
        "expiry" => {
            let days = detail.get("days").map(unquoted).unwrap_or_default();
            let workspaces = Workspace::sandbox_or_host(at("/sandbox")).into_iter().collect();
            Entry { workspaces, ..other("A sandbox was deleted", &format!("Unused for max_age_days, which is {days}")) }
        }
        "stored late" => {
            let what = match at("/action") {
                "pause" => "Your pause",
                "revoke" => "Your revocation of a client",
                _ => "Your revocation of a link",
            };
            other(&format!("{what} was stored, now that the disk has room"), at("/id"))
        }
        _ => return None,
    })
}

fn git(detail: &Value) -> Option<Entry> {
    let (repository, operation) = (text(detail, "/repository"), text(detail, "/operation"));
    let outcome = match (text(detail, "/refused"), text(detail, "/error")) {
        ("", "") => Outcome::default(),
        ("", error) => Outcome::failed(error),
        (reason, _) => Outcome::refused(reason),
    };
    let items = |name: &str| detail.get(name).and_then(Value::as_array).map(Vec::as_slice).unwrap_or_default();
    let entry = match (operation, outcome.tone) {
        ("push", _) => {
            let branch = |update: &Value| {
                let (name, new) = (text(update, "/ref"), text(update, "/new"));
                format!("{} → {}", name.trim_start_matches("refs/heads/"), new.get(..8).unwrap_or_default())
            };
            let branches: Vec<String> = items("refs").iter().map(branch).collect();
            let title =
                match detail.get("commits_in_all").and_then(Value::as_u64).unwrap_or(items("commits").len() as u64) {
                    0 => format!("Push to {repository}"),
                    1 => format!("Push of 1 commit to {repository}"),
                    count => format!("Push of {count} commits to {repository}"),
                };
            Entry::new(Kind::Push, title, branches.join("\n"))
        }
        ("fetch", _) => Entry::new(Kind::Read, format!("Fetched {repository}"), ""),
        ("push result", _) | (_, Tone::Plain) => return None,
        _ => Entry::new(Kind::Read, format!("Tried to use {repository}"), operation),
    };
    let workspaces = JobName::parse(text(detail, "/job")).into_iter().map(|job| job.workspace).collect();
    Some(Entry { workspaces, outcome, ..entry })
}

fn refusal(detail: &Value) -> Option<Entry> {
    let (reason, job) = (text(detail, "/reason"), text(detail, "/job"));
    let entry = match (detail.get("call"), text(detail, "/route")) {
        (Some(call), _) => calls::describe(call, false),
        (_, "sign-in") => Entry::new(Kind::Other, "Tried to sign in", text(detail, "/source")),
        _ if detail.get("git").is_some() => {
            Entry::new(Kind::Other, format!("Tried to use {}", text(detail, "/git/repository")), "")
        }
        _ if is_job_id(job) => Entry::new(Kind::Other, "Production did not take your decision", job),
        // Other refusals are routine: each client's token expires every hour.
        _ => return None,
    };
    Some(Entry { outcome: Outcome::refused(reason), ..entry })
}

/// The owner's decision on a production job. `result` says what became of it, if that was recorded.
pub fn approval(detail: &Value, result: Option<&Value>) -> Entry {
    let (job, gateway) = (text(detail, "/job"), text(detail, "/gateway"));
    let decision = if text(detail, "/decision") == "approve" { "approval" } else { "denial" };
    let (title, outcome) = match result.map(|result| (text(result, "/delivery"), text(result, "/error"))) {
        Some(("taken", _)) => (format!("You sent your {decision} to {gateway}"), Outcome::default()),
        Some(("refused", error)) => (format!("{gateway} did not take your {decision}"), Outcome::refused(error)),
        Some(("unsent", error)) => (format!("Your {decision} was not sent to {gateway}"), Outcome::failed(error)),
        Some((_, error)) => (format!("Your {decision} may not have reached {gateway}"), Outcome::failed(error)),
        None => (format!("You signed your {decision} for {gateway}"), Outcome::default()),
    };
    Entry { job: Some(job.into()), gateway: Some(gateway.into()), outcome, ..Entry::new(Kind::Other, title, "") }
}

/// One of the owner's actions. `result` has what it `said`, or its `error`.
pub fn console(detail: &Value, result: &Value) -> Option<Entry> {
    let (action, id) = (text(detail, "/action"), text(detail, "/id"));
    let (done, tried, what) = match action {
        "pause" => ("paused", "pause", "all access"),
        "resume" => ("resumed", "resume", "access"),
        "revoke" => ("revoked", "revoke", "a client"),
        "narrow" => ("narrowed", "narrow", "a client's permissions"),
        "remove-client" => ("removed", "remove", "a client"),
        "stop-job" => ("stopped", "stop", "a job"),
        "stop-sandbox" => ("stopped", "stop", "a sandbox"),
        "delete-sandbox" => ("deleted", "delete", "a sandbox"),
        "end-link" => ("revoked", "revoke", "a link"),
        _ => return None,
    };
    let (title, outcome) = match text(result, "/error") {
        "" => (format!("You {done} {what}"), Outcome::new(Tone::Plain, "", text(result, "/said"))),
        error => (format!("You tried to {tried} {what}"), Outcome::failed(error)),
    };
    let job = if action == "stop-job" { JobName::parse(id).ok() } else { None };
    let sandbox = if action.ends_with("-sandbox") { Workspace::sandbox_or_host(id).ok() } else { None };
    let workspaces = job.iter().map(|job| job.workspace.clone()).chain(sandbox).collect();
    Some(Entry { workspaces, outcome, job: job.map(|job| job.to_string()), ..Entry::new(Kind::Other, title, "") })
}
