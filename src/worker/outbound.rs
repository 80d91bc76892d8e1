//! Ports whose connections leave the workspace. Each becomes a stream, and the runner decides where it may go.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::TcpListener;

use crate::protocol::connection::Connection;
use crate::protocol::stream::{Message, Peer};
use crate::protocol::worker::Outbound;

/// Returns when the connection to the runner has gone.
pub async fn serve(listener: TcpListener, kind: Outbound, runner: Arc<Connection>) -> io::Result<()> {
    let opening = Message::encode(&kind)?;
    loop {
        let Ok((socket, _)) = listener.accept().await else {
            // Most likely there is no descriptor left, and the client waits in the backlog until there is.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let mut stream = runner.open().await?;
        if socket.set_nodelay(true).and_then(|()| stream.writer.send(opening.clone())).is_ok() {
            tokio::spawn(stream.relay_socket(socket, Peer::Client, |_| {}));
        }
    }
}
