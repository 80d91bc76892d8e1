//! `commit_and_push_to_github`: one commit, made in the server and pushed under the same rules as any other.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use super::listed::{find, refresh};
use super::local_files::{self, Checkout, add};
use crate::base::encoding::from_base64;
use crate::base::text::list;
use crate::protocol::error::{Error, Result};
use crate::protocol::worker::WriteFile;
use crate::server::audit::activity::Category;
use crate::server::audit::job_facts::Facts;
use crate::server::call::context::Context;
use crate::server::call::description::Description;
use crate::server::call::reply::Reply;
use crate::server::call::tool::{Effect, Tool};
use crate::server::git::github::Api;
use crate::server::git::repository::{Change, Commit, NewCommit, Quarantine, Repository, View, check_path};
use crate::server::git::service::forward;
use crate::server::git::state::Git;
use crate::server::names::Workspace;
use crate::server::oauth::scope::Scope;
use crate::server::workspaces::tools::files::InlineFile;

/// Push whole files as one commit, without a clone. A new branch starts from the default one. For merges, use git.
#[derive(Deserialize, JsonSchema)]
pub struct CommitAndPushToGithub {
    /// owner/repo
    repo_id: String,
    branch: String,
    commit_message: String,
    #[serde(default)]
    #[schemars(length(max = 500))]
    files: Vec<InlineFile>,
    /// Files to take from cwd. A missing one is deleted
    #[serde(default)]
    #[schemars(length(max = 500))]
    paths: Vec<String>,
    /// The clone
    #[serde(default)]
    cwd: String,
    #[serde(default)]
    create_pr: bool,
    #[serde(default)]
    pr_title: String,
    /// Omit for the host
    #[serde(default)]
    sandbox: String,
}

impl Tool for CommitAndPushToGithub {
    const NAME: &str = "commit_and_push_to_github";
    const TITLE: &str = "Commit to GitHub";
    const EFFECT: Effect = Effect::Runs;
    const SCOPE: Scope = Scope::Github;
    type Feature = Git;
    /// `None` if all files are inline, since the call then touches no workspace.
    type Target = Option<Workspace>;

    fn target(&self) -> Result<Option<Workspace>> {
        let workspace = Workspace::sandbox_or_host(&self.sandbox)?;
        Ok((!self.paths.is_empty()).then_some(workspace))
    }

    fn describe(&self) -> Description {
        let paths = self.files.iter().map(|file| &file.path).chain(&self.paths);
        let lines: Vec<&str> = [&self.commit_message].into_iter().chain(paths).map(String::as_str).collect();
        Description::new(Category::Files, "Committed", "commit", format!("to {} of {}", self.branch, self.repo_id))
            .subject(lines.join("\n").replace("\n\n", "\n"))
            .sandbox(&self.sandbox)
    }

    async fn run(mut self, workspace: Option<Workspace>, context: &Context<Git>) -> Result<Reply> {
        let (api, repository) = find(context, &self.repo_id)?;
        for path in self.files.iter_mut().map(|file| &mut file.path).chain(&mut self.paths) {
            *path = path.trim_start_matches("./").into();
        }
        self.check(repository)?;

        let mut changes = Vec::new();
        for file in std::mem::take(&mut self.files) {
            add(&mut changes, inline_change(file.into())?)?;
        }
        let cwd = if self.cwd.is_empty() { "." } else { &self.cwd };
        let checkout = match &workspace {
            Some(workspace) => local_files::read(context, workspace, cwd, &self.paths, &mut changes).await?,
            None => None,
        };
        let refs = refresh(context, repository).await?;
        let viewers = self.note_what_was_seen(context, repository, checkout, &mut changes).await?;

        let new = NewCommit {
            branch: &self.branch,
            message: &self.commit_message,
            author: api.author(&repository.url.host).await,
            changes: &changes,
        };
        let Commit { id, push, blobs, replaced } = Quarantine::new(repository)?.commit(&refs, new).await?;
        let is_new = push.is_some();
        if let Some(push) = push {
            context.services.check_not_paused()?;
            forward(&context.services, &context.caller.client, None, push).await?;
        }
        let views = changes.iter().zip(blobs).zip(viewers).flat_map(|((change, blob), viewers)| {
            let path = &change.path;
            let commit = &id;
            viewers.into_iter().map(move |viewer| View {
                viewer,
                path: path.clone(),
                commit: commit.clone(),
                blob: blob.clone(),
            })
        });
        repository.views.add(views.collect()).await;

        let request = if self.create_pr { Some(self.pull_request(api).await) } else { None };
        let deleted: Vec<&str> =
            changes.iter().filter(|change| change.content.is_none()).map(|change| change.path.as_str()).collect();
        let branch = &self.branch;
        let mut note = if is_new {
            format!("Committed {id} to {branch}.")
        } else {
            format!("{branch} has these contents already, at {id}.")
        };
        if !deleted.is_empty() {
            note += &format!(" Deleted: {}.", list(&deleted));
        }
        if !replaced.is_empty() {
            note += &format!(" Replaced without having been read or checked out: {}.", list(&replaced));
        }
        match &request {
            Some(Ok(request)) => note += &format!(" Pull request: {request}"),
            Some(Err(reason)) => note += &format!(" The pull request was NOT opened. {reason}"),
            None => {}
        }
        let facts = json!({
            "commit": id,
            "branch": branch,
            "changed": is_new,
            "deleted": deleted,
            "pull_request": request.as_ref().and_then(|request| request.as_ref().ok()),
            "note": note,
        });
        let reply = Reply::both(note, facts).with_facts(Facts { commit: Some(id), ..Facts::default() });
        Ok(Reply { failure: request.and_then(Result::err).map(|error| error.kind), ..reply })
    }
}

impl CommitAndPushToGithub {
    /// Makes the checks that need no file to be read and nothing to be fetched.
    fn check(&self, repository: &Repository) -> Result<()> {
        repository.rules.check_branch(&self.branch)?;
        let mut all: Vec<&String> = self.files.iter().map(|file| &file.path).chain(&self.paths).collect();
        for path in &all {
            check_path(path)?;
            if repository.rules.is_workflow(path) {
                return Err(Error::invalid(format!(
                    "{path} would change a workflow. The owner can allow that with allow_workflows."
                )));
            }
        }
        all.sort_unstable();
        let has_message = !self.commit_message.trim().is_empty() && !self.commit_message.contains('\0');
        if all.is_empty() || !has_message || all.array_windows().any(|[one, next]| one == next) {
            return Err(Error::invalid(
                "A commit needs a commit_message, and files or paths, with each file named once.",
            ));
        }
        Ok(())
    }

    /// A file from a clone is based on that clone's history, and any other on what the caller last had from a tool.
    /// Returns, for each change, whose views of its file the commit will replace.
    async fn note_what_was_seen(
        &self,
        context: &Context<Git>,
        repository: &Repository,
        mut checkout: Option<Checkout>,
        changes: &mut [Change],
    ) -> Result<Vec<Vec<String>>> {
        if let Some(checkout) = &mut checkout {
            checkout.commits = repository.known(&checkout.commits).await?;
            // What was committed from here says nothing of a later clone in this place, or of another branch.
            checkout.name.extend(checkout.commits.first().map(|base| format!(" at {base}")));
        }
        let checkout = checkout.filter(|checkout| !checkout.commits.is_empty());
        let views = repository.views.all().await;
        let client = &context.caller.client;
        let note = |change: &mut Change| {
            let checkout = if self.paths.contains(&change.path) { checkout.as_ref() } else { None };
            let clients_view = View::find(&views, client, &change.path);
            let view = checkout.map_or(clients_view, |checkout| View::find(&views, &checkout.name, &change.path));
            change.seen = checkout.map(|checkout| checkout.commits.clone()).unwrap_or_default();
            change.seen.extend(view.map(|view| view.commit.clone()));
            change.seen_blob = view.filter(|view| !view.path.is_empty()).map(|view| view.blob.clone());
            // A client that has never read this file gets no view of it, so its next write is not checked either.
            [clients_view.map(|_| client.clone()), checkout.map(|checkout| checkout.name.clone())]
                .into_iter()
                .flatten()
                .collect()
        };
        Ok(changes.iter_mut().map(note).collect())
    }

    async fn pull_request(&self, api: &Api) -> Result<Value> {
        let message = self.commit_message.trim();
        let (subject, body) = message.split_once('\n').unwrap_or((message, ""));
        let title = if self.pr_title.is_empty() { subject } else { &self.pr_title };
        let (request, already_open) = match api.pull_request_of(&self.branch, "open").await? {
            Some(request) => (request, true),
            None => (api.open_pull_request(&self.branch, title, body.trim()).await?, false),
        };
        Ok(json!({ "number": request.number, "url": request.url, "already_open": already_open }))
    }
}

fn inline_change(WriteFile { path, content, is_base64, .. }: WriteFile) -> Result<Change> {
    let content = if is_base64 {
        from_base64(&content).map_err(|_| Error::invalid(format!("The content of {path} is not base64.")))?
    } else {
        content.into()
    };
    Ok(Change::new(&path, Some(content), None))
}
