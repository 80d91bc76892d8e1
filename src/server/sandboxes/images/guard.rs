//! The HTTP proxy through which one pull goes. It has the two limits that the client library has no setting for.
//!
//! A registry names further hosts, for tokens and in redirects, and none may be at a private address. And the library
//! keeps some replies whole in memory, so the proxy passes on only so much before the pull has taken any of it.

use std::io;
use std::net::Ipv4Addr;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock};

use futures_util::StreamExt;
use parking_lot::Mutex;
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio_util::io::ReaderStream;
use tokio_util::task::AbortOnDropHandle;

use crate::base::address::{AddressRule, resolve};
use crate::base::proxy_request::Target;
use crate::base::text::one_line;

/// The bytes still in the sockets count too, so this is well above what those can hold.
const MAX_BUFFERED: usize = 16 << 20;
const SOCKET_BYTES: usize = 256 << 10;
const MAX_CONNECTIONS: usize = 16;

static LOOKUPS: LazyLock<Arc<Semaphore>> = LazyLock::new(|| Semaphore::new(4).into());

pub struct Guard {
    pub url: String,
    state: Arc<State>,
    _serving: AbortOnDropHandle<()>,
}

struct State {
    rules: AddressRule,
    /// Bytes passed on since the pull last consumed any.
    buffered: AtomicUsize,
    /// Why the latest connection has failed. The library would only say that its proxy has hung up.
    failure: Mutex<Option<Failure>>,
}

#[derive(Clone)]
pub enum Failure {
    Refused(String),
    Unreachable(String),
}

impl Guard {
    pub async fn start(rules: AddressRule) -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let url = format!("http://{}", listener.local_addr()?);
        let state = Arc::new(State { rules, buffered: AtomicUsize::new(0), failure: Mutex::default() });
        Ok(Self { url, state: state.clone(), _serving: AbortOnDropHandle::new(tokio::spawn(serve(listener, state))) })
    }

    /// Called when the pull has consumed a reply or a piece of one, which the library therefore no longer buffers.
    pub fn reset_count(&self) {
        self.state.buffered.store(0, Relaxed);
    }

    pub fn failure(&self) -> Option<Failure> {
        self.state.failure.lock().clone()
    }
}

async fn serve(listener: TcpListener, state: Arc<State>) {
    let mut connections = JoinSet::new();
    while let Ok((client, _)) = listener.accept().await {
        let state = state.clone();
        connections.spawn(async move { state.relay(client).await });
        while connections.try_join_next().is_some() {}
        if connections.len() >= MAX_CONNECTIONS {
            connections.join_next().await;
        }
    }
}

impl State {
    async fn relay(&self, mut client: TcpStream) {
        let Some(target) = Target::read(&mut client).await else { return };
        match self.connect(&target).await {
            Ok(server) => {
                // The library reports a connection that breaks.
                let _ = self.pass_on(&target, client, server).await;
            }
            Err(failure) => *self.failure.lock() = Some(failure),
        }
    }

    async fn connect(&self, Target { host, port, tunnel, .. }: &Target) -> Result<TcpStream, Failure> {
        let shown = one_line(&format!("{host}:{port}"), 260);
        let unreachable = |error| Failure::Unreachable(format!("{shown} cannot be reached: {error}"));
        let addresses = resolve(host, *port, &LOOKUPS).await.map_err(unreachable)?;
        if !self.rules.allows(host, *port, &addresses).map_err(unreachable)? {
            return Err(Failure::Refused(format!(
                "it leads to {shown}, which is a private address, or this host's own. The owner can allow that under \
                 sandboxes.registries"
            )));
        }
        if !tunnel && !addresses.iter().all(|address| address.ip().is_loopback()) {
            return Err(Failure::Refused(format!("it leads to {shown} by plain http, which is only for loopback")));
        }
        TcpStream::connect(addresses.as_slice()).await.map_err(unreachable)
    }

    async fn pass_on(&self, target: &Target, mut client: TcpStream, mut server: TcpStream) -> io::Result<()> {
        rustix::net::sockopt::set_socket_send_buffer_size(&client, SOCKET_BYTES)?;
        client.set_nodelay(true)?;
        server.set_nodelay(true)?;
        server.write_all(&target.first_bytes).await?;
        if target.tunnel {
            client.write_all(b"HTTP/1.1 200 Connected\r\n\r\n").await?;
        }
        let ((mut from_client, mut to_client), (from_server, mut to_server)) = (client.split(), server.split());
        let inward = async {
            let mut pieces = ReaderStream::with_capacity(from_server, 64 << 10);
            while let Some(piece) = pieces.next().await.transpose()? {
                if self.buffered.fetch_add(piece.len(), Relaxed) > MAX_BUFFERED {
                    let reason = format!("the registry sent a document of over {} MB", MAX_BUFFERED >> 20);
                    *self.failure.lock() = Some(Failure::Refused(reason));
                    break;
                }
                to_client.write_all(&piece).await?;
            }
            Ok(())
        };
        tokio::select! {
            ended = inward => ended,
            ended = tokio::io::copy(&mut from_client, &mut to_server) => ended.map(drop),
        }
    }
}
