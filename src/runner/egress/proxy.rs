//! Serves one sandbox's connections, within the limit of all sandboxes together.

use std::collections::VecDeque;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::stream;
use parking_lot::Mutex;
use rustix::net::sockopt;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use super::policy::{Policy, Refusal};
use crate::base::address::resolve;
use crate::base::proxy_request::Target;
use crate::base::text::one_line;
use crate::base::time::now_ms;
use crate::protocol::runner::Notice;
use crate::protocol::stream::{Peer, Stream};

/// Each sandbox has this many, whatever the others hold.
const GUARANTEED: usize = 4;
/// The most that all sandboxes share beyond those.
const MAX_SHARED: u64 = 2048;
/// All sandboxes share the threads that look names up.
const MAX_LOOKUPS: usize = 4;
const MAX_NOTICES: usize = 32;
/// Refusals that follow each other within this time are kept as one.
const REPEAT_MS: i64 = 1000;
/// The time to read the request, resolve the name and connect.
const SETUP: Duration = Duration::from_secs(30);
const PROBE_INTERVAL: Duration = Duration::from_secs(30);

/// The connections that all sandboxes share.
#[derive(Clone)]
pub struct Capacity(Arc<Semaphore>);

/// What has passed through one sandbox's proxy, and what has not.
#[derive(Default)]
pub struct Traffic {
    bytes: AtomicU64,
    /// Kept for replies, since few programs show a proxy's reason. Each has its first and last time, the latest last.
    notices: Mutex<VecDeque<(Notice, RangeInclusive<i64>)>>,
}

/// What one sandbox's connections have in common.
pub struct Proxy {
    policy: Box<dyn Fn() -> Policy + Send + Sync>,
    guaranteed: Arc<Semaphore>,
    shared: Capacity,
    lookups: Arc<Semaphore>,
    traffic: Arc<Traffic>,
}

/// An HTTP status, and its reason.
struct Failure(u16, String);

impl Capacity {
    /// A connection takes one of the runner's descriptors, and most must stay free for starting workers.
    pub fn for_descriptors(limit: Option<u64>) -> Self {
        Self(Arc::new(Semaphore::new(limit.map_or(MAX_SHARED, |limit| MAX_SHARED.min(limit / 4)) as usize)))
    }
}

impl Traffic {
    pub fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed)
    }

    /// The distinct notices between these times, in milliseconds. The latest come first.
    pub fn notices(&self, times: RangeInclusive<i64>) -> Vec<Notice> {
        let notices = self.notices.lock();
        let within =
            notices.iter().rev().filter(|(_, seen)| seen.end() >= times.start() && seen.start() <= times.end());
        let mut distinct: Vec<Notice> = Vec::new();
        for (notice, _) in within {
            if !distinct.contains(notice) {
                distinct.push(notice.clone());
            }
        }
        distinct
    }

    fn refuse(&self, Target { host, port, .. }: &Target, Refusal { why, hint }: Refusal) -> Failure {
        let text = one_line(&format!("Access to {host}:{port} was refused: {why}."), 400);
        self.fail(403, Notice { refused: Some((one_line(host, 260), *port)), text, hint })
    }

    fn fail(&self, status: u16, notice: Notice) -> Failure {
        let mut notices = self.notices.lock();
        let now = now_ms();
        let earlier = notices
            .iter()
            .position(|(other, seen)| *other == notice && now - seen.end() < REPEAT_MS)
            .and_then(|index| notices.remove(index));
        if notices.len() == MAX_NOTICES {
            notices.pop_front();
        }
        let failure = Failure(status, notice.text.clone());
        notices.push_back((notice, earlier.map_or(now, |(_, seen)| *seen.start())..=now));
        failure
    }
}

impl Proxy {
    /// `policy` is asked at each connection.
    pub fn new(policy: impl Fn() -> Policy + Send + Sync + 'static, shared: Capacity, traffic: Arc<Traffic>) -> Self {
        let guaranteed = Arc::new(Semaphore::new(GUARANTEED));
        let lookups = Arc::new(Semaphore::new(MAX_LOOKUPS));
        Self { policy: Box::new(policy), guaranteed, shared, lookups, traffic }
    }

    pub async fn relay(&self, mut client: Stream) {
        let opened = timeout(SETUP, self.open(&mut client, &(self.policy)())).await;
        match opened.unwrap_or_else(|_| Err(Failure(504, "The connection timed out.".into()))) {
            Ok((server, _permit)) => {
                let count = |bytes| {
                    self.traffic.bytes.fetch_add(bytes as u64, Relaxed);
                };
                client.relay_socket(server, Peer::Server, count).await;
            }
            Err(Failure(status, reason)) => {
                let reason = one_line(&reason, 400);
                let length = reason.len() + 1;
                let reply = format!(
                    "HTTP/1.1 {status} {reason}\r\nconnection: close\r\ncontent-length: {length}\r\n\r\n{reason}\n"
                );
                if let Ok(Ok(())) = timeout(SETUP, client.writer.send_all(stream::iter([Ok(reply.into())]))).await {
                    client.linger().await;
                }
            }
        }
    }

    async fn open(&self, client: &mut Stream, policy: &Policy) -> Result<(TcpStream, OwnedSemaphorePermit), Failure> {
        let malformed =
            || Failure(400, "This is an HTTP proxy. Send CONNECT, or a request with a full http URL.".into());
        let target = Target::read(client).await.ok_or_else(malformed)?;
        let Target { host, port, .. } = &target;
        let refused = |refusal| self.traffic.refuse(&target, refusal);
        policy.check_name(host).map_err(refused)?;
        let permit = self.guaranteed.clone().try_acquire_owned().or_else(|_| self.shared.0.clone().try_acquire_owned());
        let permit = permit.map_err(|_| {
            let text = "The sandboxes together have too many connections. Close some, and try again.".into();
            self.traffic.fail(503, Notice { refused: None, text, hint: None })
        })?;

        let unreachable = |error| Failure(502, format!("{host}:{port} cannot be reached: {error}"));
        let addresses = resolve(host, *port, &self.lookups).await.map_err(unreachable)?;
        if !policy.addresses.allows(host, *port, &addresses).map_err(unreachable)? {
            return Err(refused(Refusal::PRIVATE));
        }
        let mut server = TcpStream::connect(addresses.as_slice()).await.map_err(unreachable)?;
        set_options(&server).map_err(unreachable)?;
        server.write_all(&target.first_bytes).await.map_err(unreachable)?;
        if target.tunnel {
            client.write_all(b"HTTP/1.1 200 Connected\r\n\r\n").await.map_err(unreachable)?;
        }
        Ok((server, permit))
    }
}

/// Without keep-alive probes, a connection whose far end has vanished would count against the limits for good.
fn set_options(socket: &TcpStream) -> std::io::Result<()> {
    sockopt::set_socket_keepalive(socket, true)?;
    sockopt::set_tcp_keepidle(socket, PROBE_INTERVAL)?;
    sockopt::set_tcp_keepintvl(socket, PROBE_INTERVAL)?;
    socket.set_nodelay(true)
}
