//! Configuration values that are checked as they are read, so that an error can name their line.

use std::net::SocketAddr;
use std::str::FromStr;

use serde::Deserialize;
use url::{Host, Url};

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
from_string!(PublicUrl, Origin, Listen);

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
