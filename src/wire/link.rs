//! Concurrent requests and replies over one byte stream.
//!
//! A frame is a 4-byte length, an 8-byte request number and a body, all big-endian.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use bytes::{Buf, Bytes};
use futures_util::{FutureExt, StreamExt};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, BufWriter};
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio_util::codec::{FramedRead, LengthDelimitedCodec};
use tokio_util::sync::CancellationToken;

use super::Failure;
use crate::common::lock;

const MAX_REQUEST: usize = 40 << 20;
const MAX_REPLY: usize = 8 << 20;
const MAX_IN_FLIGHT: usize = 2048;
const QUEUE: usize = 64;

type Waiting = Arc<Mutex<HashMap<u64, oneshot::Sender<Bytes>>>>;

/// The asking end. Dropping it closes the stream.
pub struct Link {
    requests: mpsc::Sender<(u64, Bytes)>,
    waiting: Waiting,
    next: AtomicU64,
    closed: CancellationToken,
}

impl Link {
    pub fn new(
        reader: impl AsyncRead + Unpin + Send + 'static,
        writer: impl AsyncWrite + Unpin + Send + 'static,
    ) -> Self {
        let (requests, queue) = mpsc::channel(QUEUE);
        let link =
            Self { requests, waiting: Waiting::default(), next: AtomicU64::new(0), closed: CancellationToken::new() };
        let (waiting, closed) = (link.waiting.clone(), link.closed.clone());
        tokio::spawn(async move {
            let mut replies = frames(reader, MAX_REPLY);
            let read = async {
                while let Some((number, body)) = next_frame(&mut replies).await {
                    if let Some(caller) = lock(&waiting).remove(&number) {
                        let _ = caller.send(body);
                    }
                }
            };
            tokio::select! {
                () = read => {}
                _ = write_frames(writer, queue) => {}
                () = closed.cancelled() => {}
            }
            closed.cancel();
        });
        link
    }

    /// Has no time limit of its own: the caller knows how long this request may take.
    pub async fn call(&self, body: Bytes) -> Result<Bytes, Failure> {
        if body.len() + 8 > MAX_REQUEST {
            return Err(format!("The request is over {} MiB. Send it in parts.", MAX_REQUEST >> 20).into());
        }
        let (sender, reply) = oneshot::channel();
        let slot = Slot(&self.waiting, self.next.fetch_add(1, Ordering::Relaxed));
        lock(&self.waiting).insert(slot.1, sender);
        self.requests.send((slot.1, body)).await.map_err(|_| Failure::Lost)?;
        tokio::select! {
            biased;
            reply = reply => reply.map_err(|_| Failure::Lost),
            () = self.closed.cancelled() => Err(Failure::Lost),
        }
    }

    pub fn close(&self) {
        self.closed.cancel();
    }

    pub fn is_closed(&self) -> bool {
        self.closed.is_cancelled()
    }

    pub async fn closed(&self) {
        self.closed.cancelled().await;
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.close();
    }
}

/// Frees a caller's place in the table, also when the caller gives up.
struct Slot<'a>(&'a Waiting, u64);

impl Drop for Slot<'_> {
    fn drop(&mut self) {
        lock(self.0).remove(&self.1);
    }
}

/// The answering end. Returns when the stream closes; requests under way run on.
pub async fn serve<F>(reader: impl AsyncRead + Unpin, writer: impl AsyncWrite + Unpin, handle: impl Fn(Bytes) -> F)
where
    F: Future<Output = Bytes> + Send + 'static,
{
    let (replies, queue) = mpsc::channel(QUEUE);
    let places = Arc::new(Semaphore::new(MAX_IN_FLIGHT));
    let mut requests = frames(reader, MAX_REQUEST);
    let read = async {
        while let Some((number, body)) = next_frame(&mut requests).await {
            let place = places.clone().acquire_owned().await;
            let work = std::panic::AssertUnwindSafe(handle(body)).catch_unwind();
            let replies = replies.clone();
            tokio::spawn(async move {
                let reply = work.await.ok().filter(|reply| reply.len() + 8 <= MAX_REPLY).unwrap_or_else(|| {
                    super::encode(Err::<(), _>(
                        "The workspace failed in mid-request. Check what happened before you repeat it.".to_owned(),
                    ))
                });
                let _ = replies.send((number, reply)).await;
                drop(place);
            });
        }
    };
    tokio::select! {
        () = read => {}
        _ = write_frames(writer, queue) => {}
    }
}

fn frames<R: AsyncRead>(reader: R, max: usize) -> FramedRead<R, LengthDelimitedCodec> {
    LengthDelimitedCodec::builder().max_frame_length(max).new_read(reader)
}

async fn next_frame(frames: &mut FramedRead<impl AsyncRead + Unpin, LengthDelimitedCodec>) -> Option<(u64, Bytes)> {
    let mut frame = frames.next().await?.ok()?.freeze();
    Some((frame.try_get_u64().ok()?, frame))
}

async fn write_frames(writer: impl AsyncWrite + Unpin, mut queue: mpsc::Receiver<(u64, Bytes)>) -> std::io::Result<()> {
    let mut writer = BufWriter::with_capacity(32 << 10, writer);
    while let Some((number, body)) = queue.recv().await {
        writer.write_u32(body.len() as u32 + 8).await?;
        writer.write_u64(number).await?;
        writer.write_all(&body).await?;
        if queue.is_empty() {
            writer.flush().await?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn garbage_closes_the_link_and_frees_its_callers() {
        for garbage in [&b"\xff\xff\xff\xff"[..], b"\0\0\0\x01x"] {
            let (near, mut far) = tokio::io::duplex(1024);
            let (reader, writer) = tokio::io::split(near);
            let link = Link::new(reader, writer);
            far.write_all(garbage).await.unwrap();
            assert!(matches!(link.call("x".into()).await, Err(Failure::Lost)));
            assert!(link.is_closed());
        }
    }

    #[tokio::test]
    async fn a_panic_is_a_reply_and_other_requests_go_on() {
        let (near, far) = tokio::io::duplex(1024);
        let (reader, writer) = tokio::io::split(near);
        let (far_reader, far_writer) = tokio::io::split(far);
        tokio::spawn(serve(far_reader, far_writer, |body| async move {
            assert_ne!(body, "panic");
            body
        }));
        let link = Link::new(reader, writer);
        let reply = link.call("panic".into()).await.unwrap();
        assert!(matches!(crate::wire::decode::<()>(&reply), Err(Failure::Refused(_))));
        assert_eq!(link.call("echo".into()).await.unwrap(), "echo");
    }
}
