//! Objects that are on their way upstream. They lie beside the mirror, and are checked before any is sent.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::{Stream, TryStreamExt};
use tokio::io::AsyncWriteExt;

use super::process::{Process, file_error};
use super::refs::{NO_ID, Refs, Update};
use super::repositories::Repository;
use super::scratch::ScratchDirectory;
use super::workflows::Workflows;
use crate::base::text::one_line;
use crate::protocol::error::{Error, Kind, Result};

/// A small pack can unpack to any size. git may allocate this much at once, beyond the limit for a file.
const ALLOCATION_MARGIN: u64 = 64 << 20;

/// Dropping it removes its objects.
pub struct Quarantine {
    pub repository: Arc<Repository>,
    directory: ScratchDirectory,
}

/// A push that keeps to every rule. Only this can be sent upstream.
pub struct Checked {
    quarantine: Quarantine,
    pub updates: Vec<Update>,
    /// The commits that upstream does not have yet, newest first.
    pub commits: Vec<String>,
}

impl Quarantine {
    pub fn new(repository: &Arc<Repository>) -> Result<Self> {
        let quarantine = Self { repository: repository.clone(), directory: repository.scratch.directory()? };
        let mirror = repository.mirror.directory.join("objects");
        std::fs::create_dir_all(quarantine.file("objects/info"))
            .and_then(|()| {
                std::fs::write(quarantine.file("objects/info/alternates"), mirror.as_os_str().as_encoded_bytes())
            })
            .map_err(file_error)?;
        Ok(quarantine)
    }

    /// A git that reads the mirror's refs and objects, and writes objects here.
    pub(super) fn git(&self) -> Process {
        let git = self.repository.mirror.git().env("GIT_OBJECT_DIRECTORY", self.file("objects"));
        git.env("GIT_ALLOC_LIMIT", (self.repository.rules.max_push_bytes + ALLOCATION_MARGIN).to_string())
    }

    pub(super) fn file(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub async fn receive(&self, pack: &mut (impl Stream<Item = io::Result<Bytes>> + Unpin)) -> Result<()> {
        let rules = &self.repository.rules;
        let mut file = tokio::fs::File::create(self.file("incoming")).await.map_err(file_error)?;
        let mut size = 0;
        while let Some(bytes) = pack.try_next().await.map_err(|_| Error::invalid("The push broke off."))? {
            size += bytes.len() as u64;
            if size > rules.max_push_bytes {
                return Err(rules.push_too_large());
            }
            file.write_all(&bytes).await.map_err(file_error)?;
        }
        file.flush().await.map_err(file_error)?;

        let git = self.git().args(["index-pack", "--stdin", "--fix-thin", "--strict", "--threads=1"]);
        let indexed = git.stdin(std::fs::File::open(self.file("incoming")).map_err(file_error)?).finish().await?;
        if indexed.code == Some(0) {
            return Ok(());
        }
        if indexed.stderr_contains("attempting to allocate") {
            return Err(rules.file_too_large("A file"));
        }
        let error = indexed.local_error();
        // A lack of disk, time or memory is not the pack's fault.
        if error.kind != Kind::Internal {
            return Err(error);
        }
        Err(Error::invalid(format!(
            "The push has a damaged or unsafe object, or lacks one: {}. \
             `git fsck` may find it. A shallow clone may need `git fetch --unshallow`.",
            one_line(&indexed.messages.join(" "), 600)
        )))
    }

    /// `refs` are those of the refreshed mirror.
    pub async fn check(self, refs: &Refs, updates: Vec<Update>) -> Result<Checked> {
        let rules = &self.repository.rules;
        rules.check_updates(&updates)?;
        for update in &updates {
            self.check_is_fast_forward(refs, update).await?;
        }
        let new = |command: &[&str]| {
            self.git().args(command).args(updates.iter().map(|update| &update.new)).args(["--not", "--all"])
        };
        // This also fails if any object is missing.
        let limit = format!("--filter=blob:limit={}", rules.max_push_bytes + 1);
        let large = new(&["rev-list", "--objects", "--quiet", &limit, "--filter-print-omitted"]).text().await?;
        if let Some(id) = large.lines().find_map(|line| line.strip_prefix('~')) {
            let paths =
                new(&["log", "-1", "-z", "--format=", "--name-only", &format!("--find-object={id}")]).text().await?;
            let path = paths.split('\0').find(|path| !path.is_empty());
            return Err(rules.file_too_large(&one_line(path.unwrap_or("A file"), 200)));
        }
        let commits = new(&["rev-list", "--parents"]).text().await?;
        Workflows { rules: rules.clone(), git: &|| self.git() }.check(&commits, refs).await?;
        let commits = commits.lines().filter_map(|line| line.split(' ').next()).map(Into::into).collect();
        Ok(Checked { quarantine: self, updates, commits })
    }

    async fn check_is_fast_forward(&self, refs: &Refs, Update { name, old, new }: &Update) -> Result<()> {
        if self.git().args(["cat-file", "-t", new]).finish().await?.stdout != b"commit\n" {
            return Err(Error::invalid(format!("{name} must be set to a commit that is in the push, or upstream.")));
        }
        if refs.ids.get(name).map_or(NO_ID, String::as_str) != old {
            return Err(Error::invalid(format!("{name} has moved meanwhile. Fetch, merge or rebase, and push again.")));
        }
        if old == NO_ID {
            return Ok(());
        }
        let is_ancestor = self.git().args(["merge-base", "--is-ancestor", old, new]).finish().await?;
        match is_ancestor.code {
            Some(0) => Ok(()),
            Some(1) => Err(Error::invalid(format!(
                "That would drop commits from {name}, and a force-push is not allowed. \
                 Fetch and merge, or push to a new branch."
            ))),
            _ => Err(is_ancestor.local_error()),
        }
    }
}

impl Checked {
    pub fn repository(&self) -> &Repository {
        &self.quarantine.repository
    }

    /// Succeeds only if upstream has taken all of it. Returns what upstream said.
    pub async fn send(self) -> Result<Vec<String>> {
        self.repository().upstream.push(self.quarantine.git(), &self.updates).await
    }
}
