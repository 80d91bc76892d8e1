//! Makes one layer that shows what a stack of layers does.

use std::collections::HashMap;
use std::ffi::{CStr, CString, OsStr};
use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{
    AtFlags, CWD, FileType, Gid, Mode, OFlags, SeekFrom, Stat, Timespec, Timestamps, Uid, XattrFlags, chmodat, chownat,
    fgetxattr, flistxattr, fsetxattr, linkat, mkdirat, mknodat, openat, readlinkat, seek, symlinkat, syncfs, utimensat,
};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::tree::{self, Found, Level, MAX_DEPTH, OPAQUE, is_whiteout, kind};

#[derive(Serialize, Deserialize)]
pub struct Flatten {
    /// The top one first. Nothing changes them meanwhile.
    pub layers: Vec<PathBuf>,
    /// The directories at their top that are taken.
    pub parts: Vec<String>,
    /// An empty directory. The runner makes it, so that a helper which outlives its runner leaves no unknown layer.
    pub target: PathBuf,
    /// Files are linked and not copied, so the new layer must never be written to.
    pub links: bool,
    /// The last layer is not taken. The new one will lie on it, and must go on hiding its files.
    pub has_base: bool,
    /// Bytes that a copy must leave free.
    pub floor: u64,
}

/// Where each file with several names was first copied to, by its inode.
type Copies = HashMap<u64, PathBuf>;

impl Flatten {
    pub fn run(&self) -> io::Result<()> {
        let top = Level::top(&self.layers)?;
        let target = File::open(&self.target)?.into();
        let taken = self.layers.len().saturating_sub(self.has_base.into());
        let stack: Vec<usize> = (0..taken).collect();
        let mut copies = Copies::new();
        for (name, layers) in top.names()? {
            if self.parts.iter().any(|part| part.as_bytes() == name.as_bytes()) {
                let place =
                    Place { directory: &target, path: &self.target, depth: 0, base: self.has_base.then_some(taken) };
                self.add(&top, &name, &top.find(&name, &layers)?, &stack, &place, &mut copies)?;
            }
        }
        // The layers that it replaces are about to be removed.
        Ok(syncfs(&target)?)
    }

    /// Puts what `stack` shows under `name` into `place`, with all that is below it.
    fn add(
        &self,
        level: &Level,
        name: &CStr,
        found: &Found,
        stack: &[usize],
        place: &Place,
        copies: &mut Copies,
    ) -> io::Result<()> {
        let shown = found.shown_by(stack);
        let top = shown.directories.first().copied().or(shown.last);
        let Some((layer, stat)) = top.and_then(|layer| found.entries.get_key_value(&layer)) else { return Ok(()) };
        let from = level.directory(*layer)?;
        let to = place.directory;
        let path = place.join(name);
        let hides_base = place.base.is_some_and(|base| found.entries.contains_key(&base));
        match kind(stat) {
            FileType::Directory if place.depth == MAX_DEPTH => {
                return Err(io::Error::other(format!("a tree is over {MAX_DEPTH} directories deep. Remove it")));
            }
            FileType::Directory => {
                mkdirat(to, name, Mode::RWXU)?;
                let directory = tree::open(to, name)?.ok_or(io::ErrorKind::NotFound)?;
                copy_attributes(found.below.directory(*layer)?, &directory)?;
                if shown.is_opaque && hides_base {
                    fsetxattr(&directory, OPAQUE, b"y", XattrFlags::empty())?;
                }
                let base = if shown.is_opaque { None } else { place.base };
                let inside = Place { directory: &directory, path: &path, depth: place.depth + 1, base };
                for (name, layers) in found.below.names()? {
                    let entry = found.below.find(&name, &layers)?;
                    self.add(&found.below, &name, &entry, &shown.directories, &inside, copies)?;
                }
            }
            // A whiteout that hides nothing is left out: in a directory that only one layer has, the kernel would list
            // it.
            _ if is_whiteout(stat) && !hides_base => return Ok(()),
            // A file can have only so many names. Past that, it is copied.
            _ if self.links && linkat(from, name, to, name, AtFlags::empty()).is_ok() => return Ok(()),
            FileType::RegularFile => {
                if copies.get(&stat.st_ino).is_some_and(|first| linkat(CWD, first, to, name, AtFlags::empty()).is_ok())
                {
                    return Ok(());
                }
                self.copy_file(from, to, name, stat)?;
                if stat.st_nlink > 1 {
                    copies.insert(stat.st_ino, path);
                }
            }
            FileType::Symlink => symlinkat(readlinkat(from, name, Vec::new())?, to, name)?,
            other => mknodat(to, name, other, Mode::empty(), 0)?,
        }
        if kind(stat) != FileType::RegularFile {
            copy_owner(stat, to, name)?;
        }
        copy_mode_and_time(stat, to, name)
    }

    /// Holes stay holes.
    fn copy_file(&self, from: &OwnedFd, to: &OwnedFd, name: &CStr, stat: &Stat) -> io::Result<()> {
        if crate::base::disk::space(&self.target)?.free < self.floor + stat.st_blocks as u64 * 512 {
            return Err(io::Error::other("the host's disk has no room for another copy"));
        }
        let mut source = File::from(openat(from, name, OFlags::RDONLY | OFlags::NOFOLLOW, Mode::empty())?);
        let mut target = File::from(openat(to, name, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL, Mode::WUSR)?);
        let mut end = 0;
        loop {
            let start = match seek(&source, SeekFrom::Data(end)) {
                Err(Errno::NXIO) => break,
                start => start?,
            };
            end = seek(&source, SeekFrom::Hole(start))?;
            source.seek(io::SeekFrom::Start(start))?;
            target.seek(io::SeekFrom::Start(start))?;
            io::copy(&mut (&source).take(end - start), &mut target)?;
        }
        target.set_len(stat.st_size as u64)?;
        // A change of owner removes a file's capabilities, so it comes first.
        copy_owner(stat, to, name)?;
        copy_attributes(&source, &target)
    }
}

/// A directory of the new layer.
struct Place<'a> {
    directory: &'a OwnedFd,
    path: &'a Path,
    depth: usize,
    /// The base's number, if its files would show here.
    base: Option<usize>,
}

impl Place<'_> {
    fn join(&self, name: &CStr) -> PathBuf {
        self.path.join(OsStr::from_bytes(name.to_bytes()))
    }
}

/// An owner who is none of the sandboxes' users cannot be named, and the copy is then root's.
fn copy_owner(stat: &Stat, directory: &OwnedFd, name: &CStr) -> io::Result<()> {
    let (user, group) = (Uid::from_raw(stat.st_uid), Gid::from_raw(stat.st_gid));
    match chownat(directory, name, Some(user), Some(group), AtFlags::SYMLINK_NOFOLLOW) {
        Err(Errno::INVAL) => Ok(()),
        changed => Ok(changed?),
    }
}

fn copy_mode_and_time(stat: &Stat, directory: &OwnedFd, name: &CStr) -> io::Result<()> {
    if kind(stat) != FileType::Symlink {
        chmodat(directory, name, Mode::from_raw_mode(stat.st_mode), AtFlags::empty())?;
    }
    let time = Timespec { tv_sec: stat.st_mtime, tv_nsec: stat.st_mtime_nsec as i64 };
    let times = Timestamps { last_access: time, last_modification: time };
    Ok(utimensat(directory, name, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}

/// Copies the extended attributes that a job can set, without the overlay's own.
fn copy_attributes(from: impl AsFd, to: impl AsFd) -> io::Result<()> {
    let mut buffer = vec![0; 1 << 16];
    let length = flistxattr(&from, &mut buffer[..]).unwrap_or(0);
    let names = buffer.split_at(length).0.split(|&byte| byte == 0);
    let of_root: [&[u8]; 3] = [b"security.capability", b"system.posix_acl_access", b"system.posix_acl_default"];
    let is_users = |name: &[u8]| name.starts_with(b"user.") && !name.starts_with(b"user.overlay.");
    let names = names.filter(|name| is_users(name) || of_root.contains(name));
    for name in names.map(CString::new).collect::<Result<Vec<_>, _>>()? {
        let length = fgetxattr(&from, &name, &mut buffer[..])?;
        fsetxattr(&to, &name, buffer.split_at(length).0, XattrFlags::empty())?;
    }
    Ok(())
}
