//! Accepts connections, and keeps anyone from using them all up.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::http::{HeaderMap, HeaderValue, Request, header};
use futures_util::TryFutureExt;
use hyper::body::{Body as _, Incoming};
use hyper_util::rt::{TokioIo, TokioTimer};
use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};
use tokio_util::either::Either;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tower::ServiceExt;

const MAX_CONNECTIONS: usize = 2048;
/// Connections that have shown nothing, and again those that have shown only a link.
const MAX_ANONYMOUS: usize = 512;
/// The time to send a request's headers. It is also how long an idle connection is kept, so it is longer than a proxy
/// keeps one.
const HEADER_TIME: Duration = Duration::from_secs(75);
/// A peer that takes none of its reply for this long is cut off. The proxy has a limit of its own.
pub const SEND_TIME: Duration = Duration::from_secs(60);
const STOP_TIME: Duration = Duration::from_secs(5);

pub enum Listener {
    Tcp(TcpListener),
    /// Only the proxy can open this socket, so it is the one source of forwarded addresses.
    Proxy(UnixListener),
}

/// The other end of a request's connection.
#[derive(Clone)]
pub struct Peer {
    /// The peer's address, for throttling. An IPv6 user has a whole /64.
    pub source: String,
    number: u64,
    open: Open,
}

/// Whom a connection counts against, by what it has shown.
#[derive(PartialEq, Eq, Hash)]
pub enum Party {
    Strangers,
    LinkHolders,
    Client(String),
}

/// Connections by their number, and so oldest first. Cancelling one's token closes it.
type Open = Arc<Mutex<BTreeMap<u64, (Party, CancellationToken)>>>;

type Stream = Either<TcpStream, UnixStream>;

impl Peer {
    pub fn belongs_to(&self, party: Party) {
        let mut open = self.open.lock();
        if let Some((current, _)) = open.get_mut(&self.number)
            && *current != party
        {
            *current = party;
            make_room(&mut open);
        }
    }
}

/// A party's connections. The party with the most of them sorts last.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Share {
    count: usize,
    /// The number of the party's oldest connection.
    oldest: u64,
}

/// Closes the oldest connection of a party that is over its limit, or else, if all are too many, of the largest party.
fn make_room(open: &mut BTreeMap<u64, (Party, CancellationToken)>) {
    if open.len() <= MAX_ANONYMOUS {
        return;
    }
    let mut parties: HashMap<&Party, Share> = HashMap::new();
    for (&number, (party, _)) in &*open {
        parties.entry(party).or_insert(Share { count: 0, oldest: number }).count += 1;
    }
    let mut anonymous = [Party::Strangers, Party::LinkHolders].into_iter().filter_map(|party| parties.get(&party));
    let mut crowded = anonymous.find(|share| share.count > MAX_ANONYMOUS);
    if crowded.is_none() && open.len() > MAX_CONNECTIONS {
        crowded = parties.values().max();
    }
    if let Some(oldest) = crowded.map(|share| share.oldest)
        && let Some((_, evicted)) = open.remove(&oldest)
    {
        evicted.cancel();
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

    async fn accept(&self, send_time: Duration) -> std::io::Result<(Stream, Option<IpAddr>)> {
        match self {
            Self::Tcp(listener) => {
                let (stream, address) = listener.accept().await?;
                stream.set_nodelay(true)?;
                rustix::net::sockopt::set_tcp_user_timeout(&stream, send_time.as_millis() as u32)?;
                Ok((Either::Left(stream), Some(address.ip())))
            }
            Self::Proxy(listener) => Ok((Either::Right(listener.accept().await?.0), None)),
        }
    }
}

/// Returns once `stopping` is cancelled and the requests under way have had a moment to end.
pub async fn serve(listeners: Vec<Listener>, router: Router, send_time: Duration, stopping: CancellationToken) {
    let tasks = TaskTracker::new();
    let open = Open::default();
    for number in 0.. {
        let any =
            futures_util::future::select_all(listeners.iter().map(|listener| Box::pin(listener.accept(send_time))));
        let Some((accepted, ..)) = stopping.run_until_cancelled(any).await else { break };
        let Ok((stream, address)) = accepted else {
            // The peer has gone already, or descriptors are short. Strangers can cause either, so it is not logged.
            tokio::time::sleep(Duration::from_millis(20)).await;
            continue;
        };
        let evicted = CancellationToken::new();
        open.lock().insert(number, (Party::Strangers, evicted.clone()));
        make_room(&mut open.lock());
        let peer = Peer { source: String::new(), number, open: open.clone() };
        let router = router.clone();
        let stopping = stopping.clone();
        tasks.spawn(async move {
            evicted.run_until_cancelled(serve_connection(stream, address, &peer, router, &stopping)).await;
            peer.open.lock().remove(&number);
        });
    }
    drop(listeners);
    tasks.close();
    if tokio::time::timeout(STOP_TIME, tasks.wait()).await.is_err() {
        tracing::info!("cutting off {} connection(s) that are still busy", tasks.len());
    }
}

async fn serve_connection(
    stream: Stream,
    address: Option<IpAddr>,
    peer: &Peer,
    router: Router,
    stopping: &CancellationToken,
) {
    let service = hyper::service::service_fn(|mut request: Request<Incoming>| {
        let source = source(address.or_else(|| forwarded(request.headers())));
        request.extensions_mut().insert(Peer { source, ..peer.clone() });
        let has_body = !request.body().is_end_stream();
        router.clone().oneshot(request).map_ok(move |mut response| {
            // A refusal may come before the body, and hyper then closes. A client must not use it again.
            if has_body && response.status().as_u16() >= 300 {
                response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
            }
            response
        })
    });
    let mut http = hyper::server::conn::http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(HEADER_TIME).max_buf_size(64 << 10);
    let mut connection = std::pin::pin!(http.serve_connection(TokioIo::new(stream), service).with_upgrades());
    if stopping.run_until_cancelled(connection.as_mut()).await.is_none() {
        connection.as_mut().graceful_shutdown();
        // An error here is the peer's, and the connection is over either way.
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

#[cfg(test)]
mod tests {
    use axum::body::{Body, Bytes};
    use tokio::io::AsyncWriteExt;

    use super::*;

    #[tokio::test]
    async fn a_reply_that_nobody_reads_is_cut_off() {
        let body_dropped = CancellationToken::new();
        let token = body_dropped.clone();
        let endless = move || async move {
            let guard = token.drop_guard();
            Body::from_stream(futures_util::stream::repeat_with(move || {
                let _alive = &guard;
                std::io::Result::Ok(Bytes::from_static(&[0; 65536]))
            }))
        };
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mut visitor = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let router = Router::new().fallback(endless);
        tokio::spawn(serve(vec![Listener::Tcp(listener)], router, Duration::from_secs(1), CancellationToken::new()));
        visitor.write_all(b"GET / HTTP/1.1\r\nhost: localhost\r\n\r\n").await.unwrap();
        tokio::time::timeout(Duration::from_secs(30), body_dropped.cancelled()).await.unwrap();
    }
}
