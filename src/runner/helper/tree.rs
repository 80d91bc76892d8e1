//! Reads one directory of several layers, and decides what an overlay of them would show.
//!
//! A sandbox may be changing its top layer meanwhile. So each step goes by a descriptor, and follows no link.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;

use rustix::fs::{AtFlags, CWD, Dir, FileType, Mode, OFlags, Stat, fgetxattr, openat, statat};
use rustix::io::Errno;

/// A directory with this attribute hides those below it.
pub const OPAQUE: &str = "user.overlay.opaque";
/// Each level takes a stack frame, and a descriptor for each layer.
pub const MAX_DEPTH: usize = 1000;

/// One directory, in each layer that has it. A layer is known by its number.
pub struct Level(BTreeMap<usize, OwnedFd>);

/// What each layer has under one name.
pub struct Found {
    pub entries: BTreeMap<usize, Stat>,
    /// The entries that are directories.
    pub below: Level,
}

/// What one stack of layers makes of a name.
#[derive(Default)]
pub struct Shown {
    /// The layers whose directories are merged, from the top.
    pub directories: Vec<usize>,
    /// The layer with the file or whiteout that ends the search. It is what is shown, unless a directory lies above it.
    pub last: Option<usize>,
    /// Nothing below these layers would show either.
    pub is_opaque: bool,
}

impl Level {
    /// A layer that does not exist is empty.
    pub fn top(layers: &[PathBuf]) -> io::Result<Self> {
        let mut level = BTreeMap::new();
        for (layer, path) in layers.iter().enumerate() {
            level.extend(open(CWD, path)?.map(|directory| (layer, directory)));
        }
        Ok(Self(level))
    }

    pub fn directory(&self, layer: usize) -> io::Result<&OwnedFd> {
        self.0.get(&layer).ok_or(io::ErrorKind::NotFound.into())
    }

    /// Each name, with the layers that have it.
    pub fn names(&self) -> io::Result<BTreeMap<CString, Vec<usize>>> {
        let mut names: BTreeMap<CString, Vec<usize>> = BTreeMap::new();
        for (&layer, directory) in &self.0 {
            let Some(entries) = unless_gone(Dir::read_from(directory))? else { continue };
            for entry in entries {
                let Some(entry) = unless_gone(entry)? else { break };
                if ![c".", c".."].contains(&entry.file_name()) {
                    names.entry(entry.file_name().into()).or_default().push(layer);
                }
            }
        }
        Ok(names)
    }

    pub fn find(&self, name: &CStr, layers: &[usize]) -> io::Result<Found> {
        let mut found = Found { entries: BTreeMap::new(), below: Self(BTreeMap::new()) };
        for &layer in layers {
            let parent = self.directory(layer)?;
            let Some(stat) = unless_gone(statat(parent, name, AtFlags::SYMLINK_NOFOLLOW))? else { continue };
            if kind(&stat) == FileType::Directory {
                let Some(directory) = open(parent, name)? else { continue };
                found.below.0.insert(layer, directory);
            }
            found.entries.insert(layer, stat);
        }
        Ok(found)
    }
}

impl Found {
    pub fn has_directory(&self) -> bool {
        !self.below.0.is_empty()
    }

    /// `stack` has the top layer first.
    pub fn shown_by(&self, stack: &[usize]) -> Shown {
        let mut shown = Shown::default();
        for &layer in stack.iter().filter(|layer| self.entries.contains_key(layer)) {
            let Some(directory) = self.below.0.get(&layer) else {
                return Shown { last: Some(layer), is_opaque: true, ..shown };
            };
            shown.directories.push(layer);
            let mut value = [0];
            if fgetxattr(directory, OPAQUE, &mut value).is_ok() && value == *b"y" {
                return Shown { is_opaque: true, ..shown };
            }
        }
        shown
    }
}

pub fn kind(stat: &Stat) -> FileType {
    FileType::from_raw_mode(stat.st_mode)
}

/// A whiteout stands for a file that has been deleted from the layers below.
pub fn is_whiteout(stat: &Stat) -> bool {
    kind(stat) == FileType::CharacterDevice && stat.st_rdev == 0
}

/// `None` if there is no directory of that name.
pub fn open(parent: impl AsFd, name: impl rustix::path::Arg) -> io::Result<Option<OwnedFd>> {
    unless_gone(openat(parent, name, OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty()))
}

fn unless_gone<T>(result: Result<T, Errno>) -> io::Result<Option<T>> {
    match result {
        Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => Ok(None),
        result => Ok(Some(result?)),
    }
}
