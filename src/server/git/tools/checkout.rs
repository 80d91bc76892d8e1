//! `checkout_github_repo`: a `git clone`, in a job that gets access to the repository even if its sandbox has none.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;

use super::listed::{find, optional_branch, view};
use crate::base::json::with;
use crate::protocol::error::{Error, Result};
use crate::protocol::names::SandboxName;
use crate::protocol::rights::Rights;
use crate::protocol::runner::{Describe, SandboxRef, Update};
use crate::protocol::worker::{Run, Status};
use crate::server::audit::activity::Category;
use crate::server::audit::job_facts::Facts;
use crate::server::call::context::Context;
use crate::server::call::description::Description;
use crate::server::call::reply::Reply;
use crate::server::call::tool::{Effect, Tool};
use crate::server::git::repository::is_id;
use crate::server::git::service::route::{not_on_host, route};
use crate::server::git::state::Git;
use crate::server::names::Workspace;
use crate::server::oauth::scope::Scope;
use crate::server::workspaces::advice::restriction;
use crate::server::workspaces::tools::shell;

/// Clone a listed GitHub repository, to build or edit it.
#[derive(Deserialize, JsonSchema)]
pub struct CheckoutGithubRepo {
    /// owner/repo
    repo_id: String,
    #[serde(default)]
    branch: String,
    /// New or empty. Default: its name
    #[serde(default)]
    path: String,
    /// Omit for the host
    #[serde(default)]
    sandbox: String,
}

impl Tool for CheckoutGithubRepo {
    const NAME: &str = "checkout_github_repo";
    const TITLE: &str = "Clone from GitHub";
    const EFFECT: Effect = Effect::Adds;
    const SCOPE: Scope = Scope::Github;
    type Feature = Git;
    type Target = Workspace;

    fn target(&self) -> Result<Workspace> {
        Workspace::sandbox_or_host(&self.sandbox)
    }

    fn describe(&self) -> Description {
        Description::new(Category::Other, "Cloned", "clone", &self.repo_id)
    }

    async fn run(self, workspace: Workspace, context: &Context<Git>) -> Result<Reply> {
        let (_, repository) = find(context, &self.repo_id)?;
        let name = &repository.name;
        let asked = optional_branch(&self.branch)?;
        let (workspace_has_access, restricted) = match workspace.sandbox() {
            Some(sandbox) => restrict(context, sandbox, name).await?,
            None if context.feature.host_has(name) => (true, None),
            None => return Err(Error::invalid(not_on_host(name))),
        };
        // This only lists upstream's refs. Updating the mirror can be slow, and is left to the job.
        let refs = repository.list_upstream().await?;
        let branch = asked.or(refs.default_branch());
        let listed = branch.and_then(|branch| refs.branch(branch));
        if let (Some(branch), None) = (asked, listed) {
            return Err(Error::not_found(format!("{name} has no branch {branch}.")));
        }

        let target = if self.path.is_empty() { name.rsplit('/').next().unwrap_or_default() } else { &self.path };
        let env = [("URL", repository.url.text.as_str()), ("BRANCH", branch.unwrap_or_default()), ("TARGET", target)];
        let mut run = Run::script(include_str!("checkout.sh"), context.wait(None));
        let job = workspace.job(run.job);
        run.env = env.map(|(name, value)| (name.to_owned(), value.to_owned())).into();
        run.label = Some(format!("checkout of {name}"));
        run.git = route(&context.feature, &context.caller, &job, Some(name));
        let report = shell::start(&context.with(context.feature.workspaces.clone()), &job, &run).await?;
        if report.ending.is_failure() {
            return Err(Error::invalid(format!("The checkout failed: {}", report.stderr)));
        }

        let (cloned, directory) = report.stdout.trim_end().split_once(' ').unwrap_or_default();
        let commit = Some(cloned).filter(|cloned| is_id(cloned)).or(listed);
        let unfinished = (report.ending.status == Status::Running).then(|| job.to_string());
        let mut note = match &unfinished {
            Some(job) => format!("It is still being cloned: wait for that with read_job and job={job}."),
            None => format!("Its files are in {directory}."),
        };
        if !workspace_has_access {
            note += " git there cannot pull or push until sandbox_update gives the sandbox this in repositories. \
                     commit_and_push_to_github works.";
        }
        note.extend(restricted);
        let summary = match branch.zip(commit) {
            Some((branch, commit)) => {
                repository.views.add(vec![view(context, "", commit, None)]).await;
                format!("{name} has {branch} at {commit}.")
            }
            None => format!("{name} is empty, or has no default branch."),
        };
        let facts = json!({ "branch": branch, "commit": commit, "path": target, "note": note });
        let reply = Reply::both(format!("{summary} {note}"), with(facts, json!({ "job": unfinished })));
        Ok(reply.with_facts(Facts { commit: commit.map(Into::into), ..Facts::of_job(unfinished) }))
    }
}

/// Keeps the clone from tokens without `git`. Returns whether the sandbox has the repository, and what to add to the note.
async fn restrict(
    context: &Context<Git>,
    sandbox: &SandboxName,
    repository: &String,
) -> Result<(bool, Option<String>)> {
    let info = context.ask_runner(&Describe(sandbox.clone())).await?;
    let spec = info.spec.unwrap_or_default();
    let mut note = restriction(spec.needs, spec.needs.union(Rights::GIT)).map(|sentence| format!(" {sentence}"));
    if let Some(note) = &mut note
        && context.ask_runner(&Update { needs: Rights::GIT, ..Update::of(SandboxRef::Id(info.id)) }).await?.was_stopped
    {
        *note += " It was stopped for that, which ended its jobs.";
    }
    Ok((spec.repositories.contains(repository), note))
}
