//! `/share/…`: its two routes, and uploads.

use std::sync::Arc;
use std::time::Duration;

use axum::Extension;
use axum::body::{Body, HttpBody};
use axum::extract::{Path, State};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use maud::html;

use super::access::{Site, ended, find, find_as_of, for_visitor, gone, permit};
use super::download;
use crate::base::text::one_line;
use crate::base::time::now;
use crate::protocol::error::{Error, Kind};
use crate::protocol::worker::{Download, FileInfo, Upload};
use crate::server::http::forms::Query;
use crate::server::http::listen::{Party, Peer};
use crate::server::http::page::{self, Problem, Scripts};
use crate::server::http::status::failure;
use crate::server::limits::deadline::Deadline;
use crate::server::links::events::{Uploaded, Visit};
use crate::server::links::table::{self, Link, Target};
use crate::server::names::Workspace;
use crate::server::workspaces::runner::client::Runner;
use crate::server::workspaces::runner::transfer::Uploading;

const MAX_UPLOAD: usize = 1 << 30;
const TOO_LARGE: &str = "The file is over 1 GiB. Send it in parts.";
const STALL: Duration = Duration::from_secs(60);
const QUEUE_TIME: Duration = Duration::from_secs(10);
/// Stands for a file's version on the page, where there is no file.
const NO_FILE: &str = "none";

static SCRIPTS: Scripts = Scripts::new(&[include_str!("upload.js")]);

enum Received {
    Stored {
        bytes: usize,
    },
    /// This file is in the way, and nobody has agreed to replace it.
    Conflict(FileInfo),
}

pub async fn get(
    State(site): State<Arc<Site>>,
    Extension(peer): Extension<Peer>,
    Path(token): Path<String>,
    headers: HeaderMap,
) -> Result<Response, Problem> {
    let link = find(&site, &token)?;
    peer.belongs_to(Party::LinkHolders);
    let Target::Upload(path) = &link.target else {
        return download::respond(&site, &peer, &token, &link, &headers).await;
    };
    let existing = existing(&site.runner_for(&link), &link.workspace, path).await;
    let content = html! {
        h1 { "Upload a file" }
        p {
            "The agent gets it as " code { (one_line(path.rsplit('/').next().unwrap_or_default(), 300)) }
            ". This link takes one file, of up to 1 GiB."
        }
        form {
            label.field { "File" input type="file" name="file" required; }
            #existing data-version=(existing.as_ref().map_or(NO_FILE, |file| &file.version)) {
                @if let Some(FileInfo { size, .. }) = existing {
                    .notice {
                        "There is a file of that name already, of " (size) " bytes."
                        label.choice { input type="checkbox" required; span { "Replace it" } }
                    }
                }
            }
            .buttons { button.primary { "Upload" } }
        }
        progress aria-label="Uploaded so far" hidden {}
        p #status role="status" {}
    };
    Ok(page::document(StatusCode::OK, "Upload a file", page::card(content), &SCRIPTS))
}

pub async fn put(
    State(site): State<Arc<Site>>,
    Extension(peer): Extension<Peer>,
    Path(token): Path<String>,
    Query(params): Query,
    body: Body,
) -> Response {
    if body.size_hint().lower() > MAX_UPLOAD as u64 {
        return (StatusCode::PAYLOAD_TOO_LARGE, format!("{TOO_LARGE}\n")).into_response();
    }
    // In a task of its own, a file that has been stored uses the link up even if its sender has gone.
    let confirmed = params.all("replace").next().map(String::from);
    let received = tokio::spawn(async move { receive(&site, &peer, token, confirmed, body).await }).await;
    match received.unwrap_or_else(|_| Err(Error::internal("The server failed. Its log says why."))) {
        Ok(Received::Stored { bytes }) => format!("Uploaded {bytes} bytes.\n").into_response(),
        Ok(Received::Conflict(FileInfo { size, version, .. })) => {
            let text = format!(
                "A file of that name, of {size} bytes, may have been created or changed since the link was made, so \
                 nothing was stored. To replace it, upload again, with ?replace={} after the link.\n",
                one_line(&version, 100)
            );
            (StatusCode::CONFLICT, text).into_response()
        }
        Err(error) => failure(error.kind, format!("{error}\n")),
    }
}

async fn existing(runner: &Runner, workspace: &Workspace, path: &str) -> Option<FileInfo> {
    runner.work(workspace, &Download::whole(path.into()), Deadline::usual()).await.ok()
}

/// The file appears whole or not at all, and only a whole one uses the link up. It replaces only the version that the
/// visitor has `confirmed`, or else the one that was there when the link was made.
async fn receive(
    site: &Arc<Site>,
    peer: &Peer,
    token: String,
    confirmed: Option<String>,
    body: Body,
) -> Result<Received, Error> {
    let services = &site.services;
    let began = now();
    let link = find(site, &token)?;
    let runner = site.runner_for(&link);
    let Link { client, workspace, target: Target::Upload(path), replaces, .. } = link else {
        return Err(gone());
    };
    peer.belongs_to(Party::LinkHolders);
    // More than one, since an upload whose network has gone holds its permit until it stalls.
    let _permit = permit(site, &token, 4, QUEUE_TIME).await?;
    let upload = Upload { path: path.clone(), replaces: confirmed.or(replaces) };
    let conflict = async || {
        existing(&runner, &workspace, &path).await.filter(|file| Some(&file.version) != upload.replaces.as_ref())
    };
    if let Some(file) = conflict().await {
        return Ok(Received::Conflict(file));
    }
    let not_stored = |error: Error| error.suffix("Nothing was stored.");
    let file = Uploading::start(&runner, &workspace, &upload, Deadline::usual()).await;
    let mut file = file.map_err(cannot_store).map_err(not_stored)?;
    let copied = tokio::select! {
        copied = copy(body, &mut file) => copied,
        error = ended(site.clone(), token.clone(), Some(began)) => Err(error),
    };
    let size = copied.map_err(not_stored)?;

    // Of several uploads at once, the first to get here takes the link.
    let _last_step = permit(site, &format!("{token} last step"), 1, STALL).await?;
    find_as_of(site, &token, began)?;
    if let Err(error) = file.finish(Deadline::usual()).await {
        let file = if error.kind == Kind::Invalid { conflict().await } else { None };
        return file.map(Received::Conflict).ok_or_else(|| cannot_store(error));
    }
    services.audit.note(&client, &Uploaded { visit: Visit::new(&workspace, &path, peer), bytes: size }).await;
    if let Err(error) = services.store.write(move |db| table::spend(db, &token)).await {
        tracing::error!("an upload link that has been used stays valid: {error:#}");
    }
    Ok(Received::Stored { bytes: size })
}

async fn copy(body: Body, file: &mut Uploading) -> Result<usize, Error> {
    let mut pieces = body.into_data_stream();
    let mut size = 0;
    while let Some(piece) =
        Deadline::after(STALL).limit(pieces.next()).await.ok_or_else(|| Error::invalid("The upload stalled."))?
    {
        let piece = piece.map_err(|_| Error::invalid("The upload broke off."))?;
        size += piece.len();
        if size > MAX_UPLOAD {
            return Err(Error::limit(TOO_LARGE));
        }
        file.write(piece, Deadline::after(STALL)).await.map_err(cannot_store)?;
    }
    Ok(size)
}

fn cannot_store(error: Error) -> Error {
    let text = match error.kind {
        Kind::OutcomeUnknown => "It is not known whether the file has arrived. Ask whoever sent this link.",
        Kind::Limit { retry_after_seconds: None } => "There is no room for the file. Tell whoever sent this link.",
        Kind::Invalid | Kind::NotFound => {
            "The file cannot be put where this link leads. Ask whoever sent it for a new one."
        }
        _ => "The file cannot be stored right now. Try again in a minute.",
    };
    for_visitor(error, text)
}
