//! Sends a file, a link or a tree as a tar archive.

use std::fs::Metadata;
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use flate2::Compression;
use flate2::write::GzEncoder;
use futures_util::{FutureExt, StreamExt, future};
use rustix::fs::{Access, access};
use tar::{Builder, Header};
use tokio_util::io::ReaderStream;

use super::thread::{self, CHUNK, Pipe, STAGING, TOP};
use crate::protocol::error::{Error, Result};
use crate::protocol::stream::Stream;
use crate::protocol::worker::{Pack, Packed};
use crate::worker::files::{self, explain};

const MAX_SURVEY: Duration = Duration::from_secs(30);
const MAX_TIME: Duration = Duration::from_secs(3600);

pub async fn pack(root: &Path, Pack { path, is_download }: Pack, mut stream: Stream) {
    let prepared = async {
        let permit = thread::reserve()?;
        let path = files::resolve(root, &path);
        let (path, packed) = files::blocking(move || survey(&path, is_download)).await?;
        let top = if is_download { packed.name.clone() } else { TOP.into() };
        let started = thread::start(move |pipe| write(&path, top.as_ref(), is_download, pipe))?;
        Result::Ok((permit, packed, started))
    };
    let (_permit, packed, (archive, written)) = match prepared.await {
        Ok(prepared) => prepared,
        Err(error) => return stream.refuse(error),
    };
    if stream.proceed::<Pack>(packed).is_ok() {
        let failure = written.into_stream().filter_map(|written| future::ready(written.err()));
        let pieces =
            ReaderStream::with_capacity(archive, CHUNK).chain(failure.map(|error| Err(io::Error::other(error))));
        // A failure needs no handling: either the receiver has gone, or it sees the stream reset.
        let _ = tokio::time::timeout(MAX_TIME, stream.writer.send_all(pieces)).await;
    }
}

/// Counts the entries, and checks that each can be read. Once the archive is streaming, an error can no longer be
/// explained to the receiver.
fn survey(path: &Path, follows_top: bool) -> Result<(PathBuf, Packed)> {
    let fail = |error| explain("read", path, &error);
    let is_link = path.symlink_metadata().map_err(fail)?.is_symlink();
    let top = if is_link && !follows_top { path.into() } else { path.canonicalize().map_err(fail)? };
    let name = path.file_name().or(top.file_name()).unwrap_or("root".as_ref()).to_string_lossy().into_owned();
    let mut packed = Packed { name, ..Packed::default() };
    let began = Instant::now();
    walk(&top, |path, metadata| {
        if began.elapsed() > MAX_SURVEY {
            return Err(Error::limit(format!(
                "{} has too many files to list in 30 s. Take it in parts.",
                top.display()
            )));
        }
        match metadata.file_type() {
            kind if kind.is_dir() => packed.directories += 1,
            kind if kind.is_symlink() => packed.links += 1,
            kind if kind.is_file() => {
                access(path, Access::READ_OK).map_err(|error| explain("read", path, &error.into()))?;
                packed.files += 1;
                packed.bytes += metadata.len();
            }
            _ if path == top => files::require_regular(path, metadata)?,
            _ => packed.skipped += 1,
        }
        Ok(())
    })?;
    Ok((top, packed))
}

fn write(path: &Path, top: &Path, is_compressed: bool, pipe: Pipe) -> Result<()> {
    let mut output = BufWriter::with_capacity(CHUNK, pipe);
    let fail = |error| explain("send", path, &error);
    if is_compressed {
        write_tar(path, top, GzEncoder::new(&mut output, Compression::fast()))?.finish().map_err(fail)?;
    } else {
        write_tar(path, top, &mut output)?;
    }
    output.flush().map_err(fail)
}

fn write_tar<W: Write>(root: &Path, top: &Path, output: W) -> Result<W> {
    let mut archive = Builder::new(output);
    walk(root, |path, metadata| {
        let name: PathBuf = top.iter().chain(path.strip_prefix(root).unwrap_or(path)).collect();
        let mut header = Header::new_gnu();
        header.set_metadata(metadata);
        header.set_mtime(metadata.mtime().max(0) as u64);
        header.set_mode(metadata.mode() & 0o777);
        let appended = if metadata.is_symlink() {
            path.read_link().and_then(|target| archive.append_link(&mut header, name, target))
        } else if metadata.is_dir() {
            archive.append_data(&mut header, name, io::empty())
        } else if metadata.is_file() {
            let (file, opened) = files::open(path)?;
            header.set_size(opened.len());
            // The content must have the size that the header states, even if the file changes meanwhile.
            let mut content = file.take(opened.len());
            let appended = archive.append_data(&mut header, name, &mut content);
            appended.and(if content.limit() == 0 { Ok(()) } else { Err(io::ErrorKind::UnexpectedEof.into()) })
        } else {
            Ok(())
        };
        appended.map_err(|error| explain("send", path, &error))
    })?;
    archive.into_inner().map_err(|error| explain("send", root, &error))
}

/// Visits each directory before what is in it, and follows no link.
fn walk(top: &Path, mut visit: impl FnMut(&Path, &Metadata) -> Result<()>) -> Result<()> {
    let mut waiting = vec![top.to_owned()];
    while let Some(path) = waiting.pop() {
        let fail = |error| explain("read", &path, &error);
        let metadata = match path.symlink_metadata() {
            Err(error) if error.kind() == io::ErrorKind::NotFound && path != top => continue,
            found => found.map_err(fail)?,
        };
        visit(&path, &metadata)?;
        if metadata.is_dir() {
            for entry in path.read_dir().map_err(fail)? {
                let entry = entry.map_err(fail)?;
                // A copy into its own source would never end.
                if !entry.file_name().as_encoded_bytes().starts_with(STAGING.as_bytes()) {
                    waiting.push(entry.path());
                }
            }
        }
    }
    Ok(())
}
