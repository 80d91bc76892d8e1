//! Ports whose connections leave the workspace. Each becomes a stream, and the runner decides where it may go.

use std::io;
use std::time::Duration;

use tokio::net::TcpListener;

use super::runner::Runner;
use crate::protocol::stream::{Message, Peer};
use crate::protocol::worker::Outbound;

pub async fn serve(listener: TcpListener, kind: Outbound, runner: Runner) -> io::Result<()> {
    let opening = Message::encode(&kind)?;
    loop {
        let Ok((socket, _)) = listener.accept().await else {
            // Most likely there is no descriptor left, and the client waits in the backlog until there is.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        // Without a runner, the client sees its connection end.
        let Ok(mut stream) = runner.open().await else { continue };
        if socket.set_nodelay(true).and_then(|()| stream.writer.send(opening.clone())).is_ok() {
            tokio::spawn(stream.relay_socket(socket, Peer::Client, |_| {}));
        }
    }
}
