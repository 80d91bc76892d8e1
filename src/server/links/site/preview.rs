//! Previews: each shared port has a host name of its own, so the agent's pages never run on the
//! server's origin, get none of its cookies, and can use absolute paths.

use std::error::Error as _;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::extract::{Request, State};
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use hyper::body::Incoming;
use hyper::upgrade::OnUpgrade;
use hyper_util::client::legacy::{self, Client};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::io::{copy, split};

use super::access::{Site, find, gone};
use super::connector::Connector;
use super::origins::Origins;
use crate::protocol::error::{Error, Kind};
use crate::server::http::headers::header_text;
use crate::server::http::listen::{Party, Peer};
use crate::server::http::page::Problem;
use crate::server::links::table::Target;

const FIRST_BYTE: Duration = Duration::from_secs(110);
/// How long a connection is kept for the next request. Node's and Uvicorn's servers close theirs after 5 s.
const KEEP_ALIVE: Duration = Duration::from_secs(2);
const MAX_KEPT: usize = 8;

pub struct Previews {
    site: Arc<Site>,
    /// Keeps its connections for further requests.
    pooled: Client<Connector, Body>,
    fresh: Client<Connector, Body>,
}

impl Previews {
    pub fn new(site: Arc<Site>) -> Arc<Self> {
        let client = |kept| {
            Client::builder(TokioExecutor::new())
                .pool_timer(TokioTimer::new())
                .pool_idle_timeout(KEEP_ALIVE)
                .pool_max_idle_per_host(kept)
                .build(Connector(site.clone()))
        };
        Arc::new(Self { pooled: client(MAX_KEPT), fresh: client(0), site })
    }

    /// An application may close a kept connection just as a request arrives on it. So only a request that can be sent
    /// again uses one (RFC 9112 §9.3.1).
    async fn send(&self, request: Request) -> Result<Response<Incoming>, legacy::Error> {
        if !request.method().is_safe() || !request.body().is_end_stream() {
            return self.fresh.request(request).await;
        }
        let (parts, _) = request.into_parts();
        match self.pooled.request(Request::from_parts(parts.clone(), Body::empty())).await {
            Err(error) if !error.is_connect() => self.fresh.request(Request::from_parts(parts, Body::empty())).await,
            result => result,
        }
    }

    async fn forward(&self, token: &str, host: &str, mut request: Request) -> Result<Response, Problem> {
        let Target::Preview(port) = find(&self.site, token)?.target else { return Err(gone().into()) };
        if let Some(peer) = request.extensions().get::<Peer>() {
            peer.belongs_to(Party::LinkHolders);
        }
        let path = request.uri().path_and_query().map_or("/", |path| path.as_str());
        *request.uri_mut() =
            format!("http://{token}{path}").parse().map_err(|_| Error::invalid("That is not a path."))?;

        let origins = Origins { is_https: self.site.public.url.scheme() == "https", host: host.into(), port };
        let mut request = origins.translate_request(request).await?;

        let visitor = hyper::upgrade::on(&mut request);
        let no_answer =
            || Problem(StatusCode::BAD_GATEWAY, "The application behind this link gave no HTTP answer.".into());
        let answered = tokio::time::timeout(FIRST_BYTE, self.send(request)).await.map_err(|_| no_answer())?;
        let mut response = answered.map_err(|error| cause(&error).unwrap_or_else(no_answer))?;
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            tokio::spawn(relay(visitor, hyper::upgrade::on(&mut response)));
        }
        let mut response = origins.translate_response(response.map(Body::new));
        let headers = response.headers_mut();
        // The host name is the secret.
        headers.insert(header::REFERRER_POLICY, HeaderValue::from_static("same-origin"));
        headers.insert("x-robots-tag", HeaderValue::from_static("noindex"));
        Ok(response)
    }
}

/// Takes every request for a name under the preview domain, so none of the server's routes exists there.
pub async fn intercept(State(previews): State<Arc<Previews>>, request: Request, next: Next) -> Response {
    let site = &previews.site;
    let host = header_text(request.headers(), header::HOST).unwrap_or_default().to_lowercase();
    let name = host.split(':').next().filter(|name| *name != site.public.host()).unwrap_or_default();
    let domain = site.links.preview_domain(&site.public);
    match domain.and_then(|domain| name.strip_suffix(domain)?.strip_suffix('.')) {
        Some(token) => Box::pin(previews.forward(token, &host, request)).await.into_response(),
        None => next.run(request).await,
    }
}

/// Why no connection could be made, if that is what went wrong.
fn cause(error: &legacy::Error) -> Option<Problem> {
    let error: &Error = error.source()?.downcast_ref()?;
    Some(match error.kind {
        // The link is there, and what it leads to is not.
        Kind::NotFound => Problem(StatusCode::BAD_GATEWAY, error.message.clone()),
        _ => error.clone().into(),
    })
}

/// Carries a WebSocket until either side ends. It does not wait for the other, which may never close.
async fn relay(visitor: OnUpgrade, application: OnUpgrade) {
    let Ok((visitor, application)) = tokio::try_join!(visitor, application) else { return };
    let (mut from_visitor, mut to_visitor) = split(TokioIo::new(visitor));
    let (mut from_application, mut to_application) = split(TokioIo::new(application));
    tokio::select! {
        _ = copy(&mut from_application, &mut to_visitor) => {}
        _ = async {
            copy(&mut from_visitor, &mut to_application).await?;
            // What the visitor sent last is still on its way, and a reset would discard it.
            tokio::io::AsyncWriteExt::shutdown(&mut to_application).await?;
            tokio::time::sleep(KEEP_ALIVE).await;
            std::io::Result::Ok(())
        } => {}
    }
}
