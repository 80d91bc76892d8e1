//! Translates between a preview's two origins: the visitor's, and `http://localhost:PORT`, which is all that the
//! application sees.
//!
//! Vite, Next and Django answer only to localhost, and compare a form's `Origin` with the host that they take
//! themselves to be. So nothing in a request may name another. FastAPI then writes localhost into its links, so
//! replies are translated back. What the visitor sends on must not take the link into the application's data.

use axum::body::Body;
use axum::extract::Request;
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use axum::response::Response;
use futures_util::{StreamExt, stream};
use lazy_regex::{BytesRegex, Lazy, bytes_lazy_regex};
use regex::bytes::Captures;

use crate::protocol::error::Error;
use crate::server::http::headers::header_text;
use crate::server::limits::deadline::Deadline;

/// The headers in which a proxy in front tells of the visitor's origin.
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
/// The size limit for a reply's JSON. A request may be twice as long, and is held in memory.
const MAX_JSON: usize = 128 << 10;
/// No match of [`LOCAL_URL`] is longer.
const MAX_ORIGIN: usize = 23;

static LOCAL_URL: Lazy<BytesRegex> =
    bytes_lazy_regex!(r"(http|ws)://(localhost|127\.0\.0\.1|0\.0\.0\.0|\[::1\]):([0-9]{1,6})");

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
    /// The last bytes that were passed on.
    before: [u8; 8],
    held: Vec<u8>,
}

impl Origins {
    /// JSON is translated both ways, so what a page reads and then saves is as it was.
    pub async fn translate_request(&self, request: Request) -> Result<Request, Error> {
        let (mut parts, body) = request.into_parts();
        self.translate_headers(&mut parts.headers);
        if !is_json_within(&parts.headers, 2 * MAX_JSON) {
            return Ok(Request::from_parts(parts, body));
        }
        let json = Deadline::usual().limit(axum::body::to_bytes(body, 2 * MAX_JSON)).await;
        let mut json =
            Vec::from(json.and_then(Result::ok).ok_or_else(|| Error::invalid("The request's body broke off."))?);
        for scheme in ["http", "ws"] {
            if let Ok(text) = str::from_utf8(&json) {
                json = text
                    .replace(&format!("\"{}", self.outside(scheme)), &format!("\"{scheme}://localhost:{}", self.port))
                    .into();
            }
        }
        parts.headers.insert(header::CONTENT_LENGTH, json.len().into());
        Ok(Request::from_parts(parts, json.into()))
    }

    /// Another site's `Origin` stays as it is, so the application can still refuse it.
    fn translate_headers(&self, headers: &mut HeaderMap) {
        let outside = self.outside("http");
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
                _ => self.replace(value.as_bytes(), |_, _| true),
            };
            if let Ok(translated) = translated.try_into() {
                *value = translated;
            }
        }
        if !has_links(&parts.headers) || parts.status == StatusCode::PARTIAL_CONTENT {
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

    /// Replaces the application's origin wherever `is_wanted` holds for its position and its host.
    fn replace(&self, text: &[u8], is_wanted: impl Fn(usize, &[u8]) -> bool) -> Vec<u8> {
        let replacement = |found: &Captures| {
            let (url, [scheme, host, port]) = found.extract();
            if port == self.port.to_string().as_bytes() && is_wanted(found.get_match().start(), host) {
                self.outside(&String::from_utf8_lossy(scheme)).into_bytes()
            } else {
                url.into()
            }
        };
        LOCAL_URL.replace_all(text, replacement).into_owned()
    }

    /// The visitor's origin, for `http` or `ws`.
    fn outside(&self, scheme: &str) -> String {
        format!("{scheme}{}://{}", if self.is_https { "s" } else { "" }, self.host)
    }
}

impl Translator {
    pub fn new(origins: Origins) -> Self {
        Self { origins, before: [0; 8], held: Vec::new() }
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

    /// Only the name that the application was told can be its own doing.
    fn pass_on(&mut self, bytes: &[u8]) -> Vec<u8> {
        let context = [&self.before, bytes].concat();
        self.before = context.last_chunk().copied().unwrap_or_default();
        let before = |at| context.get(at..at + self.before.len()).unwrap_or_default();
        self.origins.replace(bytes, |at, host| host == b"localhost" && starts_a_link(before(at)))
    }
}

/// Prose stays as it is, and so does a field's value, which a form would send back. So does a URL behind an escaped
/// quotation mark: that is a document within a string, whose lengths may be counted, as Next's are.
fn starts_a_link(before: &[u8]) -> bool {
    match before {
        [start @ .., b'"' | b'\'' | b'`'] => !start.ends_with(b"\\") && !start.ends_with(b"value="),
        _ => ["href=", "src=", "action=", "url("].iter().any(|start| before.ends_with(start.as_bytes())),
    }
}

fn is_in_origin(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b":/.".contains(&byte)
}

/// JSON with a date is a stored file, and not an answer that the application has made.
fn has_links(headers: &HeaderMap) -> bool {
    let is_download =
        header_text(headers, header::CONTENT_DISPOSITION).is_some_and(|how| how.starts_with("attachment"));
    let is_answer = is_json_within(headers, MAX_JSON) && !headers.contains_key(header::LAST_MODIFIED);
    (is_answer || plain_type(headers) == "text/html") && !is_download
}

fn is_json_within(headers: &HeaderMap, max: usize) -> bool {
    let kind = plain_type(headers);
    let length = header_text(headers, header::CONTENT_LENGTH);
    (kind == "application/json" || kind.ends_with("+json"))
        && length.and_then(|length| length.parse().ok()).is_some_and(|length: usize| length <= max)
}

/// The media type of a body that is not compressed.
fn plain_type(headers: &HeaderMap) -> &str {
    let kind = header_text(headers, header::CONTENT_TYPE).filter(|_| !headers.contains_key(header::CONTENT_ENCODING));
    kind.and_then(|kind| kind.split(';').next()).unwrap_or_default().trim()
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
        let page = r#"<a href="http://localhost:8000/a">http://localhost:8000</a><img src=http://localhost:8000/b>
            url(http://localhost:8000/c) 'ws://localhost:8000' "http://localhost:80001" "http://localhost:800"
            \"http://localhost:8000\" (http://localhost:8000) <input value="http://localhost:8000"> A=http://localhost:8000 "http://localhost:8000"#;
        let expected = r#"<a href="https://t.example/a">http://localhost:8000</a><img src=https://t.example/b>
            url(https://t.example/c) 'wss://t.example' "http://localhost:80001" "http://localhost:800"
            \"http://localhost:8000\" (http://localhost:8000) <input value="http://localhost:8000"> A=http://localhost:8000 "https://t.example"#;
        for size in 1..page.len() {
            let mut translator = Translator::new(Origins { is_https: true, host: "t.example".into(), port: 8000 });
            let mut out: Vec<u8> = page.as_bytes().chunks(size).flat_map(|piece| translator.push(piece)).collect();
            out.extend(translator.finish());
            assert_eq!(String::from_utf8(out).unwrap(), expected, "pieces of {size}");
        }
    }
}
