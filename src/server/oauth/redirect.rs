//! Which redirect URIs a client may register, and which of them a request names.

use url::Url;

use crate::server::config::values::is_loopback;

const MAX_LENGTH: usize = 512;
/// Cursor registers this beside two others, and fails if it is refused.
const CURSOR: &str = "cursor://anysphere.cursor-mcp/oauth/callback";
const VENDORS: [&str; 6] =
    ["claude.ai", "claude.com", "chatgpt.com", "vscode.dev", "insiders.vscode.dev", "www.cursor.com"];

/// HTTPS, or HTTP on loopback, with no fragment (RFC 6749 §3.1.2) and no user name to hide the host behind.
pub fn parse(uri: &str) -> Option<Url> {
    if uri.len() > MAX_LENGTH || !uri.bytes().all(|byte| byte.is_ascii_graphic()) {
        return None;
    }
    let url = Url::parse(uri).ok()?;
    let secure = url.scheme() == "https" || (url.scheme() == "http" && is_loopback(&url)) || uri == CURSOR;
    (secure && url.fragment().is_none() && url.username().is_empty() && url.password().is_none()).then_some(url)
}

/// Exact, but for the port on loopback (RFC 8252 §7.3).
pub fn matches(registered: &str, requested: &str) -> bool {
    let without_port = |uri| {
        let mut url = parse(uri).filter(|url| url.scheme() == "http")?;
        url.set_port(None).ok().map(|()| url)
    };
    registered == requested
        || without_port(registered).is_some_and(|registered| Some(registered) == without_port(requested))
}

/// Whether an error may go there with no click by the owner. Anyone can register a URI, so doing
/// that everywhere would make this server an open redirector (RFC 9700 §4.11.2).
pub fn is_well_known(url: &Url) -> bool {
    is_loopback(url) || url.scheme() == "cursor" || url.host_str().is_some_and(|host| VENDORS.contains(&host))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_loopback_port_may_vary() {
        for (registered, requested, expected) in [
            ("http://localhost/callback", "http://localhost:50002/callback", true),
            ("http://[::1]:1/", "http://[::1]:2/", true),
            ("http://localhost/callback", "http://127.0.0.1/callback", false),
            ("http://localhost/callback", "http://localhost:1/callback/x", false),
            ("http://localhost/callback", "http://localhost:1/callback?x", false),
            ("http://localhost/callback", "http://localhost:1@evil.example/callback", false),
            ("https://a.example/cb", "https://a.example:444/cb", false),
            ("https://a.example/cb", "https://a.example/x/../cb", false),
        ] {
            assert_eq!(matches(registered, requested), expected, "{requested}");
        }
    }

    #[test]
    fn unsafe_uris_cannot_be_registered() {
        for uri in [
            "http://a.example/",
            "javascript:alert(1)",
            "https://a.example/#x",
            "https://claude.ai@a.example/",
            "https://a.example/\n",
            "app://x",
        ] {
            assert_eq!(parse(uri), None, "{uri}");
        }
    }
}
