//! `write_file`, and the atomic replacement that edits share.

use std::fs::{File, Metadata, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard};

use tempfile::NamedTempFile;

use super::charset::{Charset, SAMPLE};
use super::{explain, open, require_regular, resolve};
use crate::common::{from_base64, lock};
use crate::wire::work::{Block, Content, WriteFile};

/// Writes and edits take turns, so that parallel edits of one file all apply.
pub fn take_turn() -> MutexGuard<'static, ()> {
    static WRITING: Mutex<()> = Mutex::new(());
    lock(&WRITING)
}

pub fn write(root: &Path, request: &WriteFile) -> Result<Content, String> {
    let path = resolve(root, &request.path);
    if request.path.ends_with('/') {
        return Err(format!("{} names a directory. Name a file; missing directories are made.", path.display()));
    }
    let _turn = take_turn();
    let appends = request.append && path.exists();
    let bytes = match request.encoding.as_deref() {
        Some("base64") => from_base64(&request.content).map_err(|error| {
            format!("content is not base64 ({error}). Leave encoding out to write text. Nothing was changed.")
        })?,
        _ if appends => in_charset_of(&path, &request.content)?,
        _ => request.content.as_bytes().to_vec(),
    };
    let verb = if appends {
        require_regular(&path, &path.metadata().map_err(|error| explain("write", &path, &error))?)?;
        append(&path, &bytes).map_err(|error| explain("append to", &path, &error) + " The file is as it was.")?;
        "Appended"
    } else {
        replace(&path, &bytes)?;
        "Wrote"
    };
    Ok(vec![Block::Text(format!("{verb} {} bytes to {}.", bytes.len(), path.display()))])
}

/// Afterwards the file has the new content and its old mode, or is as it was.
pub fn replace(path: &Path, bytes: &[u8]) -> Result<(), String> {
    let (replacement, mut file) = Replacement::begin(path)?;
    file.write_all(bytes).map_err(|error| unchanged(path, &error))?;
    replacement.commit()
}

/// A file's next content, in a temporary file beside it. Dropped without a commit, it leaves nothing.
pub struct Replacement {
    target: PathBuf,
    file: Option<NamedTempFile>,
    existing: Option<Metadata>,
    made_directories: Vec<PathBuf>,
}

impl Replacement {
    /// Also answers the file to write to.
    pub fn begin(path: &Path) -> Result<(Self, File), String> {
        let fail = |error| unchanged(path, &error);
        let target = follow_links(path).map_err(fail)?;
        let existing = target.metadata().ok();
        if let Some(existing) = &existing {
            require_regular(path, existing)?;
            // A rename would get round the file's own permissions, which the shell has to respect.
            rustix::fs::access(&target, rustix::fs::Access::WRITE_OK).map_err(|error| fail(error.into()))?;
        }
        let directory = target.parent().unwrap_or(Path::new("/")).to_owned();
        let mode = existing.as_ref().map_or(0o666, |_| 0o600);
        let made_directories =
            directory.ancestors().take_while(|ancestor| !ancestor.exists()).map(Into::into).collect();
        let mut replacement = Self { target, file: None, existing, made_directories };
        std::fs::create_dir_all(&directory).map_err(fail)?;
        let file =
            tempfile::Builder::new().prefix(".write-").permissions(Permissions::from_mode(mode)).tempfile_in(directory);
        let writer = replacement.file.insert(file.map_err(fail)?).as_file().try_clone().map_err(fail)?;
        Ok((replacement, writer))
    }

    pub fn commit(mut self) -> Result<(), String> {
        let Some(file) = self.file.take() else { return Ok(()) };
        let commit = || {
            if let Some(existing) = &self.existing {
                let _ = std::os::unix::fs::fchown(&file, Some(existing.uid()), Some(existing.gid()));
                file.as_file().set_permissions(existing.permissions())?;
            }
            file.as_file().sync_data()?;
            Ok(file.persist(&self.target).map(drop)?)
        };
        commit().map_err(|error| unchanged(&self.target, &error))
    }
}

impl Drop for Replacement {
    /// After a commit the directories are not empty, and so stay.
    fn drop(&mut self) {
        self.file = None;
        self.made_directories.iter().for_each(|made| drop(std::fs::remove_dir(made)));
    }
}

fn unchanged(path: &Path, error: &io::Error) -> String {
    explain("write", path, error) + " Nothing was changed."
}

/// The file that a path names, which need not exist. Replacing a link would cut it off from its target.
fn follow_links(path: &Path) -> io::Result<PathBuf> {
    let mut path = path.to_owned();
    for _ in 0..40 {
        let Ok(target) = path.read_link() else { return Ok(path) };
        path.pop();
        path.push(target);
    }
    Err(rustix::io::Errno::LOOP.into())
}

fn append(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut file = File::options().append(true).open(path)?;
    let before = file.metadata()?.len();
    file.write_all(bytes).and_then(|()| file.sync_data()).inspect_err(|_| drop(file.set_len(before)))
}

fn in_charset_of(path: &Path, text: &str) -> Result<Vec<u8>, String> {
    let mut sample = Vec::new();
    open(path)?.0.take(SAMPLE as u64).read_to_end(&mut sample).map_err(|error| explain("read", path, &error))?;
    Charset::detect(&sample).map_or_else(|| Ok(text.into()), |charset| charset.encode(text))
}
