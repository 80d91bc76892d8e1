//! The listed repositories, and requests to them. Each has its own token, which never leaves this file.

use std::collections::BTreeMap;
use std::sync::OnceLock;
use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::{Method, Response, StatusCode};
use serde_json::Value;

use crate::base::encoding::from_base64;
use crate::base::json::text;
use crate::base::text::{list, one_line};
use crate::base::time::now;
use crate::base::toml::read_text;
use crate::protocol::error::Error;
use crate::server::config::{self, Config};
use crate::server::http_client::{http_client, read_body};
use crate::server::redact::Redactor;

pub const MAX_FILE: usize = 10 << 20;
const MAX_REPLY: usize = 32 << 20;
const IN_PATH: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'_').remove(b'.');

pub struct GitHub(BTreeMap<String, Repository>);

pub struct Repository {
    pub name: String,
    url: String,
    token: String,
    pub(super) rules: config::Repository,
}

/// The status is GitHub's, or 0 if no answer came. The text is for the agent.
pub struct ApiError(pub(super) u16, pub(super) String);

impl From<ApiError> for Error {
    fn from(ApiError(status, message): ApiError) -> Self {
        match status {
            404 => Self::not_found(message),
            0 | 401 | 403 | 429 | 500.. => Self::unavailable(message),
            _ => Self::invalid(message),
        }
    }
}

pub enum Entry {
    File(Vec<u8>),
    Directory(String),
    /// A link, a submodule, or a file that is too large.
    Other,
}

impl GitHub {
    pub fn open(config: &Config, redactor: &mut Redactor) -> anyhow::Result<Self> {
        let repositories = config.github.repos.iter().map(|(name, rules)| {
            let token = read_text(&rules.token_file)?.trim().to_owned();
            anyhow::ensure!(
                !token.is_empty() && token.bytes().all(|byte| byte.is_ascii_graphic()),
                "{} must hold a GitHub token alone, on one line",
                rules.token_file.display()
            );
            redactor.add(&token);
            let url = format!("{}/repos/{}", config.github.api_url.0, name.0);
            Ok((name.0.to_lowercase(), Repository { name: name.0.clone(), url, token, rules: rules.clone() }))
        });
        repositories.collect::<anyhow::Result<_>>().map(Self)
    }

    pub fn repositories(&self) -> impl Iterator<Item = &Repository> {
        self.0.values()
    }

    pub fn find(&self, name: &str) -> Result<&Repository, Error> {
        let listed = || list(self.repositories().map(|repository| &repository.name));
        self.0.get(&name.to_lowercase()).ok_or_else(|| {
            Error::not_found(format!(
                "`{}` is not one of the owner's listed repositories, which are: {}.",
                one_line(name, 100),
                listed()
            ))
        })
    }
}

impl Repository {
    pub async fn default_branch(&self) -> Result<String, ApiError> {
        Ok(text(&self.get("").await?, "/default_branch").into())
    }

    pub async fn read(&self, path: &str, branch: Option<&str>) -> Result<Entry, Error> {
        let query = branch.map(|branch| format!("?ref={}", encoded(branch))).unwrap_or_default();
        let mut entry = self.get(&format!("/contents/{}{query}", encoded(path))).await?;
        if let Some(entries) = entry.as_array() {
            let line = |entry: &Value| {
                format!(
                    "{}\t{}\t{}\n",
                    text(entry, "/type"),
                    entry.get("size").unwrap_or(&Value::Null),
                    one_line(text(entry, "/name"), 255)
                )
            };
            return Ok(Entry::Directory(entries.iter().map(line).collect()));
        }
        if text(&entry, "/type") != "file" || entry.get("size").and_then(Value::as_u64) > Some(MAX_FILE as u64) {
            return Ok(Entry::Other);
        }
        // Over 1 MB, the content comes only as a blob.
        if text(&entry, "/encoding") != "base64" {
            entry = self.get(&format!("/git/blobs/{}", encoded(text(&entry, "/sha")))).await?;
        }
        let content = from_base64(text(&entry, "/content"));
        content.map(Entry::File).map_err(|_| Error::unavailable("GitHub sent content that is not base64."))
    }

    /// The commit at a branch's tip. `None` if there is no such branch.
    pub async fn head(&self, branch: &str) -> Result<Option<String>, ApiError> {
        match self.get(&format!("/git/ref/heads/{}", encoded(branch))).await {
            Ok(reference) => Ok(Some(text(&reference, "/object/sha").into())),
            Err(ApiError(404, _)) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// A gzipped tar of one commit. GitHub redirects to a signed URL, which does not get the token.
    pub async fn archive(&self, commit: &str) -> Result<Response, ApiError> {
        let redirect = self.send(Method::GET, &format!("/tarball/{}", encoded(commit)), None).await?;
        let Some(url) = redirect.headers().get("location").and_then(|url| url.to_str().ok()) else {
            return Ok(redirect);
        };
        http()?.get(url).send().await.and_then(Response::error_for_status).map_err(unreachable)
    }

    pub(super) async fn get(&self, path: &str) -> Result<Value, ApiError> {
        self.ask(Method::GET, path, None).await
    }

    pub(super) async fn ask(&self, method: Method, path: &str, body: Option<Value>) -> Result<Value, ApiError> {
        let body = read_body(self.send(method, path, body).await?, MAX_REPLY)
            .await
            .map_err(|_| ApiError(0, "GitHub's reply broke off, or was too large.".into()))?;
        serde_json::from_slice(&body)
            .map_err(|_| ApiError(0, "GitHub's reply is not JSON. The owner should check github.api_url.".into()))
    }

    async fn send(&self, method: Method, path: &str, body: Option<Value>) -> Result<Response, ApiError> {
        let request = http()?.request(method, format!("{}{path}", self.url)).bearer_auth(&self.token);
        let request =
            request.header("accept", "application/vnd.github+json").header("x-github-api-version", "2022-11-28");
        let response =
            body.iter().fold(request, |request, body| request.json(body)).send().await.map_err(unreachable)?;
        let status = response.status();
        if status.is_success() || status == StatusCode::FOUND {
            return Ok(response);
        }
        let number = |name| response.headers().get(name)?.to_str().ok()?.parse::<i64>().ok();
        let wait = match (number("retry-after"), number("x-ratelimit-remaining")) {
            (Some(seconds), _) => Some(seconds),
            (None, Some(0)) => number("x-ratelimit-reset").map(|reset| (reset - now()).max(1)),
            (None, _) => None,
        };
        let body: Value = read_body(response, 1 << 20)
            .await
            .ok()
            .and_then(|body| serde_json::from_slice(&body).ok())
            .unwrap_or_default();
        let name = &self.name;
        let said = one_line(format!("{} {}", text(&body, "/message"), text(&body, "/errors/0/message")).trim(), 300);
        let reason = match status.as_u16() {
            // A secondary limit may come with neither header, and then means at least a minute.
            403 | 429 if wait.is_some() || said.contains("rate limit") || status == 429 => {
                format!("GitHub's rate limit is reached. Try again in {} s.", wait.unwrap_or(60))
            }
            401 => format!(
                "GitHub refuses the token for {name}: it has expired or was revoked. The owner must replace it."
            ),
            403 => format!(
                "GitHub forbids that: {said}. The owner can give the token for {name} write access to Contents \
                 and Pull requests."
            ),
            301 | 307 => format!("{name} has been renamed or moved. The owner must list its new name."),
            404 => format!(
                "GitHub finds no such path or branch in {name}, or the token cannot see that repository ({said})."
            ),
            _ => format!("GitHub answered {status}: {said}"),
        };
        Err(ApiError(status.as_u16(), reason))
    }
}

/// Made on first use: loading the CA bundle would slow every start.
fn http() -> Result<&'static reqwest::Client, ApiError> {
    static CLIENT: OnceLock<Result<reqwest::Client, String>> = OnceLock::new();
    let client = CLIENT
        .get_or_init(|| http_client().timeout(Duration::from_secs(40)).build().map_err(|error| error.to_string()));
    client.as_ref().map_err(|cause| ApiError(0, format!("The server cannot make HTTPS requests: {cause}")))
}

/// Without the URL, which may be a signed one.
fn unreachable(error: reqwest::Error) -> ApiError {
    ApiError(0, format!("GitHub cannot be reached: {:#}", anyhow::Error::from(error.without_url())))
}

pub(super) fn encoded(path: &str) -> String {
    utf8_percent_encode(path, IN_PATH).to_string()
}
