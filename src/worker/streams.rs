//! Byte streams that the server reads and writes a piece at a time: a file, or a port in this workspace.
//! Also the relay that leads a sandbox's proxy port out to its socket.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, UnixStream};
use tokio::time::timeout;

use super::files;
use super::spawn::Input;
use crate::common::{Time, lock, now, random};
use crate::wire::work::{Opened, Source, StreamWork};

const MAX_OPEN: usize = 256;
const PIECE: usize = 256 << 10;
/// A stream's reader asks at least this often, so one that is silent for longer has been abandoned.
const POLL: Duration = Duration::from_secs(20);
const ABANDONED: Time = 120;

#[derive(Default)]
pub struct Streams(Mutex<HashMap<u64, (Time, Arc<Stream>)>>);

type Reader = Pin<Box<dyn AsyncRead + Send>>;

struct Stream {
    reader: tokio::sync::Mutex<Reader>,
    writer: tokio::sync::Mutex<Input>,
    /// Of an upload. The file takes its place only once it is whole.
    pending: Mutex<Option<files::Replacement>>,
}

impl Streams {
    pub async fn open(&self, root: &Path, source: Source) -> Result<Opened, String> {
        let (mut size, mut executable, mut pending) = (0, false, None);
        let (reader, writer): (Reader, Input) = match source {
            Source::Port(port) => {
                let both =
                    [std::net::SocketAddr::from(([127, 0, 0, 1], port)), (std::net::Ipv6Addr::LOCALHOST, port).into()];
                let connected = timeout(POLL, TcpStream::connect(both.as_slice())).await.ok().and_then(Result::ok);
                let (reader, writer) = connected
                    .ok_or_else(|| format!("Nothing listens on port {port}. Start the server first."))?
                    .into_split();
                (Box::pin(reader), Box::pin(writer))
            }
            Source::File(path) => {
                let (file, metadata) = files::open(&files::resolve(root, &path))?;
                (size, executable) = (metadata.len(), std::os::unix::fs::MetadataExt::mode(&metadata) & 0o100 != 0);
                (Box::pin(tokio::fs::File::from_std(file).take(size)), Box::pin(tokio::io::sink()))
            }
            Source::NewFile(path) => {
                let (replacement, file) = files::Replacement::begin(&files::resolve(root, &path))?;
                pending = Some(replacement);
                (Box::pin(tokio::io::empty()), Box::pin(tokio::fs::File::from_std(file)))
            }
        };
        let id = u64::from_be_bytes(random());
        let mut open = lock(&self.0);
        open.retain(|_, (used, _)| *used > now() - ABANDONED);
        if open.len() >= MAX_OPEN {
            return Err(format!("{MAX_OPEN} transfers and connections are open, which is the limit."));
        }
        open.insert(
            id,
            (now(), Arc::new(Stream { reader: reader.into(), writer: writer.into(), pending: pending.into() })),
        );
        Ok(Opened { id, size, executable })
    }

    /// A read answers base64, which is empty if nothing came in time, or `None` at the end.
    pub async fn work(&self, id: u64, work: StreamWork) -> Result<Option<String>, String> {
        let stream = lock(&self.0).get_mut(&id).map(|(used, stream)| {
            *used = now();
            stream.clone()
        });
        let stream = stream.ok_or("The transfer has been closed.")?;
        let failed = |error| format!("The transfer failed: {error}");
        match work {
            StreamWork::Read => {
                let mut piece = Vec::with_capacity(PIECE);
                match timeout(POLL, async { stream.reader.lock().await.read_buf(&mut piece).await }).await {
                    Ok(count) => Ok((count.map_err(failed)? > 0).then(|| STANDARD.encode(piece))),
                    Err(_) => Ok(Some(String::new())),
                }
            }
            StreamWork::Write(piece) => {
                let piece = STANDARD.decode(piece).unwrap_or_default();
                let mut writer = stream.writer.lock().await;
                let written = timeout(POLL, async { writer.write_all(&piece).await.and(writer.flush().await) }).await;
                written.unwrap_or_else(|late| Err(late.into())).map(|()| None).map_err(failed)
            }
            StreamWork::Close { keep } => {
                lock(&self.0).remove(&id);
                let pending = lock(&stream.pending).take().filter(|_| keep);
                let kept = tokio::task::spawn_blocking(|| pending.map(files::Replacement::commit).transpose()).await;
                kept.map_err(|error| error.to_string())?.map(|_| None)
            }
        }
    }
}

pub async fn relay(listener: TcpListener, socket: PathBuf) {
    loop {
        let Ok((mut inside, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let socket = socket.clone();
        tokio::spawn(async move {
            tokio::io::copy_bidirectional(&mut inside, &mut UnixStream::connect(socket).await?).await
        });
    }
}
