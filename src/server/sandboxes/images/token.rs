//! Asks a registry's token service again, for the status that the client library does not report.

use std::time::Duration;

use lazy_regex::regex_captures;
use oci_client::Reference;
use oci_client::secrets::RegistryAuth;
use reqwest::header::WWW_AUTHENTICATE;
use url::Url;

use crate::server::http::client::http_client;

const MAX_TIME: Duration = Duration::from_secs(10);

/// Both requests go through `proxy`, which checks their addresses. `None` if either gets no answer.
pub async fn status(proxy: &str, is_plain: bool, image: &Reference, auth: &RegistryAuth) -> Option<u16> {
    let builder = http_client().proxy(reqwest::Proxy::all(proxy).ok()?).timeout(MAX_TIME);
    // Making a client blocks, as it reads the host's certificates.
    let client = tokio::task::spawn_blocking(|| builder.build()).await.ok()?.ok()?;
    let scheme = if is_plain { "http" } else { "https" };
    let challenged = client.get(format!("{scheme}://{}/v2/", image.resolve_registry())).send().await.ok()?;
    let challenge = challenged.headers().get(WWW_AUTHENTICATE)?.to_str().ok()?;

    let mut url = Url::parse(regex_captures!(r#"(?i)realm="([^"]*)""#, challenge)?.1).ok()?;
    let service = regex_captures!(r#"(?i)service="([^"]*)""#, challenge).map(|(_, name)| ("service", name));
    url.query_pairs_mut()
        .append_pair("scope", &format!("repository:{}:pull", image.repository()))
        .extend_pairs(service);
    let request = match auth {
        RegistryAuth::Basic(user, password) => client.get(url).basic_auth(user, Some(password)),
        _ => client.get(url),
    };
    Some(request.send().await.ok()?.status().as_u16())
}
