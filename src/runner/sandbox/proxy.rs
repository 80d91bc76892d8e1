//! A sandbox's only way out: an HTTP proxy on a Unix socket.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UnixListener, UnixStream};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::timeout;
use url::Url;

use super::egress::Policy;
use crate::common::{lock, one_line};

const MAX_CONNECTIONS: usize = 128;
/// All sandboxes share the threads that look names up.
const MAX_LOOKUPS: usize = 4;
const MAX_HEAD: usize = 32 << 10;
const MAX_NOTICES: usize = 3;
/// To read the request, resolve the name and connect.
const SETUP: Duration = Duration::from_secs(30);

/// Refusals, kept for the next reply: few programs show a proxy's reason.
pub type Notices = Arc<Mutex<BTreeSet<String>>>;

/// Its connections end when this is dropped.
pub async fn serve(listener: UnixListener, policy: impl Fn() -> Policy, notices: Notices) {
    let mut connections = JoinSet::new();
    let lookups = Arc::new(Semaphore::new(MAX_LOOKUPS));
    loop {
        while connections.try_join_next().is_some() {}
        if connections.len() >= MAX_CONNECTIONS {
            connections.join_next().await;
        }
        match listener.accept().await {
            Ok((client, _)) => drop(connections.spawn(relay(client, policy(), lookups.clone(), notices.clone()))),
            Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
        }
    }
}

async fn relay(mut client: UnixStream, policy: Policy, lookups: Arc<Semaphore>, notices: Notices) {
    let opened = timeout(SETUP, open(&mut client, &policy, &lookups))
        .await
        .unwrap_or_else(|_| Err((504, "The connection timed out.".into())));
    match opened {
        Ok(mut server) => drop(tokio::io::copy_bidirectional(&mut client, &mut server).await),
        Err((status, reason)) => {
            let reason = one_line(&reason, 400);
            let reply = format!(
                "HTTP/1.1 {status} {reason}\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{reason}\n",
                reason.len() + 1
            );
            if let Some(mut notices) =
                Some(lock(&notices)).filter(|notices| status == 403 && notices.len() < MAX_NOTICES)
            {
                notices.insert(reason);
            }
            let _ = client.write_all(reply.as_bytes()).await;
        }
    }
}

async fn open(client: &mut UnixStream, policy: &Policy, lookups: &Arc<Semaphore>) -> Result<TcpStream, (u16, String)> {
    let malformed = || (400, "This is an HTTP proxy. Send CONNECT, or a request with a full http URL.".to_owned());
    let mut received = Vec::new();
    while memchr::memmem::find(&received, b"\r\n\r\n").is_none() {
        received.reserve(4096);
        if received.len() > MAX_HEAD || client.read_buf(&mut received).await.unwrap_or(0) == 0 {
            return Err(malformed());
        }
    }
    let Target { host, port, tunnel, first_bytes } = Target::parse(&received).ok_or_else(malformed)?;
    let refused = |why| (403, format!("Access to {host}:{port} was refused: {why}."));
    policy.check_name(&host).map_err(refused)?;
    let unreachable = |error| (502, format!("{host}:{port} cannot be reached: {error}"));
    let addresses = crate::net::resolve(&host, port, lookups).await.map_err(unreachable)?;
    let own = own_addresses().map_err(unreachable)?;
    addresses.iter().try_for_each(|address| policy.check_address(&host, port, address.ip(), &own)).map_err(refused)?;
    // To the addresses that were checked, so that a second lookup cannot answer differently.
    let mut server = TcpStream::connect(addresses.as_slice()).await.map_err(unreachable)?;
    server.set_nodelay(true).map_err(unreachable)?;
    server.write_all(&first_bytes).await.map_err(unreachable)?;
    if tunnel {
        client.write_all(b"HTTP/1.1 200 Connected\r\n\r\n").await.map_err(unreachable)?;
    }
    Ok(server)
}

pub struct Target {
    pub host: String,
    pub port: u16,
    pub tunnel: bool,
    /// What has arrived for the server. A plain request is rewritten for it, and ends the connection.
    pub first_bytes: Vec<u8>,
}

impl Target {
    pub fn parse(received: &[u8]) -> Option<Self> {
        let mut headers = [httparse::EMPTY_HEADER; 100];
        let mut request = httparse::Request::new(&mut headers);
        let httparse::Status::Complete(length) = request.parse(received).ok()? else { return None };
        let method = request.method?;
        let target = request.path?;
        let tunnel = method == "CONNECT";
        let url = Url::parse(&if tunnel { format!("http://{target}") } else { target.to_owned() })
            .ok()
            .filter(|url| url.scheme() == "http")?;
        let mut first_bytes = Vec::new();
        if !tunnel {
            first_bytes.extend(
                format!("{method} {} HTTP/1.1\r\n", &url[url::Position::BeforePath..url::Position::AfterQuery]).bytes(),
            );
            let for_proxy =
                |name: &str| name.eq_ignore_ascii_case("connection") || name.to_ascii_lowercase().starts_with("proxy-");
            for header in request.headers.iter().filter(|header| !for_proxy(header.name)) {
                first_bytes.extend([header.name.as_bytes(), b": ", header.value, b"\r\n"].concat());
            }
            first_bytes.extend(b"connection: close\r\n\r\n");
        }
        first_bytes.extend(received.get(length..)?);
        Some(Self {
            host: url.host_str()?.trim_matches(['[', ']']).to_owned(),
            port: url.port_or_known_default()?,
            tunnel,
            first_bytes,
        })
    }
}

fn own_addresses() -> std::io::Result<Vec<IpAddr>> {
    let address = |interface: nix::ifaddrs::InterfaceAddress| {
        let address = interface.address?;
        address.as_sockaddr_in().map(|v4| v4.ip().into()).or_else(|| address.as_sockaddr_in6().map(|v6| v6.ip().into()))
    };
    Ok(nix::ifaddrs::getifaddrs()?.filter_map(address).collect())
}
