//! What the runner makes of sandboxes.

#![allow(clippy::unwrap_used, clippy::indexing_slicing, clippy::panic, reason = "a panic is a finding")]

use crate::base::proxy_request;
use crate::fuzz::Target;

pub const TARGETS: &[Target] = &[PROXY];

const PROXY: Target = Target {
    name: "proxy",
    seeds: &[
        b"CONNECT example.com:443 HTTP/1.1\r\nHost: example.com\r\n\r\nearly bytes",
        b"GET http://[::1]:81/a/path?query HTTP/1.1\r\nProxy-Authorization: secret\r\nConnection: keep-alive\r\n\r\nbody",
    ],
    check: proxy_request,
};

/// The name that is checked is a plain one, and a server gets one request, with nothing meant for the proxy.
fn proxy_request(input: &[u8]) -> bool {
    let Some(target) = proxy_request::Target::parse(input) else { return false };
    assert!(
        target
            .host
            .bytes()
            .all(|byte| byte.is_ascii_graphic() && !byte.is_ascii_uppercase() && !b"/@#?".contains(&byte))
    );
    if !target.tunnel {
        let mut headers = [httparse::EMPTY_HEADER; 101];
        let mut request = httparse::Request::new(&mut headers);
        assert!(request.parse(&target.first_bytes).unwrap().is_complete() && request.path.unwrap().starts_with('/'));
        let named =
            |start| request.headers.iter().filter(|header| header.name.to_lowercase().starts_with(start)).count();
        assert_eq!((named("proxy-"), request.headers.last().unwrap().value), (0, &b"close"[..]));
    }
    true
}
