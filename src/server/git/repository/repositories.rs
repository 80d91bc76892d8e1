//! The listed repositories, and where each keeps its mirror.

use std::collections::{BTreeMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::Stream;

use super::lfs::Lfs;
use super::mirror::Mirror;
use super::process::Programs;
use super::refs::Refs;
use super::rules::Rules;
use super::scratch::Scratch;
use super::upstream::Upstream;
use super::views::Views;
use crate::base::crypto::sha256;
use crate::base::encoding::hex;
use crate::base::text::{list, one_line};
use crate::protocol::error::{Error, Result};
use crate::server::git::settings::{GitRepository, Settings};
use crate::server::git::url::GitUrl;
use crate::server::redact::Redactor;
use crate::server::workspaces::settings::Setup;

/// The mirrors' directory, in the state directory. All of it can be fetched again.
const DIRECTORY: &str = "git";
const SCRATCH: &str = "tmp";
/// The mirror's name, in each repository's directory.
const MIRROR: &str = "mirror.git";
const VIEWS: &str = "views.json";

pub struct Repositories {
    all: Vec<Arc<Repository>>,
    directory: PathBuf,
}

pub struct Repository {
    pub name: String,
    pub url: GitUrl,
    /// The repository's path in a request from a workspace.
    pub address: String,
    /// The URLs that lead to it, each without `.git`.
    pub spellings: Vec<String>,
    pub rules: Rules,
    pub lfs: Lfs,
    pub views: Views,
    pub(super) upstream: Arc<Upstream>,
    pub(super) mirror: Mirror,
    pub(super) scratch: Scratch,
}

impl Repositories {
    /// Reads the credentials. It touches neither the network nor the state directory.
    pub fn open(settings: &Settings, setup: &Setup, redactor: &Redactor) -> anyhow::Result<Self> {
        let directory = std::path::absolute(setup.state_dir.join(DIRECTORY))?;
        let programs = Programs(setup.settings.trusted_path());
        let scratch = Scratch(directory.join(SCRATCH));
        let timeout = Duration::from_secs(settings.git.timeout_seconds.0 as u64);
        let listed = settings.repositories()?;
        let mut all = Vec::new();
        for (name, repository) in &listed {
            let url = repository.url.clone();
            let upstream = Upstream::open(name, repository, timeout, programs.clone(), scratch.clone(), redactor)?;
            let upstream = Arc::new(upstream);
            let own = directory.join(format!("{}-{}", name.replace('/', "-"), hex(sha256(&url.text).split_at(4).0)));
            let is_github = settings.github.repos.keys().any(|github| github.0 == *name);
            all.push(Arc::new(Repository {
                name: name.clone(),
                address: url.address(),
                spellings: spellings(name, &url, is_github, &listed),
                url,
                rules: Rules::of(name, repository),
                lfs: Lfs::new(upstream.clone()),
                views: Views::new(own.join(VIEWS)),
                upstream,
                mirror: Mirror { directory: own.join(MIRROR), programs: programs.clone() },
                scratch: scratch.clone(),
            }));
        }
        Ok(Self { all, directory })
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arc<Repository>> {
        self.all.iter()
    }

    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub fn find(&self, name: &str) -> Result<&Arc<Repository>> {
        let exact = self.iter().find(|repository| repository.name == name);
        exact.or_else(|| self.iter().find(|repository| repository.name.eq_ignore_ascii_case(name))).ok_or_else(|| {
            Error::not_found(format!(
                "`{}` is not one of the owner's listed repositories, which are: {}.",
                one_line(name, 100),
                list(self.iter().map(|repository| &repository.name))
            ))
        })
    }

    /// Removes the mirrors of repositories that are no longer listed, and what a crash has left.
    pub fn remove_unlisted(&self) {
        Scratch(self.directory.join(SCRATCH)).remove_leftovers();
        for path in std::fs::read_dir(&self.directory).into_iter().flatten().flatten().map(|entry| entry.path()) {
            let is_ours = path.join(MIRROR).exists() || path.join(VIEWS).exists();
            if is_ours && !self.iter().any(|listed| listed.mirror.directory.starts_with(&path)) {
                match std::fs::remove_dir_all(&path) {
                    Ok(()) => tracing::info!("removed {}, as its repository is no longer listed", path.display()),
                    Err(error) => tracing::warn!("cannot remove {}: {error}", path.display()),
                }
            }
        }
    }
}

/// The listed URL, and the other ways to write it that cannot also mean another repository, such as one at another
/// port.
fn spellings(name: &str, url: &GitUrl, is_github: bool, listed: &BTreeMap<String, GitRepository>) -> Vec<String> {
    let others = listed.iter().filter(|(other, _)| *other != name);
    let taken: Vec<String> = others.flat_map(|(_, other)| other.url.spellings()).collect();
    let mut spellings = url.spellings();
    let mut guessed = spellings.split_off(1);
    // GitHub ignores case, but git's rules for rewriting a URL do not.
    if is_github && name != name.to_lowercase() {
        guessed.extend(url.spellings().iter().map(|spelling| spelling.to_lowercase()));
    }
    spellings.extend(guessed.into_iter().filter(|spelling| !taken.contains(spelling)));
    spellings
}

impl Repository {
    /// Brings the mirror up to date, and returns its refs.
    pub async fn refresh(&self) -> Result<Refs> {
        self.mirror.refresh(&self.upstream).await
    }

    /// Asks upstream, and leaves the mirror alone.
    pub async fn list_upstream(&self) -> Result<Refs> {
        self.upstream.list().await
    }

    pub async fn check_writable(&self) -> Result<()> {
        self.upstream.check_writable().await
    }

    pub async fn remove_mirror_if_damaged(&self) -> Result<bool> {
        self.mirror.remove_if_damaged().await
    }

    /// One round of a fetch from the mirror. Without a request, it is the first, which says what there is.
    pub fn upload_pack(
        &self,
        is_version_2: bool,
        request: Option<Vec<u8>>,
    ) -> Result<impl Stream<Item = Bytes> + use<>> {
        let git = self.mirror.git().env("GIT_PROTOCOL", if is_version_2 { "version=2" } else { "" });
        let git = git.setting("uploadpack.allowFilter", "true").setting("uploadpack.allowAnySHA1InWant", "true");
        let git = git.args(["upload-pack", "--stateless-rpc"]).args(request.is_none().then_some("--advertise-refs"));
        git.args([&self.mirror.directory]).input(request.unwrap_or_default()).stream()
    }

    /// The mirror's branches and tags that are at one of these commits.
    pub async fn names_of(&self, ids: &[String]) -> Result<Vec<String>> {
        let ids: HashSet<&String> = ids.iter().collect();
        let refs = self.mirror.local_refs().await?.ids;
        Ok(refs.into_iter().filter(|(_, id)| ids.contains(id)).map(|(name, _)| name).collect())
    }
}
