//! `read_github_pull_request`.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::listed::{find, path_of, pull_request, view};
use crate::base::json::{to_json, unquoted, with};
use crate::base::text::clip;
use crate::protocol::error::{Error, Result};
use crate::protocol::worker::PAGE;
use crate::server::audit::activity::Category;
use crate::server::call::context::Context;
use crate::server::call::description::Description;
use crate::server::call::reply::Reply;
use crate::server::call::tool::{Effect, Tool};
use crate::server::git::github::{Check, Checks};
use crate::server::git::repository::is_id;
use crate::server::git::state::Git;
use crate::server::oauth::scope::Scope;

const MAX_BODY: usize = 3000;
/// The bytes of the reply that are reserved for reviews and comments, however many checks there are.
const REMARK_BYTES: usize = 6000;
const NOTE_BYTES: usize = 1000;

/// Read a pull request: state, head commit, checks with the end of failed logs, reviews and comments.
#[derive(Deserialize, JsonSchema)]
pub struct ReadGithubPullRequest {
    /// owner/repo
    repo_id: String,
    #[schemars(range(min = 1))]
    number: Option<u64>,
    /// Or its branch
    #[serde(default)]
    branch: String,
    /// From an earlier reply
    #[serde(default)]
    cursor: String,
}

impl Tool for ReadGithubPullRequest {
    const NAME: &str = "read_github_pull_request";
    const TITLE: &str = "Read a pull request";
    const EFFECT: Effect = Effect::Reads;
    const SCOPE: Scope = Scope::Github;
    type Feature = Git;
    type Target = ();

    fn target(&self) -> Result<()> {
        Ok(())
    }

    fn describe(&self) -> Description {
        Description::new(Category::Read, "Read", "read", format!("a pull request of {}", self.repo_id))
            .listing_arguments_except(&["repo_id", "cursor"])
    }

    async fn run(self, (): (), context: &Context<Git>) -> Result<Reply> {
        let (api, repository) = find(context, &self.repo_id)?;
        let (seen_checks, seen_remarks) = parse_cursor(&self.cursor)?;
        let found = match pull_request(api, self.number, &self.branch).await? {
            Some(found) => Some(found),
            None => api.pull_request_of(&self.branch, "closed").await?,
        };
        let request = match found {
            Some(found) if self.number.is_some() => found,
            // GitHub leaves fields out of a list's entries, so it is fetched again by its number.
            Some(found) => api.pull_request(found.number).await?,
            None => return Err(Error::not_found(format!("{} has no pull request from {}.", api.name, self.branch))),
        };
        if !is_id(&request.head) {
            return Err(Error::unavailable("GitHub's reply names no head commit."));
        }
        let Checks { all: mut checks, gaps: mut notes } = api.checks(&request.head).await?;
        let (mut remarks, is_whole) = api.discussion(request.number).await?;

        let verdict = checks.iter().map(Check::verdict).min();
        let facts = json!({
            "number": request.number,
            "url": request.url,
            "state": request.state,
            "draft": request.is_draft,
            "title": request.title,
            "body": clip(&request.body, MAX_BODY),
            "branch": request.branch,
            "base": request.base,
            "head": request.head,
            "mergeable_state": request.mergeable_state,
            "checks_state": verdict.map_or(if notes.is_empty() { "none" } else { "unknown" }.into(), unquoted),
        });
        let mut room = PAGE.saturating_sub(facts.to_string().len() + REMARK_BYTES + NOTE_BYTES);
        let more_checks = keep_page(&mut checks, seen_checks, &mut room);
        if more_checks > 0 {
            notes.push(format!("{more_checks} more checks are not shown. Failed ones come first."));
        }
        room += REMARK_BYTES;
        // If not all fit, reviews come before comments, and new ones before old ones.
        remarks.reverse();
        remarks.sort_by_key(|remark| !remark.is_review);
        let more_remarks = keep_page(&mut remarks, seen_remarks, &mut room);
        if more_remarks > 0 {
            notes.push(format!("{more_remarks} older reviews and comments are not shown."));
        }
        let cursor = (more_checks + more_remarks > 0)
            .then(|| format!("{}:{}", seen_checks + checks.len(), seen_remarks + remarks.len()));
        notes.extend(cursor.iter().map(|cursor| format!("Read on with cursor={cursor}.")));
        if !is_whole {
            notes.push("There are too many reviews and comments to read them all. The newest may be missing.".into());
        }
        let (reviews, comments): (Vec<_>, Vec<_>) = remarks.into_iter().rev().partition(|remark| remark.is_review);
        let note = (!notes.is_empty()).then(|| notes.join(" "));
        let lists = json!({ "checks": checks, "reviews": reviews, "comments": comments });
        let facts = with(with(facts, lists), json!({ "cursor": cursor, "note": note }));
        repository.views.add(vec![view(context, &path_of(&request), &request.head, None)]).await;
        Ok(Reply::both(facts.to_string(), facts))
    }
}

/// How many checks, and how many reviews and comments, the earlier pages had.
fn parse_cursor(cursor: &str) -> Result<(usize, usize)> {
    if cursor.is_empty() {
        return Ok((0, 0));
    }
    let counts = cursor
        .split_once(':')
        .and_then(|(checks, remarks)| checks.parse::<u32>().ok().zip(remarks.parse::<u32>().ok()));
    let counts = counts.map(|(checks, remarks)| (checks as usize, remarks as usize));
    counts.ok_or_else(|| Error::invalid("That is no cursor of this tool. Leave it out for the first page."))
}

/// Keeps as many after the first `seen` as fit into `room` as JSON, and returns how many follow.
fn keep_page(items: &mut Vec<impl Serialize>, seen: usize, room: &mut usize) -> usize {
    items.drain(..seen.min(items.len()));
    let mut kept = 0;
    for item in items.iter() {
        let Some(left) = room.checked_sub(to_json(item).len() + 1) else { break };
        *room = left;
        kept += 1;
    }
    items.drain(kept..).count()
}
