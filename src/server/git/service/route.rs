//! Gives a job its way to the listed repositories.

use crate::base::text::list;
use crate::protocol::git::{GitRoute, Remote};
use crate::server::git::repository::{Repository, Ticket};
use crate::server::git::state::Git;
use crate::server::names::{JobName, Workspace};
use crate::server::oauth::grant::Caller;
use crate::server::oauth::scope::Scope;
use crate::server::workspaces::state::GitAccess;

const SSH_FAILED: &str = "Could not read from remote repository";

impl GitAccess for Git {
    fn route(&self, caller: &Caller, job: &JobName) -> Option<GitRoute> {
        route(self, caller, job, None)
    }

    fn advice(&self, caller: &Caller, output: &str, given: Option<&[String]>) -> Option<String> {
        if has_failed_to_connect(output) { advice(self, caller, output, given) } else { None }
    }
}

/// `lent` is a repository that the job may read, wherever it runs.
pub fn route(git: &Git, caller: &Caller, job: &JobName, lent: Option<&str>) -> Option<GitRoute> {
    if git.repositories.is_empty() || !caller.scopes.allows(Scope::Git) {
        return None;
    }
    let remote = |repository: &Repository| Remote {
        name: repository.name.clone(),
        address: repository.address.clone(),
        spellings: repository.spellings.clone(),
        must_be_given: !(job.workspace == Workspace::Host && git.host_has(&repository.name))
            && lent != Some(&repository.name),
    };
    let ticket =
        Ticket { client: caller.client.clone(), grant: caller.grant, job: job.to_string(), lent: lent.map(Into::into) };
    let remotes = git.repositories.iter().map(|repository| remote(repository)).collect();
    Some(GitRoute { ticket: git.tickets.sign(&ticket), remotes })
}

pub fn not_on_host(repositories: &str) -> String {
    format!(
        "The owner's agent.repositories does not give the host workspace {repositories}. \
         Use a sandbox that has that in repositories."
    )
}

/// Whether a job's output has git's words for a host that it could not reach or log in to. It decides only on advice.
fn has_failed_to_connect(output: &str) -> bool {
    ["unable to access '", "could not read Username for '", SSH_FAILED].iter().any(|words| output.contains(words))
}

/// Advises a job whose git may have gone to a listed repository's host by itself. `given` are the repositories of its
/// sandbox, if it runs in one.
fn advice(git: &Git, caller: &Caller, output: &str, given: Option<&[String]>) -> Option<String> {
    // ssh's messages name only the host.
    let is_ssh = output.contains(SSH_FAILED);
    let is_named = |repository: &Repository| {
        let has_url = |spelling| [".git", "/'"].iter().any(|ending| output.contains(&format!("{spelling}{ending}")));
        repository.spellings.iter().any(has_url) || (is_ssh && output.contains(&repository.url.host))
    };
    let mut named: Vec<_> =
        git.repositories.iter().filter(|repository| is_named(repository)).map(|repository| &repository.name).collect();
    if !caller.scopes.allows(Scope::Git) {
        let text =
            "git reaches the owner's listed repositories only for a token with the scope `git`, and this has none.";
        return (!named.is_empty()).then(|| text.into());
    }
    named.retain(|name| !given.map_or(git.host_has(name), |given| given.contains(name)));
    if named.is_empty() {
        return None;
    }
    if given.is_none() {
        return Some(not_on_host(&list(&named)));
    }
    Some(format!(
        "git reaches a listed repository only from a sandbox that has it in repositories, which sandbox_update can \
         change. This one lacks: {}.",
        list(&named)
    ))
}
