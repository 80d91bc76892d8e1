//! Connects through the public URL as a client would, with the oauth2 crate as an independent check of the server.

use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use oauth2::basic::BasicClient;
use oauth2::{
    AuthUrl, AuthorizationCode, ClientId, CsrfToken, HttpRequest, HttpResponse, PkceCodeChallenge, RedirectUrl, Scope,
    TokenResponse, TokenUrl,
};
use reqwest::{RequestBuilder, Response, StatusCode};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use url::Url;

use crate::base::address::is_public;
use crate::base::text::clip;
use crate::server::config::values::PublicUrl;
use crate::server::http::client::{http_client, read_body};

/// Never contacted: the code is taken from the redirect itself.
const CALLBACK: &str = "http://127.0.0.1/mcp-sandbox-doctor";
const MAX_BODY: usize = 1 << 20;

pub struct TestClient {
    public: PublicUrl,
    http: reqwest::Client,
    resource_metadata: String,
    server_metadata: Value,
    pub client_id: Option<String>,
    token: String,
}

impl TestClient {
    pub fn new(public: PublicUrl) -> anyhow::Result<Self> {
        // Bot filters key on claude.ai's agent name, so use it.
        let http = http_client().user_agent("Claude-User").timeout(Duration::from_secs(60)).build()?;
        Ok(Self {
            public,
            http,
            resource_metadata: String::new(),
            server_metadata: Value::Null,
            client_id: None,
            token: String::new(),
        })
    }

    pub async fn connect(&self) -> anyhow::Result<String> {
        let response = self.http.get(format!("{}/health", self.public.origin)).send().await.map_err(|error| {
            let cause = anyhow!(error).root_cause().to_string();
            let advice = match cause.to_lowercase() {
                tls if tls.contains("certificate") => {
                    "Clients need a certificate for this name from a public authority. \
                     Check the proxy's, or ACME's log."
                }
                dns if dns.contains("lookup") => {
                    "The name does not resolve. Correct public_url, or add its DNS record."
                }
                _ => {
                    "Check that the server and its proxy run, that public_url is right, \
                     and that the firewall lets the port through."
                }
            };
            anyhow!("{cause}. {advice}")
        })?;
        let address = response.remote_addr().map(|address| address.ip());
        let secure = self.public.url.scheme() == "https";
        let health = expect(response, StatusCode::OK).await?;
        ensure!(
            health.get("uptime_seconds").is_some(),
            "something else answers at {}. Correct public_url, or the proxy's route.",
            self.public.origin
        );
        let private = !self.public.is_local() && address.is_some_and(|address| !is_public(address));
        let caveat = if private {
            "; here the name leads to a private address, and claude.ai needs a public IPv4 record"
        } else {
            ""
        };
        let seen = if secure {
            "TLS is valid, and the server is healthy"
        } else {
            "the server is healthy; no TLS on loopback"
        };
        Ok(format!("{seen}{caveat}"))
    }

    pub async fn challenge(&mut self) -> anyhow::Result<String> {
        let response = self.rpc("tools/list", json!({})).send().await?;
        let challenge = response
            .headers()
            .get("www-authenticate")
            .and_then(|value| value.to_str().ok())
            .unwrap_or_default()
            .to_owned();
        expect(response, StatusCode::UNAUTHORIZED).await?;
        let url = challenge.split("resource_metadata=\"").nth(1).and_then(|rest| rest.split('"').next());
        let url = url.context(
            "the 401 has no WWW-Authenticate header that names the metadata. \
             A proxy drops or renames it: have it passed on.",
        )?;
        self.check_is_ours(url)?;
        self.resource_metadata = url.to_owned();
        Ok("/mcp answers 401 and names its metadata".into())
    }

    pub async fn discover(&mut self) -> anyhow::Result<String> {
        let blocked = "Have the proxy pass /.well-known/oauth-* on to the server";
        let resource =
            expect(self.http.get(&self.resource_metadata).send().await?, StatusCode::OK).await.context(blocked)?;
        let url = format!("{}/.well-known/oauth-authorization-server", self.public.origin);
        self.server_metadata = expect(self.http.get(url).send().await?, StatusCode::OK).await.context(blocked)?;
        ensure!(
            resource.get("resource") == Some(&self.public.resource().into()),
            "the resource document is not this server's. {blocked}."
        );
        let issuer = self.server_metadata.get("issuer");
        ensure!(
            issuer.is_some() && issuer == resource.pointer("/authorization_servers/0"),
            "the two documents name different issuers. {blocked}."
        );
        Ok("both are served, and they agree".into())
    }

    pub async fn register(&mut self) -> anyhow::Result<String> {
        let metadata = json!({
            "client_name": "mcp-sandbox doctor",
            "redirect_uris": [CALLBACK],
            "token_endpoint_auth_method": "none",
        });
        let response = self.http.post(self.endpoint("registration_endpoint")?).json(&metadata).send().await?;
        self.client_id =
            expect(response, StatusCode::CREATED).await?.get("client_id").and_then(Value::as_str).map(Into::into);
        Ok("a client can register".into())
    }

    pub async fn sign_in(&mut self, password: &str) -> anyhow::Result<String> {
        let client = BasicClient::new(ClientId::new(self.client_id.clone().context("registration gave no client_id")?))
            .set_auth_uri(AuthUrl::new(self.endpoint("authorization_endpoint")?)?)
            .set_token_uri(TokenUrl::new(self.endpoint("token_endpoint")?)?)
            .set_redirect_uri(RedirectUrl::new(CALLBACK.into())?);
        let (challenge, verifier) = PkceCodeChallenge::new_random_sha256();
        let authorization = client
            .authorize_url(CsrfToken::new_random)
            .add_scopes(["host", "git"].map(|name| Scope::new(name.into())))
            .set_pkce_challenge(challenge);
        let (page, state) = authorization.add_extra_param("resource", self.public.resource()).url();
        expect(self.http.get(page.clone()).send().await?, StatusCode::OK)
            .await
            .context("the consent page does not open")?;

        let form =
            format!("{}&grant=host&grant=git&decision=allow&password={password}", page.query().unwrap_or_default());
        let consent = self.http.post(self.endpoint("authorization_endpoint")?).header("origin", &self.public.origin);
        let response = consent.header("content-type", "application/x-www-form-urlencoded").body(form).send().await?;
        let back = response.headers().get("location").and_then(|value| Url::parse(value.to_str().ok()?).ok());
        ensure!(
            response.status() != StatusCode::UNAUTHORIZED,
            "the server at this URL has another state directory. Pass its --config or --state-dir, \
             or correct public_url."
        );
        expect(response, StatusCode::SEE_OTHER).await.context("the consent form fails")?;
        let returned =
            |name: &str| back.as_ref()?.query_pairs().find(|(key, _)| key == name).map(|(_, value)| value.into_owned());
        let is_intact = returned("state").as_ref() == Some(state.secret())
            && back.as_ref().is_some_and(|back| back.as_str().starts_with(CALLBACK));
        let (true, Some(code)) = (is_intact, returned("code")) else {
            bail!("the redirect to the client was changed on the way. Stop the proxy from rewriting Location.");
        };

        let http = self.http.clone();
        let send = move |request| send(http.clone(), request);
        let tokens =
            client.exchange_code(AuthorizationCode::new(code)).set_pkce_verifier(verifier).request_async(&send).await?;
        let refresh = tokens.refresh_token().context("no refresh token was issued")?;
        self.token = client.exchange_refresh_token(refresh).request_async(&send).await?.access_token().secret().clone();
        Ok("consent, code exchange and refresh work".into())
    }

    /// Returns the structure of the tool's reply.
    pub async fn call<T: DeserializeOwned>(&self, tool: &str, arguments: Value) -> anyhow::Result<T> {
        let response = self
            .rpc("tools/call", json!({ "name": tool, "arguments": arguments }))
            .bearer_auth(&self.token)
            .send()
            .await?;
        ensure!(
            response.status() != StatusCode::UNAUTHORIZED,
            "a fresh token is refused. A proxy drops the Authorization header: have it passed on."
        );
        let reply = expect(response, StatusCode::OK).await?;
        match reply.get("result") {
            Some(result) if result.get("isError") != Some(&true.into()) => {
                T::deserialize(result.get("structuredContent").unwrap_or(&Value::Null))
                    .with_context(|| format!("the reply of {tool} is not understood"))
            }
            _ => bail!("{tool} failed: {}", reply.pointer("/result/content/0/text").unwrap_or(&reply)),
        }
    }

    /// Proxies refuse over 1 MB by default, which shows only when the agent first writes a large file.
    pub async fn send_large_request(&self) -> anyhow::Result<()> {
        let request = self.rpc("ping", json!({ "_meta": { "padding": " ".repeat(2 << 20) } }));
        let response = request.bearer_auth(&self.token).send().await;
        let response =
            response.context("a request of 2 MiB broke off. Turn off the proxy's limit on request bodies")?;
        expect(response, StatusCode::OK).await.map(drop)
    }

    fn rpc(&self, method: &str, params: Value) -> RequestBuilder {
        let request = self.http.post(self.public.resource()).header("accept", "application/json, text/event-stream");
        request
            .header("mcp-protocol-version", "2025-11-25")
            .json(&json!({ "jsonrpc": "2.0", "id": 1, "method": method, "params": params }))
    }

    fn endpoint(&self, name: &str) -> anyhow::Result<String> {
        let url = self
            .server_metadata
            .get(name)
            .and_then(Value::as_str)
            .with_context(|| format!("the metadata has no {name}"))?;
        self.check_is_ours(url).map(|()| url.to_owned())
    }

    /// The one-time password and the token go nowhere but to the public URL.
    fn check_is_ours(&self, url: &str) -> anyhow::Result<()> {
        let theirs = Url::parse(url)?.origin().ascii_serialization();
        let ours = &self.public.origin;
        ensure!(
            theirs == *ours,
            "the server at {ours} calls itself {theirs}. Set its public_url to the URL that clients use, \
             and restart it."
        );
        Ok(())
    }
}

async fn send(http: reqwest::Client, request: HttpRequest) -> std::io::Result<HttpResponse> {
    let exchange = async {
        let response = http.execute(request.try_into()?).await?;
        let mut reply = HttpResponse::default();
        (*reply.status_mut(), *reply.headers_mut()) = (response.status(), response.headers().clone());
        *reply.body_mut() = read_body(response, MAX_BODY).await?;
        anyhow::Ok(reply)
    };
    exchange.await.map_err(std::io::Error::other)
}

/// The reply's JSON, or why a reply with another status might have come.
async fn expect(response: Response, wanted: StatusCode) -> anyhow::Result<Value> {
    let status = response.status();
    let path = response.url().path().to_owned();
    let json: Value = serde_json::from_slice(&read_body(response, MAX_BODY).await?).unwrap_or_default();
    let own_words = json.pointer("/error/message").or(json.get("error_description")).and_then(Value::as_str);
    let advice = match (status.as_u16(), own_words) {
        _ if status == wanted => return Ok(json),
        (_, Some(words)) => &clip(words, 400),
        (503, _) if json.get("runner").is_some() => {
            "The server runs, but its runner or its database does not, or its runner keeps dying. See its log."
        }
        (401 | 403, _) => {
            "That is not this server's answer: a proxy or firewall blocks the request. Allow the agent \
             Claude-User (on Cloudflare, turn off the AI-bot rule), and put no other sign-in in front."
        }
        (300..=399, _) => "Clients follow no redirect here. Set public_url to where it leads, or remove the redirect.",
        (404, _) => "Another site answers there. Correct public_url, or have the proxy pass every path on.",
        (413, _) => "Turn off the proxy's limit on request bodies. For nginx: client_max_body_size 0.",
        (502..=504, _) => "The proxy cannot reach the server. Check that it runs, and the proxy's upstream address.",
        _ => "Check the proxy's log and the server's.",
    };
    bail!("{path} answered {status}. {advice}")
}
