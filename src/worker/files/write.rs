//! `write_file`, and the atomic replacement that edits share.

use std::fs::{File, Metadata};
use std::io::{self, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use parking_lot::{Mutex, MutexGuard};

use super::charset::{Charset, SAMPLE};
use super::paths::{explain, open, require_regular, resolve};
use super::temporary::Temporary;
use crate::base::encoding::from_base64;
use crate::protocol::error::{Error, Result};
use crate::protocol::worker::{Block, CheckWritable, Content, WriteFile};

/// Writes and edits run one at a time, so that parallel edits of one file all apply.
pub fn lock_writes() -> MutexGuard<'static, ()> {
    static WRITING: Mutex<()> = Mutex::new(());
    WRITING.lock()
}

pub fn write(root: &Path, request: &WriteFile) -> Result<Content> {
    let path = resolve(root, &request.path);
    if request.path.ends_with('/') {
        let reason = format!("{} names a directory. Name a file; missing directories are made.", path.display());
        return Err(Error::invalid(reason));
    }
    let _writing = lock_writes();
    let appends = request.append && path.exists();
    let bytes = if request.is_base64 {
        from_base64(&request.content).map_err(|error| {
            Error::invalid(format!(
                "content is not base64 ({error}). Leave encoding out to write text. Nothing was changed."
            ))
        })?
    } else if appends {
        in_charset_of(&path, &request.content)?
    } else {
        request.content.as_bytes().to_vec()
    };
    let verb = if appends {
        require_regular(&path, &path.metadata().map_err(|error| explain("write", &path, &error))?)?;
        append(&path, &bytes).map_err(|error| explain("append to", &path, &error).suffix("The file is as it was."))?;
        "Appended"
    } else {
        replace(&path, &bytes)?;
        "Wrote"
    };
    Ok(vec![Block::Text(format!("{verb} {} bytes to {}.", bytes.len(), path.display()))])
}

pub fn check_writable(root: &Path, CheckWritable(path): &CheckWritable) -> Result<()> {
    Replacement::begin(&resolve(root, path)).map(drop)
}

/// Afterwards the file has the new content and its old mode, or is as it was.
pub fn replace(path: &Path, bytes: &[u8]) -> Result<()> {
    let (replacement, mut file) = Replacement::begin(path)?;
    file.write_all(bytes).map_err(|error| unchanged(path, &error))?;
    replacement.commit()
}

/// A file's next content, in a temporary file beside it. Dropped without a commit, it leaves nothing.
pub struct Replacement {
    target: PathBuf,
    temporary: Option<Temporary>,
    existing: Option<Metadata>,
    made_directories: Vec<PathBuf>,
}

impl Replacement {
    /// Begins a write, and returns the file to write to.
    pub fn begin(path: &Path) -> Result<(Self, File)> {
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
        let mut replacement = Self { target, temporary: None, existing, made_directories };
        std::fs::create_dir_all(&directory).map_err(fail)?;
        let temporary = Temporary::create(&directory, mode).map_err(fail)?;
        let writer = replacement.temporary.insert(temporary).file.as_file().try_clone().map_err(fail)?;
        Ok((replacement, writer))
    }

    pub fn commit(mut self) -> Result<()> {
        let Some(temporary) = self.temporary.take() else { return Ok(()) };
        let file = temporary.file;
        let commit = || {
            if let Some(existing) = &self.existing {
                // Only root can give a file away. Otherwise it becomes the agent's, as it would with most editors.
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
    fn drop(&mut self) {
        self.temporary = None;
        for made in &self.made_directories {
            // After a commit the directories are not empty, and so stay.
            let _ = std::fs::remove_dir(made);
        }
    }
}

fn unchanged(path: &Path, error: &io::Error) -> Error {
    explain("write", path, error).suffix("Nothing was changed.")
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
    let written = file.write_all(bytes).and_then(|()| file.sync_data());
    if written.is_err() {
        file.set_len(before)?;
    }
    written
}

fn in_charset_of(path: &Path, text: &str) -> Result<Vec<u8>> {
    let mut sample = Vec::new();
    open(path)?.0.take(SAMPLE as u64).read_to_end(&mut sample).map_err(|error| explain("read", path, &error))?;
    Charset::detect(&sample).map_or_else(|| Ok(text.into()), |charset| charset.encode(text))
}
