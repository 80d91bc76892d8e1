//! Streams to the runner, and the ports on which a program's connection becomes one.

use std::collections::BTreeSet;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use parking_lot::Mutex;
use socket2::SockRef;
use tokio::net::{TcpListener, TcpSocket, TcpStream};

use crate::protocol::stream::{Message, Peer, Stream};
use crate::protocol::worker::Outbound;
use crate::worker::counters;
use crate::worker::runner::Runner;

/// The time to live by which a visitor's connection is known. No program has a reason to choose it.
pub const VISITOR_TTL: u8 = 63;

/// The ports that lead out of the workspace.
static EXITS: Mutex<BTreeSet<u16>> = Mutex::new(BTreeSet::new());

struct Exit(u16);

pub async fn serve(listener: TcpListener, kind: Outbound, runner: Runner) -> io::Result<()> {
    let _exit = Exit::new(listener.local_addr()?.port());
    let opening = Message::encode(&kind)?;
    loop {
        let socket = accept(&listener).await;
        counters::count_outbound();
        // Without a runner, the client sees its connection end.
        let Ok(mut stream) = runner.open().await else { continue };
        if socket.set_nodelay(true).and_then(|()| stream.writer.send(opening.clone())).is_ok() {
            tokio::spawn(stream.relay_socket(socket, Peer::Client, |_| {}));
        }
    }
}

pub async fn accept(listener: &TcpListener) -> TcpStream {
    loop {
        match listener.accept().await {
            Ok((socket, _)) => return socket,
            // Most likely there is no descriptor left, and the client waits in the backlog until there is.
            Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
        }
    }
}

/// Returns the stream if the runner says yes.
pub async fn ask(runner: &Runner, request: &Outbound) -> Option<Stream> {
    counters::count_outbound();
    let mut stream = runner.open().await.ok()?;
    stream.writer.send(Message::encode(request).ok()?).ok()?;
    stream.reader.receive(16).await.ok()?.decode::<bool>().ok()?.then_some(stream)
}

/// Connects a peer, or the visitor of a preview, to one of the workspace's own servers. Neither may pass through to
/// what the workspace can reach.
pub async fn connect_visitor(port: u16) -> io::Result<TcpStream> {
    if EXITS.lock().contains(&port) {
        return Err(io::ErrorKind::ConnectionRefused.into());
    }
    let socket = TcpSocket::new_v4()?;
    SockRef::from(&socket).set_ttl_v4(VISITOR_TTL.into())?;
    match socket.connect((Ipv4Addr::LOCALHOST, port).into()).await {
        Err(_) => TcpStream::connect(SocketAddr::from((Ipv6Addr::LOCALHOST, port))).await,
        connected => connected,
    }
}

impl Exit {
    fn new(port: u16) -> Self {
        EXITS.lock().insert(port);
        Self(port)
    }
}

impl Drop for Exit {
    fn drop(&mut self) {
        EXITS.lock().remove(&self.0);
    }
}
