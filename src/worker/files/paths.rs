//! Resolves and opens the agent's paths, and explains why one fails.

use std::fs::{File, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{Access, OFlags, access};

use super::near_match;
use crate::protocol::error::{Error, Hint, Result};
use crate::protocol::worker::{Exists, IsDirectory, Probe};

/// Relative paths start at the workspace, and `~` is the home directory, as in the shell.
pub fn resolve(root: &Path, path: &str) -> PathBuf {
    match (Path::new(path).strip_prefix("~"), std::env::var_os("HOME")) {
        (Ok(rest), Some(home)) => Path::new(&home).join(rest),
        _ if path.is_empty() => root.to_owned(),
        _ => root.join(path),
    }
}

/// A path that cannot be looked at is an error, not a no.
pub fn exists(root: &Path, Exists(path): &Exists) -> Result<bool> {
    let path = resolve(root, path);
    match path.symlink_metadata() {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(explain("read", &path, &error)),
        found => Ok(found.is_ok()),
    }
}

pub fn is_directory(root: &Path, IsDirectory(path): &IsDirectory) -> Result<bool> {
    Ok(resolve(root, path).is_dir())
}

/// Picks the paths that this process can read, or can change or replace.
pub fn probe(Probe { unreadable, unchangeable }: &Probe) -> Vec<PathBuf> {
    let writable = |path: &Path| access(path, Access::WRITE_OK).is_ok();
    let replaceable = |path: &Path| path.parent().is_some_and(|parent| writable(parent) && !is_sticky(parent));
    let read = unreadable.iter().filter(|path| access(*path, Access::READ_OK).is_ok());
    let changed = unchangeable.iter().filter(|path| writable(path) || (path.exists() && replaceable(path)));
    read.chain(changed).cloned().collect()
}

fn is_sticky(directory: &Path) -> bool {
    use std::os::unix::fs::MetadataExt;
    directory.metadata().is_ok_and(|directory| directory.mode() & 0o1000 != 0)
}

/// Opens a regular file. Anything else could block for ever, or never end.
pub fn open(path: &Path) -> Result<(File, Metadata)> {
    let fail = |error| explain("read", path, &error);
    require_regular(path, &path.metadata().map_err(fail)?)?;
    let flags = (OFlags::NONBLOCK | OFlags::NOCTTY).bits() as i32;
    let file = File::options().read(true).custom_flags(flags).open(path).map_err(fail)?;
    let metadata = file.metadata().map_err(fail)?;
    require_regular(path, &metadata)?;
    Ok((file, metadata))
}

pub fn require_regular(path: &Path, metadata: &Metadata) -> Result<()> {
    match kind(metadata) {
        "file" => Ok(()),
        "directory" => {
            Err(Error::invalid(format!("{} is a directory. Name a file.", path.display())).hint(Hint::ListDirectory))
        }
        kind => {
            let reason = format!("{} is a {kind}, not a regular file. Reading it needs a time limit.", path.display());
            Err(Error::invalid(reason).hint(Hint::RunCommand))
        }
    }
}

pub fn kind(metadata: &Metadata) -> &'static str {
    match metadata.file_type() {
        kind if kind.is_file() => "file",
        kind if kind.is_dir() => "directory",
        kind if kind.is_symlink() => "link",
        kind if kind.is_fifo() => "pipe",
        kind if kind.is_socket() => "socket",
        _ => "device",
    }
}

pub fn explain(verb: &str, path: &Path, error: &io::Error) -> Error {
    let cause = format!("Cannot {verb} {}: {error}.", path.display());
    match error.kind() {
        ErrorKind::NotFound => match near_match::suggestion(path) {
            Some(suggestion) => Error::not_found(cause).suffix(&suggestion),
            None => Error::not_found(cause).suffix("Relative paths start at the workspace.").hint(Hint::ListDirectory),
        },
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded => {
            Error::limit(cause).suffix("The disk is full: delete something and try again.")
        }
        ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem => {
            Error::invalid(cause).suffix("The operating system refuses this to the agent's user.")
        }
        ErrorKind::NotADirectory | ErrorKind::AlreadyExists => {
            Error::invalid(cause).suffix("A part of the path is a file, not a directory.")
        }
        _ => Error::invalid(cause),
    }
}
