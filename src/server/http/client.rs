//! Outgoing HTTP requests.

use std::sync::OnceLock;
use std::time::Duration;

use crate::base::crypto::use_ring_for_tls;
use crate::protocol::error::{Error, Result};

const CONNECT_TIME: Duration = Duration::from_secs(20);

/// A client that follows no redirect and uses no proxy.
pub fn http_client() -> reqwest::ClientBuilder {
    use_ring_for_tls();
    let agent = concat!("mcp-sandbox/", env!("CARGO_PKG_VERSION"));
    reqwest::Client::builder().redirect(reqwest::redirect::Policy::none()).no_proxy().user_agent(agent)
}

pub async fn read_body(mut response: reqwest::Response, max: usize) -> anyhow::Result<Vec<u8>> {
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await? {
        anyhow::ensure!(body.len() + chunk.len() <= max, "the reply is over {max} bytes");
        body.extend(chunk);
    }
    Ok(body)
}

/// The client for the hosts that the owner has listed. It is made on first use: loading the CA bundle would slow every
/// start.
pub fn shared_client() -> Result<&'static reqwest::Client> {
    static CLIENT: OnceLock<reqwest::Result<reqwest::Client>> = OnceLock::new();
    let client = CLIENT.get_or_init(|| http_client().connect_timeout(CONNECT_TIME).build());
    client.as_ref().map_err(|cause| Error::unavailable(format!("The server cannot make HTTPS requests: {cause}")))
}
