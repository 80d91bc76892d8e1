//! Finds, opens, changes and merges a pull request.

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::Method;
use serde_json::{Value, json};

use super::api::Api;
use crate::base::json::{text, without_nulls};
use crate::protocol::error::{Error, Kind, Result};

pub struct PullRequest {
    pub number: u64,
    pub url: String,
    /// `open`, `closed` or `merged`.
    pub state: String,
    pub is_draft: bool,
    pub title: String,
    pub body: String,
    pub branch: String,
    /// The pull request's branch is in another repository.
    pub is_from_fork: bool,
    pub head: String,
    pub base: String,
    /// Such as `clean`, `dirty` or `blocked`. Only [`Api::pull_request`] gives it.
    pub mergeable_state: Option<String>,
}

pub struct Merged {
    pub commit: String,
    /// `merge`, `squash` or `rebase`.
    pub method: &'static str,
}

const RETRIES: usize = 2;

impl Api {
    pub async fn pull_request(&self, number: u64) -> Result<PullRequest> {
        self.parse(&self.get(&format!("/pulls/{number}")).await?)
    }

    /// A branch's newest one. `state` is `open` or `closed`.
    pub async fn pull_request_of(&self, branch: &str, state: &str) -> Result<Option<PullRequest>> {
        let owner = self.name.split('/').next().unwrap_or_default();
        let branch = utf8_percent_encode(branch, NON_ALPHANUMERIC);
        let found = self.get(&format!("/pulls?state={state}&head={owner}:{branch}&per_page=1")).await?;
        found.get(0).map(|found| self.parse(found)).transpose()
    }

    pub async fn default_branch(&self) -> Result<String> {
        Ok(text(&self.get("").await?, "/default_branch").into())
    }

    /// Opens one from `branch` into the default branch.
    pub async fn open_pull_request(&self, branch: &str, title: &str, body: &str) -> Result<PullRequest> {
        let request = json!({ "title": title, "body": body, "head": branch, "base": self.default_branch().await? });
        self.parse(&self.change(Method::POST, "/pulls", request).await?)
    }

    pub async fn update_pull_request(&self, number: u64, title: Option<&str>, body: Option<&str>) -> Result<()> {
        let request = without_nulls(json!({ "title": title, "body": body }));
        self.change(Method::PATCH, &format!("/pulls/{number}"), request).await.map(drop)
    }

    pub async fn comment(&self, number: u64, body: &str) -> Result<()> {
        self.change(Method::POST, &format!("/issues/{number}/comments"), json!({ "body": body })).await.map(drop)
    }

    /// GitHub refuses if the pull request's head is no longer `head`. Returns the base branch's new commit.
    pub async fn merge(&self, number: u64, head: &str) -> Result<Merged> {
        let settings = self.get("").await?;
        let methods =
            [("allow_merge_commit", "merge"), ("allow_squash_merge", "squash"), ("allow_rebase_merge", "rebase")];
        let mut refusal = Error::invalid("The repository allows no way to merge.");
        // The base branch's own rules may forbid a method too, and the token cannot read those.
        for (_, method) in methods.into_iter().filter(|(setting, _)| settings.get(setting) != Some(&false.into())) {
            match self.merge_by(method, number, head).await {
                Err(error) if error.kind == Kind::Invalid && forbids_method(&error.message) => refusal = error,
                merged => return Ok(Merged { commit: text(&merged?, "/sha").into(), method }),
            }
        }
        Err(refusal)
    }

    /// GitHub refuses for a moment after another merge into the same branch. A request waits a second for the last.
    async fn merge_by(&self, method: &str, number: u64, head: &str) -> Result<Value> {
        let path = format!("/pulls/{number}/merge");
        let request = json!({ "sha": head, "merge_method": method });
        for _ in 0..RETRIES {
            match self.change(Method::PUT, &path, request.clone()).await {
                Err(error) if error.kind == Kind::Invalid && error.message.contains("Base branch was modified") => {}
                answer => return answer,
            }
        }
        self.change(Method::PUT, &path, request).await
    }

    fn parse(&self, found: &Value) -> Result<PullRequest> {
        let number = found.get("number").and_then(Value::as_u64);
        let field = |pointer| text(found, pointer).to_owned();
        Ok(PullRequest {
            number: number.ok_or_else(|| Error::unavailable("GitHub's reply is not a pull request."))?,
            url: field("/html_url"),
            state: if field("/merged_at").is_empty() { field("/state") } else { "merged".into() },
            is_draft: found.get("draft") == Some(&true.into()),
            title: field("/title"),
            body: field("/body"),
            branch: field("/head/ref"),
            is_from_fork: !field("/head/repo/full_name").eq_ignore_ascii_case(&self.name),
            head: field("/head/sha"),
            base: field("/base/ref"),
            mergeable_state: Some(field("/mergeable_state")).filter(|state| !state.is_empty()),
        })
    }
}

/// GitHub answers 405 for every merge that it refuses, so its words are all that there is to go by.
fn forbids_method(message: &str) -> bool {
    lazy_regex::regex_is_match!(
        r"(?i)(merge commits|merges) are not allowed|must not contain merge commits|merge method.* not (allowed|enabled)",
        message
    )
}
