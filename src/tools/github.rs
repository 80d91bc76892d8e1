//! The GitHub tools. Files pass through the server, and the token stays in it.

use std::time::Duration;

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::params::Type::{Boolean, Integer, List, Text};
use super::params::{optional, required};
use super::{Effect, Reply, Tool, files, sandbox_param, typed};
use crate::app::App;
use crate::common::{from_base64, hex, list, random};
use crate::config::Config;
use crate::github::{Change, Entry, MAX_FILE, Repository, check_branch, check_path};
use crate::wire::work::{JobReport, PAGE, Run, Source, Status, Work, WriteFile, with_notices};
use crate::workspace::{Place, Stream};

const MAX_COMMIT: usize = 50 << 20;
const MAX_ARCHIVE: usize = 1 << 30;
const DEADLINE: Duration = Duration::from_secs(48);

#[derive(Clone, Copy, PartialEq)]
pub enum Action {
    Read,
    Checkout,
    Commit,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Arguments {
    repo_id: String,
    branch: String,
    file_path: String,
    byte_offset: usize,
    path: String,
    commit_message: String,
    files: Vec<WriteFile>,
    paths: Vec<String>,
    cwd: String,
    create_pr: bool,
    pr_title: String,
}

pub fn tools(config: &Config) -> Vec<Tool> {
    let repo_id = || required("repo_id", Text, "owner/repo");
    let branch = || optional("branch", Text, "Default: the default branch");
    let tool = |name, title, effect, action, description: &str, params| {
        Tool::new(name, title, effect, super::Action::GitHub(action), description, params)
    };
    let listed = list(config.github.repos.keys().take(20).map(|name| &name.0));
    let tools = [
        tool(
            "read_github_file",
            "Read a file on GitHub",
            Effect::Reads,
            Action::Read,
            &format!("Read a file, or list a directory, in one of the owner's GitHub repositories: {listed}."),
            vec![
                repo_id(),
                required("file_path", Text, "Empty for the root"),
                branch(),
                optional("byte_offset", Integer(0, i64::MAX), "To read on"),
            ],
        ),
        tool(
            "checkout_github_repo",
            "Check out a GitHub repository",
            Effect::Adds,
            Action::Checkout,
            "Put a listed repository's files in a workspace, without history or remote. \
             git status there shows your changes; push them with commit_and_push_to_github.",
            vec![
                repo_id(),
                branch(),
                optional("path", Text, "A new or empty directory. Default: the repository's name"),
                sandbox_param(),
            ],
        ),
        tool(
            "commit_and_push_to_github",
            "Commit to GitHub",
            Effect::Runs,
            Action::Commit,
            "Make one commit on top of a branch that the owner lets you write, and optionally open a pull \
             request. Each file is replaced whole. A new branch starts from the default one.",
            vec![
                repo_id(),
                required("branch", Text, ""),
                required("commit_message", Text, ""),
                optional("files", files::list_type(), "Contents given inline"),
                optional(
                    "paths",
                    List(Box::new(Text), 500),
                    "Files to take from the workspace, relative to cwd. One that is missing there is deleted",
                ),
                optional("cwd", Text, "The checkout's directory"),
                optional("create_pr", Boolean, ""),
                optional("pr_title", Text, "Default: the message's first line"),
                sandbox_param(),
            ],
        ),
    ];
    tools.into_iter().filter(|_| !config.github.repos.is_empty()).collect()
}

pub async fn act(app: &App, action: Action, place: Place, arguments: Map<String, Value>) -> Result<Reply, String> {
    let arguments: Arguments = typed(arguments)?;
    let repository = app.github.find(&arguments.repo_id)?;
    let branch = Some(arguments.branch.as_str()).filter(|branch| !branch.is_empty());
    branch.map(check_branch).transpose()?;
    let work = async {
        match action {
            Action::Read => read(repository, &arguments, branch).await,
            Action::Checkout => checkout(app, repository, &place, &arguments.path, branch).await,
            Action::Commit => commit(app, repository, &place, &arguments).await,
        }
    };
    tokio::time::timeout(DEADLINE, work)
        .await
        .map_err(|_| "That took too long, and the outcome is unknown. The same call again is safe.")?
}

async fn read(repository: &Repository, arguments: &Arguments, branch: Option<&str>) -> Result<Reply, String> {
    let path = arguments.file_path.trim_start_matches("./").trim_matches('/');
    if !matches!(path, "" | ".") {
        check_path(path)?;
    }
    let whole = match repository.read(if path == "." { "" } else { path }, branch).await? {
        Entry::File(bytes) if bytes.contains(&0) => {
            format!("[This is a binary file of {} bytes. Use checkout_github_repo.]", bytes.len())
        }
        Entry::File(bytes) => String::from_utf8_lossy(&bytes).into_owned(),
        Entry::Directory(listing) => listing,
    };
    let start = whole.floor_char_boundary(arguments.byte_offset);
    let end = whole.floor_char_boundary(start + PAGE);
    let notice = (end < whole.len())
        .then(|| format!("Bytes {start} to {end} of {}. Read on with byte_offset={end}.", whole.len()));
    let page = whole.get(start..end).unwrap_or_default();
    Ok(Reply { content: with_notices(page.into(), notice.as_slice()), ..Reply::default() })
}

async fn checkout(
    app: &App,
    repository: &Repository,
    place: &Place,
    path: &str,
    branch: Option<&str>,
) -> Result<Reply, String> {
    let archive = format!("/tmp/checkout-{}.tar.gz", hex(&random::<8>()));
    let file = Stream::open(&app.workspaces, place, Source::NewFile(archive.clone())).await?;
    let branch = match branch {
        Some(branch) => branch.to_owned(),
        None => repository.default_branch().await?,
    };
    let commit = repository
        .head(&branch)
        .await?
        .ok_or_else(|| format!("{} has no branch {branch}, or the token cannot see it.", repository.name))?;
    let mut download = repository.archive(&commit).await?;
    let mut size = 0;
    while let Some(piece) = download.chunk().await.map_err(|_| "The download broke off. Try again.")? {
        size += piece.len();
        if size > MAX_ARCHIVE {
            return Err("The repository is over 1 GiB.".into());
        }
        file.write(&piece).await?;
    }
    file.keep().await?;

    let target = if path.is_empty() { repository.name.rsplit('/').next().unwrap_or_default() } else { path };
    let env = [("ARCHIVE", archive), ("TARGET", target.into()), ("COMMIT", commit.clone())]
        .map(|(name, value)| (name.to_owned(), value))
        .into();
    let run = Run {
        env,
        label: Some(format!("checkout of {}", repository.name)),
        ..Run::script(include_str!("checkout.sh"), Duration::from_secs(15))
    };
    let job = place.job_name(run.job);
    let report: JobReport = app.workspaces.work(place, &Work::Run(run)).await?;
    let note = match report.ending.status {
        _ if report.ending.is_failure() => return Err(format!("The checkout failed: {}", report.stderr)),
        Status::Running => format!("It is still being unpacked: wait for that with read_job and job={job}."),
        _ => format!("Its files are in {}.", report.stdout.trim_end()),
    };
    Ok(Reply::both(
        format!("{} has {branch} at {commit}. {note}", repository.name),
        json!({ "branch": branch, "commit": commit, "path": target, "note": note }),
    ))
}

async fn commit(app: &App, repository: &Repository, place: &Place, arguments: &Arguments) -> Result<Reply, String> {
    let Arguments { branch, commit_message: message, files, paths, .. } = arguments;
    let mut all: Vec<&str> =
        files.iter().map(|file| &file.path).chain(paths).map(|path| path.trim_start_matches("./")).collect();
    repository.check_writable(branch, all.iter().copied())?;
    all.sort_unstable();
    if all.is_empty() || message.trim().is_empty() || all.windows(2).any(|pair| pair.first() == pair.last()) {
        return Err("A commit needs a commit_message, and files or paths, with each file named once.".into());
    }

    let changes = gather(app, place, arguments).await?;
    let commit = repository.commit(branch, message, &changes).await?;
    let deleted: Vec<&str> =
        changes.iter().filter(|change| change.content.is_none()).map(|change| change.path.as_str()).collect();
    let (subject, body) = message.trim().split_once('\n').unwrap_or((message.trim(), ""));
    let title = if arguments.pr_title.is_empty() { subject } else { &arguments.pr_title };
    let request =
        if arguments.create_pr { Some(repository.pull_request(branch, title, body.trim()).await) } else { None };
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
    Ok(Reply { is_error: matches!(request, Some(Err(_))), ..Reply::both(note, facts) })
}

/// The files given inline, and those named in the workspace.
async fn gather(
    app: &App,
    place: &Place,
    Arguments { files, paths, cwd, .. }: &Arguments,
) -> Result<Vec<Change>, String> {
    let mut changes = Vec::new();
    let mut total = 0;
    let mut add = |path: &str, content: Option<Vec<u8>>, executable| {
        let size = content.as_ref().map_or(0, Vec::len);
        total += size;
        if size > MAX_FILE || total > MAX_COMMIT {
            return Err(format!("{path} is too large: a file can have 10 MiB, and a commit 50 MiB."));
        }
        changes.push(Change { path: path.trim_start_matches("./").into(), content, executable });
        Ok(())
    };
    for WriteFile { path, content, encoding, .. } in files {
        let bytes = match encoding.as_deref() {
            Some("base64") => from_base64(content).map_err(|_| format!("The content of {path} is not base64."))?,
            _ => content.clone().into(),
        };
        add(path, Some(bytes), None)?;
    }
    let cwd = if cwd.is_empty() { "." } else { cwd };
    let exists = async |path: String| app.workspaces.work::<bool>(place, &Work::Exists(path)).await;
    for path in paths {
        let local = format!("{cwd}/{path}");
        if !exists(local.clone()).await? {
            // With a wrong cwd, every path would be taken for a deletion.
            if !exists(format!("{cwd}/.git")).await? {
                return Err(format!(
                    "There is no {local}. To delete a file, cwd must be the checkout's directory, which has .git."
                ));
            }
            add(path, None, None)?;
            continue;
        }
        let file = Stream::open(&app.workspaces, place, Source::File(local)).await?;
        let mut content = Vec::new();
        while content.len() <= MAX_FILE
            && let Some(piece) = file.read().await?
        {
            content.extend(piece);
        }
        add(path, Some(content), Some(file.opened.executable))?;
    }
    Ok(changes)
}
