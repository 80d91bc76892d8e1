//! Requests to GitHub, as its documents ask: one at a time, a second between changes, and none while a limit lasts.
//! Each repository has its own token.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use reqwest::{Method, Response, StatusCode};
use serde_json::Value;
use tokio::sync::{Mutex, OnceCell};
use tokio::time::{Instant, sleep_until};

use crate::base::json::text;
use crate::base::text::{list, one_line};
use crate::base::time::{Time, now};
use crate::protocol::error::{Error, Result};
use crate::server::git::repository::read_token;
use crate::server::git::settings::Settings;
use crate::server::http::client::{read_body, shared_client};

const MAX_REPLY: usize = 16 << 20;
const MAX_PAGES: usize = 20;
const REQUEST_TIME: Duration = Duration::from_secs(20);
const BETWEEN_CHANGES: Duration = Duration::from_secs(1);
/// The wait after a secondary limit that comes with no time. It doubles while the limit goes on.
const FIRST_WAIT: Time = 60;

pub struct GitHub(BTreeMap<String, Api>);

pub struct Api {
    pub name: String,
    pub allows_merge: bool,
    base: String,
    token: String,
    /// Held for each request, whatever its repository: GitHub's limits are a user's, and the tokens may all be one's.
    pace: Arc<Mutex<Pace>>,
    author: OnceCell<(String, String)>,
}

/// When the next request may be sent.
struct Pace {
    next_change: Instant,
    limited_until: Time,
    refusals_in_a_row: u32,
}

pub(super) struct ApiError {
    /// The token lacks the permission for this request.
    pub is_forbidden: bool,
    pub error: Error,
}

/// A list that came in pages.
pub(super) struct Pages<T> {
    pub items: Vec<T>,
    pub is_whole: bool,
}

impl From<ApiError> for Error {
    fn from(failure: ApiError) -> Self {
        failure.error
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        Self { is_forbidden: false, error }
    }
}

impl GitHub {
    pub fn open(settings: &Settings) -> anyhow::Result<Self> {
        let pace = Arc::new(Mutex::new(Pace { next_change: Instant::now(), limited_until: 0, refusals_in_a_row: 0 }));
        let mut all = BTreeMap::new();
        for (name, listed) in &settings.github.repos {
            let api = Api {
                name: name.0.clone(),
                allows_merge: listed.allow_merge,
                base: settings.github.api_url.0.clone(),
                token: read_token(&listed.token_file)?,
                pace: pace.clone(),
                author: OnceCell::new(),
            };
            all.insert(name.0.to_lowercase(), api);
        }
        Ok(Self(all))
    }

    pub fn repositories(&self) -> impl Iterator<Item = &Api> {
        self.0.values()
    }

    pub fn find(&self, name: &str) -> Result<&Api> {
        self.0.get(&name.to_lowercase()).ok_or_else(|| {
            Error::not_found(format!(
                "`{}` is not one of the owner's listed repositories on GitHub, which are: {}.",
                one_line(name, 100),
                list(self.repositories().map(|api| &api.name))
            ))
        })
    }
}

impl Api {
    /// The name and address under which GitHub shows a commit as the token's user's. An app's token has no user.
    pub async fn author(&self, host: &str) -> (String, String) {
        let user = self.author.get_or_try_init(|| async {
            let user = json_of(self.send(Method::GET, &format!("{}/user", self.base), None).await?).await?;
            let id = user.get("id").unwrap_or(&Value::Null);
            let login = text(&user, "/login");
            let name = Some(text(&user, "/name")).filter(|name| name.contains(char::is_alphanumeric));
            Result::Ok((name.unwrap_or(login).into(), format!("{id}+{login}@users.noreply.{host}")))
        });
        user.await.cloned().unwrap_or_else(|_| ("mcp-sandbox".into(), "mcp-sandbox@localhost".into()))
    }

    /// `path` is below the repository's own.
    pub(super) async fn get(&self, path: &str) -> Result<Value> {
        json_of(self.send(Method::GET, &self.url(path), None).await?).await
    }

    pub(super) async fn change(&self, method: Method, path: &str, body: Value) -> Result<Value> {
        let reply = json_of(self.send(method, &self.url(path), Some(body)).await?).await;
        reply.map_err(unknown_outcome)
    }

    /// Follows the `Link` header. `pointer` is where each page has its items, and `keep` takes what is wanted of each.
    pub(super) async fn pages<T>(
        &self,
        path: &str,
        pointer: &str,
        keep: impl Fn(&Value) -> T,
    ) -> std::result::Result<Pages<T>, ApiError> {
        let mut next = Some(format!("{}{}per_page=100", self.url(path), if path.contains('?') { '&' } else { '?' }));
        let mut items = Vec::new();
        for _ in 0..MAX_PAGES {
            // The token goes to no other host.
            let Some(url) = next.take_if(|url| url.starts_with(&format!("{}/", self.base))) else { break };
            let response = self.send(Method::GET, &url, None).await?;
            next = next_page(&response);
            let page = json_of(response).await?;
            items.extend(page.pointer(pointer).and_then(Value::as_array).into_iter().flatten().map(&keep));
        }
        Ok(Pages { items, is_whole: next.is_none() })
    }

    /// GitHub redirects to a signed URL, which does not get the token.
    pub(super) async fn download(&self, path: &str) -> Result<Response> {
        let redirect = self.send(Method::GET, &self.url(path), None).await?;
        let Some(url) = redirect.headers().get("location").and_then(|url| url.to_str().ok()) else {
            return Ok(redirect);
        };
        let download = shared_client()?.get(url).timeout(REQUEST_TIME).send().await;
        download.and_then(Response::error_for_status).map_err(not_reached)
    }

    fn url(&self, path: &str) -> String {
        format!("{}/repos/{}{path}", self.base, self.name)
    }

    async fn send(&self, method: Method, url: &str, body: Option<Value>) -> std::result::Result<Response, ApiError> {
        let mut pace = self.pace.lock().await;
        let wait = pace.limited_until - now();
        if wait > 0 {
            return Err(rate_limited(wait).into());
        }
        let request = shared_client()?.request(method, url).bearer_auth(&self.token).timeout(REQUEST_TIME);
        let mut request =
            request.header("accept", "application/vnd.github+json").header("x-github-api-version", "2022-11-28");
        if let Some(body) = &body {
            sleep_until(pace.next_change).await;
            request = request.json(body);
        }
        let sent = request.send().await;
        if body.is_some() {
            pace.next_change = Instant::now() + BETWEEN_CHANGES;
        }
        let response = sent.map_err(|error| {
            if body.is_some() && !error.is_connect() { unknown_outcome(not_reached(error)) } else { not_reached(error) }
        })?;

        let number = |name| response.headers().get(name)?.to_str().ok()?.parse::<i64>().ok();
        let reset = if number("x-ratelimit-remaining") == Some(0) { number("x-ratelimit-reset") } else { None };
        let until = number("retry-after").map(|seconds| now().saturating_add(seconds)).or(reset);
        let status = response.status();
        if status.is_success() || status == StatusCode::FOUND {
            pace.limited_until = reset.unwrap_or(0);
            pace.refusals_in_a_row = 0;
            return Ok(response);
        }
        let reply = json_of(response).await.unwrap_or_default();
        let said = format!("{} {}", text(&reply, "/message"), text(&reply, "/errors/0/message"));
        let said = one_line(said.replace(&self.token, "[redacted]").trim(), 300);
        if status == 429 || (status == 403 && (until.is_some() || said.contains("rate limit"))) {
            pace.limited_until = until.unwrap_or(now() + (FIRST_WAIT << pace.refusals_in_a_row.min(6)));
            pace.refusals_in_a_row += 1;
            return Err(rate_limited((pace.limited_until - now()).max(1)).into());
        }
        let error = self.explain(status, &said);
        let error = if body.is_some() && status.is_server_error() { unknown_outcome(error) } else { error };
        Err(ApiError { is_forbidden: status == 403, error })
    }

    fn explain(&self, status: StatusCode, said: &str) -> Error {
        let name = &self.name;
        match status.as_u16() {
            401 => Error::unavailable(format!(
                "GitHub refuses the token for {name}: it has expired or was revoked. The owner must replace it."
            )),
            403 => Error::unavailable(format!(
                "GitHub forbids that: {said}. The owner can give the token for {name} write access to Contents \
                 and Pull requests, and read access to Actions and Commit statuses."
            )),
            301 | 307 => Error::invalid(format!("{name} has been renamed or moved. The owner must list its new name.")),
            404 | 410 => Error::not_found(format!(
                "GitHub finds no such thing in {name}, or the token cannot see that repository."
            )),
            500.. => Error::unavailable(format!("GitHub answered {status}: {said}")),
            _ => Error::invalid(format!("GitHub answered {status}: {said}")),
        }
    }
}

async fn json_of(response: Response) -> Result<Value> {
    let body = read_body(response, MAX_REPLY).await;
    let body = body.map_err(|_| Error::unavailable("GitHub's reply broke off, or was too large."))?;
    serde_json::from_slice(&body)
        .map_err(|_| Error::unavailable("GitHub's reply is not JSON. The owner should check github.api_url."))
}

fn next_page(response: &Response) -> Option<String> {
    let links = response.headers().get("link")?.to_str().ok()?;
    let (url, _) =
        links.split('<').filter_map(|link| link.split_once('>')).find(|(_, rest)| rest.contains("rel=\"next\""))?;
    Some(url.into())
}

fn rate_limited(seconds: i64) -> Error {
    Error::retry_after(seconds, "GitHub's rate limit is reached.")
}

/// The error leaves out the URL, which may be a signed one.
fn not_reached(error: reqwest::Error) -> Error {
    Error::unavailable(format!("GitHub cannot be reached: {:#}", anyhow::Error::from(error.without_url())))
}

fn unknown_outcome(cause: Error) -> Error {
    Error::outcome_unknown(format!("It is unknown whether GitHub did that: look before you repeat it. {cause}"))
}
