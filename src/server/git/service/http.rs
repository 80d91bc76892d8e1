//! The connections that come from git in a workspace, and which request goes where.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use futures_util::StreamExt;
use hyper::body::Incoming;
use hyper::http::request::Parts;
use hyper::{Request, Response, StatusCode, header};
use hyper_util::rt::{TokioIo, TokioTimer};
use serde_json::json;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{sleep, timeout};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::access::Access;
use super::fetch::{self, LastFetch};
use super::packets::{packet, side_band};
use super::{lfs, push};
use crate::protocol::error::{Error, Kind, Result};
use crate::protocol::git::{SSH_MARK, TICKET_HEADER};
use crate::protocol::runner::GitOrigin;
use crate::protocol::stream::Stream;
use crate::server::git::repository::MEDIA_TYPE;
use crate::server::git::state::Git;
use crate::server::limits::semaphores::Semaphores;

const MAX_CONNECTIONS: usize = 512;
/// Requests under way, most of which have a process. Further ones wait.
const MAX_REQUESTS: usize = 32;
/// The shares of those. A host that stalls leaves room for the others, even for the client that is waiting on it.
const PER_CLIENT_AND_REPOSITORY: usize = 8;
const PER_REPOSITORY: usize = 12;
const PER_HOST: usize = 16;
const PER_CLIENT: usize = 24;
const QUEUE_TIME: Duration = Duration::from_secs(120);
const HEADER_TIME: Duration = Duration::from_secs(30);
/// The time limit for one request, with all that it transfers.
const MAX_TIME: Duration = Duration::from_secs(3600);
const UNLISTED: &str = "The owner has not listed this repository. git came here as its URL starts like a listed one's. \
                        To go to its host directly, run git with GIT_CONFIG_COUNT=0.";

struct Service {
    git: Arc<Git>,
    requests: Semaphores,
}

struct Connection {
    service: Arc<Service>,
    origin: GitOrigin,
    last_fetch: LastFetch,
    /// Cancelling it cuts the connection off, and ends its git.
    cut: CancellationToken,
}

/// What a request asks of a repository.
#[derive(Clone, Copy)]
enum Route<'a> {
    ListForFetch,
    ListForPush,
    Fetch,
    Push,
    LfsBatch,
    LfsDownload(&'a str),
    LfsUpload(&'a str),
}

pub async fn serve(git: Arc<Git>) {
    let service = Arc::new(Service { git, requests: Semaphores::default() });
    let connections = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(permit) = connections.clone().acquire_owned().await
        && let Some((origin, stream)) = service.git.workspaces.runner.git().accept().await
    {
        tokio::spawn(serve_connection(service.clone(), origin, stream, permit));
    }
}

async fn serve_connection(service: Arc<Service>, origin: GitOrigin, mut stream: Stream, _permit: OwnedSemaphorePermit) {
    let connection = Connection { service, origin, last_fetch: LastFetch::default(), cut: CancellationToken::new() };
    let answer = hyper::service::service_fn(|request| async { Ok::<_, Infallible>(connection.answer(request).await) });
    let mut http = hyper::server::conn::http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(HEADER_TIME).max_buf_size(128 << 10);
    // A connection that fails has a git at its other end, which says so.
    if connection.cut.run_until_cancelled(http.serve_connection(TokioIo::new(&mut stream), answer)).await.is_some() {
        stream.linger().await;
    }
}

impl Connection {
    async fn answer(&self, request: Request<Incoming>) -> Response<Body> {
        let (request, body) = request.into_parts();
        let git = &self.service.git;
        let Some((address, route)) = Route::of(&request) else {
            let message = json!({ "message": "This port serves only git, and Git LFS without locks." });
            return response(StatusCode::NOT_IMPLEMENTED, MEDIA_TYPE, message.to_string());
        };
        let stem = address.strip_suffix(".git").unwrap_or(address);
        let is_named = |address: &str| address == stem || stem.strip_prefix(SSH_MARK) == Some(address);
        let Some(repository) = git.repositories.iter().find(|repository| is_named(&repository.address)) else {
            return self.redirect_unlisted(&request).unwrap_or_else(|| route.response(Err(Error::not_found(UNLISTED))));
        };
        let answered = async {
            let ticket = request.headers.get(TICKET_HEADER).and_then(|ticket| ticket.to_str().ok());
            let access = Access::of(git, &self.origin, ticket.unwrap_or_default(), repository).await?;
            let under_way = (self.cut_off_when_revoked(&access), self.acquire_permits(&access).await?);
            let body = self.act(&access, route, &request, Body::new(body)).await?;
            Ok(Body::from_stream(body.into_data_stream().inspect(move |_| {
                // The guard and the permits are held until the body has been sent.
                let _until_the_end = &under_way;
            })))
        };
        route.response(answered.await)
    }

    async fn act(&self, access: &Access, route: Route<'_>, request: &Parts, body: Body) -> Result<Body> {
        match route {
            Route::ListForFetch => fetch::advertise(access, &request.headers).await,
            Route::ListForPush => push::advertise(access).await,
            Route::Fetch => fetch::upload_pack(access, &self.last_fetch, &request.headers, body).await,
            Route::Push => push::receive_pack(access, body).await,
            Route::LfsBatch => {
                let host = request.headers.get(header::HOST).and_then(|host| host.to_str().ok()).unwrap_or_default();
                lfs::batch(access, &format!("http://{host}{}", request.uri.path().trim_end_matches("batch")), body)
                    .await
            }
            Route::LfsDownload(object) => lfs::download(access, object).await,
            Route::LfsUpload(object) => lfs::upload(access, object, body).await,
        }
    }

    /// Until the guard is dropped, the connection is cut off when the access is revoked or the time runs out.
    fn cut_off_when_revoked(&self, access: &Access) -> DropGuard {
        let access = access.clone();
        let cut = self.cut.clone();
        let done = CancellationToken::new();
        let guard = done.clone().drop_guard();
        tokio::spawn(async move {
            tokio::select! {
                () = done.cancelled() => {}
                () = access.revoked() => cut.cancel(),
                () = sleep(MAX_TIME) => cut.cancel(),
            }
        });
        guard
    }

    async fn acquire_permits(&self, access: &Access) -> Result<Vec<OwnedSemaphorePermit>> {
        let client = &access.ticket.client;
        let repository = &access.repository;
        let shares = [
            (format!("pair {} {client}", repository.name), PER_CLIENT_AND_REPOSITORY),
            (format!("repository {}", repository.name), PER_REPOSITORY),
            (format!("host {}:{}", repository.url.host, repository.url.port.unwrap_or_default()), PER_HOST),
            (format!("client {client}"), PER_CLIENT),
            ("all".into(), MAX_REQUESTS),
        ];
        let permits = timeout(QUEUE_TIME, self.service.requests.acquire(&shares)).await;
        permits.map_err(|_| Error::retry_after(60, "Too many transfers are under way."))
    }

    /// The rule for `site` also brings `site2` here. If that is not listed, git is sent on to where it meant to go,
    /// which is possible only for HTTPS.
    fn redirect_unlisted(&self, request: &Parts) -> Option<Response<Body>> {
        let target = request.uri.path_and_query()?.as_str().trim_start_matches('/');
        let repositories = self.service.git.repositories.iter();
        let near = repositories.filter_map(|listed| Some((listed, target.strip_prefix(&listed.address)?)));
        let (listed, rest) = near.min_by_key(|(_, rest)| rest.len())?;
        let mut response = response(StatusCode::TEMPORARY_REDIRECT, "text/plain", "");
        response.headers_mut().insert(header::LOCATION, (listed.url.web_url() + rest).parse().ok()?);
        Some(response)
    }
}

impl<'a> Route<'a> {
    /// Returns the repository's address, and what is asked of it.
    fn of(request: &'a Parts) -> Option<(&'a str, Self)> {
        let path = request.uri.path();
        let before = |ending: &str| path.strip_suffix(ending);
        let object = || path.rsplit_once("/info/lfs/objects/");
        let (address, route) = match (request.method.as_str(), request.uri.query()) {
            ("GET", Some("service=git-upload-pack")) => (before("/info/refs")?, Self::ListForFetch),
            ("GET", Some("service=git-receive-pack")) => (before("/info/refs")?, Self::ListForPush),
            ("GET", _) => object().map(|(address, object)| (address, Self::LfsDownload(object)))?,
            ("PUT", _) => object().map(|(address, object)| (address, Self::LfsUpload(object)))?,
            ("POST", _) => [
                ("/git-upload-pack", Self::Fetch),
                ("/git-receive-pack", Self::Push),
                ("/info/lfs/objects/batch", Self::LfsBatch),
            ]
            .into_iter()
            .find_map(|(ending, route)| Some((before(ending)?, route)))?,
            _ => return None,
        };
        Some((address.trim_matches('/'), route))
    }

    /// An error takes the form in which the client shows it.
    fn response(self, answered: Result<Body>) -> Response<Body> {
        let content_type = match self {
            Self::ListForFetch => "application/x-git-upload-pack-advertisement",
            Self::ListForPush => "application/x-git-receive-pack-advertisement",
            Self::Fetch => "application/x-git-upload-pack-result",
            Self::Push => "application/x-git-receive-pack-result",
            Self::LfsDownload(_) if answered.is_ok() => "application/octet-stream",
            Self::LfsBatch | Self::LfsDownload(_) | Self::LfsUpload(_) => MEDIA_TYPE,
        };
        match answered {
            Ok(body) => response(StatusCode::OK, content_type, body),
            Err(error) if content_type == MEDIA_TYPE => {
                // At 401 or 403 git-lfs would look for a credential, and at 422 it hides the message.
                let status =
                    if error.kind == Kind::Unavailable { StatusCode::BAD_GATEWAY } else { StatusCode::BAD_REQUEST };
                response(status, content_type, json!({ "message": error.message }).to_string())
            }
            Err(error) if matches!(self, Self::Push) => {
                response(StatusCode::OK, content_type, side_band(3, format!("{error}\n").as_bytes()))
            }
            Err(error) => response(StatusCode::OK, content_type, packet(format!("ERR {}", error.message))),
        }
    }
}

fn response(status: StatusCode, content_type: &'static str, body: impl Into<Body>) -> Response<Body> {
    let mut response = Response::new(body.into());
    *response.status_mut() = status;
    response.headers_mut().insert(header::CONTENT_TYPE, header::HeaderValue::from_static(content_type));
    response
}
