//! What the GitHub tools share: finding a listed repository, its refs and its pull requests.

use std::sync::Arc;
use std::time::Duration;

use crate::protocol::error::{Error, Result};
use crate::server::call::context::Context;
use crate::server::git::github::{Api, PullRequest};
use crate::server::git::repository::{Refs, Repository, View, check_branch};
use crate::server::git::state::Git;

/// How long a call waits for the mirror to be updated. The rest of its time is for its own work.
const REFRESH_TIME: Duration = Duration::from_secs(35);

pub fn find<'a>(context: &'a Context<Git>, repo_id: &str) -> Result<(&'a Api, &'a Arc<Repository>)> {
    let api = context.feature.github.find(repo_id)?;
    Ok((api, context.feature.repositories.find(&api.name)?))
}

pub async fn refresh(context: &Context<Git>, repository: &Repository) -> Result<Refs> {
    context.deadline.within(REFRESH_TIME).limit(repository.refresh()).await.unwrap_or_else(|| {
        let name = &repository.name;
        Err(Error::retry_after(
            30,
            format!("Nothing was done yet. The server is fetching {name}, and goes on with that."),
        ))
    })
}

pub fn optional_branch(branch: &str) -> Result<Option<&str>> {
    if branch.is_empty() { Ok(None) } else { check_branch(branch).map(|()| Some(branch)) }
}

/// A record that a tool has shown the caller this version of a path.
pub fn view(context: &Context<Git>, path: &str, commit: &str, blob: Option<String>) -> View {
    View { viewer: context.caller.client.clone(), path: path.into(), commit: commit.into(), blob }
}

/// The path under which a view of a pull request is stored. It cannot clash, as no file's path starts with a slash.
pub fn path_of(request: &PullRequest) -> String {
    format!("/pull/{}", request.number)
}

/// Finds a pull request by its number, or else the open one from `branch`.
pub async fn pull_request(api: &Api, number: Option<u64>, branch: &str) -> Result<Option<PullRequest>> {
    match (number, optional_branch(branch)?) {
        (None, None) => Err(Error::invalid("Give number or branch.")),
        (None, Some(branch)) => api.pull_request_of(branch, "open").await,
        (Some(number), branch) => match api.pull_request(number).await? {
            found if branch.is_none_or(|branch| branch == found.branch) => Ok(Some(found)),
            found => Err(Error::invalid(format!("#{number} is from {}. Give number or branch alone.", found.branch))),
        },
    }
}
