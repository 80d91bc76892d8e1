//! The registry's pages and files (PEP 503), for a pip in a sandbox. That can name a project, and a file on its page.
//! It chooses no host, header or method, so it can send the registry nothing but a name.

use std::convert::Infallible;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use axum::body::Body;
use axum::response::{Html, IntoResponse};
use hyper::{Method, Request, Response, StatusCode, header};
use hyper_util::rt::{TokioIo, TokioTimer};
use percent_encoding::percent_decode_str;
use regex::{Captures, Regex};
use tokio::sync::Semaphore;
use url::Url;

use crate::base::crypto::use_ring_for_tls;
use crate::base::text::is_name;
use crate::protocol::error::{Error, Result};
use crate::protocol::packages::Ecosystem;
use crate::protocol::stream::Stream;
use crate::worker::jobs::{Jobs, Task, exited};
use crate::worker::packages::interpreter::Interpreter;

const MAX_PAGE: usize = 32 << 20;
const MAX_PAGES: usize = 4;
const STALL: Duration = Duration::from_secs(60);
/// PEP 658 has a wheel's metadata beside it, under this ending.
const METADATA: &str = ".metadata";

static LINK: LazyLock<Option<Regex>> = LazyLock::new(|| Regex::new(r#"href=["']([^"']*)["']"#).ok());

pub struct Index {
    client: reqwest::Client,
    url: String,
    /// Each page is in memory while it is read.
    pages: Semaphore,
}

impl Index {
    pub async fn find(jobs: &Arc<Jobs>) -> Result<Arc<Self>> {
        let url = match std::env::var("PIP_INDEX_URL") {
            Ok(url) => url,
            Err(_) => default_url(jobs).await?,
        };
        use_ring_for_tls();
        let client = reqwest::Client::builder().connect_timeout(STALL).read_timeout(STALL).build();
        let client = client.map_err(|error| Error::unavailable(format!("The registry cannot be reached: {error}")))?;
        Ok(Arc::new(Self { client, url: url.trim_end_matches('/').into(), pages: Semaphore::new(MAX_PAGES) }))
    }

    pub async fn serve(self: Arc<Self>, mut stream: Stream) {
        let answer = hyper::service::service_fn(|request: Request<_>| {
            let index = self.clone();
            async move {
                let answer = if request.method() == Method::GET {
                    index.get(request.uri().path()).await
                } else {
                    Err(StatusCode::METHOD_NOT_ALLOWED)
                };
                Ok::<_, Infallible>(answer.unwrap_or_else(IntoResponse::into_response))
            }
        });
        let mut http = hyper::server::conn::http1::Builder::new();
        // pip sees how a connection fails.
        let _ = http.timer(TokioTimer::new()).serve_connection(TokioIo::new(&mut stream), answer).await;
        stream.linger().await;
    }

    /// Fails if the registry does not say whether it has a project. pip would only say that it has found no version.
    pub async fn check(&self, project: &str) -> Result<()> {
        let answer = self.client.get(format!("{}/{project}/", self.url)).send().await;
        match answer.and_then(reqwest::Response::error_for_status) {
            Err(error) if error.status() != Some(StatusCode::NOT_FOUND) => Err(Error::unavailable(format!(
                "PyPI's registry cannot be used: {:#}. Try again, or have the owner check sandboxes.pip_index.",
                anyhow::Error::from(error.without_url())
            ))),
            _ => Ok(()),
        }
    }

    /// `/PROJECT/` is the page, with each link as `FILE`. `/PROJECT/FILE` is what that link was to.
    async fn get(&self, path: &str) -> std::result::Result<Response<Body>, StatusCode> {
        let parts = path.strip_prefix('/').and_then(|path| path.split_once('/'));
        let (project, wanted) = parts.filter(|(project, _)| is_name(project, 200)).ok_or(StatusCode::NOT_FOUND)?;
        let reading = self.pages.acquire().await;
        let page = self.request(&format!("{}/{project}/", self.url)).await?;
        let base = page.url().clone();
        let page = axum::body::to_bytes(Body::from_stream(page.bytes_stream()), MAX_PAGE).await;
        let page = page.map_err(|_| StatusCode::BAD_GATEWAY)?;
        let (page, link) = (String::from_utf8_lossy(&page), LINK.as_ref().ok_or(StatusCode::INTERNAL_SERVER_ERROR)?);
        let target = |found: &Captures| base.join(&found.get(1)?.as_str().replace("&amp;", "&")).ok();

        if wanted.is_empty() {
            let local = |found: &Captures| match target(found) {
                Some(url) => format!("href=\"{}#{}\"", file_name(&url), url.fragment().unwrap_or_default()),
                None => String::new(),
            };
            let page = link.replace_all(&page, local).into_owned();
            return Ok(Html(page).into_response());
        }
        let (name, ending) = wanted.strip_suffix(METADATA).map_or((wanted, ""), |name| (name, METADATA));
        let is_wanted = |url: &Url| percent_decode_str(file_name(url)).eq(percent_decode_str(name));
        let found = link.captures_iter(&page).filter_map(|found| target(&found)).find(is_wanted);
        let mut url = found.ok_or(StatusCode::NOT_FOUND)?;
        drop(reading);
        url.set_path(&format!("{}{ending}", url.path()));
        Ok(Response::new(Body::from_stream(self.request(url.as_str()).await?.bytes_stream())))
    }

    async fn request(&self, url: &str) -> std::result::Result<reqwest::Response, StatusCode> {
        let response = self.client.get(url).header(header::ACCEPT, "text/html, */*;q=0.1").send().await;
        response
            .and_then(reqwest::Response::error_for_status)
            .map_err(|error| error.status().unwrap_or(StatusCode::BAD_GATEWAY))
    }
}

fn file_name(url: &Url) -> &str {
    url.path().rsplit('/').next().unwrap_or_default()
}

/// pip alone knows its default, and has no command that prints it.
async fn default_url(jobs: &Arc<Jobs>) -> Result<String> {
    let mut ask = tokio::process::Command::new(Interpreter::find(Ecosystem::Python)?.program);
    ask.args(["-I", "-c", "from pip._internal.models.index import PyPI; print(PyPI.simple_url)"]);
    let task = Task::new(jobs, "index")?;
    task.limit(STALL);
    let url = task.step(ask).await;
    task.end(exited(url.is_err().into()));
    Ok(url?.trim().into())
}
