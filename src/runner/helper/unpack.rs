//! Unpacks an image's layers into one tree, as the OCI image specification applies them.
//!
//! The helper makes that tree its root first. So a link in a layer means what it would in a container, and none leads out.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{self, BufRead, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown};
use std::path::{Component, Path, PathBuf};

use rustix::fs::{CWD, FileType, Mode, mknodat, renameat, syncfs};
use serde::{Deserialize, Serialize};
use tar::EntryType;

use crate::base::disk::space;
use crate::base::text::one_line;
use crate::protocol::error::{Error, Result};
use crate::protocol::image::{Compression, Layer};
use crate::runner::user_range;

const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &str = ".wh..wh..opq";
/// What even an empty file or directory counts as.
const MIN_BYTES: u64 = 4096;
const SET_ID: u32 = 0o6000;
const SET_GROUP_ID: u32 = 0o2000;
/// Each must be a real directory, since a link would lead the mount elsewhere.
const MOUNT_POINTS: [&str; 5] = ["/dev", "/proc", "/run", "/sys", "/workspace"];

/// Leaves `root` in the working directory, and `workspace` if the image has files or an owner there.
#[derive(Serialize, Deserialize)]
pub struct Unpack {
    pub layers: Vec<Layer>,
    /// Otherwise all files are root's.
    pub keeps_owners: bool,
    pub max_mb: u64,
    /// Bytes that must stay free.
    pub floor: u64,
    /// Each one's path and text. They replace the image's own.
    pub files: Vec<(PathBuf, String)>,
    /// Each one's path and target. The image's own stay.
    pub links: Vec<(PathBuf, PathBuf)>,
}

impl Unpack {
    pub fn run(&self, mut input: impl BufRead) -> Result<()> {
        let outside = enter().map_err(cannot_unpack)?;
        let mut bytes = 0;
        for layer in &self.layers {
            let mut blob = (&mut input).take(layer.bytes);
            let archive: Box<dyn Read> = match layer.compression {
                Compression::None => Box::new(&mut blob),
                Compression::Gzip => Box::new(flate2::bufread::MultiGzDecoder::new(&mut blob)),
                Compression::Zstd => Box::new(zstd::Decoder::with_buffer(&mut blob).map_err(cannot_unpack)?),
            };
            self.apply(archive, &mut bytes)?;
            io::copy(&mut blob, &mut io::sink()).map_err(cannot_unpack)?;
        }
        self.finish(&outside).map_err(cannot_unpack)
    }

    /// `bytes` is what all layers have taken so far.
    fn apply(&self, archive: impl Read, bytes: &mut u64) -> Result<()> {
        let mut archive = tar::Archive::new(archive);
        archive.set_preserve_permissions(true);
        archive.set_mask(SET_ID);
        // A whiteout hides only what the layers below have.
        let mut own = HashSet::new();
        for entry in archive.entries().map_err(cannot_unpack)? {
            let mut entry = entry.map_err(cannot_unpack)?;
            *bytes = bytes.saturating_add(entry.size().max(MIN_BYTES));
            self.check_room(*bytes, entry.size())?;
            let name = entry.path().map_err(cannot_unpack)?.into_owned();
            let Some(path) = place(&name)? else { continue };
            let last = path.file_name().unwrap_or_default();
            let done = match last.as_bytes().strip_prefix(WHITEOUT) {
                Some(_) if last == OPAQUE => path.parent().map_or(Ok(()), |parent| hide_within(parent, &own)),
                Some(b"" | b"." | b"..") => return Err(outside(&name)),
                Some(hidden) => hide(&path.with_file_name(OsStr::from_bytes(hidden)), &own),
                None if entry.header().entry_type() == EntryType::Link => {
                    let target = entry.link_name().map_err(cannot_unpack)?.unwrap_or_default().into_owned();
                    let target = place(&target)?.ok_or_else(|| outside(&target))?;
                    if target == path { Ok(()) } else { remove(&path).and_then(|()| fs::hard_link(target, &path)) }
                }
                None => write(&mut entry, &path).and_then(|()| self.finish_entry(entry.header(), &path)),
            };
            done.map_err(|error| cannot_unpack(error).suffix(&format!("That was at {}.", shown(&name))))?;
            // The directories above it need no entries of their own.
            let known = own.len();
            own.extend(path.ancestors().map(Path::to_owned));
            *bytes += (own.len() - known).saturating_sub(1) as u64 * MIN_BYTES;
        }
        Ok(())
    }

    /// Gives an entry its owner. An id beyond the sandboxes' range becomes root's.
    fn finish_entry(&self, header: &tar::Header, path: &Path) -> io::Result<()> {
        if !self.keeps_owners || matches!(header.entry_type(), EntryType::Char | EntryType::Block) {
            return Ok(());
        }
        let in_range = |id: io::Result<u64>| id.ok().filter(|&id| id <= user_range::COUNT.into()).unwrap_or(0) as u32;
        let (user, group) = (in_range(header.uid()), in_range(header.gid()));
        let is_directory = header.entry_type() == EntryType::Directory;
        lchown(path, Some(user), Some(group))?;
        // On a directory, the bit only hands its group down.
        if let Some(mode) = header.mode().ok().filter(|mode| is_directory && mode & SET_GROUP_ID != 0) {
            fs::set_permissions(path, Permissions::from_mode(mode & !SET_ID | SET_GROUP_ID))?;
        }
        Ok(())
    }

    fn check_room(&self, unpacked: u64, next: u64) -> Result<()> {
        if unpacked > self.max_mb << 20 {
            return Err(Error::limit(format!(
                "It unpacks to over {} MB. Use a smaller image, or have the owner raise sandboxes.max_image_mb.",
                self.max_mb
            )));
        }
        if space("/".as_ref()).map_err(cannot_unpack)?.free < self.floor + next {
            return Err(Error::limit(format!(
                "The host's disk has no room for it, as {} MB must stay free. Delete sandboxes, or use a smaller image.",
                self.floor >> 20
            )));
        }
        Ok(())
    }

    fn finish(&self, outside: &File) -> io::Result<()> {
        for path in MOUNT_POINTS.map(Path::new) {
            if !is_directory(path) {
                remove(path)?;
                fs::create_dir(path)?;
            }
        }
        remove("/template".as_ref())?;
        for (path, mode) in [("/root", 0o700), ("/tmp", 0o1777)] {
            if fs::create_dir(path).is_ok() {
                fs::set_permissions(path, Permissions::from_mode(mode))?;
            }
        }
        for (path, text) in &self.files {
            fs::create_dir_all(path.parent().unwrap_or(path))?;
            remove(path)?;
            fs::write(path, text)?;
        }
        for (path, target) in self.links.iter().filter(|(path, _)| path.symlink_metadata().is_err()) {
            std::os::unix::fs::symlink(target, path)?;
        }
        if fs::read_dir("/workspace")?.next().is_some() || fs::metadata("/workspace")?.uid() != 0 {
            renameat(CWD, "/workspace", outside, "workspace")?;
            fs::create_dir("/workspace")?;
        }
        Ok(syncfs(outside)?)
    }
}

/// Returns the directory that the new root lies in.
fn enter() -> io::Result<File> {
    let outside = File::open(".")?;
    fs::create_dir("root")?;
    std::os::unix::fs::chroot("root")?;
    std::env::set_current_dir("/")?;
    Ok(outside)
}

/// Where an entry goes, past all links above it. Makes the directories on the way. `None` for the root itself.
fn place(name: &Path) -> Result<Option<PathBuf>> {
    if name.components().any(|step| step == Component::ParentDir) {
        return Err(outside(name));
    }
    let path = Path::new("/").join(name);
    let (Some(parent), Some(last)) = (path.parent(), path.file_name()) else { return Ok(None) };
    match fs::create_dir_all(parent).and_then(|()| parent.canonicalize()) {
        Ok(parent) => Ok(Some(parent.join(last))),
        Err(_) if parent.ancestors().any(|above| above.is_symlink() && !above.exists()) => Err(outside(name)),
        Err(error) => Err(cannot_unpack(error).suffix(&format!("That was at {}.", shown(name)))),
    }
}

fn write(entry: &mut tar::Entry<impl Read>, path: &Path) -> io::Result<()> {
    let kind = entry.header().entry_type();
    if !(kind == EntryType::Directory && is_directory(path)) {
        remove(path)?;
    }
    match kind {
        // A sandbox has a /dev of its own, and could open no other device.
        EntryType::Char | EntryType::Block => Ok(()),
        EntryType::Fifo => Ok(mknodat(CWD, path, FileType::Fifo, Mode::from_raw_mode(0o644), 0)?),
        _ => entry.unpack(path).map(drop),
    }
}

/// Applies a whiteout. `own` has the paths that the current layer has written, which stay.
fn hide(path: &Path, own: &HashSet<PathBuf>) -> io::Result<()> {
    match own.contains(path) {
        true if is_directory(path) => hide_within(path, own),
        true => Ok(()),
        false => remove(path),
    }
}

fn hide_within(directory: &Path, own: &HashSet<PathBuf>) -> io::Result<()> {
    directory.read_dir()?.try_for_each(|entry| hide(&entry?.path(), own))
}

fn remove(path: &Path) -> io::Result<()> {
    match path.symlink_metadata() {
        Ok(found) if found.is_dir() => fs::remove_dir_all(path),
        Ok(_) => fs::remove_file(path),
        Err(_) => Ok(()),
    }
}

fn is_directory(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|found| found.is_dir())
}

fn shown(name: &Path) -> String {
    format!("`{}`", one_line(&name.to_string_lossy(), 200))
}

fn outside(name: &Path) -> Error {
    Error::invalid(format!("One of its layers would write outside the image's root, at {}.", shown(name)))
}

fn cannot_unpack(error: io::Error) -> Error {
    let cause = one_line(&format!("{:#}", anyhow::Error::from(error)), 400);
    Error::invalid(format!("One of its layers cannot be unpacked: {cause}."))
}
