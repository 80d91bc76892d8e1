//! Many streams over one pair of pipes, each with its own flow control. It is HTTP/2, used for its framing alone.
//!
//! In HTTP/2 only the client opens streams. So a client that wants to accept one sends a request that is an offer,
//! and the server opens a stream by answering an offer. The client therefore decides how many it takes.

use std::future::poll_fn;
use std::io;

use bytes::Bytes;
use h2::client::SendRequest;
use hyper::Uri;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::{Mutex, mpsc};
use tokio_util::sync::CancellationToken;

use super::stream::{Stream, io_error};

/// Unread bytes that one stream can hold.
const STREAM_WINDOW: u32 = 256 << 10;
/// The most that HTTP/2 allows. It covers all streams' windows, so stalled ones never hold the others up.
const CONNECTION_WINDOW: u32 = i32::MAX as u32;
/// More than the server's limits on calls and connections add up to.
const MAX_STREAMS: u32 = CONNECTION_WINDOW / STREAM_WINDOW;
const MAX_FRAME: u32 = 128 << 10;
const MAX_HEADERS: u32 = 1024;

/// Dropping it closes the pipes.
pub struct Connection {
    end: End,
    closed: CancellationToken,
}

enum End {
    Client { requests: SendRequest<Bytes>, stream: Uri, offer: Uri },
    Server { opened: Mutex<mpsc::Receiver<Stream>>, offers: Mutex<mpsc::Receiver<Stream>> },
}

impl Connection {
    /// The end that is nearer to the MCP server.
    pub async fn client(
        reader: impl AsyncRead + Send + Unpin + 'static,
        writer: impl AsyncWrite + Send + Unpin + 'static,
    ) -> io::Result<Self> {
        let (requests, driver) = h2::client::Builder::new()
            .initial_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_frame_size(MAX_FRAME)
            .max_header_list_size(MAX_HEADERS)
            .max_local_error_reset_streams(None)
            .enable_push(false)
            .handshake(tokio::io::join(reader, writer))
            .await
            .map_err(io_error)?;
        let stream = Uri::from_static("http://peer/");
        let offer = Uri::from_static("http://peer/offer");
        Ok(Self::drive(End::Client { requests, stream, offer }, driver))
    }

    pub fn server(
        reader: impl AsyncRead + Send + Unpin + 'static,
        writer: impl AsyncWrite + Send + Unpin + 'static,
    ) -> Self {
        let (to_opened, opened) = mpsc::channel(MAX_STREAMS as usize);
        let (to_offers, offers) = mpsc::channel(MAX_STREAMS as usize);
        let handshake = h2::server::Builder::new()
            .initial_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_frame_size(MAX_FRAME)
            .max_header_list_size(MAX_HEADERS)
            .max_concurrent_streams(MAX_STREAMS)
            // Resets are routine here: each visitor who leaves causes one. They must not end the connection.
            .max_pending_accept_reset_streams(MAX_STREAMS as usize)
            .max_local_error_reset_streams(None)
            .handshake(tokio::io::join(reader, writer));
        let driver = async move {
            let mut connection = handshake.await?;
            while let Some((request, response)) = connection.accept().await.transpose()? {
                let queue = if request.uri().path() == "/offer" { &to_offers } else { &to_opened };
                // A stream that does not fit is dropped, and its sender sees the reset.
                let _ = queue.try_send(Stream::answering(request.into_body(), response));
            }
            Ok(())
        };
        Self::drive(End::Server { opened: opened.into(), offers: offers.into() }, driver)
    }

    fn drive(end: End, driver: impl Future<Output = Result<(), h2::Error>> + Send + 'static) -> Self {
        let closed = CancellationToken::new();
        let token = closed.clone();
        tokio::spawn(async move {
            let _closing = token.drop_guard_ref();
            if let Some(Err(error)) = token.run_until_cancelled(driver).await
                && !error.is_io()
            {
                tracing::warn!("a connection ends, as the other side does not keep to the protocol: {error}");
            }
        });
        Self { end, closed }
    }

    /// Opens a stream. On the server's end, this waits until the client accepts one.
    pub async fn open(&self) -> io::Result<Stream> {
        match &self.end {
            End::Client { requests, stream, .. } => self.request(requests, stream).await,
            End::Server { offers, .. } => loop {
                let mut offer = next(offers).await?;
                // It fails for an offer that has been withdrawn.
                if offer.writer.open().is_ok() {
                    return Ok(offer);
                }
            },
        }
    }

    /// Waits for a stream that the other end opens.
    pub async fn accept(&self) -> io::Result<Stream> {
        match &self.end {
            End::Client { requests, offer, .. } => {
                let mut stream = self.request(requests, offer).await?;
                poll_fn(|context| stream.reader.poll_open(context).map_ok(drop)).await?;
                Ok(stream)
            }
            End::Server { opened, .. } => next(opened).await,
        }
    }

    async fn request(&self, requests: &SendRequest<Bytes>, uri: &Uri) -> io::Result<Stream> {
        let mut request = hyper::Request::new(());
        *request.uri_mut() = uri.clone();
        *request.method_mut() = hyper::Method::POST;
        let sent = requests.clone().ready().await.and_then(|mut ready| ready.send_request(request, false));
        // The connection has failed, or has used up HTTP/2's billion stream ids.
        let (response, sink) = sent.map_err(io_error).inspect_err(|_| self.close())?;
        Ok(Stream::requested(response, sink))
    }

    pub fn close(&self) {
        self.closed.cancel();
    }

    pub fn is_closed(&self) -> bool {
        self.closed.is_cancelled()
    }

    /// Completes once the connection has closed, and does not keep it open.
    pub fn closed(&self) -> impl Future<Output = ()> + Send + use<> {
        self.closed.clone().cancelled_owned()
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.close();
    }
}

async fn next(queue: &Mutex<mpsc::Receiver<Stream>>) -> io::Result<Stream> {
    queue.lock().await.recv().await.ok_or_else(|| io::ErrorKind::BrokenPipe.into())
}

#[cfg(test)]
mod tests {
    use std::io::ErrorKind;
    use std::time::Duration;

    use futures_util::FutureExt;
    use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex, split};

    use super::*;
    use crate::protocol::stream::{GRACE, Message};

    async fn pair() -> (Connection, Connection) {
        let (near, far) = duplex(4096);
        let ((reader, writer), (far_reader, far_writer)) = (split(near), split(far));
        (Connection::client(reader, writer).await.unwrap(), Connection::server(far_reader, far_writer))
    }

    async fn stream_between(opener: &Connection, other: &Connection) -> (Stream, Stream) {
        tokio::try_join!(opener.open(), other.accept()).unwrap()
    }

    #[tokio::test]
    async fn either_end_opens_a_stream_with_a_message_and_then_raw_bytes() {
        let (client, server) = pair().await;
        for (opener, other) in [(&client, &server), (&server, &client)] {
            let (mut opened, mut accepted) = stream_between(opener, other).await;
            let bytes: Vec<u8> = (0..1_000_000).map(|number| (number % 251) as u8).collect();
            let send = async {
                opened.writer.send(Message::encode(&"x".repeat(300_000)).unwrap()).unwrap();
                opened.write_all(&bytes).await.unwrap();
                opened.shutdown().await.unwrap();
            };
            let receive = async {
                assert_eq!(accepted.reader.receive(400_000).await.unwrap().decode::<String>().unwrap().len(), 300_000);
                let mut received = Vec::new();
                accepted.read_to_end(&mut received).await.unwrap();
                assert!(received == bytes);
            };
            tokio::join!(send, receive);
            accepted.writer.send_last(Message::encode(&7).unwrap()).unwrap();
            drop(accepted);
            assert_eq!(opened.reader.receive(9).await.unwrap().decode::<u8>().unwrap(), 7);
        }
    }

    #[tokio::test]
    async fn a_dropped_stream_and_a_lost_connection_are_told_from_an_end() {
        let (client, server) = pair().await;
        let (opened, mut accepted) = stream_between(&client, &server).await;
        drop(opened);
        assert_eq!(accepted.read(&mut [0]).await.unwrap_err().kind(), ErrorKind::ConnectionReset);
        let (mut opened, _accepted) = stream_between(&client, &server).await;
        server.close();
        assert_eq!(opened.read(&mut [0]).await.unwrap_err().kind(), ErrorKind::BrokenPipe);
        client.closed().await;
    }

    #[tokio::test]
    async fn streams_that_nobody_reads_stop_at_their_window_and_hold_no_other_up() {
        let (client, server) = pair().await;
        let mut stalled = Vec::new();
        for _ in 0..50 {
            let (opened, mut accepted) = stream_between(&client, &server).await;
            accepted.writer.write(vec![0; STREAM_WINDOW as usize].into()).await.unwrap();
            stalled.push((opened, accepted));
        }
        let (mut opened, mut accepted) = stream_between(&client, &server).await;
        accepted.writer.send_last(Message::encode(&"through").unwrap()).unwrap();
        assert_eq!(opened.reader.receive(99).await.unwrap().json(), b"\"through\"");
        assert!(stalled[0].1.writer.write("more".into()).now_or_never().is_none());
    }

    #[tokio::test]
    async fn a_relay_delivers_the_end_of_a_download_to_a_reader_that_pauses() {
        let ((server, runner_outer), (runner_inner, worker)) = (pair().await, pair().await);
        let (mut visitor, outer) = stream_between(&server, &runner_outer).await;
        let (inner, mut source) = stream_between(&runner_inner, &worker).await;
        tokio::spawn(outer.relay(inner));
        let size = STREAM_WINDOW as usize * 3 / 2;
        source.writer.send_all(futures_util::stream::iter([Ok(vec![0; size].into())])).await.unwrap();
        drop(source);
        tokio::time::sleep(GRACE + Duration::from_secs(1)).await;
        assert_eq!(visitor.read_to_end(&mut Vec::new()).await.unwrap(), size);
    }

    #[tokio::test]
    async fn thousands_of_abandoned_streams_do_not_end_the_connection() {
        let (client, server) = pair().await;
        for _ in 0..3000 {
            let (opened, mut accepted) = stream_between(&client, &server).await;
            accepted.write_all(b"late").await.unwrap();
            drop(opened);
        }
        let (mut opened, mut accepted) = stream_between(&client, &server).await;
        opened.write_all(b"x").await.unwrap();
        assert_eq!(accepted.read_u8().await.unwrap(), b'x');
    }

    #[tokio::test]
    async fn garbage_closes_the_connection() {
        let (near, mut far) = duplex(4096);
        let (reader, writer) = split(near);
        let client = Connection::client(reader, writer).await.unwrap();
        let mut stream = client.open().await.unwrap();
        far.write_all(b"this is no frame at all").await.unwrap();
        assert_eq!(stream.read(&mut [0]).await.unwrap_err().kind(), ErrorKind::BrokenPipe);
        client.closed().await;
    }
}
