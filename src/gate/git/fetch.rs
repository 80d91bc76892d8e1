//! Turns a ref into a commit, and brings over all that its deploy needs.

use std::fs::File;

use anyhow::{Context, anyhow, ensure};

use super::manifest::Manifest;
use super::remote::Remote;
use super::repository::Repository;
use super::tree::{self, SUBMODULE};
use super::{lfs, submodules};
use crate::base::crypto::random;
use crate::base::encoding::hex;
use crate::base::text::{list, one_line, without_credentials};
use crate::base::time::now_ms;
use crate::gate::disk;

const MAX_SUBMODULES: usize = 100;
const MAX_NOTES: usize = 10;

pub struct Fetched {
    /// The full name of the ref.
    pub name: String,
    pub commit: String,
    pub subject: String,
    /// What the commit has that its deploy leaves out.
    pub notes: Vec<String>,
}

/// Holds the copy's lock, so nothing that it has fetched is pruned while it lives. Its errors are reasons for a
/// refusal.
pub struct Fetcher<'a> {
    repository: &'a Repository<'a>,
    _lock: File,
}

/// What a commit needs beside its own files.
#[derive(Default)]
struct Needs {
    with_large_files: bool,
    manifest: Manifest,
    notes: Vec<String>,
}

impl<'a> Fetcher<'a> {
    pub fn new(repository: &'a Repository) -> Result<Self, String> {
        Ok(Self {
            repository,
            _lock: repository.lock(repository.deadline.remaining()).map_err(|error| failure(repository, &error))?,
        })
    }

    /// The names of the refs that the repository has, of those that match `patterns`.
    pub fn offered(&self, patterns: &[String]) -> Result<Vec<String>, String> {
        let patterns: Vec<&str> = patterns.iter().map(String::as_str).collect();
        let listing = Remote::of_project(self.repository).run(&["ls-remote", "--refs"], &patterns);
        let listing = listing.map_err(|error| failure(self.repository, &error))?;
        Ok(listing.lines().filter_map(|line| Some(line.split_once('\t')?.1.into())).collect())
    }

    /// Fetches the commit that exactly one of `names` now points at, ready for a deploy.
    pub fn fetch(&self, names: &[String]) -> Result<Fetched, String> {
        let (fetched, manifest) = self.resolve(names, true)?;
        manifest.save(self.repository, &fetched.commit).map_err(|error| failure(self.repository, &error))?;
        Ok(fetched)
    }

    pub(super) fn resolve(&self, names: &[String], with_large_files: bool) -> Result<(Fetched, Manifest), String> {
        let offered = self.offered(names)?;
        let mut found = names.iter().filter(|name| offered.contains(name));
        let name = match (found.next(), found.next()) {
            (Some(name), None) => name.clone(),
            (None, _) => {
                let missing = names.join(" or ");
                return Err(format!(
                    "The repository has no {missing}. Push it first. A ref is a branch or a tag, not a commit's id."
                ));
            }
            _ => return Err(format!("That ref is both a branch and a tag. Give one of: {}.", list(names))),
        };
        let failed = |error| failure(self.repository, &error);
        let remote = Remote::of_project(self.repository);
        // A git that has outlived its gate cannot write to this ref. The names sort by age.
        let incoming = format!("refs/incoming/{:014}-{}", now_ms(), hex(&random::<4>()));
        fetch_into(&remote, &name, &incoming).map_err(failed)?;
        // The caller's text is never looked up as a revision: git would take `v1-0-gabc1234` for any commit.
        let newest = self.repository.commits(&format!("{incoming}^{{commit}}"), 1).ok().and_then(|mut log| log.pop());
        let commit = newest.ok_or_else(|| format!("{name} is not a commit."))?;
        let mut needs = Needs { with_large_files, ..Needs::default() };
        self.repository.text(&["update-ref", &format!("refs/kept/{}", commit.id), &commit.id]).map_err(failed)?;
        self.fetch_needs(&remote, "", &commit.id, &mut needs).map_err(failed)?;
        let Needs { manifest, mut notes, .. } = needs;
        if notes.len() > MAX_NOTES {
            let more = notes.split_off(MAX_NOTES - 1).len();
            notes.push(format!("{more} more are left out in such ways."));
        }
        Ok((Fetched { name, commit: commit.id, subject: commit.subject, notes }, manifest))
    }

    /// Fetches a commit's Git LFS objects and, recursively, its submodules. `prefix` is its path in the project.
    fn fetch_needs(&self, remote: &Remote, prefix: &str, commit: &str, needs: &mut Needs) -> anyhow::Result<()> {
        let repository = self.repository;
        let shown = |path: &str| one_line(&format!("{prefix}{path}"), 200);
        let files = tree::list(repository, commit)?;
        if needs.with_large_files {
            let (tracked, stray): (Vec<_>, Vec<_>) =
                lfs::pointers(repository, commit, &files)?.into_iter().partition(|pointer| pointer.is_tracked);
            lfs::fetch(repository, remote, commit, &tracked)?;
            needs
                .manifest
                .large_files
                .extend(tracked.into_iter().map(|file| (format!("{prefix}{}", file.path), file.id)));
            needs.notes.extend(stray.iter().map(|file| {
                format!(
                    "{} stays a Git LFS pointer, since .gitattributes does not give it filter=lfs.",
                    shown(&file.path)
                )
            }));
        }
        let links: Vec<_> = files.iter().filter(|(_, entry)| entry.mode == SUBMODULE).collect();
        let urls =
            if links.is_empty() { Default::default() } else { submodules::urls(repository, commit, &remote.url) };
        for (path, link) in links {
            let url = std::str::from_utf8(path).ok().and_then(|path| urls.get(path));
            let path = String::from_utf8_lossy(path);
            let Some(url) = url.filter(|url| submodules::is_allowed(&repository.project.submodules, url)) else {
                let reason = url.map_or(".gitmodules has no URL for it".into(), |url| {
                    format!("the owner's `submodules` does not allow {}", one_line(&without_credentials(url), 200))
                });
                needs.notes.push(format!("The submodule {} is left out: {reason}.", shown(&path)));
                continue;
            };
            ensure!(
                needs.manifest.submodules.len() < MAX_SUBMODULES,
                "the commit has over {MAX_SUBMODULES} submodules"
            );
            let remote = Remote::of_submodule(repository, url.clone());
            let kept = format!("refs/kept/{}", link.id);
            if repository.text(&["show-ref", "--verify", &kept]).is_err() {
                fetch_into(&remote, &link.id, &kept).with_context(|| format!("the submodule {}", shown(&path)))?;
            }
            repository.commit(&link.id).ok_or_else(|| anyhow!("the submodule {} is not a commit", shown(&path)))?;
            let prefix = format!("{prefix}{path}/");
            needs.manifest.submodules.insert(prefix.clone(), link.id.clone());
            self.fetch_needs(&remote, &prefix, &link.id, needs)?;
        }
        Ok(())
    }
}

fn fetch_into(remote: &Remote, source: &str, destination: &str) -> anyhow::Result<()> {
    let command = ["fetch", "--quiet", "--no-tags", "--no-recurse-submodules"];
    remote.run(&command, &[&format!("+{source}:{destination}")]).map(drop)
}

fn failure(repository: &Repository, error: &anyhow::Error) -> String {
    let is_full = repository.directory.parent().is_some_and(disk::is_full);
    let cause = if is_full { "the disk that holds the gate's state is full. " } else { "" };
    format!("The fetch failed: {cause}{}", one_line(&format!("{error:#}"), 900).trim_end())
}
