//! The HTTP proxy, for workspaces whose connections the kernel cannot divert.

use futures_util::stream;
use tokio::io::AsyncWriteExt;
use tokio::time::timeout;

use super::connections::{Connection, Egress, Failure, SETUP};
use crate::base::proxy_request::Target;
use crate::protocol::stream::Stream;
use crate::runner::machine::is_own_name;

const MALFORMED: &str = "This is an HTTP proxy. Send CONNECT, or a request with a full http URL.";

impl Egress {
    pub async fn proxy(&self, mut client: Stream) {
        let (status, reason) = match timeout(SETUP, Target::read(&mut client)).await {
            Ok(Some(target)) => match self.open_for(&target, &mut client).await {
                Ok(connection) => return self.relay(client, connection).await,
                Err(failure) => (status_of(&failure), self.explain(&target.host, Some(target.port), failure)),
            },
            _ => (400, MALFORMED.into()),
        };
        let length = reason.len() + 1;
        let reply =
            format!("HTTP/1.1 {status} {reason}\r\nconnection: close\r\ncontent-length: {length}\r\n\r\n{reason}\n");
        if let Ok(Ok(())) = timeout(SETUP, client.writer.send_all(stream::iter([Ok(reply.into())]))).await {
            client.linger().await;
        }
    }

    async fn open_for(&self, target: &Target, client: &mut Stream) -> Result<Connection, Failure> {
        // Some programs ignore `no_proxy`.
        let own = if is_own_name(&target.host) { self.connect_back(target.port).await } else { None };
        let mut connection = match own {
            Some(own) => own,
            None => self.connect(&target.host, target.port).await?,
        };
        let broken = |error: std::io::Error| Failure::Unreachable(error.to_string());
        connection.write(&target.first_bytes).await.map_err(broken)?;
        if target.tunnel {
            client.write_all(b"HTTP/1.1 200 Connected\r\n\r\n").await.map_err(broken)?;
        }
        Ok(connection)
    }
}

fn status_of(failure: &Failure) -> u16 {
    match failure {
        Failure::Refused(_) => 403,
        Failure::Unreachable(_) => 502,
        Failure::TooMany(_) => 503,
    }
}
