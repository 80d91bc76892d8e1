//! GitHub, for listed repositories only. Each has its own token, which never leaves this module.

mod commit;
mod names;

use std::collections::BTreeMap;
use std::sync::OnceLock;
use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::{Method, Response, StatusCode};
use serde_json::Value;

use crate::common::{from_base64, list, now, one_line};
use crate::config::{self, Config};
use crate::json::text;
use crate::net::{http_client, read_body};
use crate::redact::Redactor;
use crate::settings_file::read_text;
pub use commit::Change;
pub use names::{check_branch, check_path};

pub const MAX_FILE: usize = 10 << 20;
const MAX_REPLY: usize = 32 << 20;
const IN_PATH: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'_').remove(b'.');

pub struct GitHub(BTreeMap<String, Repository>);

pub struct Repository {
    pub name: String,
    url: String,
    token: String,
    rules: config::Repository,
}

/// The status is GitHub's, or 0 if no answer came. The text is for the agent.
pub struct Error(u16, String);

impl From<Error> for String {
    fn from(error: Error) -> Self {
        error.1
    }
}

pub enum Entry {
    File(Vec<u8>),
    Directory(String),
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

    pub fn find(&self, name: &str) -> Result<&Repository, String> {
        let listed = || list(self.repositories().map(|repository| &repository.name));
        self.0.get(&name.to_lowercase()).ok_or_else(|| {
            format!("`{}` is not one of the owner's listed repositories, which are: {}.", one_line(name, 100), listed())
        })
    }
}

impl Repository {
    pub async fn default_branch(&self) -> Result<String, Error> {
        Ok(text(&self.get("").await?, "/default_branch").into())
    }

    pub async fn read(&self, path: &str, branch: Option<&str>) -> Result<Entry, String> {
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
            return Err("That is a link, a submodule, or a file of over 10 MiB. Use checkout_github_repo.".into());
        }
        // Over 1 MB, the content comes only as a blob.
        if text(&entry, "/encoding") != "base64" {
            entry = self.get(&format!("/git/blobs/{}", encoded(text(&entry, "/sha")))).await?;
        }
        let content = from_base64(text(&entry, "/content"));
        content.map(Entry::File).map_err(|_| "GitHub sent content that is not base64.".into())
    }

    /// The commit at a branch's tip. `None` if there is no such branch.
    pub async fn head(&self, branch: &str) -> Result<Option<String>, Error> {
        match self.get(&format!("/git/ref/heads/{}", encoded(branch))).await {
            Ok(reference) => Ok(Some(text(&reference, "/object/sha").into())),
            Err(Error(404, _)) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// A gzipped tar of one commit. GitHub redirects to a signed URL, which does not get the token.
    pub async fn archive(&self, commit: &str) -> Result<Response, Error> {
        let redirect = self.send(Method::GET, &format!("/tarball/{}", encoded(commit)), None).await?;
        let Some(url) = redirect.headers().get("location").and_then(|url| url.to_str().ok()) else {
            return Ok(redirect);
        };
        http()?.get(url).send().await.and_then(Response::error_for_status).map_err(unreachable)
    }

    async fn get(&self, path: &str) -> Result<Value, Error> {
        self.ask(Method::GET, path, None).await
    }

    async fn ask(&self, method: Method, path: &str, body: Option<Value>) -> Result<Value, Error> {
        let body = read_body(self.send(method, path, body).await?, MAX_REPLY)
            .await
            .map_err(|_| Error(0, "GitHub's reply broke off, or was too large.".into()))?;
        serde_json::from_slice(&body)
            .map_err(|_| Error(0, "GitHub's reply is not JSON. The owner should check github.api_url.".into()))
    }

    async fn send(&self, method: Method, path: &str, body: Option<Value>) -> Result<Response, Error> {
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
        let wait = number("retry-after").or(number("x-ratelimit-reset")
            .filter(|_| number("x-ratelimit-remaining") == Some(0))
            .map(|reset| (reset - now()).max(1)));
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
        Err(Error(status.as_u16(), reason))
    }
}

/// Made on first use: loading the CA bundle would slow every start.
fn http() -> Result<&'static reqwest::Client, Error> {
    static CLIENT: OnceLock<Result<reqwest::Client, String>> = OnceLock::new();
    let client = CLIENT
        .get_or_init(|| http_client().timeout(Duration::from_secs(40)).build().map_err(|error| error.to_string()));
    client.as_ref().map_err(|cause| Error(0, format!("The server cannot make HTTPS requests: {cause}")))
}

/// Without the URL, which may be a signed one.
fn unreachable(error: reqwest::Error) -> Error {
    Error(0, format!("GitHub cannot be reached: {:#}", anyhow::Error::from(error.without_url())))
}

fn encoded(path: &str) -> String {
    utf8_percent_encode(path, IN_PATH).to_string()
}
