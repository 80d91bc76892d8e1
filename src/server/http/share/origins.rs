//! Translates between a preview's two origins: the visitor's, and `http://localhost:PORT`, which is all that the
//! application sees.
//!
//! Vite, Next and Django answer only to localhost, and compare a form's `Origin` with the host that they take
//! themselves to be. So nothing in a request may name another. FastAPI then writes localhost into its links, so
//! replies are translated back.

use std::sync::LazyLock;

use axum::body::Body;
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use axum::response::Response;
use futures_util::{StreamExt, stream};
use regex::bytes::{Captures, Regex};

use crate::server::http::headers::header_text;

/// With these, a proxy in front tells of the visitor's origin.
const FORWARDED: [&str; 7] = [
    "forwarded",
    "x-forwarded-host",
    "x-forwarded-port",
    "x-forwarded-proto",
    "x-forwarded-scheme",
    "x-forwarded-server",
    "x-forwarded-ssl",
];
/// What is fetched for these is never translated, and so may be compressed.
const ASSETS: [&str; 4] = ["script", "style", "image", "font"];
/// No match of [`LOCAL_URL`] is longer.
const MAX_ORIGIN: usize = 23;

static LOCAL_URL: LazyLock<Option<Regex>> =
    LazyLock::new(|| Regex::new(r"(http|ws)://(?:localhost|127\.0\.0\.1|0\.0\.0\.0|\[::1\]):([0-9]{1,6})").ok());

#[derive(Clone)]
pub struct Origins {
    pub is_https: bool,
    /// The visitor's, with any port.
    pub host: String,
    /// The application's.
    pub port: u16,
}

/// Translates a body that comes in pieces, and holds back only what may be the start of a URL.
pub struct Translator {
    origins: Origins,
    /// The last two bytes that were passed on.
    before: [u8; 2],
    held: Vec<u8>,
}

impl Origins {
    /// Another site's `Origin` stays as it is, so the application can still refuse it.
    pub fn translate_request(&self, headers: &mut HeaderMap) {
        let outside = format!("http{}://{}", self.secure_mark(), self.host);
        let inside = format!("localhost:{}", self.port);
        for name in [header::ORIGIN, header::REFERER] {
            let rest = header_text(headers, name.clone()).and_then(|url| url.strip_prefix(&outside));
            let rest = rest.filter(|rest| rest.is_empty() || rest.starts_with('/'));
            if let Some(Ok(url)) = rest.map(|rest| HeaderValue::try_from(format!("http://{inside}{rest}"))) {
                headers.insert(name, url);
            }
        }
        if let Ok(host) = inside.try_into() {
            headers.insert(header::HOST, host);
        }
        for name in FORWARDED {
            headers.remove(name);
        }
        if !headers.get("sec-fetch-dest").is_some_and(|purpose| ASSETS.iter().any(|asset| purpose == asset)) {
            headers.remove(header::ACCEPT_ENCODING);
        }
    }

    pub fn translate_response(self, response: Response) -> Response {
        let (mut parts, body) = response.into_parts();
        for (name, value) in &mut parts.headers {
            let translated = match *name {
                header::SET_COOKIE => without_domain(value.as_bytes()),
                _ => self.replace(value.as_bytes(), |_| true),
            };
            if let Ok(translated) = translated.try_into() {
                *value = translated;
            }
        }
        if !is_page_or_json(&parts.headers) || parts.status == StatusCode::PARTIAL_CONTENT {
            return Response::from_parts(parts, body);
        }
        parts.headers.remove(header::CONTENT_LENGTH);
        let state = Some((body.into_data_stream(), Translator::new(self)));
        let pieces = stream::unfold(state, async |state| {
            let (mut pieces, mut translator) = state?;
            Some(match pieces.next().await {
                Some(piece) => (piece.map(|piece| translator.push(&piece)), Some((pieces, translator))),
                None => (Ok(translator.finish()), None),
            })
        });
        Response::from_parts(parts, Body::from_stream(pieces))
    }

    /// Replaces the application's origin wherever `is_wanted` holds for its position.
    fn replace(&self, text: &[u8], is_wanted: impl Fn(usize) -> bool) -> Vec<u8> {
        let Some(local_url) = LOCAL_URL.as_ref() else { return text.into() };
        let replacement = |found: &Captures| {
            let (url, [scheme, port]) = found.extract();
            if port == self.port.to_string().as_bytes() && is_wanted(found.get_match().start()) {
                [scheme, self.secure_mark().as_bytes(), b"://", self.host.as_bytes()].concat()
            } else {
                url.into()
            }
        };
        local_url.replace_all(text, replacement).into_owned()
    }

    fn secure_mark(&self) -> &'static str {
        if self.is_https { "s" } else { "" }
    }
}

impl Translator {
    pub fn new(origins: Origins) -> Self {
        Self { origins, before: [0; 2], held: Vec::new() }
    }

    pub fn push(&mut self, piece: &[u8]) -> Vec<u8> {
        self.held.extend(piece);
        let last_run = self.held.iter().rev().take_while(|&&byte| is_in_origin(byte)).take(MAX_ORIGIN + 1).count();
        // A link starts such a run, so in a longer one its origin is complete.
        let rest = self.held.split_off(self.held.len() - if last_run > MAX_ORIGIN { 0 } else { last_run });
        let ready = std::mem::replace(&mut self.held, rest);
        self.pass_on(&ready)
    }

    pub fn finish(mut self) -> Vec<u8> {
        let rest = std::mem::take(&mut self.held);
        self.pass_on(&rest)
    }

    /// A URL is a link if a string, an attribute or `url(` starts with it. In prose it stays. So it does behind an
    /// escaped quotation mark: that is a document within a string, whose lengths may be counted, as Next's are.
    fn pass_on(&mut self, bytes: &[u8]) -> Vec<u8> {
        let context = [&self.before, bytes].concat();
        self.before = context.last_chunk().copied().unwrap_or_default();
        self.origins.replace(bytes, |at| match context.get(at..at + 2) {
            Some([b'\\', _]) => false,
            Some([_, b'"' | b'\'' | b'`' | b'='] | b"l(") => true,
            _ => false,
        })
    }
}

fn is_in_origin(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b":/.[]".contains(&byte)
}

fn is_page_or_json(headers: &HeaderMap) -> bool {
    let kind = header_text(headers, header::CONTENT_TYPE).unwrap_or_default().split(';').next().unwrap_or_default();
    let is_download =
        header_text(headers, header::CONTENT_DISPOSITION).is_some_and(|how| how.starts_with("attachment"));
    (matches!(kind.trim(), "text/html" | "application/json") || kind.ends_with("+json"))
        && !is_download
        && !headers.contains_key(header::CONTENT_ENCODING)
}

/// A browser would refuse a cookie for localhost, and one for a wider domain would reach the other previews.
fn without_domain(cookie: &[u8]) -> Vec<u8> {
    let is_domain = |attribute: &[u8]| {
        attribute
            .split(|&byte| byte == b'=')
            .next()
            .is_some_and(|name| name.trim_ascii().eq_ignore_ascii_case(b"domain"))
    };
    let parts = cookie.split(|&byte| byte == b';').enumerate();
    parts.filter(|&(index, part)| index == 0 || !is_domain(part)).map(|(_, part)| part).collect::<Vec<_>>().join(&b';')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn links_are_translated_wherever_the_body_is_cut() {
        let page = r#"<a href="http://localhost:8000/a">http://localhost:8000</a><img src=http://127.0.0.1:8000/b>
            url(http://[::1]:8000/c) 'ws://localhost:8000' "http://localhost:80001" "http://localhost:800"
            \"http://localhost:8000\" (http://localhost:8000) "http://localhost:8000"#;
        let expected = r#"<a href="https://t.example/a">http://localhost:8000</a><img src=https://t.example/b>
            url(https://t.example/c) 'wss://t.example' "http://localhost:80001" "http://localhost:800"
            \"http://localhost:8000\" (http://localhost:8000) "https://t.example"#;
        for size in 1..page.len() {
            let mut translator = Translator::new(Origins { is_https: true, host: "t.example".into(), port: 8000 });
            let mut out: Vec<u8> = page.as_bytes().chunks(size).flat_map(|piece| translator.push(piece)).collect();
            out.extend(translator.finish());
            assert_eq!(String::from_utf8(out).unwrap(), expected, "pieces of {size}");
        }
    }
}
