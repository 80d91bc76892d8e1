//! `write_github_pull_request`, for a branch that the agent may write.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;

use super::listed::{find, path_of, pull_request};
use crate::base::json::with;
use crate::protocol::error::{Error, Result};
use crate::server::audit::activity::Category;
use crate::server::audit::job_facts::Facts;
use crate::server::call::context::Context;
use crate::server::call::description::Description;
use crate::server::call::reply::Reply;
use crate::server::call::tool::{Effect, Tool};
use crate::server::git::github::{Api, Merged, PullRequest};
use crate::server::git::repository::Repository;
use crate::server::git::state::Git;
use crate::server::oauth::scope::Scope;

/// The fewest characters of a commit's id that are accepted.
const SHORTEST_ID: usize = 7;

/// Open a pull request from a pushed branch, or update, comment on or merge one.
#[derive(Deserialize, JsonSchema)]
pub struct WriteGithubPullRequest {
    /// owner/repo
    repo_id: String,
    #[schemars(range(min = 1))]
    number: Option<u64>,
    /// Or its branch
    #[serde(default)]
    branch: String,
    #[serde(default)]
    title: String,
    #[serde(default)]
    body: String,
    #[serde(default)]
    comment: String,
    /// To merge it: the head commit that you have read
    #[serde(default)]
    merge: String,
}

impl Tool for WriteGithubPullRequest {
    const NAME: &str = "write_github_pull_request";
    const TITLE: &str = "Write a pull request";
    const EFFECT: Effect = Effect::Runs;
    const SCOPE: Scope = Scope::Github;
    type Feature = Git;
    type Target = ();

    fn target(&self) -> Result<()> {
        Ok(())
    }

    fn describe(&self) -> Description {
        let what = format!("a pull request of {}", self.repo_id);
        let description = if self.wants_merge() {
            Description::new(Category::Other, "Merged", "merge", what)
        } else {
            Description::new(Category::Other, "Wrote", "write", what)
        };
        description.listing_arguments_except(&["repo_id"])
    }

    async fn run(self, (): (), context: &Context<Git>) -> Result<Reply> {
        let (api, repository) = find(context, &self.repo_id)?;
        let wants_merge = self.wants_merge();
        if wants_merge && !api.allows_merge {
            return Err(Error::invalid(format!(
                "Nothing was done. Merging in {} is the owner's to do: give the user the pull request's URL. \
                 The owner can allow it with allow_merge.",
                api.name
            )));
        }
        repository.rules.check_is_writable()?;
        let found = pull_request(api, self.number, &self.branch).await?;
        if found.as_ref().is_some_and(|found| found.is_from_fork) {
            return Err(Error::invalid("That pull request is from a fork, so it can only be read."));
        }
        let branch = found.as_ref().map_or(&self.branch, |found| &found.branch);
        repository.rules.check_branch(branch).map_err(|error| error.prefix("A pull request goes by its branch."))?;

        let mut done = Vec::new();
        let mut request = match found {
            Some(found) => found,
            None if self.title.trim().is_empty() || wants_merge => {
                return Err(Error::not_found(format!(
                    "{} has no open pull request. To open one, give title, and leave merge out.",
                    self.branch
                )));
            }
            None => {
                if repository.list_upstream().await?.branch(&self.branch).is_none() {
                    return Err(Error::not_found(format!(
                        "{} has no {}. Push the branch first.",
                        api.name, self.branch
                    )));
                }
                done.push("Opened it.".to_owned());
                api.open_pull_request(&self.branch, &self.title, &self.body).await?
            }
        };
        if wants_merge {
            self.check_head(context, repository, &request).await?;
        }
        let merged = self.change(api, &request, wants_merge, &mut done).await;
        if let Ok(Some(_)) = merged {
            request.state = "merged".into();
        }
        let PullRequest { number, url, state, .. } = request;
        match &merged {
            Err(error) => done.push(format!("The rest was NOT done. {error}")),
            Ok(_) if done.is_empty() => done.push("There was nothing to change.".into()),
            Ok(_) => {}
        }
        let note = done.join(" ");
        let facts = json!({ "number": number, "url": url, "state": state, "note": note });
        let facts = with(facts, json!({ "commit": merged.as_ref().ok() }));
        let reply = Reply::both(format!("#{number} is {state}: {url} {note}"), facts);
        let failure = merged.as_ref().err().map(|error| error.kind);
        Ok(Reply { failure, ..reply.with_facts(Facts { commit: merged.ok().flatten(), ..Facts::default() }) })
    }
}

impl WriteGithubPullRequest {
    /// A model that fills in every field sends `false` to leave it out.
    fn wants_merge(&self) -> bool {
        !["", "false"].contains(&self.merge.trim())
    }
    /// `merge` names the head commit, or is `true` for the one that this client has last read.
    async fn check_head(&self, context: &Context<Git>, repository: &Repository, request: &PullRequest) -> Result<()> {
        if request.state != "open" {
            return Err(Error::invalid(format!("Nothing was done: #{} is {} already.", request.number, request.state)));
        }
        let mut read = self.merge.trim().to_lowercase();
        if read == "true" {
            let views = repository.views.all().await;
            let path = path_of(request);
            let view = views.into_iter().rfind(|view| view.viewer == context.caller.client && view.path == path);
            read = view.map(|view| view.commit).unwrap_or_default();
        }
        if read.len() < SHORTEST_ID || !request.head.starts_with(&read) {
            return Err(Error::invalid(format!(
                "Nothing was done: the head commit of #{} is not the one that you have read. \
                 Read it with read_github_pull_request, look at its changes and checks, and give its head as merge.",
                request.number
            )));
        }
        Ok(())
    }

    /// Adds each step to `done`. Returns the commit that a merge has made.
    async fn change(
        &self,
        api: &Api,
        request: &PullRequest,
        wants_merge: bool,
        done: &mut Vec<String>,
    ) -> Result<Option<String>> {
        let changed = |new: &'_ str, old: &str| !new.trim().is_empty() && new != old;
        let title = changed(&self.title, &request.title).then_some(self.title.as_str());
        let body = changed(&self.body, &request.body).then_some(self.body.as_str());
        if title.or(body).is_some() {
            api.update_pull_request(request.number, title, body).await?;
            done.push("Updated it.".into());
        }
        if !self.comment.trim().is_empty() {
            api.comment(request.number, &self.comment).await?;
            done.push("Commented.".into());
        }
        if !wants_merge {
            return Ok(None);
        }
        let Merged { commit, method } = api.merge(request.number, &request.head).await?;
        done.push(format!(
            "Merged {} into {}, by the method `{method}`. That is now at {commit}.",
            request.head, request.base
        ));
        Ok(Some(commit))
    }
}
