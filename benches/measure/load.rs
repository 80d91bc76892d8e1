//! The load generator, and timing.

use std::time::{Duration, Instant};

use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::support::*;

pub const CLIENTS: usize = 64;
const LOAD: Duration = Duration::from_secs(2);

/// A server, as the load generator sees it.
pub struct Target {
    pub port: u16,
    /// Each ends with CRLF.
    pub headers: String,
}

impl Target {
    pub fn new(port: u16, token: &str) -> Self {
        Self { port, headers: format!("authorization: Bearer {token}\r\nmcp-protocol-version: 2025-11-25\r\n") }
    }
}

/// One kept connection. It parses no more than it must, so that it is not itself the limit.
pub struct Connection<'a> {
    target: &'a Target,
    stream: tokio::net::TcpStream,
    received: Vec<u8>,
}

impl<'a> Connection<'a> {
    pub async fn open(target: &'a Target) -> Self {
        let stream = tokio::net::TcpStream::connect(("127.0.0.1", target.port)).await.unwrap();
        stream.set_nodelay(true).unwrap();
        Self { target, stream, received: Vec::new() }
    }

    pub async fn send(&mut self, method: &str, params: &str) -> &str {
        static ID: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(0);
        let id = ID.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
        let body = format!(r#"{{"jsonrpc":"2.0","id":{id},"method":"{method}","params":{params}}}"#);
        let head = "POST /mcp HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\naccept: \
                    application/json, text/event-stream\r\n";
        self.stream
            .write_all(format!("{head}{}content-length: {}\r\n\r\n{body}", self.target.headers, body.len()).as_bytes())
            .await
            .unwrap();
        self.received.clear();
        while !self.is_whole() {
            self.received.reserve(16 << 10);
            assert!(self.stream.read_buf(&mut self.received).await.unwrap() > 0);
        }
        let reply = std::str::from_utf8(&self.received).unwrap();
        assert!(
            reply.starts_with("HTTP/1.1 200") && reply.contains("\"result\"") && !reply.contains("\"isError\":true"),
            "{reply}"
        );
        reply
    }

    fn is_whole(&self) -> bool {
        let mut headers = [httparse::EMPTY_HEADER; 32];
        let mut response = httparse::Response::new(&mut headers);
        let Ok(httparse::Status::Complete(start)) = response.parse(&self.received) else { return false };
        match response.headers.iter().find(|header| header.name.eq_ignore_ascii_case("content-length")) {
            Some(length) => self.received.len() - start >= std::str::from_utf8(length.value).unwrap().parse().unwrap(),
            None => self.received.ends_with(b"\r\n0\r\n\r\n"),
        }
    }
}

pub fn block_on<T>(work: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(work)
}

pub fn call(name: &str, arguments: Value) -> String {
    json!({ "name": name, "arguments": arguments }).to_string()
}

/// Of the second half of the rounds: the first warms up.
pub fn median_ms(rounds: usize, mut round: impl FnMut() -> Duration) -> f64 {
    let mut times: Vec<Duration> = (0..rounds).map(|_| round()).skip(rounds / 2).collect();
    times.sort();
    times[times.len() / 2].as_secs_f64() * 1000.0
}

pub fn timed<T>(work: impl FnOnce() -> T) -> Duration {
    let began = Instant::now();
    work();
    began.elapsed()
}

pub fn latency_ms(target: &Target, rounds: usize, call: &str) -> f64 {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let mut connection = runtime.block_on(Connection::open(target));
    median_ms(rounds, || timed(|| runtime.block_on(connection.send("tools/call", call)).len()))
}

/// Makes a call `count` times, from all clients at once.
pub fn repeat(target: &Target, call: &str, count: usize) {
    let client = async |number| {
        let mut connection = Connection::open(target).await;
        for _ in (number..count).step_by(CLIENTS) {
            connection.send("tools/call", call).await;
        }
    };
    block_on(futures_util::future::join_all((0..CLIENTS).map(client)));
}

pub fn calls_a_second(target: &Target, call: &str) -> f64 {
    let client = async |began: Instant| {
        let mut connection = Connection::open(target).await;
        let mut count = 0;
        while began.elapsed() < LOAD {
            connection.send("tools/call", call).await;
            count += 1;
        }
        count
    };
    let began = Instant::now();
    let counts = block_on(futures_util::future::join_all((0..CLIENTS).map(|_| client(began))));
    f64::from(counts.into_iter().sum::<u32>()) / began.elapsed().as_secs_f64()
}

/// The median of each contestant's rounds. They take turns, so that a machine's slow spell falls on all alike.
pub fn alternately<const N: usize>(rounds: usize, mut round: impl FnMut(usize) -> f64) -> [f64; N] {
    // The first round warms up.
    let seen: Vec<[f64; N]> = (0..=rounds).map(|_| std::array::from_fn(&mut round)).collect();
    std::array::from_fn(|contestant| {
        let mut figures: Vec<f64> = seen[1..].iter().map(|round| round[contestant]).collect();
        figures.sort_by(f64::total_cmp);
        figures[rounds / 2]
    })
}
