//! Finds a commit's Git LFS pointers, and fetches what they stand for.

use std::path::PathBuf;

use anyhow::{Context, bail};

use super::process::Process;
use super::remote::Remote;
use super::repository::Repository;
use super::tree::{Files, SYMLINK};
use crate::base::text::one_line;

pub const OBJECTS: &str = "lfs/objects";
const POINTER_SIZES: std::ops::Range<u64> = 100..1024;

pub struct Pointer {
    pub path: String,
    pub id: String,
    /// `.gitattributes` gives it to Git LFS. Any other stays a pointer in a clone too.
    pub is_tracked: bool,
}

/// The id of the object, if `content` is a pointer.
pub fn parse(content: &[u8]) -> Option<&str> {
    let rest = std::str::from_utf8(content).ok()?.strip_prefix("version https://git-lfs.github.com/spec/v1")?;
    let id = rest.lines().find_map(|line| line.strip_prefix("oid sha256:"))?;
    (id.len() == 64 && id.bytes().all(|byte| byte.is_ascii_hexdigit())).then_some(id)
}

pub fn pointers(repository: &Repository, commit: &str, files: &Files) -> anyhow::Result<Vec<Pointer>> {
    let small = || files.iter().filter(|(_, entry)| entry.mode != SYMLINK && POINTER_SIZES.contains(&entry.size));
    let mut blobs = repository.blobs(small().map(|(_, entry)| entry.id.as_str()))?;
    let mut pointers = Vec::new();
    for (path, _) in small() {
        if let Some(id) = parse(&blobs.read()?) {
            let path = String::from_utf8(path.clone()).context("the name of a Git LFS file is not UTF-8")?;
            pointers.push(Pointer { path, id: id.into(), is_tracked: false });
        }
    }
    if pointers.is_empty() {
        return Ok(pointers);
    }
    // Before 2.40, git reads a commit's attributes only through an index.
    let index = repository.directory.join("tmp_index");
    let with_index = |arguments: &[&str], input: String| {
        let mut git = repository.command();
        git.env("GIT_INDEX_FILE", &index).args(arguments);
        Process::start(git, input.into(), &repository.deadline)?.output()
    };
    with_index(&["read-tree", commit], String::new())?;
    let paths = pointers.iter().flat_map(|pointer| [&pointer.path, "\0"]).collect();
    let filters = with_index(&["check-attr", "--cached", "--stdin", "-z", "filter"], paths)?;
    std::fs::remove_file(&index)?;
    for (pointer, filter) in pointers.iter_mut().zip(filters.split(|&byte| byte == 0).skip(2).step_by(3)) {
        pointer.is_tracked = filter == b"lfs";
    }
    Ok(pointers)
}

pub fn fetch(repository: &Repository, remote: &Remote, commit: &str, pointers: &[Pointer]) -> anyhow::Result<()> {
    let missing = || pointers.iter().find(|pointer| !object(repository, &pointer.id).exists());
    if missing().is_none() {
        return Ok(());
    }
    if repository.text(&["lfs", "version"]).is_err() {
        bail!("the commit has Git LFS files, and git-lfs is missing. The owner must install it on production");
    }
    // git-lfs also fails for a missing object that the deploy does not need, so its result alone decides nothing.
    let fetched = remote.run(&["lfs", "fetch"], &[commit]);
    match missing() {
        Some(pointer) => bail!(
            "the Git LFS content of {} is missing. Push it with `git lfs push --all`. {}",
            one_line(&pointer.path, 200),
            fetched.err().map(|error| error.to_string()).unwrap_or_default()
        ),
        None => Ok(()),
    }
}

/// git-lfs puts an object here once it has checked its hash.
pub fn object(repository: &Repository, id: &str) -> PathBuf {
    let levels = [OBJECTS, id.get(..2).unwrap_or_default(), id.get(2..4).unwrap_or_default(), id];
    repository.directory.join(levels.join("/"))
}
