//! A stand-in web site or reverse proxy on loopback, with or without TLS.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use rustls::pki_types::PrivateKeyDer;

pub struct Site {
    pub port: u16,
    /// The certificate to trust, for `SSL_CERT_FILE`.
    pub authority: String,
    /// The first line of each request.
    pub seen: Arc<Mutex<Vec<String>>>,
}

pub struct Request {
    pub head: String,
    pub body: Vec<u8>,
}

impl Site {
    /// Without `names`, it speaks plain HTTP. `answer` gives the whole raw response.
    pub fn start(names: &[&str], answer: impl Fn(Request) -> Vec<u8> + Send + Sync + 'static) -> Self {
        #[expect(deprecated)]
        let builder = rustls::ServerConfig::builder_with_provider(rustls::crypto::ring::default_provider().into());
        let issued =
            rcgen::generate_simple_self_signed(names.iter().map(ToString::to_string).collect::<Vec<_>>()).unwrap();
        let key = PrivateKeyDer::try_from(issued.signing_key.serialize_der()).unwrap();
        let tls = Arc::new(
            builder
                .with_safe_default_protocol_versions()
                .unwrap()
                .with_no_client_auth()
                .with_single_cert(vec![issued.cert.der().clone()], key)
                .unwrap(),
        );
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let site =
            Self { port: listener.local_addr().unwrap().port(), authority: issued.cert.pem(), seen: Arc::default() };
        let seen = site.seen.clone();
        let secure = !names.is_empty();
        let answer = Arc::new(move |request: Request| {
            seen.lock().unwrap().push(request.head.lines().next().unwrap_or_default().to_owned());
            answer(request)
        });
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let tls = tls.clone();
                let answer = answer.clone();
                std::thread::spawn(move || match secure {
                    true => converse(
                        rustls::StreamOwned::new(rustls::ServerConnection::new(tls).unwrap(), stream),
                        &*answer,
                    ),
                    false => converse(stream, &*answer),
                });
            }
        });
        site
    }
}

impl Request {
    pub fn path(&self) -> &str {
        self.head.split(' ').nth(1).unwrap()
    }

    /// Passes the request on to a loopback port, and returns the raw response.
    pub fn forward(&self, port: u16) -> Vec<u8> {
        let mut upstream = TcpStream::connect(("127.0.0.1", port)).unwrap();
        let head = without_header(self.head.as_bytes(), "connection");
        upstream.write_all(&[&head[..head.len() - 2], b"connection: close\r\n\r\n", &self.body].concat()).unwrap();
        let mut response = Vec::new();
        let _ = upstream.read_to_end(&mut response);
        response
    }
}

pub fn without_header(message: &[u8], name: &str) -> Vec<u8> {
    let is_named = |line: &[u8]| line.to_ascii_lowercase().starts_with(format!("{name}:").as_bytes());
    message.split_inclusive(|&byte| byte == b'\n').filter(|line| !is_named(line)).flatten().copied().collect()
}

pub fn response(status: u16, headers: &str, body: &str) -> Vec<u8> {
    format!("HTTP/1.1 {status} X\r\n{headers}connection: close\r\ncontent-length: {}\r\n\r\n{body}", body.len()).into()
}

fn converse(stream: impl Read + Write, answer: &impl Fn(Request) -> Vec<u8>) -> std::io::Result<()> {
    let mut stream = BufReader::new(stream);
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        if stream.read_line(&mut head)? == 0 {
            return Ok(());
        }
    }
    let length = head.to_lowercase().lines().find_map(|line| line.strip_prefix("content-length:")?.trim().parse().ok());
    let mut body = vec![0; length.unwrap_or(0)];
    stream.read_exact(&mut body)?;
    stream.get_mut().write_all(&answer(Request { head, body }))?;
    stream.get_mut().flush()
}
