//! Checks an authorization request, and says where its answer may go.

use url::Url;

use super::client::Client;
use super::scope::Scopes;
use super::{Code, Error, redirect};
use crate::base::encoding::from_base64url;
use crate::server::config::values::PublicUrl;
use crate::server::http::forms::Params;

const MAX_STATE: usize = 4096;

/// A redirect URI that the client has registered. Nothing else is ever redirected to.
pub struct Callback {
    pub uri: String,
    pub url: Url,
    state: Option<String>,
}

#[derive(Clone)]
pub struct Request {
    pub challenge: String,
    pub scopes: Scopes,
}

impl Callback {
    pub fn of(client: &Client, params: &Params) -> Result<Self, Error> {
        let uri = match (params.get("redirect_uri")?, client.redirect_uris.as_slice()) {
            (None, [only]) => only,
            _ => params.require("redirect_uri")?,
        };
        let is_registered = client.redirect_uris.iter().any(|registered| redirect::matches(registered, uri));
        let (true, Some(url)) = (is_registered, redirect::parse(uri)) else {
            return Err(Code::InvalidRequest.because("This redirect_uri is not one that the client registered."));
        };
        let state = params.get("state")?.map(str::to_owned);
        if state.as_ref().is_some_and(|state| state.len() > MAX_STATE) {
            return Err(Code::InvalidRequest.because(format!("state is over {MAX_STATE} bytes.")));
        }
        Ok(Self { uri: uri.to_owned(), url, state })
    }

    /// The URL that carries a code or an error back, with `iss` on both (RFC 9207).
    pub fn with(&self, answer: Result<&str, &Error>, public: &PublicUrl) -> Url {
        let mut url = self.url.clone();
        let mut query = url.query_pairs_mut();
        match answer {
            Ok(code) => query.append_pair("code", code),
            Err(error) => {
                query.append_pair("error", &error.code.name()).append_pair("error_description", &error.description)
            }
        };
        query.extend_pairs(self.state.iter().map(|state| ("state", state))).append_pair("iss", &public.origin);
        drop(query);
        url
    }
}

impl Request {
    pub fn of(params: &Params, public: &PublicUrl) -> Result<Self, Error> {
        if params.require("response_type")? != "code" {
            return Err(Code::UnsupportedResponseType.because("response_type must be code."));
        }
        let challenge = params.require("code_challenge")?;
        if params.get("code_challenge_method")? != Some("S256") {
            return Err(Code::InvalidRequest.because("code_challenge_method must be S256."));
        }
        if from_base64url(challenge).is_none_or(|digest| digest.len() != 32) {
            return Err(
                Code::InvalidRequest.because("code_challenge must be a SHA-256 digest in base64url, without padding.")
            );
        }
        params.check_resource(public)?;
        // A client that names no scope asks for all, and the owner narrows that.
        let named = Scopes::parse(params.get("scope")?.unwrap_or_default());
        Ok(Self { challenge: challenge.to_owned(), scopes: if named.is_empty() { Scopes::all() } else { named } })
    }
}
