//! How connections leave a workspace that has only loopback: as streams to the runner, which decides where each may go.

mod handshake;
mod intercept;
mod names;
pub mod outbound;
mod resolver;

use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;

use listenfd::ListenFd;
use socket2::Socket;

use super::runner::Runner;
#[cfg(any(test, feature = "fuzz"))]
pub use {handshake::Syn, resolver::Query};

/// The sockets to which the kernel diverts the workspace's TCP. Making them takes rights that a worker has not got, so
/// it inherits them. `runner/backend/bubblewrap/network.rs` has the other half.
pub struct Diverted {
    listener: std::net::TcpListener,
    /// Gets the first packet of each connection, which is held back.
    packets: Socket,
}

impl Diverted {
    pub fn inherit() -> io::Result<Self> {
        let mut inherited = ListenFd::from_env();
        let listener = inherited.take_tcp_listener(0)?;
        let packets = inherited.take_custom(1, libc::AF_INET, libc::SOCK_RAW, "raw socket")?;
        let (listener, packets) = listener.zip(packets).ok_or(io::ErrorKind::NotFound)?;
        Ok(Self { listener, packets })
    }

    pub fn descriptors(&self) -> [RawFd; 2] {
        [self.listener.as_raw_fd(), self.packets.as_raw_fd()]
    }

    /// From now on, any program can look names up and connect.
    pub fn serve(self, runner: &Runner) -> io::Result<()> {
        let names = Arc::new(names::Names::default());
        resolver::start(names.clone(), runner.clone())?;
        intercept::start(self.listener, self.packets, names, runner.clone())
    }
}
