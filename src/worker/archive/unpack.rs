//! Unpacks an archive from another workspace into a staging directory, and moves it into place once it is complete.

use std::fs::Permissions;
use std::io::{self, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures_util::TryStreamExt;
use rustix::fs::Access;
use tokio::io::AsyncWriteExt;

use super::thread::{self, CHUNK, STAGING, TOP};
use crate::base::disk::space;
use crate::base::remove_tree::remove_tree;
use crate::protocol::error::{Error, Result};
use crate::protocol::stream::Stream;
use crate::protocol::worker::{Packed, Unpack};
use crate::worker::files::{self, explain};
use crate::worker::jobs::{Jobs, Task, exited};

const NOT_COPIED: &str = "Nothing was copied.";

/// A directory on the target's file system, which is removed when this is dropped.
pub struct Staging(PathBuf);

pub async fn unpack(root: &Path, jobs: &Arc<Jobs>, request: Unpack, mut stream: Stream) {
    let prepared = thread::reserve().and_then(|permit| {
        let target = target(root, &request.path, &request.packed)?;
        let staging = Staging::near(&target, request.packed.bytes)?;
        let task = Task::begin(jobs, request.job, &request.label)?;
        Ok((permit, task.ok_or_else(|| Error::invalid("That copy has begun already."))?, target, staging))
    });
    let (_permit, task, target, staging) = match prepared {
        Ok(prepared) => prepared,
        Err(error) => return stream.refuse(error.suffix(NOT_COPIED)),
    };
    let copied = async {
        let staging = receive(&task, &target, staging, &mut stream).await.map_err(|error| error.suffix(NOT_COPIED))?;
        let target = target.clone();
        files::blocking(move || staging.move_to(&target)).await
    };
    match copied.await {
        Ok(()) => {
            task.print(false, &format!("Copied to {}.\n", target.display()));
            task.end(exited(0));
        }
        Err(error) => task.fail(error),
    }
}

async fn receive(task: &Task, target: &Path, staging: Staging, stream: &mut Stream) -> Result<Staging> {
    let broke_off = |_: io::Error| {
        Error::unavailable("The copy broke off: a file changed meanwhile, or its workspace or the server stopped.")
    };
    stream.proceed::<Unpack>(target.into()).map_err(broke_off)?;
    let shown = target.to_owned();
    let (mut pipe, extracted) =
        thread::start(move |pipe| staging.extract(pipe).map_err(|error| explain("write", &shown, &error)))?;
    let forward = async {
        while let Some(bytes) = stream.reader.try_next().await? {
            if pipe.write_all(&bytes).await.is_err() {
                // The thread has stopped reading, and says why.
                break;
            }
        }
        Ok(())
    };
    let received = task.unless_ended(forward).await;
    drop(pipe);
    let extracted = extracted.await;
    received?.map_err(broke_off).and(extracted)
}

/// Where the copy ends up. A file goes inside `path` if that is a directory. A tree always becomes `path` itself.
fn target(root: &Path, path: &str, packed: &Packed) -> Result<PathBuf> {
    let named = files::resolve(root, path);
    let names_directory = path.ends_with('/') || is_directory(&named);
    if packed.directories > 0 {
        return Ok(if names_directory && named.is_dir() { named } else { named.components().collect() });
    }
    // The name comes from another workspace and is not trusted, so only its last component is used.
    match Path::new(&packed.name).file_name() {
        _ if !names_directory && packed.files > 0 && named.is_dir() => Err(Error::invalid(format!(
            "{} is a link to a directory. To copy into that, end the path with /.",
            named.display()
        ))),
        _ if !names_directory => Ok(named),
        Some(name) => Ok(named.join(name)),
        None => Err(Error::invalid("The file has no name. Give its whole new path.")),
    }
}

impl Staging {
    pub fn near(target: &Path, bytes: u64) -> Result<Self> {
        let fail = |error| explain("write", target, &error);
        let can_stage_in = |path: &&Path| if *path == target { is_directory(path) } else { path.exists() };
        let parent = target.ancestors().find(can_stage_in).unwrap_or(target);
        let free = space(parent).map_err(fail)?.free;
        if bytes > free {
            return Err(Error::limit(format!(
                "That is {bytes} bytes, and the disk of {} has {free} free.",
                parent.display()
            )));
        }
        Ok(Self(tempfile::Builder::new().prefix(STAGING).tempdir_in(parent).map_err(fail)?.keep()))
    }

    /// The library writes nothing outside the directory, and nothing through a link that leads out of it.
    pub fn extract(self, input: impl io::Read) -> io::Result<Self> {
        let mut archive = tar::Archive::new(BufReader::with_capacity(CHUNK, input));
        archive.unpack(&self.0)?;
        io::copy(&mut archive.into_inner(), &mut io::sink())?;
        Ok(self)
    }

    /// Directories are merged, and files and links replaced. So no link that is there is followed.
    pub fn move_to(self, target: &Path) -> Result<()> {
        let moves = plan(self.0.join(TOP), target.into()).map_err(|error| error.suffix(NOT_COPIED))?;
        if let Some(parent) = target.parent() {
            std::fs::create_dir_all(parent).map_err(|error| explain("write", target, &error).suffix(NOT_COPIED))?;
        }
        for (index, (from, to)) in moves.iter().enumerate() {
            let state = if index == 0 { NOT_COPIED } else { "A part has been copied." };
            rename(from, to).map_err(|error| explain("write", to, &error).suffix(state))?;
        }
        Ok(())
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        // A leftover does no harm: its name says what it is, and later copies leave it out.
        let _ = remove_tree(&self.0);
    }
}

/// The renames that merge `from` into `to`, if none of them is bound to fail.
fn plan(from: PathBuf, to: PathBuf) -> Result<Vec<(PathBuf, PathBuf)>> {
    let mut waiting = vec![(from, to)];
    let mut moves = Vec::new();
    while let Some((from, to)) = waiting.pop() {
        let fail = |error| explain("write", &to, &error);
        match (is_directory(&from), to.symlink_metadata()) {
            (true, Ok(there)) if there.is_dir() => {
                std::fs::set_permissions(&from, Permissions::from_mode(0o700)).map_err(fail)?;
                for entry in from.read_dir().map_err(fail)? {
                    let name = entry.map_err(fail)?.file_name();
                    waiting.push((from.join(&name), to.join(name)));
                }
            }
            (is_tree, Ok(there)) if is_tree || there.is_dir() => {
                let kind = files::kind(&there);
                let new = if is_tree { "a directory" } else { "a file" };
                let reason = format!("{} is a {kind}, where the copy has {new}. Remove or rename it.", to.display());
                return Err(Error::invalid(reason));
            }
            _ => {
                let directory = to.ancestors().skip(1).find(|above| above.exists()).unwrap_or(&to);
                rustix::fs::access(directory, Access::WRITE_OK).map_err(|error| fail(error.into()))?;
                moves.push((from, to));
            }
        }
    }
    Ok(moves)
}

/// Renames even a read-only directory, which Linux moves to another parent only while it is writable.
fn rename(from: &Path, to: &Path) -> io::Result<()> {
    let metadata = from.symlink_metadata()?;
    if !metadata.is_dir() || metadata.permissions().mode() & 0o200 != 0 {
        return std::fs::rename(from, to);
    }
    std::fs::set_permissions(from, Permissions::from_mode(0o700))?;
    std::fs::rename(from, to)?;
    std::fs::set_permissions(to, metadata.permissions())
}

fn is_directory(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|found| found.is_dir())
}
