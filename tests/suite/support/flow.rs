//! An OAuth client whose every parameter a test can change.

use std::collections::BTreeMap;

use url::Url;

use super::server::{Answer, send};
use super::*;

pub const CALLBACK: &str = "https://claude.ai/api/mcp/auth_callback";
pub const VERIFIER: &str = "a-verifier-that-is-long-enough-to-be-valid-0123456789";
const SCOPES: [&str; 6] = ["host", "sandbox", "git", "github", "prod:read", "prod:write"];

pub struct Flow<'a> {
    server: &'a Server,
    /// The authorization request. An empty value is left out.
    pub params: BTreeMap<&'static str, String>,
}

pub fn register(server: &Server, metadata: Value) -> Answer {
    send(server.post("/register").json(&metadata))
}

/// The query of a redirect.
#[track_caller]
pub fn returned(answer: &Answer) -> BTreeMap<String, String> {
    assert_eq!(answer.status, 303, "{}", answer.text);
    Url::parse(answer.header("location")).unwrap().query_pairs().into_owned().collect()
}

impl<'a> Flow<'a> {
    pub fn new(server: &'a Server) -> Self {
        Self::registered(server, CALLBACK)
    }

    pub fn registered(server: &'a Server, uri: &str) -> Self {
        let client = register(
            server,
            json!({ "client_name": "Test", "redirect_uris": [uri], "token_endpoint_auth_method": "none" }),
        );
        Self::of(server, client.json["client_id"].str(), uri)
    }

    pub fn of(server: &'a Server, client: &str, uri: &str) -> Self {
        let challenge = base64url(sha256(VERIFIER));
        let params = [
            ("response_type", "code"),
            ("client_id", client),
            ("redirect_uri", uri),
            ("state", "st&te"),
            ("code_challenge", &challenge),
            ("code_challenge_method", "S256"),
        ];
        Self { server, params: params.into_iter().map(|(name, value)| (name, value.to_owned())).collect() }
    }

    pub fn with(mut self, name: &'static str, value: &str) -> Self {
        self.params.insert(name, value.into());
        self
    }

    pub fn id(&self) -> &str {
        &self.params["client_id"]
    }

    pub fn page(&self) -> Answer {
        let query = url::form_urlencoded::Serializer::new(String::new()).extend_pairs(&self.params).finish();
        send(self.server.get(&format!("/authorize?{query}")))
    }

    pub fn submit(&self, password: &str, scopes: &[&str], decision: &str) -> Answer {
        let own = self.params.iter().map(|(name, value)| (*name, value.as_str()));
        let form: Vec<_> = own
            .chain(scopes.iter().map(|scope| ("grant", *scope)))
            .chain([("password", password), ("decision", decision)])
            .collect();
        send(self.server.post("/authorize").form(&form))
    }

    pub fn allow(&self) -> Answer {
        self.submit(PASSWORD, &SCOPES, "allow")
    }

    #[track_caller]
    pub fn code(&self) -> String {
        returned(&self.allow())["code"].clone()
    }

    /// `changes` replace the usual parameters.
    pub fn exchange(&self, code: &str, changes: &[(&str, &str)]) -> Answer {
        self.token(
            &[
                &[
                    ("grant_type", "authorization_code"),
                    ("code", code),
                    ("code_verifier", VERIFIER),
                    ("redirect_uri", &self.params["redirect_uri"]),
                ],
                changes,
            ]
            .concat(),
        )
    }

    #[track_caller]
    pub fn tokens(&self) -> Value {
        let answer = self.exchange(&self.code(), &[]);
        assert_eq!(answer.status, 200, "{}", answer.text);
        answer.json
    }

    pub fn refresh(&self, tokens: &Value, changes: &[(&str, &str)]) -> Answer {
        self.token(
            &[&[("grant_type", "refresh_token"), ("refresh_token", tokens["refresh_token"].str())], changes].concat(),
        )
    }

    pub fn token(&self, form: &[(&str, &str)]) -> Answer {
        let form: BTreeMap<_, _> = [("client_id", self.id())].into_iter().chain(form.iter().copied()).collect();
        send(self.server.post("/token").form(&form))
    }
}

/// What `/mcp` answers to these tokens.
pub fn try_access(server: &Server, tokens: &Value) -> Answer {
    send(server.request("tools/list", json!({})).bearer_auth(tokens["access_token"].str()))
}
