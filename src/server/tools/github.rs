//! The GitHub tools. Files pass through the server, and the token stays in it.

use std::time::Duration;

use futures_util::TryStreamExt;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;

use super::context::Context;
use super::files::InlineFile;
use super::reply::Reply;
use super::tool::{Effect, Tool};
use crate::base::crypto::random;
use crate::base::encoding::{from_base64, hex};
use crate::base::text::list;
use crate::protocol::error::{Error, Result};
use crate::protocol::request::broken;
use crate::protocol::worker::{Download, Exists, PAGE, Run, Status, WriteFile, with_notices};
use crate::server::github::{Change, Entry, MAX_FILE, check_branch, check_path};
use crate::server::oauth::scope::Scope;
use crate::server::runner_client::Uploading;
use crate::server::workspace::Workspace;

const MAX_COMMIT: usize = 50 << 20;
const MAX_ARCHIVE: usize = 1 << 30;

/// Read a file, or list a directory, in one of the owner's GitHub repositories: {repositories}.
#[derive(Deserialize, JsonSchema)]
pub struct ReadGithubFile {
    /// owner/repo
    repo_id: String,
    /// Empty for the root
    file_path: String,
    /// Default: the default branch
    #[serde(default)]
    branch: String,
    /// To read on
    #[serde(default)]
    byte_offset: usize,
}

impl Tool for ReadGithubFile {
    const NAME: &str = "read_github_file";
    const TITLE: &str = "Read a file on GitHub";
    const EFFECT: Effect = Effect::Reads;
    const SCOPE: Scope = Scope::Github;
    type Target = ();

    fn target(&self) -> Result<()> {
        Ok(())
    }

    async fn run(self, (): (), context: &Context) -> Result<Reply> {
        let repository = context.services.github.find(&self.repo_id)?;
        let branch = optional_branch(&self.branch)?;
        let path = match self.file_path.trim_start_matches("./").trim_matches('/') {
            "" | "." => "",
            path => check_path(path).map(|()| path)?,
        };
        let whole = match repository.read(path, branch).await? {
            Entry::File(bytes) if bytes.contains(&0) => {
                format!("[This is a binary file of {} bytes. Use checkout_github_repo.]", bytes.len())
            }
            Entry::File(bytes) => String::from_utf8_lossy(&bytes).into_owned(),
            Entry::Directory(listing) => listing,
            Entry::Other => {
                return Err(Error::invalid(
                    "That is a link, a submodule, or a file of over 10 MiB. Use checkout_github_repo.",
                ));
            }
        };
        let start = whole.floor_char_boundary(self.byte_offset);
        let end = whole.floor_char_boundary(start + PAGE);
        let notice = (end < whole.len())
            .then(|| format!("Bytes {start} to {end} of {}. Read on with byte_offset={end}.", whole.len()));
        Ok(with_notices(whole.get(start..end).unwrap_or_default().into(), notice.as_slice()).into())
    }
}

/// Put a listed repository's files in a workspace, without history or remote. git status there shows your changes; push
/// them with commit_and_push_to_github.
#[derive(Deserialize, JsonSchema)]
pub struct CheckoutGithubRepo {
    /// owner/repo
    repo_id: String,
    /// Default: the default branch
    #[serde(default)]
    branch: String,
    /// A new or empty directory. Default: the repository's name
    #[serde(default)]
    path: String,
    /// Default: the host workspace
    #[serde(default)]
    sandbox: String,
}

impl Tool for CheckoutGithubRepo {
    const NAME: &str = "checkout_github_repo";
    const TITLE: &str = "Check out a GitHub repository";
    const EFFECT: Effect = Effect::Adds;
    const SCOPE: Scope = Scope::Github;
    type Target = Workspace;

    fn target(&self) -> Result<Workspace> {
        Workspace::sandbox_or_host(&self.sandbox)
    }

    async fn run(self, workspace: Workspace, context: &Context) -> Result<Reply> {
        let repository = context.services.github.find(&self.repo_id)?;
        let name = &repository.name;
        let branch = optional_branch(&self.branch)?;
        let archive = format!("/tmp/checkout-{}.tar.gz", hex(&random::<8>()));
        let mut file = Uploading::start(&context.services.runner, &workspace, &archive, context.deadline).await?;
        let branch = match branch {
            Some(branch) => branch.to_owned(),
            None => repository.default_branch().await?,
        };
        let commit = repository.head(&branch).await?;
        let commit = commit
            .ok_or_else(|| Error::not_found(format!("{name} has no branch {branch}, or the token cannot see it.")))?;
        let mut download = repository.archive(&commit).await?;
        let mut size = 0;
        while let Some(piece) =
            download.chunk().await.map_err(|_| Error::unavailable("The download broke off. Try again."))?
        {
            size += piece.len();
            if size > MAX_ARCHIVE {
                return Err(Error::limit("The repository is over 1 GiB."));
            }
            file.write(piece, context.deadline).await?;
        }
        file.finish(context.deadline).await?;

        let target = if self.path.is_empty() { name.rsplit('/').next().unwrap_or_default() } else { &self.path };
        let env = [("ARCHIVE", archive), ("TARGET", target.into()), ("COMMIT", commit.clone())];
        let run = Run {
            env: env.map(|(name, value)| (name.to_owned(), value)).into(),
            label: Some(format!("checkout of {name}")),
            ..Run::script(include_str!("checkout.sh"), Duration::from_secs(15).min(context.deadline.remaining() / 2))
        };
        let report = context.work(&workspace, &run).await?;
        let note = match report.ending.status {
            _ if report.ending.is_failure() => {
                return Err(Error::invalid(format!("The checkout failed: {}", report.stderr)));
            }
            Status::Running => {
                format!("It is still being unpacked: wait for that with read_job and job={}.", workspace.job(run.job))
            }
            _ => format!("Its files are in {}.", report.stdout.trim_end()),
        };
        Ok(Reply::both(
            format!("{name} has {branch} at {commit}. {note}"),
            json!({ "branch": branch, "commit": commit, "path": target, "note": note }),
        ))
    }
}

/// Make one commit on top of a branch that the owner lets you write, and optionally open a pull request. Each file is
/// replaced whole. A new branch starts from the default one.
#[derive(Deserialize, JsonSchema)]
pub struct CommitAndPushToGithub {
    /// owner/repo
    repo_id: String,
    branch: String,
    commit_message: String,
    /// Contents given inline
    #[serde(default)]
    #[schemars(length(max = 500))]
    files: Vec<InlineFile>,
    /// Files to take from the workspace, relative to cwd. One that is missing there is deleted
    #[serde(default)]
    #[schemars(length(max = 500))]
    paths: Vec<String>,
    /// The checkout's directory
    #[serde(default)]
    cwd: String,
    #[serde(default)]
    create_pr: bool,
    /// Default: the message's first line
    #[serde(default)]
    pr_title: String,
    /// Default: the host workspace
    #[serde(default)]
    sandbox: String,
}

impl Tool for CommitAndPushToGithub {
    const NAME: &str = "commit_and_push_to_github";
    const TITLE: &str = "Commit to GitHub";
    const EFFECT: Effect = Effect::Runs;
    const SCOPE: Scope = Scope::Github;
    /// With inline files alone, it touches no workspace.
    type Target = Option<Workspace>;

    fn target(&self) -> Result<Option<Workspace>> {
        let workspace = Workspace::sandbox_or_host(&self.sandbox)?;
        Ok((!self.paths.is_empty()).then_some(workspace))
    }

    async fn run(self, workspace: Option<Workspace>, context: &Context) -> Result<Reply> {
        let Self { repo_id, branch, commit_message: message, files, paths, cwd, create_pr, pr_title, .. } = self;
        let (repository, branch) = (context.services.github.find(&repo_id)?, &branch);
        let mut all: Vec<&str> =
            files.iter().map(|file| &file.path).chain(&paths).map(|path| path.trim_start_matches("./")).collect();
        repository.check_writable(branch, all.iter().copied())?;
        all.sort_unstable();
        if all.is_empty() || message.trim().is_empty() || all.windows(2).any(|pair| pair.first() == pair.last()) {
            return Err(Error::invalid(
                "A commit needs a commit_message, and files or paths, with each file named once.",
            ));
        }

        let mut changes = Vec::new();
        for file in files {
            add(&mut changes, inline_change(file.into())?)?;
        }
        if let Some(workspace) = &workspace {
            for path in paths {
                add(
                    &mut changes,
                    local_change(context, workspace, if cwd.is_empty() { "." } else { &cwd }, path).await?,
                )?;
            }
        }
        let commit = repository.commit(branch, &message, &changes).await?;
        let deleted: Vec<&str> =
            changes.iter().filter(|change| change.content.is_none()).map(|change| change.path.as_str()).collect();
        let (subject, body) = message.trim().split_once('\n').unwrap_or((message.trim(), ""));
        let title = if pr_title.is_empty() { subject } else { &pr_title };
        let request = if create_pr { Some(repository.pull_request(branch, title, body.trim()).await) } else { None };
        let mut note = if commit.is_new {
            format!("Committed {} to {branch}.", commit.id)
        } else {
            format!("{branch} has these contents already, at {}.", commit.id)
        };
        if !deleted.is_empty() {
            note += &format!(" Deleted: {}.", list(&deleted));
        }
        match &request {
            Some(Ok(request)) => note += &format!(" Pull request: {request}"),
            Some(Err(reason)) => note += &format!(" The pull request was NOT opened. {reason}"),
            None => {}
        }
        let facts = json!({
            "commit": commit.id,
            "branch": branch,
            "changed": commit.is_new,
            "deleted": deleted,
            "pull_request": request.as_ref().and_then(|request| request.as_ref().ok()),
            "note": note,
        });
        Ok(Reply { failure: request.and_then(Result::err).map(|error| error.kind), ..Reply::both(note, facts) })
    }
}

fn optional_branch(branch: &str) -> Result<Option<&str>> {
    if branch.is_empty() { Ok(None) } else { check_branch(branch).map(|()| Some(branch)) }
}

fn add(changes: &mut Vec<Change>, mut change: Change) -> Result<()> {
    let size = |change: &Change| change.content.as_ref().map_or(0, Vec::len);
    if size(&change) > MAX_FILE || size(&change) + changes.iter().map(size).sum::<usize>() > MAX_COMMIT {
        return Err(Error::limit(format!(
            "{} is too large: a file can have 10 MiB, and a commit 50 MiB.",
            change.path
        )));
    }
    change.path = change.path.trim_start_matches("./").into();
    changes.push(change);
    Ok(())
}

fn inline_change(WriteFile { path, content, is_base64, .. }: WriteFile) -> Result<Change> {
    let content = if is_base64 {
        from_base64(&content).map_err(|_| Error::invalid(format!("The content of {path} is not base64.")))?
    } else {
        content.into()
    };
    Ok(Change { path, content: Some(content), executable: None })
}

async fn local_change(context: &Context, workspace: &Workspace, cwd: &str, path: String) -> Result<Change> {
    let local = format!("{cwd}/{path}");
    if !context.work(workspace, &Exists(local.clone())).await? {
        // With a wrong cwd, every path would be taken for a deletion.
        if !context.work(workspace, &Exists(format!("{cwd}/.git"))).await? {
            return Err(Error::not_found(format!(
                "There is no {local}. To delete a file, cwd must be the checkout's directory, which has .git."
            )));
        }
        return Ok(Change { path, content: None, executable: None });
    }
    let (info, mut stream) = context.services.runner.open(workspace, &Download(local), context.deadline).await?;
    let mut content = Vec::new();
    while content.len() <= MAX_FILE
        && let Some(piece) = stream.reader.try_next().await.map_err(broken)?
    {
        content.extend(piece);
    }
    Ok(Change { path, content: Some(content), executable: Some(info.executable) })
}
