//! Takes files from a workspace for a commit, as git would store them, and asks their checkout what it is based on.

use std::time::Duration;

use futures_util::TryStreamExt;

use crate::base::crypto::random;
use crate::base::encoding::hex;
use crate::protocol::error::{Error, Result};
use crate::protocol::request::broken;
use crate::protocol::worker::{Download, Exists, Run};
use crate::server::call::context::Context;
use crate::server::git::repository::{Change, MAX_FILE, lfs_refusal};
use crate::server::git::state::Git;
use crate::server::names::Workspace;

const MAX_COMMIT: usize = 50 << 20;
const DESCRIBE_TIME: Duration = Duration::from_secs(20);

pub struct Checkout {
    /// Identifies the checkout, as the viewer of the files that are committed from it.
    pub name: String,
    /// The checkout's most recent commits. The workspace reports them and could lie, so they guard against mistakes
    /// only.
    pub commits: Vec<String>,
}

/// Adds a change for each path. Returns the checkout, if `cwd` is in one.
pub async fn read(
    context: &Context<Git>,
    workspace: &Workspace,
    cwd: &str,
    paths: &[String],
    changes: &mut Vec<Change>,
) -> Result<Option<Checkout>> {
    let first = changes.len();
    for path in paths {
        add(changes, read_one(context, workspace, cwd, path).await?)?;
    }
    let converted = format!("/tmp/commit-{}", hex(&random::<8>()));
    let script = |text: &str| Run {
        cwd: Some(cwd.into()),
        env: [("CONVERTED".to_owned(), converted.clone())].into(),
        timeout_ms: Some(DESCRIBE_TIME.as_millis() as u64),
        unlisted: true,
        ..Run::script(text, DESCRIBE_TIME)
    };
    let describe = Run { stdin: Some(paths.join("\n") + "\n"), ..script(include_str!("describe.sh")) };
    let report = context.work(workspace, &describe).await?;
    if report.ending.exit_code != Some(0) || report.omitted.is_some() {
        return Err(Error::unavailable(format!(
            "Nothing was committed, as git cannot read the checkout. {}",
            report.stderr
        )));
    }
    let values = |wanted: &'static str| report.stdout.lines().filter_map(move |line| line.strip_prefix(wanted));
    let indexes = |wanted| values(wanted).filter_map(|index| index.parse::<u16>().ok()).map(usize::from);

    let take_converted = async {
        for index in indexes("converted ") {
            if let Some(change) = changes.get_mut(first + index) {
                change.content = Some(download(context, workspace, format!("{converted}/{index}")).await?.0);
            }
            check_sizes(changes)?;
        }
        Result::Ok(())
    };
    let taken = take_converted.await;
    if values("converted ").next().is_some() {
        context.work(workspace, &script("rm -rf -- \"$CONVERTED\"")).await?;
    }
    taken?;
    if let Some(path) = indexes("lfs ").find_map(|index| paths.get(index)) {
        return Err(lfs_refusal(path));
    }
    let commits = values("commit ").map(Into::into).collect();
    Ok(values("top ").next().map(|top| Checkout { name: format!("{top} in {workspace}"), commits }))
}

pub fn add(changes: &mut Vec<Change>, change: Change) -> Result<()> {
    changes.push(change);
    check_sizes(changes)
}

fn check_sizes(changes: &[Change]) -> Result<()> {
    let mut total = 0;
    for Change { path, content, .. } in changes {
        let size = content.as_ref().map_or(0, Vec::len);
        total += size;
        if size > MAX_FILE || total > MAX_COMMIT {
            return Err(Error::limit(format!(
                "{path} is too large: here a file can have 10 MiB, and a commit 50 MiB. Use git in run_command."
            )));
        }
    }
    Ok(())
}

async fn read_one(context: &Context<Git>, workspace: &Workspace, cwd: &str, path: &str) -> Result<Change> {
    let local = format!("{cwd}/{path}");
    if context.work(workspace, &Exists(local.clone())).await? {
        let (content, executable) = download(context, workspace, local).await?;
        return Ok(Change::new(path, Some(content), Some(executable)));
    }
    // With a wrong cwd, every path would be taken for a deletion.
    if !context.work(workspace, &Exists(format!("{cwd}/.git"))).await? {
        return Err(Error::not_found(format!(
            "There is no {local}. To delete a file, cwd must be the checkout's directory, which has .git."
        )));
    }
    Ok(Change::new(path, None, None))
}

/// Returns a file's content, and whether it is executable. It stops reading once it has more than `MAX_FILE` bytes.
async fn download(context: &Context<Git>, workspace: &Workspace, path: String) -> Result<(Vec<u8>, bool)> {
    let (info, mut stream) = context.runner().open(workspace, &Download::whole(path), context.deadline).await?;
    let mut content = Vec::new();
    while content.len() <= MAX_FILE
        && let Some(piece) = stream.reader.try_next().await.map_err(broken)?
    {
        content.extend(piece);
    }
    Ok((content, info.executable))
}
