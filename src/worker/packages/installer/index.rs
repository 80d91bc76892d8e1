//! Serves the registries' pages and files to a pip (PEP 503) or an npm in a sandbox. The sandbox can name a project,
//! and one of its files. It chooses no host, header or method, so it can send a registry nothing but names.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::response::{Html, IntoResponse};
use hyper::{HeaderMap, Method, Request, Response, StatusCode, header};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::sync::{OnceCell, Semaphore};

use super::pages::{NpmPath, find_link, with_local_links, with_local_tarballs};
use crate::base::crypto::use_ring_for_tls;
use crate::base::text::{clip, is_name};
use crate::protocol::error::{Error, Result};
use crate::protocol::packages::{Ecosystem, NPM_INDEX};
use crate::protocol::stream::Stream;
use crate::worker::jobs::{Jobs, Task, exited};
use crate::worker::packages::interpreter::{Interpreter, npm};

const MAX_PAGE: usize = 32 << 20;
const MAX_PAGES: usize = 4;
const STALL: Duration = Duration::from_secs(60);
/// PEP 658 has a wheel's metadata beside it, under this ending.
const METADATA: &str = ".metadata";
const HTML: &str = "text/html, */*;q=0.1";
const SHORT_DOCUMENT: &str = "application/vnd.npm.install-v1+json";

type Answer = std::result::Result<Response<Body>, StatusCode>;

pub struct Index {
    jobs: Arc<Jobs>,
    client: reqwest::Client,
    /// Each without a trailing slash.
    pypi: OnceCell<String>,
    npm: OnceCell<String>,
    /// Each page is in memory while it is read.
    pages: Semaphore,
}

impl Index {
    pub fn new(jobs: Arc<Jobs>) -> Result<Arc<Self>> {
        use_ring_for_tls();
        let client = reqwest::Client::builder().connect_timeout(STALL).read_timeout(STALL).build();
        let client = client.map_err(|error| Error::unavailable(format!("The registry cannot be reached: {error}")))?;
        Ok(Arc::new(Self {
            jobs,
            client,
            pypi: OnceCell::new(),
            npm: OnceCell::new(),
            pages: Semaphore::new(MAX_PAGES),
        }))
    }

    pub async fn serve(self: Arc<Self>, mut stream: Stream) {
        let answer = hyper::service::service_fn(|request: Request<_>| {
            let index = self.clone();
            async move {
                let answer = match request.uri().path().strip_prefix(&format!("/{NPM_INDEX}")) {
                    _ if request.method() != Method::GET => Err(StatusCode::METHOD_NOT_ALLOWED),
                    Some(path) => index.for_npm(path, request.headers()).await,
                    None => index.for_pip(request.uri().path()).await,
                };
                Ok::<_, Infallible>(answer.unwrap_or_else(IntoResponse::into_response))
            }
        });
        let mut http = hyper::server::conn::http1::Builder::new();
        // A failure needs no handling here: pip or npm sees it on the connection, and reports it.
        let _ = http.timer(TokioTimer::new()).serve_connection(TokioIo::new(&mut stream), answer).await;
        stream.linger().await;
    }

    /// Fails if the registry does not say whether it has a project. pip would only say that it has found no version.
    pub async fn check(&self, ecosystem: Ecosystem, project: &str) -> Result<()> {
        let (name, setting, slash) =
            if ecosystem == Ecosystem::Python { ("PyPI", "pip_index", "/") } else { ("npm", "npm_registry", "") };
        let url = self.url(ecosystem).await.map_err(|_| {
            Error::unavailable(format!(
                "{name}'s registry is not known on this host. The owner can set sandboxes.{setting}."
            ))
        })?;
        let answer = self.client.get(format!("{url}/{project}{slash}")).send().await;
        match answer.and_then(reqwest::Response::error_for_status) {
            Err(error) if error.status() != Some(StatusCode::NOT_FOUND) => Err(Error::unavailable(format!(
                "{name}'s registry cannot be used: {:#}. Try again, or have the owner check sandboxes.{setting}.",
                anyhow::Error::from(error.without_url())
            ))),
            _ => Ok(()),
        }
    }

    /// `/NAME` is a package's document, whose files' URLs lead back here. `/NAME/-/FILE` is one of those.
    async fn for_npm(&self, path: &str, headers: &HeaderMap) -> Answer {
        let NpmPath { name, file } = NpmPath::parse(path).ok_or(StatusCode::NOT_FOUND)?;
        let registry = self.url(Ecosystem::Node).await.map_err(|_| StatusCode::BAD_GATEWAY)?;
        if let Some(file) = file {
            let file = self.request(&format!("{registry}/{name}/-/{file}"), "*/*").await?;
            return Ok(Response::new(Body::from_stream(file.bytes_stream())));
        }
        let header = |name| headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
        let accept = if header(header::ACCEPT).contains(SHORT_DOCUMENT) { SHORT_DOCUMENT } else { "application/json" };
        let _reading = self.pages.acquire().await;
        let page = read(self.request(&format!("{registry}/{}", name.replace('/', "%2f")), accept).await?).await?;
        let local = format!("http://{}/{NPM_INDEX}/{name}/-/", clip(header(header::HOST), 30));
        Ok(([(header::CONTENT_TYPE, accept)], with_local_tarballs(&page, &local)).into_response())
    }

    /// `/PROJECT/` is the page, with each link as `FILE`. `/PROJECT/FILE` is what that link was to.
    async fn for_pip(&self, path: &str) -> Answer {
        let parts = path.strip_prefix('/').and_then(|path| path.split_once('/'));
        let (project, wanted) = parts.filter(|(project, _)| is_name(project, 200)).ok_or(StatusCode::NOT_FOUND)?;
        let registry = self.url(Ecosystem::Python).await.map_err(|_| StatusCode::BAD_GATEWAY)?;
        let reading = self.pages.acquire().await;
        let page = self.request(&format!("{registry}/{project}/"), HTML).await?;
        let base = page.url().clone();
        let page = read(page).await?;
        if wanted.is_empty() {
            return Ok(Html(with_local_links(&page, &base)).into_response());
        }
        let (name, ending) = wanted.strip_suffix(METADATA).map_or((wanted, ""), |name| (name, METADATA));
        let mut url = find_link(&page, &base, name).ok_or(StatusCode::NOT_FOUND)?;
        drop(reading);
        url.set_path(&format!("{}{ending}", url.path()));
        Ok(Response::new(Body::from_stream(self.request(url.as_str(), HTML).await?.bytes_stream())))
    }

    async fn request(&self, url: &str, accept: &str) -> std::result::Result<reqwest::Response, StatusCode> {
        let response = self.client.get(url).header(header::ACCEPT, accept).send().await;
        response
            .and_then(reqwest::Response::error_for_status)
            .map_err(|error| error.status().unwrap_or(StatusCode::BAD_GATEWAY))
    }

    async fn url(&self, ecosystem: Ecosystem) -> Result<&String> {
        let (known, variable) = match ecosystem {
            Ecosystem::Python => (&self.pypi, "PIP_INDEX_URL"),
            Ecosystem::Node => (&self.npm, "NPM_CONFIG_REGISTRY"),
        };
        let find = async || {
            let url = match std::env::var(variable) {
                Ok(url) => url,
                Err(_) => default_url(&self.jobs, ecosystem).await?,
            };
            Ok(url.trim().trim_end_matches('/').to_owned())
        };
        known.get_or_try_init(find).await
    }
}

async fn read(page: reqwest::Response) -> std::result::Result<String, StatusCode> {
    let bytes = axum::body::to_bytes(Body::from_stream(page.bytes_stream()), MAX_PAGE).await;
    Ok(String::from_utf8_lossy(&bytes.map_err(|_| StatusCode::BAD_GATEWAY)?).into_owned())
}

/// Each program alone knows its default. pip has no command that prints it.
async fn default_url(jobs: &Arc<Jobs>, ecosystem: Ecosystem) -> Result<String> {
    let mut ask = match ecosystem {
        Ecosystem::Python => tokio::process::Command::new(Interpreter::find(ecosystem)?.program),
        Ecosystem::Node => npm("config", "/".as_ref())?,
    };
    ask.args(match ecosystem {
        Ecosystem::Python => ["-I", "-c", "from pip._internal.models.index import PyPI; print(PyPI.simple_url)"],
        Ecosystem::Node => ["--silent", "get", "registry"],
    });
    let task = Task::new(jobs, "index")?;
    task.limit(STALL);
    let url = task.step(ask).await;
    task.end(exited(url.is_err().into()));
    url
}
