//! Client ID Metadata Documents: a client whose id is the URL of its own description.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use serde_json::Value;
use tokio::sync::Semaphore;
use url::Url;

use super::client::{Client, DOCUMENT};
use super::{Code, Error};
use crate::base::address::{is_public, resolve};
use crate::base::text::one_line;
use crate::base::time::Time;
use crate::server::config::OAuth;
use crate::server::http::client::{http_client, read_body};
use crate::server::store::Store;

const MAX_BYTES: usize = 16 << 10;
/// claude.ai allows an OAuth request 10 s in all.
const MAX_TIME: Duration = Duration::from_secs(5);
const MIN_CACHE: Time = 300;
const MAX_CACHE: Time = 86_400;

static FETCHES: Semaphore = Semaphore::const_new(8);
static LOOKUPS: LazyLock<Arc<Semaphore>> = LazyLock::new(|| Semaphore::new(4).into());

/// The document's URL, if the client's id is an https URL with a path, in normalized form.
pub fn url_of(id: &str) -> Option<Url> {
    super::redirect::parse(id).filter(|url| url.scheme() == "https" && url.path() != "/" && url.as_str() == id)
}

/// Finds the client with this id. For a document, it tries a fresh copy, a fetch, a stale copy, and a built-in one.
/// `may_fetch` refuses with the seconds to wait.
pub async fn identify(
    store: &Store,
    settings: &OAuth,
    id: &str,
    may_fetch: impl FnOnce() -> Result<(), i64>,
    now: Time,
) -> Result<Client, Error> {
    let known = store.read(|db| Client::find(db, id))?;
    let Some(url) = url_of(id) else {
        return known.ok_or_else(|| {
            Code::InvalidClient.because("This server does not know the client, perhaps because its state was reset.")
        });
    };
    if let Some(fresh) = known.clone().filter(|client| client.fresh_until > Some(now)) {
        return Ok(fresh);
    }
    if let Err(seconds) = may_fetch() {
        return known.ok_or_else(|| {
            Code::TemporarilyUnavailable.because(format!("Too many new clients. Try again in {seconds} s."))
        });
    }
    let authorized = known.as_ref().and_then(|client| client.authorized);
    let client = match fetch(&url, &settings.document_hosts, now).await {
        Ok(client) => client,
        Err(cause) => {
            let reason = format!("The client's document could not be used: {}.", one_line(&format!("{cause:#}"), 300));
            let fallback = known.or_else(|| built_in(&url)).ok_or_else(|| Code::InvalidClient.because(reason))?;
            Client { fresh_until: Some(now + MIN_CACHE), ..fallback }
        }
    };
    let client = Client { authorized, ..client };
    Ok(store.write(move |db| client.save(db, now).map(|()| client.clone())).await?)
}

/// A stranger chooses the URL, so the fetch is bounded, follows no redirect, and goes only to the
/// public addresses that were checked, or to the one that the owner pinned.
async fn fetch(url: &Url, pinned: &BTreeMap<String, SocketAddr>, now: Time) -> anyhow::Result<Client> {
    let _permit = FETCHES.try_acquire().context("too many documents are being fetched; try again")?;
    let fetch = async {
        let host = url.host_str().unwrap_or_default();
        let addresses = match pinned.get(host) {
            Some(&address) => vec![address],
            None => public_addresses(host, url.port().unwrap_or(443)).await?,
        };
        let client = http_client().resolve_to_addrs(host, &addresses).build()?;
        let response = client.get(url.clone()).header("accept", "application/json").send().await?;
        ensure!(response.status() == 200, "it answered {}", response.status());
        let cache = response.headers().get("cache-control").and_then(|value| value.to_str().ok()).unwrap_or_default();
        let max_age = cache.split(',').find_map(|part| part.trim().strip_prefix("max-age=")?.parse::<Time>().ok());
        let fresh_until = Some(now + max_age.unwrap_or(MIN_CACHE).clamp(MIN_CACHE, MAX_CACHE));
        Ok(Client { fresh_until, ..parse(url.as_str(), &read_body(response, MAX_BYTES).await?)? })
    };
    tokio::time::timeout(MAX_TIME, fetch).await.map_err(|_| anyhow!("it did not answer in 5 s"))?
}

async fn public_addresses(host: &str, port: u16) -> anyhow::Result<Vec<SocketAddr>> {
    // One answer for both cases, so that a stranger cannot learn which internal names exist.
    let addresses = resolve(host, port, &LOOKUPS).await.unwrap_or_default();
    ensure!(
        !addresses.is_empty() && addresses.iter().all(|address| is_public(address.ip())),
        "{host} has no public address"
    );
    Ok(addresses)
}

fn parse(id: &str, body: &[u8]) -> anyhow::Result<Client> {
    let document: Value = crate::base::json::parse(body).ok().context("it is not JSON")?;
    let text = |name| document.get(name).and_then(Value::as_str);
    ensure!(text("client_id") == Some(id), "its client_id is not its own URL");
    ensure!(text("client_name").is_some(), "it has no client_name");
    // ChatGPT prefers private_key_jwt, and lists `none` as well.
    let also = document.get("token_endpoint_auth_methods_supported").and_then(Value::as_array);
    let public = text("token_endpoint_auth_method").is_none_or(|method| method == "none")
        || also.is_some_and(|also| also.contains(&"none".into()));
    ensure!(public, "it does not allow the token_endpoint_auth_method none");
    let client = Client::from_metadata(DOCUMENT, &document).map_err(|error| anyhow!(error.description))?;
    Ok(Client { id: id.to_owned(), ..client })
}

/// The large vendors' identities, for when their site refuses this host, as claude.ai does for some clouds.
pub fn built_in(url: &Url) -> Option<Client> {
    let path: Vec<&str> = url.path_segments()?.collect();
    let uris = |uris: &[&str]| uris.iter().map(ToString::to_string).collect::<Vec<_>>();
    let loopback = |path: &str| ["localhost", "127.0.0.1"].map(|host| format!("http://{host}{path}")).to_vec();
    let chatgpt = "https://chatgpt.com/connector_platform_oauth_redirect";
    let (name, redirect_uris) = match (url.origin().ascii_serialization().as_str(), path.as_slice()) {
        ("https://claude.ai", ["oauth", "mcp-oauth-client-metadata"]) => {
            ("Claude", uris(&["https://claude.ai/api/mcp/auth_callback", "https://claude.com/api/mcp/auth_callback"]))
        }
        ("https://claude.ai", ["oauth", "claude-code-client-metadata"]) => ("Claude Code", loopback("/callback")),
        ("https://chatgpt.com", ["oauth", "codex", "client.json"]) => ("Codex", loopback("/callback")),
        ("https://chatgpt.com", ["oauth", "codex", id, "client.json"]) => {
            ("Codex", [loopback("/callback"), loopback(&format!("/callback/{id}"))].concat())
        }
        ("https://chatgpt.com", ["oauth", "client.json"]) => ("ChatGPT", uris(&[chatgpt])),
        ("https://chatgpt.com", ["oauth", id, "client.json"]) => {
            ("ChatGPT", uris(&[chatgpt, &format!("https://chatgpt.com/connector/oauth/{id}")]))
        }
        ("https://vscode.dev", ["oauth", "client-metadata.json"]) => (
            "Visual Studio Code",
            uris(&["https://vscode.dev/redirect", "https://insiders.vscode.dev/redirect", "http://127.0.0.1/"]),
        ),
        _ => return None,
    };
    Some(Client { id: url.to_string(), ..Client::new(DOCUMENT, name, redirect_uris) })
}
