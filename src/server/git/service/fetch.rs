//! A clone or fetch: `git upload-pack` on the refreshed mirror.

use std::convert::Infallible;
use std::io::Read;

use axum::body::{Body, to_bytes};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use hyper::{HeaderMap, header};
use parking_lot::Mutex;

use super::access::Access;
use super::packets::{FLUSH, malformed, packet, wants};
use crate::base::crypto::sha256;
use crate::protocol::error::{Error, Result};
use crate::server::git::events::Operation;
use crate::server::git::repository::Refs;

/// A request has a line for each branch and tag that is wanted.
const MAX_REQUEST: usize = 10 << 20;

/// What the last fetch on a connection asked for. git repeats that in each round, until both sides know what to send.
#[derive(Default)]
pub struct LastFetch(Mutex<Vec<u8>>);

/// The start of every fetch and push. It fails unless the mirror is current.
pub async fn refresh(access: &Access) -> Result<Refs> {
    access.take_quota(Operation::List).await?;
    let refs = access.repository.refresh().await;
    access.record(access.event(Operation::List).error(refs.as_ref().err())).await?;
    refs
}

pub async fn advertise(access: &Access, headers: &HeaderMap) -> Result<Body> {
    refresh(access).await?;
    let is_version_2 = is_version_2(headers);
    let title = (!is_version_2).then(|| Bytes::from([&packet("# service=git-upload-pack\n"), FLUSH].concat()));
    let refs = access.repository.upload_pack(is_version_2, None)?;
    Ok(Body::from_stream(stream::iter(title).chain(refs).map(Ok::<_, Infallible>)))
}

pub async fn upload_pack(access: &Access, last: &LastFetch, headers: &HeaderMap, body: Body) -> Result<Body> {
    let request = read(headers, body).await?;
    let wanted = wants(&request)?;
    let fetch = sha256(format!("{} {} {}", access.ticket.job, access.repository.name, wanted.concat()));
    if !wanted.is_empty() && *last.0.lock() != fetch {
        access.take_quota(Operation::Fetch).await?;
        let refs = access.repository.names_of(&wanted).await?;
        access.record(access.event(Operation::Fetch).fetched(&refs).commits(&wanted)).await?;
        *last.0.lock() = fetch;
    }
    let reply = access.repository.upload_pack(is_version_2(headers), Some(request))?;
    Ok(Body::from_stream(reply.map(Ok::<_, Infallible>)))
}

async fn read(headers: &HeaderMap, body: Body) -> Result<Vec<u8>> {
    let too_large = || Error::limit("The fetch asks for too much at once. Fetch fewer branches at a time.");
    let sent = to_bytes(body, MAX_REQUEST).await.map_err(|_| too_large())?;
    if !headers.contains_key(header::CONTENT_ENCODING) {
        return Ok(sent.into());
    }
    let mut request = Vec::new();
    flate2::read::GzDecoder::new(&*sent).take(MAX_REQUEST as u64).read_to_end(&mut request).map_err(|_| malformed())?;
    if request.len() < MAX_REQUEST { Ok(request) } else { Err(too_large()) }
}

fn is_version_2(headers: &HeaderMap) -> bool {
    let asked = headers.get("git-protocol").and_then(|value| value.to_str().ok());
    asked.is_some_and(|asked| asked.split(':').any(|option| option == "version=2"))
}
