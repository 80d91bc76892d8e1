//! What the owner reads before approving. Whatever it does not show, it says that it does not.

use std::time::{Duration, Instant};

use similar::{Algorithm, ChangeTag, DiffTag, capture_diff_slices_deadline, group_diff_ops};

use super::compare::{Change, Comparison, compare};
use super::manifest::Manifest;
use super::repository::{Blobs, Repository};
use super::tree::{EXECUTABLE, Entry, SUBMODULE, SYMLINK};
use super::visible::{lookalike, visible};
use super::{lfs, line_counts};
use crate::base::text::clip;
use crate::gate::ledger::Ledger;
use crate::protocol::gate::{Diff, FileDiff, LineCounts};

const CONTEXT: usize = 3;
/// The time for comparing one file. A diff that takes longer is still correct, but not the shortest.
const DIFF_TIME: Duration = Duration::from_millis(300);
/// No further file is read once this little time is left, so that the reply still gets out.
const MARGIN: Duration = Duration::from_secs(5);

/// How much a diff may show.
pub struct Budget {
    files: usize,
    /// A larger file is not read.
    file_bytes: u64,
    /// The size limit for one file's patch.
    patch_bytes: usize,
    /// The size limit for all patches together.
    total_bytes: usize,
}

impl Budget {
    pub const PAGE: Self = Self { files: 500, file_bytes: 2 << 20, patch_bytes: 40_000, total_bytes: 400_000 };
    pub const FULL: Self = Self { files: 100_000, file_bytes: 32 << 20, patch_bytes: 64 << 20, total_bytes: 256 << 20 };
}

/// A file's diff, and what its warnings are about.
struct Shown {
    diff: FileDiff,
    is_partial: bool,
    is_misleading: bool,
    has_lookalike: bool,
}

pub fn diff(repository: &Repository, ledger: &Ledger, commit: &str, budget: &Budget) -> anyhow::Result<Diff> {
    let manifest = Manifest::load(repository, commit)?;
    let Comparison { commits, dropped, mut changes, mut warnings } = compare(repository, ledger, commit, &manifest)?;
    // So that a large file cannot crowd out a small one.
    changes.sort_by_key(size);
    if changes.len() > budget.files {
        let all = changes.len();
        let left_out = changes.split_off(budget.files).len();
        warnings.push(format!("{left_out} of the {all} changed files are not even listed: there are too many."));
    }
    let is_read = |change: &Change| size(change) <= budget.file_bytes;
    let ids = changes.iter().filter(|change| is_read(change)).flat_map(|change| [&change.old, &change.new]);
    let mut blobs = repository.blobs(ids.flatten().filter(|entry| entry.mode != SUBMODULE).map(|entry| &*entry.id))?;

    let mut files = Vec::new();
    let mut left = budget.total_bytes;
    for change in &changes {
        let mut shown = Shown::of(change, &manifest);
        if !is_read(change) {
            shown.warn_partial(format!("Not shown: it has {} bytes.", size(change)));
        } else if left == 0 || repository.deadline.remaining() < MARGIN {
            shown.warn_partial("Not shown: the whole change is too large.".into());
        } else {
            shown.add_patch(
                &content(&mut blobs, &change.old)?,
                &content(&mut blobs, &change.new)?,
                budget.patch_bytes.min(left),
            );
            left = left.saturating_sub(shown.diff.patch.len());
        }
        if shown.diff.lines.is_none() && repository.deadline.remaining() > MARGIN {
            shown.diff.lines = line_counts::count(repository, change);
        }
        files.push(shown);
    }
    let partial = files.iter().filter(|file| file.is_partial).count();
    if partial > 0 {
        warnings.push(format!("{partial} changed file(s) are not shown in full."));
    }
    let misleading = files.iter().filter(|file| file.is_misleading).count();
    if misleading > 0 {
        warnings.push(format!("{misleading} changed file(s) may not be what they seem."));
    }
    files.sort_by(|one, other| one.diff.file.path.cmp(&other.diff.file.path));
    Ok(Diff {
        revision: commit.into(),
        warnings,
        commits,
        dropped,
        files: files.into_iter().map(|file| file.diff).collect(),
    })
}

fn size(change: &Change) -> u64 {
    change.old.iter().chain(&change.new).map(|entry| entry.size).max().unwrap_or(0)
}

fn content(blobs: &mut Blobs, entry: &Option<Entry>) -> anyhow::Result<Vec<u8>> {
    match entry {
        Some(entry) if entry.mode == SUBMODULE => Ok(format!("submodule at {}\n", entry.id).into()),
        Some(_) => blobs.read(),
        None => Ok(Vec::new()),
    }
}

impl Shown {
    /// Starts with the warnings that the file's name and modes call for.
    fn of(change: &Change, manifest: &Manifest) -> Self {
        let diff = FileDiff { file: change.file(), warnings: Vec::new(), patch: String::new(), lines: None };
        let mut shown = Self { diff, is_partial: false, is_misleading: false, has_lookalike: false };
        let (path, has_hidden) = visible(&change.path);
        if has_hidden || lookalike(&path).is_some() {
            shown.warn_misleading("Its name has invisible or lookalike characters.");
        }
        if path.rsplit('/').next().is_some_and(|name| name.eq_ignore_ascii_case(".gitattributes")) {
            shown.warn_misleading("This file can change the encoding or content of others as they are deployed.");
        }
        let [old, new] = [&change.old, &change.new].map(|entry| entry.as_ref().map(|entry| entry.mode));
        match new {
            Some(SYMLINK) => {
                shown.warn_misleading("It is a symbolic link, and stands for whatever is at the path shown.")
            }
            Some(SUBMODULE) if manifest.submodules.contains_key(&format!("{path}/")) => {}
            Some(SUBMODULE) => {
                shown.warn_partial("Its files are not shown. The gate leaves this submodule out.".into())
            }
            Some(EXECUTABLE) if old != new => shown.diff.warnings.push("It becomes executable.".into()),
            Some(_) if old.is_some() && old != new => shown.diff.warnings.push("It becomes a plain file.".into()),
            _ => {}
        }
        shown
    }

    fn add_patch(&mut self, old: &[u8], new: &[u8], max: usize) {
        if new.contains(&0) || (old.contains(&0) && new.is_empty()) {
            return self.warn_partial(format!(
                "Not shown: it is binary. It had {} bytes, and has {}.",
                old.len(),
                new.len()
            ));
        }
        if lfs::parse(new).is_some() {
            self.warn_partial("Its content is in Git LFS, and is not shown.".into());
        }
        let [old, new]: [Vec<&[u8]>; 2] = [old, new].map(|text| text.split_inclusive(|&byte| byte == b'\n').collect());
        let deadline = Instant::now() + DIFF_TIME;
        let operations = capture_diff_slices_deadline(Algorithm::Myers, &old, &new, Some(deadline));
        // A diff that ran out of time has unchanged lines among its changes.
        if Instant::now() < deadline {
            let changes = || operations.iter().filter(|operation| operation.tag() != DiffTag::Equal);
            let added = changes().map(|change| change.new_range().len() as u64).sum();
            let removed = changes().map(|change| change.old_range().len() as u64).sum();
            self.diff.lines = Some(LineCounts { added, removed });
        }
        let mut unseen = 0;
        for hunk in group_diff_ops(operations, CONTEXT) {
            if unseen == 0 {
                let line = hunk.first().map_or(0, |first| first.new_range().start) + 1;
                self.diff.patch += &format!("@@ line {line} @@\n");
            }
            for change in hunk.iter().flat_map(|operation| operation.iter_changes(&old, &new)) {
                let is_whole = self.diff.patch.len() < max && self.add_line(change.tag(), change.value(), max);
                unseen += usize::from(!is_whole && (unseen == 0 || change.tag() != ChangeTag::Equal));
            }
        }
        if unseen > 0 {
            self.warn_partial(format!("It is cut short: {unseen} more line(s) are not shown."));
        }
    }

    /// Returns whether all of the line had room.
    fn add_line(&mut self, tag: ChangeTag, line: &[u8], max: usize) -> bool {
        let (line, end) = match (line.strip_suffix(b"\r\n"), line.strip_suffix(b"\n")) {
            (Some(line), _) => (line, "␍\n"),
            (_, Some(line)) => (line, "\n"),
            _ => (line, "\n\\ no line break at the end\n"),
        };
        let (text, has_hidden) = visible(line);
        if tag == ChangeTag::Insert && has_hidden {
            self.warn_misleading(
                "It has invisible or direction-changing characters, or a long run of spaces, shown as ⟨codes⟩.",
            );
        }
        if tag == ChangeTag::Insert
            && !self.has_lookalike
            && let Some(word) = lookalike(&text)
        {
            self.has_lookalike = true;
            self.warn_misleading(&format!(
                "It has words with letters that only look like Latin ones, such as {}.",
                clip(word, 60)
            ));
        }
        let room = max - self.diff.patch.len();
        self.diff.patch += &format!("{tag}{}{end}", clip(&text, room));
        text.len() <= room
    }

    fn warn_partial(&mut self, warning: String) {
        self.is_partial = true;
        self.diff.warnings.push(warning);
    }

    fn warn_misleading(&mut self, warning: &str) {
        self.is_misleading = true;
        if !self.diff.warnings.iter().any(|given| given == warning) {
            self.diff.warnings.push(warning.into());
        }
    }
}
