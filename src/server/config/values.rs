//! Configuration values that are checked as they are read, so that an error can name their line.

use std::net::SocketAddr;
use std::str::FromStr;

use serde::Deserialize;
use url::{Host, Url};

use crate::base::text::is_name;

/// Lets a type that parses from a flag be read from TOML as well.
macro_rules! from_string {
    ($($name:ty),*) => {$(
        impl TryFrom<String> for $name {
            type Error = String;
            fn try_from(text: String) -> Result<Self, String> {
                text.trim().parse()
            }
        }
    )*};
}
from_string!(PublicUrl, Origin, Listen, Address, GatewayName, Domain, ApiUrl, RepositoryName);

/// The server's origin as clients see it, and the OAuth issuer. It has no trailing slash.
#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct PublicUrl {
    pub origin: String,
    pub url: Url,
}

impl PublicUrl {
    pub fn local(address: SocketAddr) -> Result<Self, String> {
        let host =
            if address.ip().is_unspecified() { SocketAddr::from(([127, 0, 0, 1], address.port())) } else { address };
        format!("http://{host}")
            .parse()
            .map_err(|_| format!("listening on {address} needs a public_url, such as https://sandbox.example.com"))
    }

    pub fn host(&self) -> &str {
        self.url.host_str().unwrap_or_default()
    }

    pub fn is_local(&self) -> bool {
        is_loopback(&self.url)
    }

    pub fn resource(&self) -> String {
        format!("{}/mcp", self.origin)
    }

    pub fn warning(&self) -> Option<String> {
        if self.is_local() {
            return None;
        }
        let port = self.url.port()?;
        Some(format!("public_url has port {port}, but claude.ai connects to port 443 only. Serve it on 443."))
    }
}

impl FromStr for PublicUrl {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let example = "Write it like https://sandbox.example.com";
        let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let url = url.ok_or_else(|| format!("`{text}` is not an http or https URL. {example}"))?;
        let origin = url.origin().ascii_serialization();
        if !matches!(url.as_str().strip_prefix(&origin), Some("/" | "/mcp" | "/mcp/")) {
            return Err(format!("the server needs a host name of its own, with no path, query or user. {example}"));
        }
        // A URL's host may hold a quotation mark, which would end the quoted text of a header.
        if url.domain().is_some_and(|name| name.contains(|c: char| !c.is_ascii_alphanumeric() && !"-_.".contains(c))) {
            return Err(format!("`{}` is not a host name. {example}", url.host_str().unwrap_or_default()));
        }
        if url.scheme() == "http" && !is_loopback(&url) {
            return Err(format!("OAuth needs https anywhere but on loopback. Put a TLS proxy in front. {example}"));
        }
        Ok(Self { origin, url })
    }
}

pub fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(Host::Domain(name)) => name == "localhost",
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        None => false,
    }
}

/// An origin as browsers send it.
#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct Origin(pub String);

impl FromStr for Origin {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let url =
            Url::parse(text).ok().filter(|url| url.has_host() && matches!(url.path(), "" | "/") && !text.contains('*'));
        let url = url.ok_or_else(|| format!("`{text}` is not an origin. Write it like https://app.example.com"))?;
        Ok(Self(url.as_str().trim_end_matches('/').to_owned()))
    }
}

#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
pub struct Listen(pub SocketAddr);

impl Default for Listen {
    fn default() -> Self {
        Self(SocketAddr::from(([127, 0, 0, 1], 8750)))
    }
}

impl FromStr for Listen {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let address = text.replace("localhost:", "127.0.0.1:").parse();
        address.map(Self).map_err(|_| format!("`{text}` is not an IP address and port. Write it like 127.0.0.1:8750"))
    }
}

/// An SSH server: a host, and a port if it is not 22.
#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct Address {
    pub host: String,
    pub port: u16,
}

impl FromStr for Address {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let url =
            Url::parse(&format!("ssh://{text}")).ok().filter(|url| url.username().is_empty() && url.path().is_empty());
        let address = url.and_then(|url| {
            Some(Self { host: url.host_str()?.trim_matches(['[', ']']).to_owned(), port: url.port().unwrap_or(22) })
        });
        address.ok_or_else(|| {
            format!("`{text}` is not a host and port. Write it like prod.example.com:22; the account goes in `user`")
        })
    }
}

impl std::fmt::Display for Address {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        if self.host.contains(':') {
            write!(f, "[{}]:{}", self.host, self.port)
        } else {
            write!(f, "{}:{}", self.host, self.port)
        }
    }
}

/// Starts the names of tools, and one bad tool name makes claude.ai hide them all.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
pub struct GatewayName(pub String);

impl FromStr for GatewayName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if !is_name(text, 24) {
            return Err(format!("`{text}` cannot start a tool's name. Use up to 24 letters, digits, - and _"));
        }
        if ["read", "control", "sandbox"].contains(&text) || text.split('_').skip(1).any(|word| word == "action") {
            return Err(format!(
                "a gateway named `{text}` would clash with other tools' names. Choose another, such as prod"
            ));
        }
        Ok(Self(text.to_owned()))
    }
}

#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct Domain(pub String);

impl FromStr for Domain {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_domain = text.split('.').all(|label| is_name(label, 63));
        if is_domain {
            Ok(Self(text.to_lowercase()))
        } else {
            Err(format!("`{text}` is not a domain. Write it like preview.example.net, with no * or scheme"))
        }
    }
}

/// Without a trailing slash.
#[derive(Deserialize)]
#[serde(try_from = "String")]
pub struct ApiUrl(pub String);

impl Default for ApiUrl {
    fn default() -> Self {
        Self("https://api.github.com".into())
    }
}

impl FromStr for ApiUrl {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let url =
            Url::parse(text).ok().filter(|url| url.scheme() == "https" || (url.scheme() == "http" && is_loopback(url)));
        url.map(|url| Self(url.as_str().trim_end_matches('/').into()))
            .ok_or_else(|| "tokens are sent there, so it must be an https URL".into())
    }
}

#[derive(PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
pub struct RepositoryName(pub String);

impl FromStr for RepositoryName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_repository =
            |name: &str| is_name(&format!("x{}", name.replace('.', "")), 101) && !name.trim_matches('.').is_empty();
        let fits = text.split_once('/').is_some_and(|(owner, name)| is_name(owner, 39) && is_repository(name));
        if fits {
            Ok(Self(text.into()))
        } else {
            Err(format!("`{text}` is not a repository. Write it like \"owner/repo\", in quotes"))
        }
    }
}
