//! The file operations. Each fails whole, with the cause and the cure, or does what it says.

pub mod charset;
mod edit;
mod list;
mod media;
mod read;
pub mod replace;
mod write;

use std::fs::{File, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{Access, OFlags, access};

use crate::wire::work::PAGE;
pub use edit::edit;
pub use list::list;
pub use read::read;
pub use write::{Replacement, write};

/// Relative paths start at the workspace, and `~` is the home directory, as in the shell.
pub fn resolve(root: &Path, path: &str) -> PathBuf {
    match (Path::new(path).strip_prefix("~"), std::env::var_os("HOME")) {
        (Ok(rest), Some(home)) => Path::new(&home).join(rest),
        _ if path.is_empty() => root.to_owned(),
        _ => root.join(path),
    }
}

/// A path that cannot be looked at is an error, not a no.
pub fn exists(root: &Path, path: &str) -> Result<bool, String> {
    let path = resolve(root, path);
    match path.symlink_metadata() {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(explain("read", &path, &error)),
        found => Ok(found.is_ok()),
    }
}

/// Those of the paths that this process can read, or can change or replace.
pub fn probe(mut unreadable: Vec<PathBuf>, mut unchangeable: Vec<PathBuf>) -> Vec<PathBuf> {
    let writable = |path: &Path| access(path, Access::WRITE_OK).is_ok();
    unreadable.retain(|path| access(path, Access::READ_OK).is_ok());
    unchangeable.retain(|path| {
        writable(path) || (path.exists() && path.parent().is_some_and(|parent| writable(parent) && !is_sticky(parent)))
    });
    unreadable.into_iter().chain(unchangeable).collect()
}

fn is_sticky(directory: &Path) -> bool {
    use std::os::unix::fs::MetadataExt;
    directory.metadata().is_ok_and(|directory| directory.mode() & 0o1000 != 0)
}

/// Opens a regular file. Anything else could block for ever, or never end.
pub fn open(path: &Path) -> Result<(File, Metadata), String> {
    let fail = |error| explain("read", path, &error);
    require_regular(path, &path.metadata().map_err(fail)?)?;
    let flags = (OFlags::NONBLOCK | OFlags::NOCTTY).bits() as i32;
    let file = File::options().read(true).custom_flags(flags).open(path).map_err(fail)?;
    let metadata = file.metadata().map_err(fail)?;
    require_regular(path, &metadata)?;
    Ok((file, metadata))
}

fn require_regular(path: &Path, metadata: &Metadata) -> Result<(), String> {
    match kind(metadata) {
        "file" => Ok(()),
        "directory" => Err(format!("{} is a directory. Name a file, or use list_directory.", path.display())),
        kind => Err(format!("{} is a {kind}, not a regular file. Use run_command with a time limit.", path.display())),
    }
}

fn kind(metadata: &Metadata) -> &'static str {
    match metadata.file_type() {
        kind if kind.is_file() => "file",
        kind if kind.is_dir() => "directory",
        kind if kind.is_symlink() => "link",
        kind if kind.is_fifo() => "pipe",
        kind if kind.is_socket() => "socket",
        _ => "device",
    }
}

fn explain(verb: &str, path: &Path, error: &io::Error) -> String {
    let cure = match error.kind() {
        ErrorKind::NotFound => " Check the path with list_directory. Relative paths start at the workspace.",
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded => " The disk is full: delete something and try again.",
        ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem => {
            " The operating system refuses this to the agent's user."
        }
        ErrorKind::NotADirectory | ErrorKind::AlreadyExists => " A part of the path is a file, not a directory.",
        _ => "",
    };
    format!("Cannot {verb} {}: {error}.{cure}", path.display())
}
