//! The OAuth 2.1 server. Its decisions take the time as an argument, and `endpoints` translates HTTP to them.

pub mod authority;
pub mod authorize;
pub mod bearer;
pub mod client;
pub mod document;
pub mod endpoints;
pub mod events;
pub mod grant;
pub mod password;
pub mod password_form;
pub mod redirect;
mod reply;
pub mod rights;
pub mod scope;

use url::Url;

use crate::base::crypto::random;
use crate::base::encoding::base64url;
use crate::base::text::clip;
use crate::server::config::values::PublicUrl;
use crate::server::http::forms::Params;

/// An error as RFC 6749 names it.
#[derive(Debug, PartialEq)]
pub struct Error {
    pub code: Code,
    pub description: String,
}

#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Code {
    InvalidRequest,
    InvalidClient,
    InvalidGrant,
    InvalidScope,
    InvalidTarget,
    InvalidToken,
    InvalidRedirectUri,
    InvalidClientMetadata,
    UnsupportedGrantType,
    UnsupportedResponseType,
    AccessDenied,
    TemporarilyUnavailable,
    ServerError,
}

impl Code {
    pub fn because(self, description: impl AsRef<str>) -> Error {
        // RFC 6749 §5.2 allows printable ASCII without `"` and `\`, which also makes it safe in a header.
        let allowed = |c: char| if matches!(c, ' '..='~') && !matches!(c, '"' | '\\') { c } else { '?' };
        Error { code: self, description: clip(description.as_ref(), 400).chars().map(allowed).collect() }
    }

    pub fn name(self) -> String {
        crate::base::json::unquoted(self)
    }
}

impl From<anyhow::Error> for Error {
    fn from(error: anyhow::Error) -> Self {
        tracing::error!("{error:#}");
        Code::ServerError.because("The server failed. Its log says why.")
    }
}

impl From<rusqlite::Error> for Error {
    fn from(error: rusqlite::Error) -> Self {
        anyhow::Error::from(error).into()
    }
}

/// 256 random bits. The prefix lets secret scanners, and people, tell what it is.
pub fn new_secret(kind: &str) -> String {
    format!("mcps_{kind}_{}", base64url(random::<32>()))
}

/// OAuth's rules for parameters.
impl Params {
    pub fn get(&self, name: &'static str) -> Result<Option<&str>, Error> {
        let mut values = self.all(name);
        let first = values.next();
        if values.any(|other| Some(other) != first) {
            Err(Code::InvalidRequest.because(format!("{name} is given twice.")))
        } else {
            Ok(first)
        }
    }

    pub fn require(&self, name: &'static str) -> Result<&str, Error> {
        self.get(name)?.ok_or_else(|| Code::InvalidRequest.because(format!("{name} is missing.")))
    }

    /// RFC 8707. This server is the only audience of its tokens, so each `resource` must name it.
    pub fn check_resource(&self, public: &PublicUrl) -> Result<(), Error> {
        let is_ours = |url: Url| {
            url.origin() == public.url.origin()
                && matches!(url.path(), "/" | "/mcp" | "/mcp/")
                && url.fragment().is_none()
        };
        if self.all("resource").all(|resource| Url::parse(resource).is_ok_and(is_ours)) {
            return Ok(());
        }
        Err(Code::InvalidTarget
            .because(format!("This server issues tokens for {} only. Give the client that URL.", public.resource())))
    }
}
