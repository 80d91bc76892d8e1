//! Accepts connections, and keeps anyone from using them all up.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::Router;
use axum::http::{HeaderMap, Request};
use hyper::body::Incoming;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};

use tokio_util::either::Either;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tower::ServiceExt;

use crate::common::lock;

/// Also how long an idle connection is kept, so longer than a proxy keeps one.
const HEADER_TIME: Duration = Duration::from_secs(75);
/// A peer that takes none of its reply for this long is cut off. The proxy has a limit of its own.
const SEND_TIME_MS: u32 = 60_000;
const STOP_TIME: Duration = Duration::from_secs(5);

pub enum Listener {
    Tcp(TcpListener),
    /// Only the proxy can open it, so it is the one source of forwarded addresses.
    Proxy(UnixListener),
}

/// The other end of a request's connection.
#[derive(Clone)]
pub struct Peer {
    /// Its address, for throttling. An IPv6 user has a whole /64.
    pub source: String,
    number: u64,
    pools: Arc<Mutex<[Pool; 3]>>,
    evicted: CancellationToken,
}

/// What a connection has shown. Each kind has a pool, so none can crowd another out.
#[derive(Clone, Copy)]
pub enum Proof {
    Nothing,
    Link,
    Token,
}

/// Open connections by their number, and so oldest first.
type Pool = BTreeMap<u64, CancellationToken>;

type Stream = Either<TcpStream, UnixStream>;

impl Peer {
    /// Moves the connection to that pool. If it is full, its oldest connection is closed.
    pub fn has_shown(&self, proof: Proof) {
        let [strangers, guests, clients] = &mut *lock(&self.pools);
        let (pool, size, others) = match proof {
            Proof::Nothing => (strangers, 512, [guests, clients]),
            Proof::Link => (guests, 512, [strangers, clients]),
            Proof::Token => (clients, 1536, [strangers, guests]),
        };
        if self.evicted.is_cancelled() {
            return;
        }
        for other in others {
            other.remove(&self.number);
        }
        pool.insert(self.number, self.evicted.clone());
        if pool.len() > size
            && let Some((_, oldest)) = pool.pop_first()
        {
            oldest.cancel();
        }
    }

    /// A preview may hold a copy of this for longer, which must not bring the connection back.
    fn has_closed(&self) {
        self.evicted.cancel();
        for pool in &mut *lock(&self.pools) {
            pool.remove(&self.number);
        }
    }
}

impl Listener {
    /// The sockets that systemd passed, if any.
    pub fn inherited() -> anyhow::Result<Vec<Self>> {
        let mut passed = listenfd::ListenFd::from_env();
        let count = passed.len();
        let take = |index| {
            Ok(if let Ok(Some(tcp)) = passed.take_tcp_listener(index) {
                tcp.set_nonblocking(true)?;
                Self::Tcp(TcpListener::from_std(tcp)?)
            } else {
                let unix =
                    passed.take_unix_listener(index)?.ok_or_else(|| anyhow::anyhow!("systemd passed no socket"))?;
                unix.set_nonblocking(true)?;
                Self::Proxy(UnixListener::from_std(unix)?)
            })
        };
        (0..count).map(take).collect()
    }

    async fn accept(&self) -> std::io::Result<(Stream, Option<IpAddr>)> {
        match self {
            Self::Tcp(listener) => {
                let (stream, address) = listener.accept().await?;
                stream.set_nodelay(true)?;
                rustix::net::sockopt::set_tcp_user_timeout(&stream, SEND_TIME_MS)?;
                Ok((Either::Left(stream), Some(address.ip())))
            }
            Self::Proxy(listener) => Ok((Either::Right(listener.accept().await?.0), None)),
        }
    }
}

/// Returns once `stopping` is cancelled and the requests under way have had a moment to end.
pub async fn serve(listeners: Vec<Listener>, router: Router, stopping: CancellationToken) {
    let tasks = TaskTracker::new();
    let pools = Arc::default();
    for number in 0.. {
        let any = futures_util::future::select_all(listeners.iter().map(|listener| Box::pin(listener.accept())));
        let Some((accepted, ..)) = stopping.run_until_cancelled(any).await else { break };
        let Ok((stream, address)) = accepted else {
            tokio::time::sleep(Duration::from_millis(20)).await;
            continue;
        };
        let peer = Peer { source: String::new(), number, pools: Arc::clone(&pools), evicted: CancellationToken::new() };
        peer.has_shown(Proof::Nothing);
        let (router, stopping) = (router.clone(), stopping.clone());
        tasks.spawn(async move {
            peer.evicted.run_until_cancelled(converse(stream, address, &peer, router, &stopping)).await;
            peer.has_closed();
        });
    }
    drop(listeners);
    tasks.close();
    let _ = tokio::time::timeout(STOP_TIME, tasks.wait()).await;
}

async fn converse(stream: Stream, address: Option<IpAddr>, peer: &Peer, router: Router, stopping: &CancellationToken) {
    let service = hyper::service::service_fn(|mut request: Request<Incoming>| {
        let source = source(address.or_else(|| forwarded(request.headers())));
        request.extensions_mut().insert(Peer { source, ..peer.clone() });
        router.clone().oneshot(request)
    });
    let mut http = hyper::server::conn::http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(HEADER_TIME).max_buf_size(64 << 10);
    let mut connection = std::pin::pin!(http.serve_connection(TokioIo::new(stream), service).with_upgrades());
    if stopping.run_until_cancelled(connection.as_mut()).await.is_none() {
        connection.as_mut().graceful_shutdown();
        let _ = connection.await;
    }
}

/// The last entry is the one that the proxy itself added.
fn forwarded(headers: &HeaderMap) -> Option<IpAddr> {
    headers.get_all("x-forwarded-for").iter().next_back()?.to_str().ok()?.rsplit(',').next()?.trim().parse().ok()
}

fn source(address: Option<IpAddr>) -> String {
    match address.map(|address| address.to_canonical()) {
        Some(IpAddr::V6(v6)) => format!("{}/64", std::net::Ipv6Addr::from_bits(v6.to_bits() >> 64 << 64)),
        Some(v4) => v4.to_string(),
        None => "proxy".into(),
    }
}
