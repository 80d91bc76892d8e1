//! Connections to the port behind a preview link, for an HTTP client that keeps them between requests.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Fuse, FusedFuture};
use hyper::Uri;
use hyper_util::client::legacy::connect::{Connected, Connection};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::OwnedSemaphorePermit;

use super::access::{Site, ended, find, for_visitor, gone, permit};
use crate::protocol::error::{Error, Result};
use crate::protocol::stream::Stream;
use crate::protocol::worker::Connect;
use crate::server::limits::deadline::Deadline;
use crate::server::links::table::Target;

const MAX_CONNECTIONS: usize = 128;
const QUEUE_TIME: Duration = Duration::from_secs(100);

/// Takes a link's token for the host name, so that each link has connections of its own.
#[derive(Clone)]
pub struct Connector(pub Arc<Site>);

pub struct PortConnection {
    stream: Stream,
    link_ended: Fuse<BoxFuture<'static, ()>>,
    _permit: OwnedSemaphorePermit,
}

impl tower::Service<Uri> for Connector {
    type Response = TokioIo<PortConnection>;
    type Error = Error;
    type Future = BoxFuture<'static, Result<Self::Response>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, uri: Uri) -> Self::Future {
        connect(self.0.clone(), uri.host().unwrap_or_default().to_owned()).boxed()
    }
}

async fn connect(site: Arc<Site>, token: String) -> Result<TokioIo<PortConnection>> {
    let permit = permit(&site, &token, MAX_CONNECTIONS, QUEUE_TIME).await?;
    let link = find(&site, &token)?;
    let Target::Preview(port) = link.target else { return Err(gone()) };
    let opened = site.runner_for(&link).open(&link.workspace, &Connect(port), Deadline::usual()).await;
    let ((), stream) = opened.map_err(|error| {
        for_visitor(error, "The application behind this link is not running. Ask whoever sent it to start that again.")
    })?;
    let link_ended = ended(site, token, None).map(drop);
    Ok(TokioIo::new(PortConnection { stream, link_ended: link_ended.boxed().fuse(), _permit: permit }))
}

impl Connection for PortConnection {
    fn connected(&self) -> Connected {
        Connected::new()
    }
}

impl AsyncRead for PortConnection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.link_ended.is_terminated() || self.link_ended.poll_unpin(context).is_ready() {
            return Poll::Ready(Err(io::Error::other(gone())));
        }
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl AsyncWrite for PortConnection {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
