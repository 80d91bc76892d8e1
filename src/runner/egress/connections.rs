//! Makes one workspace's lookups and connections, within the limits of all workspaces together.

use std::net::IpAddr;
use std::pin::pin;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::future::{BoxFuture, pending};
use futures_util::{FutureExt, TryStreamExt};
use rustix::net::sockopt;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use tokio::time::timeout;

use super::peers::{PeerConnection, Peers};
use super::policy::{Policy, Refusal};
use super::traffic::Traffic;
use crate::base::address::resolve;
use crate::base::text::one_line;
use crate::protocol::names::{PEER_DOMAIN, SandboxId};
use crate::protocol::runner::{Notice, Refused, Spec};
use crate::protocol::stream::{Message, Peer, Stream};
use crate::runner::role::Role;
use crate::runner::settings::SharedSettings;

/// Each workspace has this many, whatever the others hold.
const GUARANTEED: usize = 4;
/// The most that all workspaces share beyond those.
const MAX_SHARED: u64 = 2048;
/// A workspace's further connections wait until one of these has ended.
const MAX_OPEN: usize = 256;
/// All workspaces share the threads that look names up.
const MAX_LOOKUPS: usize = 4;
/// The time to wait for a turn, resolve the name and connect.
pub(super) const SETUP: Duration = Duration::from_secs(30);
/// A program may give up long before that, so a shorter wait for a turn is noted.
const NOTED_WAIT: Duration = Duration::from_secs(1);
const TOO_MANY: &str = "The workspace has too many connections, so further ones wait. Close some.";
const PROBE_INTERVAL: Duration = Duration::from_secs(30);

/// The connections that all workspaces share.
#[derive(Clone)]
pub struct Capacity {
    shared: Arc<Semaphore>,
    /// No workspace gets more than half.
    for_one: usize,
}

/// What one workspace's connections have in common.
pub struct Egress {
    id: SandboxId,
    role: Role,
    spec: watch::Receiver<Spec>,
    settings: SharedSettings,
    peers: Option<Weak<dyn Peers>>,
    traffic: Arc<Traffic>,
    open: Arc<Semaphore>,
    guaranteed: Arc<Semaphore>,
    shared: Arc<Semaphore>,
    lookups: Arc<Semaphore>,
}

/// A connection that has been made, and has yet to be joined to its program's.
pub(super) struct Connection {
    far_end: FarEnd,
    /// Completes if an update takes away the access that it uses.
    revoked: BoxFuture<'static, ()>,
    _permits: Vec<OwnedSemaphorePermit>,
}

enum FarEnd {
    Socket(TcpStream),
    Workspace(Stream),
}

/// Why there is no connection.
pub(super) enum Failure {
    Refused(Refusal),
    TooMany(&'static str),
    Unreachable(String),
}

impl Capacity {
    /// A connection takes one of the runner's descriptors, and most must stay free for starting workers.
    pub fn for_descriptors(limit: Option<u64>) -> Self {
        let shared = limit.map_or(MAX_SHARED, |limit| MAX_SHARED.min(limit / 4)) as usize;
        Self { shared: Arc::new(Semaphore::new(shared)), for_one: (shared / 2).clamp(GUARANTEED, MAX_OPEN) }
    }
}

impl Egress {
    pub fn new(
        (id, role, spec): (SandboxId, Role, watch::Receiver<Spec>),
        settings: SharedSettings,
        peers: Option<Weak<dyn Peers>>,
        capacity: &Capacity,
        traffic: Arc<Traffic>,
    ) -> Self {
        let [open, guaranteed, lookups] =
            [capacity.for_one, GUARANTEED, MAX_LOOKUPS].map(|permits| Arc::new(Semaphore::new(permits)));
        Self { id, role, spec, settings, peers, traffic, open, guaranteed, shared: capacity.shared.clone(), lookups }
    }

    /// Tells the worker whether a name exists. One that the policy refuses is not looked up, as that would carry data out.
    pub async fn look_up(&self, name: &str, client: Stream) {
        let allowed = self.policy().check_name(name);
        let exists = allowed.is_ok() && matches!(timeout(SETUP, resolve(name, 0, &self.lookups)).await, Ok(Ok(_)));
        if !exists && self.peers().is_some_and(|peers| peers.has(&self.id, name)) {
            self.explain(name, None, Failure::Unreachable(format!("that sandbox's address is {name}{PEER_DOMAIN}")));
        } else if let Err(refusal) = allowed {
            self.explain(name, None, Failure::Refused(refusal));
        }
        end_with(client, exists).await;
    }

    /// Carries a connection that a program has made by itself.
    pub async fn carry(&self, host: &str, port: u16, mut client: Stream) {
        let connection = match self.name_on_machine(host, port) {
            Ok(host) => self.connect(host, port).await.map_err(|failure| self.explain(host, Some(port), failure)).ok(),
            // A closed port of its own is nothing unusual, except where `localhost` was once the machine's.
            Err(refusal) if self.role == Role::Host => {
                self.explain("localhost", Some(port), Failure::Refused(refusal));
                None
            }
            Err(_) => None,
        };
        let Some(connection) = connection else { return end_with(client, false).await };
        if Message::encode(&true).and_then(|reply| client.writer.send(reply)).is_ok() {
            self.relay(client, connection).await;
        }
    }

    /// Connects to a peer, or to a host that the policy allows.
    pub(super) async fn connect(&self, host: &str, port: u16) -> Result<Connection, Failure> {
        let connecting = async {
            match host.strip_suffix(PEER_DOMAIN) {
                Some(name) => self.connect_to_peer(name, port).await,
                None => self.connect_outward(host, port).await,
            }
        };
        let connected = timeout(SETUP, connecting).await.map_err(|_| match self.open.available_permits() {
            0 => Failure::TooMany(TOO_MANY),
            _ => Failure::Unreachable("the connection timed out".into()),
        })?;
        connected.inspect(|_| self.traffic.reached(host, port))
    }

    /// Connects to a server of the workspace's own.
    pub(super) async fn connect_back(&self, port: u16) -> Option<Connection> {
        let stream = self.peers()?.connect_back(&self.id, port).await?;
        Some(Connection { far_end: FarEnd::Workspace(stream), revoked: pending().boxed(), _permits: Vec::new() })
    }

    pub(super) async fn relay(&self, mut client: Stream, Connection { far_end, revoked, _permits }: Connection) {
        let count = |bytes| self.traffic.count(bytes);
        let relay = async {
            match far_end {
                FarEnd::Socket(socket) => client.relay_socket(socket, Peer::Server, count).await,
                FarEnd::Workspace(mut server) => {
                    let requests = client.reader.inspect_ok(|bytes| count(bytes.len()));
                    let replies = server.reader.inspect_ok(|bytes| count(bytes.len()));
                    // Both ends see a failure as a reset.
                    let _ = tokio::join!(server.writer.send_all(requests), client.writer.send_all(replies));
                }
            }
        };
        tokio::select! {
            biased;
            () = revoked => {}
            () = relay => {}
        }
    }

    /// Keeps a notice of the failure for the job's reply, and returns its text.
    pub(super) fn explain(&self, host: &str, port: Option<u16>, failure: Failure) -> String {
        let target = Refused { host: one_line(host, 260), port };
        let (text, refused, hint) = match failure {
            Failure::Refused(Refusal { why, hint }) => {
                (format!("Access to {target} was refused: {why}."), Some(target), hint)
            }
            Failure::Unreachable(why) => (format!("{target} cannot be reached: {why}."), Some(target), None),
            Failure::TooMany(text) => (text.into(), None, None),
        };
        let text = one_line(&text, 600);
        self.traffic.note(Notice { refused, text: text.clone(), hint });
        text
    }

    fn peers(&self) -> Option<Arc<dyn Peers>> {
        self.peers.as_ref()?.upgrade()
    }

    /// It is made anew for each use, so a change binds the workspaces that run.
    fn policy(&self) -> Policy {
        Policy::of(&self.role, &self.spec.borrow(), &self.settings.get().unwrap_or_default())
    }

    /// A port of the workspace's loopback at which nothing listens leads to the machine's, if the owner has listed that.
    fn name_on_machine<'a>(&self, host: &'a str, port: u16) -> Result<&'a str, Refusal> {
        if !host.parse().is_ok_and(|address: IpAddr| address.is_loopback()) {
            return Ok(host);
        }
        let policy = self.policy();
        let names = [Some(host), (host == "127.0.0.1").then_some("localhost")];
        names.into_iter().flatten().find(|name| policy.addresses.lists(name, port)).ok_or_else(|| Refusal::closed(port))
    }

    async fn turn(&self) -> Option<OwnedSemaphorePermit> {
        let mut turn = pin!(self.open.clone().acquire_owned());
        if let Ok(turn) = timeout(NOTED_WAIT, &mut turn).await {
            return turn.ok();
        }
        self.traffic.note(Notice { refused: None, text: TOO_MANY.into(), hint: None });
        turn.await.ok()
    }

    async fn connect_to_peer(&self, name: &str, port: u16) -> Result<Connection, Failure> {
        let peers = self.peers().ok_or_else(|| Failure::Unreachable("the runner is ending".into()))?;
        let _permits = self.turn().await.into_iter().collect();
        let PeerConnection { stream, revoked } = peers.connect(&self.id, name, port).await.map_err(Failure::Refused)?;
        Ok(Connection { far_end: FarEnd::Workspace(stream), revoked, _permits })
    }

    async fn connect_outward(&self, host: &str, port: u16) -> Result<Connection, Failure> {
        let before = self.spec.borrow().clone();
        let policy = self.policy();
        policy.check_name(host).map_err(Failure::Refused)?;
        let turn = self.turn().await;
        let place = self.guaranteed.clone().try_acquire_owned().or_else(|_| self.shared.clone().try_acquire_owned());
        let too_many = "The workspaces together have too many connections. Close some, and try again.";
        let _permits = turn.into_iter().chain([place.map_err(|_| Failure::TooMany(too_many))?]).collect();

        let unreachable = |error: std::io::Error| Failure::Unreachable(error.to_string());
        let addresses = resolve(host, port, &self.lookups).await.map_err(unreachable)?;
        if !policy.addresses.allows(host, port, &addresses).map_err(unreachable)? {
            return Err(Failure::Refused(policy.private()));
        }
        let socket = TcpStream::connect(addresses.as_slice()).await.map_err(unreachable)?;
        set_options(&socket).map_err(unreachable)?;
        let mut spec = self.spec.clone();
        let revoked = async move { drop(spec.wait_for(|spec| !spec.has_network_of(&before)).await) };
        Ok(Connection { far_end: FarEnd::Socket(socket), revoked: revoked.boxed(), _permits })
    }
}

impl Connection {
    pub(super) async fn write(&mut self, bytes: &[u8]) -> std::io::Result<()> {
        match &mut self.far_end {
            FarEnd::Socket(socket) => socket.write_all(bytes).await,
            FarEnd::Workspace(stream) => stream.write_all(bytes).await,
        }
    }
}

async fn end_with(mut client: Stream, answer: bool) {
    if Message::encode(&answer).and_then(|reply| client.writer.send_last(reply)).is_ok() {
        client.linger().await;
    }
}

/// Without keep-alive probes, a connection whose far end has vanished would count against the limits for good.
fn set_options(socket: &TcpStream) -> std::io::Result<()> {
    sockopt::set_socket_keepalive(socket, true)?;
    sockopt::set_tcp_keepidle(socket, PROBE_INTERVAL)?;
    sockopt::set_tcp_keepintvl(socket, PROBE_INTERVAL)?;
    socket.set_nodelay(true)
}
