//! Lists the files of a commit.

use std::collections::BTreeMap;

use anyhow::{Context, ensure};

use super::manifest::Manifest;
use super::repository::Repository;
use crate::base::text::one_line;

pub const EXECUTABLE: u32 = 0o100755;
pub const SYMLINK: u32 = 0o120000;
pub const SUBMODULE: u32 = 0o160000;
const DIRECTORY: u32 = 0o040000;

#[derive(PartialEq)]
pub struct Entry {
    pub mode: u32,
    pub id: String,
    pub size: u64,
}

/// A tree's files by path, which need not be UTF-8.
pub type Files = BTreeMap<Vec<u8>, Entry>;

/// Fails for a tree that git itself would never write, in which one entry could overwrite another unseen.
pub fn list(repository: &Repository, commit: &str) -> anyhow::Result<Files> {
    let listing = repository.bytes(&["ls-tree", "-r", "-t", "-l", "-z", "--end-of-options", commit])?;
    let mut files = Files::new();
    for record in listing.split(|&byte| byte == 0).filter(|record| !record.is_empty()) {
        let (path, entry) = parse(record).context("git's list of files is not understood")?;
        let mut halves = path.rsplitn(2, |&byte| byte == b'/');
        let is_named = halves.next().is_some_and(|name| ![&b""[..], b".", b".."].contains(&name));
        let is_placed =
            halves.next().is_none_or(|parent| files.get(parent).is_some_and(|parent| parent.mode == DIRECTORY));
        ensure!(
            is_named && is_placed && files.insert(path.into(), entry).is_none(),
            "the commit's tree is malformed at {}",
            one_line(&String::from_utf8_lossy(path), 200)
        );
    }
    files.retain(|_, entry| entry.mode != DIRECTORY);
    Ok(files)
}

/// Lists a commit's files, with those of the submodules that its deploy has.
pub fn list_all(repository: &Repository, commit: &str, manifest: &Manifest) -> anyhow::Result<Files> {
    let mut all = Files::new();
    for (prefix, commit) in manifest.parts(commit) {
        all.extend(
            list(repository, commit)?.into_iter().map(|(path, entry)| ([prefix.as_bytes(), &path].concat(), entry)),
        );
    }
    Ok(all)
}

pub fn mode_of(repository: &Repository, commit: &str, path: &str) -> anyhow::Result<Option<u32>> {
    let files = list_all(repository, commit, &Manifest::load(repository, commit)?)?;
    Ok(files.get(path.as_bytes()).map(|entry| entry.mode))
}

pub fn parse(record: &[u8]) -> Option<(&[u8], Entry)> {
    let mut halves = record.splitn(2, |&byte| byte == b'\t');
    let mut facts = std::str::from_utf8(halves.next()?).ok()?.split_whitespace();
    let mode = u32::from_str_radix(facts.next()?, 8).ok()?;
    let id = facts.nth(1)?.into();
    Some((halves.next()?, Entry { mode, id, size: facts.next()?.parse().unwrap_or(0) }))
}
