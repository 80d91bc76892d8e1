//! Carries the TCP connections of programs that know no proxy.
//!
//! The kernel holds each one's first packet back until the runner has connected, or has refused. So `connect` succeeds
//! or fails as it would anywhere, and a script can wait for a port.

use std::collections::HashMap;
use std::io;
use std::net::{SocketAddr, SocketAddrV4};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use socket2::Socket;
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::sync::oneshot;

use super::handshake::Syn;
use super::names::Names;
use super::outbound::{self, VISITOR_TTL};
use crate::protocol::stream::{Peer, Stream};
use crate::protocol::worker::Outbound;
use crate::worker::runner::Runner;

/// A further program's packet is ignored, and its kernel sends that again in a second.
const MAX_HELD: usize = 512;
/// A client that has not completed its handshake by then has given up.
const HANDSHAKE_TIME: Duration = Duration::from_secs(2);
/// The longest headers of IP and TCP.
const MAX_HEADERS: usize = 120;

/// A connection's client and server.
type Ends = (SocketAddr, SocketAddr);

struct Interceptor {
    /// A raw socket, which is read and written as one for datagrams is.
    packets: UdpSocket,
    names: Arc<Names>,
    runner: Runner,
    /// The connections that are not settled yet, and where each goes once it has been accepted.
    held: Mutex<HashMap<Ends, Option<oneshot::Sender<TcpStream>>>>,
}

pub fn start(listener: std::net::TcpListener, packets: Socket, names: Arc<Names>, runner: Runner) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    packets.set_nonblocking(true)?;
    let packets = UdpSocket::from_std(packets.into())?;
    let interceptor = Arc::new(Interceptor { packets, names, runner, held: Mutex::default() });
    tokio::spawn(interceptor.clone().accept(TcpListener::from_std(listener)?));
    tokio::spawn(interceptor.receive());
    Ok(())
}

impl Interceptor {
    async fn receive(self: Arc<Self>) {
        let mut packet = [0; MAX_HEADERS];
        loop {
            let read = self.packets.recv(&mut packet).await;
            if let Some(syn) = read.ok().and_then(|length| Syn::parse(packet.get(..length)?)) {
                self.hold(syn);
            }
        }
    }

    fn hold(self: &Arc<Self>, syn: Syn) {
        let ends = (syn.client.into(), syn.server.into());
        let mut held = self.held.lock();
        if held.len() >= MAX_HELD || held.contains_key(&ends) {
            return;
        }
        let (sender, accepted) = oneshot::channel();
        held.insert(ends, Some(sender));
        let this = self.clone();
        tokio::spawn(async move {
            let settled = this.settle(&syn, accepted).await;
            this.held.lock().remove(&ends);
            if let Some((stream, socket)) = settled {
                stream.relay_socket(socket, Peer::Client, |_| {}).await;
            }
        });
    }

    async fn settle(&self, syn: &Syn, accepted: oneshot::Receiver<TcpStream>) -> Option<(Stream, TcpStream)> {
        let request = Outbound::Connect { host: self.names.host_at(*syn.server.ip()), port: syn.server.port() };
        let stream = if syn.ttl == VISITOR_TTL { None } else { outbound::ask(&self.runner, &request).await };
        let Some(stream) = stream else {
            self.send(syn.refusal()?, syn.client).await;
            return None;
        };
        self.send(syn.repeated()?, syn.server).await;
        let socket = tokio::time::timeout(HANDSHAKE_TIME, accepted).await.ok()?.ok()?;
        socket.set_nodelay(true).ok()?;
        Some((stream, socket))
    }

    async fn accept(self: Arc<Self>, listener: TcpListener) {
        loop {
            let socket = outbound::accept(&listener).await;
            let ends = socket.peer_addr().ok().zip(socket.local_addr().ok());
            if let Some(sender) = ends.and_then(|ends| self.held.lock().get_mut(&ends)?.take()) {
                // If it has come too late, it is closed.
                let _ = sender.send(socket);
            }
        }
    }

    async fn send(&self, packet: Vec<u8>, to: SocketAddrV4) {
        // If it is lost, the client sends its first packet again.
        let _ = self.packets.send_to(&packet, to).await;
    }
}
