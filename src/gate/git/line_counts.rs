//! How many lines a change adds and removes, for a file whose diff is not made in full.

use super::compare::Change;
use super::repository::Repository;
use super::tree::{Entry, SUBMODULE};
use crate::protocol::gate::LineCounts;

/// Both versions of a file are in memory while they are compared.
const MAX_BYTES: u64 = 32 << 20;

/// `None` for a binary file, and wherever the counts cannot be had. The page then shows none.
pub fn count(repository: &Repository, Change { old, new, .. }: &Change) -> Option<LineCounts> {
    if old.iter().chain(new).any(|entry| entry.mode == SUBMODULE || entry.size > MAX_BYTES) {
        return None;
    }
    let (Some(old), Some(new)) = (old, new) else {
        return Some(LineCounts { added: lines(repository, new)?, removed: lines(repository, old)? });
    };
    let printed = repository.text(&["diff", "--numstat", "--no-ext-diff", "--no-textconv", &old.id, &new.id]).ok()?;
    let mut numbers = printed.split('\t').map(|number| number.parse().ok());
    Some(LineCounts { added: numbers.next()??, removed: numbers.next()?? })
}

fn lines(repository: &Repository, entry: &Option<Entry>) -> Option<u64> {
    let Some(entry) = entry else { return Some(0) };
    let content = repository.blobs([&*entry.id].into_iter()).ok()?.read().ok()?;
    (!content.contains(&0)).then(|| content.split_inclusive(|&byte| byte == b'\n').count() as u64)
}
