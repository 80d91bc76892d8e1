//! What a link to a file or a directory answers. It is always an attachment.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::http::{HeaderMap, HeaderName, StatusCode, header};
use axum::response::{AppendHeaders, IntoResponse, Response};
use futures_util::TryStreamExt;
use futures_util::future::BoxFuture;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use tokio::sync::OwnedSemaphorePermit;

use super::access::{Site, ended, for_visitor, gone, permit};
use crate::base::text::one_line;
use crate::base::time::now;
use crate::protocol::error::{Error, Kind};
use crate::protocol::stream::Stream;
use crate::protocol::worker::{Download, FileInfo, Pack};
use crate::server::http::headers::header_text;
use crate::server::http::listen::Peer;
use crate::server::http::page::Problem;
use crate::server::limits::deadline::Deadline;
use crate::server::links::events::{DownloadCut, Downloaded, Visit};
use crate::server::links::table::{Link, Target};

const QUEUE_TIME: Duration = Duration::from_secs(10);

struct Opened {
    status: StatusCode,
    name: String,
    headers: Vec<(HeaderName, String)>,
    stream: Stream,
}

/// A download that is under way.
struct Transfer {
    site: Arc<Site>,
    client: String,
    visit: Visit,
    stream: Stream,
    /// Completes once the link is no longer valid.
    ended: BoxFuture<'static, Error>,
    /// Sent so far.
    bytes: usize,
    _permit: OwnedSemaphorePermit,
}

impl Transfer {
    /// An error cuts the connection off, so the visitor cannot take what has arrived for the whole.
    async fn next(mut self) -> io::Result<Option<(Bytes, Self)>> {
        let piece = tokio::select! {
            biased;
            error = &mut self.ended => Err(io::Error::other(error)),
            piece = self.stream.reader.try_next() => piece,
        };
        if piece.is_err() {
            let cut = DownloadCut { visit: self.visit.clone(), bytes: self.bytes };
            self.site.services.audit.note_limited(&self.client, &cut).await;
        }
        let Some(piece) = piece? else { return Ok(None) };
        self.bytes += piece.len();
        Ok(Some((piece, self)))
    }
}

pub async fn respond(
    site: &Arc<Site>,
    peer: &Peer,
    token: &str,
    link: &Link,
    asked: &HeaderMap,
) -> Result<Response, Problem> {
    let ended = Box::pin(ended(site.clone(), token.into(), Some(now())));
    let permit = permit(site, token, 16, QUEUE_TIME).await?;
    let (path, opened) = match &link.target {
        Target::Download(path) => (path, open_file(site, link, path, asked).await),
        Target::Archive(path) => (path, open_directory(site, link, path).await),
        Target::Upload(_) | Target::Preview(_) => return Err(gone().into()),
    };
    let Opened { status, name, headers, stream } = opened.map_err(|error| match error.kind {
        // To a visitor, a file that cannot be read is not there. The names beside it are not theirs to see.
        Kind::Invalid | Kind::NotFound => {
            Error::not_found("What this link leads to is gone, or cannot be read. Ask whoever sent it for a new one.")
        }
        _ => for_visitor(error, "This download is not available right now. Try again in a minute."),
    })?;
    let visit = Visit::new(&link.workspace, path, peer);
    site.services.audit.note_limited(&link.client, &Downloaded(visit.clone())).await;
    let site = site.clone();
    let client = link.client.clone();
    let transfer = Transfer { site, client, visit, stream, ended, bytes: 0, _permit: permit };

    let plain: String =
        name.chars().map(|c| if c.is_ascii_alphanumeric() || ".-".contains(c) { c } else { '_' }).collect();
    let encoded = utf8_percent_encode(&name, NON_ALPHANUMERIC);
    let always = [
        (header::CONTENT_TYPE, "application/octet-stream".to_owned()),
        (header::CONTENT_DISPOSITION, format!("attachment; filename=\"{plain}\"; filename*=UTF-8''{encoded}")),
        (header::CONTENT_SECURITY_POLICY, "sandbox".into()),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff".into()),
        (header::CACHE_CONTROL, "no-store".into()),
    ];
    let pieces = futures_util::stream::try_unfold(transfer, Transfer::next);
    Ok((status, always, AppendHeaders(headers), Body::from_stream(pieces)).into_response())
}

async fn open_file(site: &Site, link: &Link, path: &str, asked: &HeaderMap) -> Result<Opened, Error> {
    let download = Download {
        path: path.into(),
        range: header_text(asked, header::RANGE).map(Into::into),
        if_version: header_text(asked, header::IF_RANGE).map(|tag| tag.trim_matches('"').into()),
    };
    let (FileInfo { size, version, part, .. }, stream) =
        site.runner_for(link).open(&link.workspace, &download, Deadline::usual()).await?;
    let (status, length, range) = match part {
        None => (StatusCode::OK, size, None),
        Some(part) if part.is_empty() => (StatusCode::RANGE_NOT_SATISFIABLE, 0, Some("*".into())),
        Some(part) => {
            (StatusCode::PARTIAL_CONTENT, part.end - part.start, Some(format!("{}-{}", part.start, part.end - 1)))
        }
    };
    let mut headers = vec![
        (header::CONTENT_LENGTH, length.to_string()),
        (header::ACCEPT_RANGES, "bytes".into()),
        (header::ETAG, format!("\"{version}\"")),
    ];
    headers.extend(range.map(|range| (header::CONTENT_RANGE, format!("bytes {range}/{size}"))));
    Ok(Opened { status, name: path.rsplit('/').next().unwrap_or_default().into(), headers, stream })
}

async fn open_directory(site: &Site, link: &Link, path: &str) -> Result<Opened, Error> {
    let pack = Pack { path: path.into(), is_download: true };
    let (packed, stream) = site.runner_for(link).open(&link.workspace, &pack, Deadline::usual()).await?;
    Ok(Opened {
        status: StatusCode::OK,
        name: format!("{}.tar.gz", one_line(&packed.name, 255)),
        headers: Vec::new(),
        stream,
    })
}
