//! One stream of a connection: JSON messages, raw bytes, or the first followed by the second.
//!
//! A stream that is dropped before it has ended is reset, so the other side can tell that from a clean end.

use std::future::poll_fn;
use std::io;
use std::pin::{Pin, pin};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use futures_util::future::{Either, select};
use futures_util::{StreamExt, TryStreamExt};
use h2::client::ResponseFuture;
use h2::server::SendResponse;
use h2::{RecvStream, SendStream};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::net::TcpStream;
use tokio_util::io::ReaderStream;

/// Bytes that are read from a socket at a time.
const SOCKET_CHUNK: usize = 32 << 10;
/// How long one direction may be silent once the connection is otherwise over.
pub(super) const GRACE: Duration = Duration::from_secs(5);

/// Errors have the kind `ConnectionReset` if the other side dropped this stream, and `BrokenPipe` if the whole
/// connection has gone.
pub struct Stream {
    pub reader: Reader,
    pub writer: Writer,
}

pub struct Reader {
    source: Source,
    /// Received, and not yet handed on.
    unread: Bytes,
}

enum Source {
    /// The other side has sent nothing yet.
    Waiting(ResponseFuture),
    Open(RecvStream),
    Failed(io::ErrorKind),
}

pub struct Writer(Sink);

enum Sink {
    /// HTTP/2's response headers are sent with the first bytes, which saves a write.
    Unanswered(SendResponse<Bytes>),
    Open(SendStream<Bytes>),
    Finished,
}

/// Who is at the other end of a socket.
#[derive(Clone, Copy)]
pub enum Peer {
    Client,
    Server,
}

/// A 4-byte big-endian length, and that much JSON.
#[derive(Clone)]
pub struct Message(Bytes);

impl Message {
    pub fn encode(value: &impl Serialize) -> io::Result<Self> {
        let mut bytes = Vec::with_capacity(512);
        bytes.extend([0; 4]);
        serde_json::to_writer(&mut bytes, value)?;
        let length = u32::try_from(bytes.len() - 4).map_err(io::Error::other)?;
        bytes.splice(..4, length.to_be_bytes());
        Ok(Self(bytes.into()))
    }

    pub fn decode<T: DeserializeOwned>(&self) -> serde_json::Result<T> {
        serde_json::from_slice(self.json())
    }

    pub fn json(&self) -> &[u8] {
        self.0.get(4..).unwrap_or_default()
    }
}

impl Stream {
    pub(super) fn requested(response: ResponseFuture, sink: SendStream<Bytes>) -> Self {
        Self {
            reader: Reader { source: Source::Waiting(response), unread: Bytes::new() },
            writer: Writer(Sink::Open(sink)),
        }
    }

    pub(super) fn answering(source: RecvStream, response: SendResponse<Bytes>) -> Self {
        Self {
            reader: Reader { source: Source::Open(source), unread: Bytes::new() },
            writer: Writer(Sink::Unanswered(response)),
        }
    }

    /// Passes bytes on between two streams, until both directions have ended.
    pub async fn relay(mut self, mut other: Self) {
        // A direction fails when one of the streams has been reset, and that ends the other direction too, once it has
        // delivered what had arrived. Both ends see the failure as a reset.
        let _ = tokio::join!(other.writer.send_all(self.reader), self.writer.send_all(other.reader));
    }

    /// Copies bytes both ways between this stream and a socket. `count` is told the size of each piece, in either
    /// direction.
    pub async fn relay_socket(mut self, mut socket: TcpStream, peer: Peer, count: impl Fn(usize)) {
        let moved = AtomicUsize::new(0);
        let count = |bytes| {
            moved.fetch_add(bytes, Relaxed);
            count(bytes);
        };
        let (from_socket, mut to_socket) = socket.split();
        let outward = ReaderStream::with_capacity(from_socket, SOCKET_CHUNK).inspect_ok(|bytes| count(bytes.len()));
        let inward = async {
            while let Some(bytes) = self.reader.next().await {
                // A client must not take a broken reply for a whole one, so its socket is reset when it is closed.
                if bytes.is_err() && matches!(peer, Peer::Client) {
                    to_socket.as_ref().set_zero_linger()?;
                }
                let bytes = bytes?;
                count(bytes.len());
                to_socket.write_all(&bytes).await?;
            }
            to_socket.shutdown().await
        };
        let outward = self.writer.send_all(outward);
        match peer {
            Peer::Client => both_ways(outward, inward, &moved).await,
            Peer::Server => both_ways(inward, outward, &moved).await,
        }
        drop(socket);
        self.linger().await;
    }

    /// Gives the other side a moment to end its direction too. Until it has, dropping the stream resets it, and that
    /// discards what is still queued.
    pub async fn linger(mut self) {
        if matches!(self.writer.0, Sink::Finished) {
            let drain = async { while let Some(Ok(_)) = self.reader.next().await {} };
            // After that, the reset is what is wanted.
            let _ = tokio::time::timeout(GRACE, drain).await;
        }
    }
}

/// A client that has ended its direction cleanly may wait as long as it likes for the reply. After any other ending, the
/// rest goes on only while bytes move: a server may answer without reading all of the request, and a client may never
/// hang up. Whatever goes wrong, both ends see it as a reset when their streams are dropped.
async fn both_ways(
    from_client: impl Future<Output = io::Result<()>>,
    from_server: impl Future<Output = io::Result<()>>,
    moved: &AtomicUsize,
) {
    match select(pin!(from_client), pin!(from_server)).await {
        Either::Left((Ok(()), from_server)) => drop(from_server.await),
        Either::Left((Err(_), from_server)) => while_moving(from_server, moved).await,
        Either::Right((_, from_client)) => while_moving(from_client, moved).await,
    }
}

async fn while_moving(mut rest: impl Future + Unpin, moved: &AtomicUsize) {
    let mut before = moved.load(Relaxed);
    while tokio::time::timeout(GRACE, &mut rest).await.is_err() && moved.load(Relaxed) != before {
        before = moved.load(Relaxed);
    }
}

impl Reader {
    /// Fails with `InvalidData` if the JSON is over `max` bytes, before any of it is kept.
    pub async fn receive(&mut self, max: usize) -> io::Result<Message> {
        self.fill(4).await?;
        let length = u32::from_be_bytes(self.unread.first_chunk().copied().unwrap_or_default()) as usize;
        if length > max {
            return Err(io::Error::new(io::ErrorKind::InvalidData, format!("a message is over {max} bytes")));
        }
        self.fill(4 + length).await?;
        Ok(Message(self.unread.split_to(4 + length)))
    }

    /// Waits until `wanted` bytes are unread.
    async fn fill(&mut self, wanted: usize) -> io::Result<()> {
        let cut_short = || io::Error::new(io::ErrorKind::InvalidData, "a message is cut short");
        if self.unread.is_empty() {
            self.unread = self.try_next().await?.ok_or_else(cut_short)?;
        }
        if self.unread.len() < wanted {
            let mut gathered = BytesMut::with_capacity(wanted);
            while gathered.len() < wanted {
                gathered.extend_from_slice(&self.try_next().await?.ok_or_else(cut_short)?);
            }
            self.unread = gathered.freeze();
        }
        Ok(())
    }

    /// Returns once the other side has begun to send.
    pub(super) fn poll_open(&mut self, context: &mut Context<'_>) -> Poll<io::Result<&mut RecvStream>> {
        if let Source::Waiting(response) = &mut self.source {
            self.source = match ready!(Pin::new(response).poll(context)) {
                Ok(response) => Source::Open(response.into_body()),
                Err(error) => Source::Failed(io_error(error).kind()),
            };
        }
        match &mut self.source {
            Source::Open(source) => Poll::Ready(Ok(source)),
            Source::Failed(kind) => Poll::Ready(Err((*kind).into())),
            Source::Waiting(_) => Poll::Pending,
        }
    }
}

/// The raw bytes, in the pieces in which they came. None is empty.
impl futures_util::Stream for Reader {
    type Item = io::Result<Bytes>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        while self.unread.is_empty() {
            let source = ready!(self.poll_open(context))?;
            let Some(bytes) = ready!(source.poll_data(context)) else { return Poll::Ready(None) };
            let bytes = bytes.map_err(io_error)?;
            source.flow_control().release_capacity(bytes.len()).map_err(io_error)?;
            self.unread = bytes;
        }
        Poll::Ready(Some(Ok(std::mem::take(&mut self.unread))))
    }
}

impl Writer {
    /// Queues a message without waiting: it is in memory already.
    pub fn send(&mut self, message: Message) -> io::Result<()> {
        self.open()?.send_data(message.0, false).map_err(io_error)
    }

    /// Sends a message, and ends this direction.
    pub fn send_last(&mut self, message: Message) -> io::Result<()> {
        self.end_with(message.0)
    }

    /// Ends this direction cleanly.
    pub fn finish(&mut self) -> io::Result<()> {
        self.end_with(Bytes::new())
    }

    /// Completes when the other side has dropped the stream, or the connection has gone.
    pub async fn abandoned(&mut self) {
        // Either outcome means that nobody is listening.
        let _ = poll_fn(|context| match &mut self.0 {
            Sink::Unanswered(response) => response.poll_reset(context),
            Sink::Open(sink) => sink.poll_reset(context),
            Sink::Finished => Poll::Pending,
        })
        .await;
    }

    /// Sends raw bytes, as fast as the other side takes them.
    pub async fn write(&mut self, mut bytes: Bytes) -> io::Result<()> {
        while !bytes.is_empty() {
            let room = poll_fn(|context| self.poll_room(context, bytes.len())).await?;
            self.open()?.send_data(bytes.split_to(room), false).map_err(io_error)?;
        }
        Ok(())
    }

    /// Sends all that `source` yields, and then finishes. If the source fails, the stream is reset.
    pub async fn send_all(&mut self, source: impl futures_util::Stream<Item = io::Result<Bytes>>) -> io::Result<()> {
        let mut source = pin!(source);
        loop {
            self.open()?;
            let next = tokio::select! {
                biased;
                next = source.next() => next,
                () = self.abandoned() => return Err(io::ErrorKind::ConnectionReset.into()),
            };
            match next {
                Some(Ok(bytes)) => self.write(bytes).await?,
                Some(Err(error)) => {
                    self.open()?.send_reset(h2::Reason::CANCEL);
                    return Err(error);
                }
                None => return self.finish(),
            }
        }
    }

    fn end_with(&mut self, bytes: Bytes) -> io::Result<()> {
        self.open()?.send_data(bytes, true).map_err(io_error)?;
        self.0 = Sink::Finished;
        Ok(())
    }

    /// Returns how many of `wanted` bytes can be sent now.
    fn poll_room(&mut self, context: &mut Context<'_>, wanted: usize) -> Poll<io::Result<usize>> {
        let sink = self.open()?;
        sink.reserve_capacity(wanted);
        // `poll_capacity` reports only an increase, so what is there already is looked at first.
        while sink.capacity() == 0 {
            let increase = ready!(sink.poll_capacity(context)).ok_or(io::ErrorKind::ConnectionReset)?;
            increase.map_err(io_error)?;
        }
        Poll::Ready(Ok(sink.capacity().min(wanted)))
    }

    pub(super) fn open(&mut self) -> io::Result<&mut SendStream<Bytes>> {
        if let Sink::Unanswered(response) = &mut self.0 {
            self.0 = Sink::Open(response.send_response(hyper::Response::new(()), false).map_err(io_error)?);
        }
        match &mut self.0 {
            Sink::Open(sink) => Ok(sink),
            Sink::Unanswered(_) | Sink::Finished => Err(io::ErrorKind::NotConnected.into()),
        }
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if let Some(mut bytes) = ready!(self.reader.poll_next_unpin(context)).transpose()? {
            buffer.put_slice(&bytes.split_to(bytes.len().min(buffer.remaining())));
            self.reader.unread = bytes;
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Stream {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        if bytes.is_empty() {
            return Poll::Ready(Ok(0));
        }
        let room = ready!(self.writer.poll_room(context, bytes.len()))?;
        self.writer.open()?.send_data(Bytes::copy_from_slice(bytes.split_at(room).0), false).map_err(io_error)?;
        Poll::Ready(Ok(room))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(self.writer.finish())
    }
}

pub(super) fn io_error(error: h2::Error) -> io::Error {
    let kind = if error.is_reset() { io::ErrorKind::ConnectionReset } else { io::ErrorKind::BrokenPipe };
    io::Error::new(kind, error)
}
