//! Parses a request to an HTTP proxy.

use tokio::io::{AsyncRead, AsyncReadExt};
use url::Url;

const MAX_HEAD: usize = 32 << 10;

pub struct Target {
    pub host: String,
    pub port: u16,
    pub tunnel: bool,
    /// What has arrived for the server. A plain request is rewritten for it, and ends the connection.
    pub first_bytes: Vec<u8>,
}

impl Target {
    pub async fn read(client: &mut (impl AsyncRead + Unpin)) -> Option<Self> {
        let mut received = Vec::with_capacity(1024);
        while memchr::memmem::find(&received, b"\r\n\r\n").is_none() {
            if received.len() > MAX_HEAD || client.read_buf(&mut received).await.ok()? == 0 {
                return None;
            }
        }
        Self::parse(&received)
    }

    pub fn parse(received: &[u8]) -> Option<Self> {
        let mut headers = [httparse::EMPTY_HEADER; 100];
        let mut request = httparse::Request::new(&mut headers);
        let httparse::Status::Complete(length) = request.parse(received).ok()? else { return None };
        let method = request.method?;
        let target = request.path?;
        let tunnel = method == "CONNECT";
        let url = Url::parse(&if tunnel { format!("http://{target}") } else { target.to_owned() })
            .ok()
            .filter(|url| url.scheme() == "http")?;
        let mut first_bytes = Vec::new();
        if !tunnel {
            first_bytes.extend(
                format!("{method} {} HTTP/1.1\r\n", &url[url::Position::BeforePath..url::Position::AfterQuery]).bytes(),
            );
            let for_proxy =
                |name: &str| name.eq_ignore_ascii_case("connection") || name.to_ascii_lowercase().starts_with("proxy-");
            for header in request.headers.iter().filter(|header| !for_proxy(header.name)) {
                first_bytes.extend([header.name.as_bytes(), b": ", header.value, b"\r\n"].concat());
            }
            first_bytes.extend(b"connection: close\r\n\r\n");
        }
        first_bytes.extend(received.get(length..)?);
        Some(Self {
            host: url.host_str()?.trim_matches(['[', ']']).to_owned(),
            port: url.port_or_known_default()?,
            tunnel,
            first_bytes,
        })
    }
}
