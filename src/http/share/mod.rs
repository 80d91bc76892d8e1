//! `/share/…`: downloads and uploads through a link. Nothing of the agent's is ever shown on this origin.

pub mod preview;

use std::time::Duration;

use axum::Extension;
use axum::body::Body;
use axum::extract::{Path, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use maud::{PreEscaped, html};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::json;
use tokio::sync::OwnedSemaphorePermit;

use super::listen::{Party, Peer};
use super::page::{self, Problem};
use super::{Server, Shared};
use crate::common::{now, one_line};
use crate::links::{self, Link, Target};
use crate::wire::work::Source;
use crate::workspace::Stream;

pub const UPLOAD_SCRIPT: &str = include_str!("upload.js");
const MAX_UPLOAD: usize = 1 << 30;
const STALL: Duration = Duration::from_secs(60);
const QUEUE_TIME: Duration = Duration::from_secs(10);

pub async fn get(
    State(server): Shared,
    Extension(peer): Extension<Peer>,
    Path(token): Path<String>,
) -> Result<Response, Problem> {
    let link = find(&server, &peer, &token)?;
    let path = match &link.target {
        Target::Download(path) => path,
        Target::Upload(path) => {
            let content = html! {
                h1 { "Upload a file" }
                p {
                    "The agent gets it as " code { (one_line(path, 300)) } ". This link takes one file, of up to 1 GiB."
                }
                form {
                    label.field { "File" input type="file" name="file" required; }
                    .buttons { button.primary { "Upload" } }
                }
                p #status role="status" {}
                script { (PreEscaped(UPLOAD_SCRIPT)) }
            };
            return Ok(page::render(StatusCode::OK, "Upload a file", content));
        }
        Target::Preview(_) => return Err(gone()),
    };
    let turn = take_place(&server, &token, 16, QUEUE_TIME).await?;
    let stream = Stream::open(&server.app.workspaces, &link.place, Source::File(path.clone()))
        .await
        .map_err(|reason| Problem(StatusCode::NOT_FOUND, reason))?;
    let record = json!({ "path": one_line(path, 300), "sandbox": link.place.sandbox(), "source": peer.source });
    server.app.audit.limited(&link.client, "download", record).await;
    let name = path.rsplit('/').next().unwrap_or_default();
    let plain: String =
        name.chars().map(|c| if c.is_ascii_alphanumeric() || ".-".contains(c) { c } else { '_' }).collect();
    let headers = [
        (header::CONTENT_TYPE, "application/octet-stream".to_owned()),
        (header::CONTENT_LENGTH, stream.opened.size.to_string()),
        (
            header::CONTENT_DISPOSITION,
            format!(
                "attachment; filename=\"{plain}\"; filename*=UTF-8''{}",
                utf8_percent_encode(name, NON_ALPHANUMERIC)
            ),
        ),
        (header::CONTENT_SECURITY_POLICY, "sandbox".into()),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff".into()),
        (header::CACHE_CONTROL, "no-store".into()),
    ];
    let pieces = futures_util::stream::try_unfold((stream, turn), async |(stream, turn)| {
        Ok::<_, String>(stream.read().await?.map(|piece| (piece, (stream, turn))))
    });
    Ok((headers, Body::from_stream(pieces)).into_response())
}

/// The file appears whole or not at all, and only a whole one uses the link up.
pub async fn put(
    State(server): Shared,
    Extension(peer): Extension<Peer>,
    Path(token): Path<String>,
    body: Body,
) -> Result<String, (StatusCode, String)> {
    let as_text = |Problem(status, reason)| (status, reason + "\n");
    let failed = |reason: String| (StatusCode::BAD_REQUEST, reason + " Nothing was stored.\n");
    let Link { client, place, target: Target::Upload(path) } = find(&server, &peer, &token).map_err(as_text)? else {
        return Err(as_text(gone()));
    };
    // More than one, since an upload whose network has gone holds its place until it stalls.
    let _turn = take_place(&server, &token, 4, QUEUE_TIME).await.map_err(as_text)?;
    let stream = Stream::open(&server.app.workspaces, &place, Source::NewFile(path.clone())).await.map_err(failed)?;
    let (mut pieces, mut size) = (body.into_data_stream(), 0);
    while let Some(piece) =
        tokio::time::timeout(STALL, pieces.next()).await.map_err(|_| failed("The upload stalled.".into()))?
    {
        let piece = piece.map_err(|_| failed("The upload broke off.".into()))?;
        size += piece.len();
        if size > MAX_UPLOAD {
            return Err(failed("The file is over 1 GiB.".into()));
        }
        stream.write(&piece).await.map_err(failed)?;
    }
    if !server.app.store.write(move |db| links::spend(db, &token)).await.map_err(|error| as_text(error.into()))? {
        return Err(as_text(gone()));
    }
    let record =
        json!({ "path": one_line(&path, 300), "sandbox": place.sandbox(), "bytes": size, "source": peer.source });
    server.app.audit.note(&client, "upload", record).await;
    stream.keep().await.map_err(failed)?;
    Ok(format!("Uploaded {size} bytes.\n"))
}

fn find(server: &Server, peer: &Peer, token: &str) -> Result<Link, Problem> {
    let link =
        server.app.store.read(|db| links::find(db, token, now())).map_err(anyhow::Error::from)?.ok_or_else(gone)?;
    if server.app.is_paused() {
        return Err(Problem(StatusCode::SERVICE_UNAVAILABLE, "The owner has paused all agent access.".into()));
    }
    peer.belongs_to(Party::LinkHolders);
    Ok(link)
}

/// A workspace has few streams, so one link must not be able to hold them all.
async fn take_place(
    server: &Server,
    token: &str,
    places: usize,
    wait: Duration,
) -> Result<OwnedSemaphorePermit, Problem> {
    let place = tokio::time::timeout(wait, server.transfers.of(token, places).acquire_owned()).await;
    place.ok().and_then(Result::ok).ok_or_else(|| {
        Problem(StatusCode::TOO_MANY_REQUESTS, "This link is busy with other transfers. Try again in a minute.".into())
    })
}

fn gone() -> Problem {
    Problem(
        StatusCode::NOT_FOUND,
        "This link has expired, has been used, or never existed. Ask the agent for a new one.".into(),
    )
}
