//! Files and ports as streams of raw bytes.

use std::fs::Metadata;
use std::io::{Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use futures_util::TryStreamExt;
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::Semaphore;
use tokio_util::io::ReaderStream;
use tokio_util::sync::CancellationToken;

use super::files::{self, Replacement};
use super::network::outbound::connect_visitor;
use crate::protocol::error::{Error, Result};
use crate::protocol::stream::{Peer, Stream};
use crate::protocol::worker::{Connect, Download, FileInfo, Upload};

const MAX_OPEN: usize = 256;
const MAX_CONNECTIONS: usize = 512;
/// Bytes that are read from a file at a time.
const FILE_CHUNK: usize = 256 << 10;
const CONNECT_TIME: Duration = Duration::from_secs(20);

pub struct Transfers {
    open: Semaphore,
    connections: Semaphore,
    /// Cancelling it ends the transfers that are under way.
    generation: Mutex<CancellationToken>,
}

impl Default for Transfers {
    fn default() -> Self {
        Self {
            open: Semaphore::new(MAX_OPEN),
            connections: Semaphore::new(MAX_CONNECTIONS),
            generation: Mutex::default(),
        }
    }
}

impl Transfers {
    /// Runs a transfer, unless too many are open.
    pub async fn run<F: Future<Output = ()>>(&self, stream: Stream, transfer: impl FnOnce(Stream) -> F) {
        self.run_within(&self.open, MAX_OPEN, stream, transfer).await;
    }

    /// Connections have a limit of their own, so that a busy peer keeps no file from being transferred.
    pub async fn connect(&self, request: Connect, stream: Stream) {
        self.run_within(&self.connections, MAX_CONNECTIONS, stream, |stream| connect(request, stream)).await;
    }

    async fn run_within<F: Future<Output = ()>>(
        &self,
        permits: &Semaphore,
        max: usize,
        stream: Stream,
        transfer: impl FnOnce(Stream) -> F,
    ) {
        let Ok(_permit) = permits.try_acquire() else {
            let reason = format!("{max} transfers and connections are open, which is the limit.");
            return stream.refuse(Error::retry_after(10, reason));
        };
        let generation = self.generation.lock().clone();
        generation.run_until_cancelled(transfer(stream)).await;
    }

    pub fn end_all(&self) {
        std::mem::take(&mut *self.generation.lock()).cancel();
    }
}

pub async fn download(root: &Path, Download { path, range, if_version }: Download, mut stream: Stream) {
    let path = files::resolve(root, &path);
    let (mut file, metadata) = match files::open(&path) {
        Ok(opened) => opened,
        Err(error) => return stream.refuse(error),
    };
    let size = metadata.len();
    let version = version_of(&metadata);
    let range = range.filter(|_| if_version.is_none_or(|wanted| wanted == version));
    let part = range.and_then(|range| part_of(&range, size));
    let Range { start, end } = part.clone().unwrap_or(0..size);
    if let Err(error) = file.seek(SeekFrom::Start(start)) {
        return stream.refuse(files::explain("read", &path, &error));
    }
    if stream.proceed::<Download>(FileInfo { size, executable: metadata.mode() & 0o100 != 0, version, part }).is_ok() {
        let content = tokio::fs::File::from_std(file).take(end - start);
        let chunk = FILE_CHUNK.min((end - start) as usize + 1);
        // The reader has gone, or sees the reset.
        let _ = stream.writer.send_all(ReaderStream::with_capacity(content, chunk)).await;
    }
}

fn version_of(file: &Metadata) -> String {
    format!("{:x}-{:x}-{:x}.{:x}", file.ino(), file.len(), file.ctime(), file.ctime_nsec())
}

/// The bytes that a range names in a file of this size, by RFC 9110 §14.1.2.
fn part_of(range: &str, size: u64) -> Option<Range<u64>> {
    let parsed = http_range_header::parse_range_header(range).ok().filter(|parsed| parsed.len() == 1)?;
    let part = parsed.validate(size).ok().and_then(|mut parts| parts.pop());
    Some(part.map_or(size..size, |part| *part.start()..*part.end() + 1))
}

pub async fn upload(root: &Path, Upload { path, replaces }: Upload, mut stream: Stream) {
    let stored = store(&files::resolve(root, &path), replaces, &mut stream).await;
    stream.answer::<Upload>(stored);
}

async fn store(path: &Path, replaces: Option<String>, stream: &mut Stream) -> Result<()> {
    let broke_off = |_| Error::invalid("The upload broke off.");
    let cannot_write = |error| files::explain("write", path, &error);
    let (replacement, file) = Replacement::begin(path)?;
    let mut file = tokio::fs::File::from_std(file);
    stream.proceed::<Upload>(()).map_err(broke_off)?;
    while let Some(bytes) = stream.reader.try_next().await.map_err(broke_off)? {
        file.write_all(&bytes).await.map_err(cannot_write)?;
    }
    file.flush().await.map_err(cannot_write)?;
    let file = file.into_std().await;
    let path = path.to_owned();
    files::blocking(move || {
        // The wait for the disk comes first, so that the look and the rename follow each other at once.
        file.sync_data().map_err(|error| files::explain("write", &path, &error))?;
        let _writing = files::lock_writes();
        if path.metadata().is_ok_and(|existing| Some(version_of(&existing)) != replaces) {
            return Err(Error::invalid(format!("{} has been created or changed meanwhile.", path.display())));
        }
        replacement.commit()
    })
    .await
}

async fn connect(Connect(port): Connect, mut stream: Stream) {
    let Ok(Ok(socket)) = tokio::time::timeout(CONNECT_TIME, connect_visitor(port)).await else {
        return stream.refuse(Error::not_found(format!("Nothing listens on port {port}. Start the server first.")));
    };
    if socket.set_nodelay(true).and_then(|()| stream.proceed::<Connect>(())).is_ok() {
        stream.relay_socket(socket, Peer::Server, |_| {}).await;
    }
}
