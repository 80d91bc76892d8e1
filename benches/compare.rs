//! Measures this server beside the usual Node stack, in one run. `scripts/bench` starts it.

#![allow(dead_code, unused_imports, reason = "the tests' support has more than this needs")]
#![allow(clippy::unwrap_used, clippy::indexing_slicing, clippy::panic, reason = "a benchmark may panic")]

#[path = "../tests/suite/support/mod.rs"]
mod support;

use std::net::TcpStream;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use support::*;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

const CLIENTS: usize = 64;
const LOAD: Duration = Duration::from_secs(4);

/// A server, as the load generator sees it.
struct Target {
    port: u16,
    /// Each ends with CRLF.
    headers: String,
}

/// One kept connection. It parses no more than it must, so that it is not itself the limit.
struct Connection<'a> {
    target: &'a Target,
    stream: tokio::net::TcpStream,
    received: Vec<u8>,
}

impl<'a> Connection<'a> {
    async fn open(target: &'a Target) -> Self {
        let stream = tokio::net::TcpStream::connect(("127.0.0.1", target.port)).await.unwrap();
        stream.set_nodelay(true).unwrap();
        Self { target, stream, received: Vec::new() }
    }

    async fn send(&mut self, method: &str, params: &str) -> &str {
        static ID: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(0);
        let id = ID.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
        let body = format!(r#"{{"jsonrpc":"2.0","id":{id},"method":"{method}","params":{params}}}"#);
        let head = "POST /mcp HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\naccept: application/json, text/event-stream\r\n";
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

fn block_on<T>(work: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(work)
}

fn call(name: &str, arguments: Value) -> String {
    json!({ "name": name, "arguments": arguments }).to_string()
}

/// Of the second half of the rounds: the first warms up.
fn median_ms(rounds: usize, mut round: impl FnMut() -> Duration) -> f64 {
    let mut times: Vec<Duration> = (0..rounds).map(|_| round()).skip(rounds / 2).collect();
    times.sort();
    times[times.len() / 2].as_secs_f64() * 1000.0
}

fn timed<T>(work: impl FnOnce() -> T) -> Duration {
    let began = Instant::now();
    work();
    began.elapsed()
}

fn latency_ms(target: &Target, rounds: usize, call: &str) -> f64 {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let mut connection = runtime.block_on(Connection::open(target));
    median_ms(rounds, || timed(|| runtime.block_on(connection.send("tools/call", call)).len()))
}

/// The second of two runs: the first warms up.
fn calls_a_second(target: &Target, call: &str) -> f64 {
    let client = async |began: Instant| {
        let (mut connection, mut count) = (Connection::open(target).await, 0);
        while began.elapsed() < LOAD {
            connection.send("tools/call", call).await;
            count += 1;
        }
        count
    };
    let run = || {
        let began = Instant::now();
        block_on(futures_util::future::join_all((0..CLIENTS).map(|_| client(began)))).into_iter().sum::<u32>() as f64
            / began.elapsed().as_secs_f64()
    };
    [run(), run()][1]
}

/// Of a process and all below it.
fn pss_mib(pid: u32) -> f64 {
    let kib = |pid| {
        read(format!("/proc/{pid}/smaps_rollup"))
            .lines()
            .find_map(|line| line.strip_prefix("Pss:")?.trim().strip_suffix(" kB")?.parse::<f64>().ok())
    };
    descendants(pid).into_iter().map(|(pid, _)| pid).chain([pid]).filter_map(kib).sum::<f64>() / 1024.0
}

/// Starts a server, and answers once it has replied to `initialize`.
fn start(command: &mut Command, port: u16, token: &str) -> (Process, Target) {
    let process = Process(command.stdin(Stdio::null()).stderr(Stdio::null()).spawn().unwrap());
    assert!((0..20_000).any(|_| TcpStream::connect(("127.0.0.1", port)).inspect_err(|_| sleep(0.001)).is_ok()));
    let mut target =
        Target { port, headers: format!("authorization: Bearer {token}\r\nmcp-protocol-version: 2025-11-25\r\n") };
    let initialize =
        r#"{"protocolVersion":"2025-11-25","capabilities":{},"clientInfo":{"name":"bench","version":"1"}}"#;
    let reply = block_on(async { Connection::open(&target).await.send("initialize", initialize).await.to_owned() });
    target.headers.extend(reply.split_inclusive('\n').filter(|line| line.starts_with("mcp-session-id:")));
    (process, target)
}

/// The same five measures for either server.
fn measure(command: &mut Command, port: u16, token: &str, file: &std::path::Path) -> [f64; 5] {
    let stop = |mut process: Process| {
        process.signal("TERM");
        process.0.wait().unwrap();
    };
    let start_ms = median_ms(10, || {
        let began = Instant::now();
        let (process, _) = start(command, port, token);
        (began.elapsed(), stop(process)).0
    });
    let ((process, target), run_true) =
        (start(command, port, token), call("run_command", json!({ "command": "true" })));
    sleep(1.0);
    let idle = pss_mib(process.0.id());
    let figures = [
        latency_ms(&target, 1000, &run_true),
        calls_a_second(&target, &run_true),
        calls_a_second(&target, &call("read_file", json!({ "path": file }))),
        idle,
        start_ms,
    ];
    stop(process);
    figures
}

fn row(measure: &str, ours: f64, reference: &str, theirs: f64) {
    println!("| {measure} | {ours:.1} | {reference}: {theirs:.1} | {:.2} |", ours / theirs);
}

fn main() {
    let mut production = Production::new("", "");
    let mut server = production.with_server("limits = { calls_per_minute = 0, sandboxes_per_hour = 0 }");
    let (file, port, token) =
        (server.put("4k", "0123456789abcde\n".repeat(256)), server.setup.port, server.token.clone());
    server.stop("TERM");

    let mut node = Command::new(std::env::var("NODE").unwrap_or("node".into()));
    node.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/benches/baseline/server.mjs")).env_clear();
    // Its faster mode. Without SHLVL, its bash would read the start-up files.
    node.envs([
        ("PATH", "/usr/bin:/bin"),
        ("SHLVL", "2"),
        ("MODE", "session"),
        ("JSON", "1"),
        ("TOKEN", &token),
        ("PORT", &port.to_string()),
    ]);
    let (theirs, ours) =
        (measure(&mut node, port, &token, &file), measure(&mut server.setup.command(&["serve"]), port, &token, &file));
    println!("| Measure | mcp-sandbox | Reference | Ratio |\n|---|---|---|---|");
    let names = [
        "`run_command(\"true\")`, median ms",
        "`run_command` calls a second, 64 clients",
        "`read_file` (4 KB) calls a second, 64 clients",
        "Idle memory, MiB",
        "Start to first answer, ms",
    ];
    (0..5).for_each(|index| row(names[index], ours[index], "Node", theirs[index]));

    server.launch();
    let job = server.facts("run_command", json!({ "command": "yes 0123456789abcde | head -c 1G", "wait_seconds": 0 }))
        ["job"]
        .clone();
    let running = || server.facts("read_job", json!({ "job": job, "wait_seconds": 0.05 }))["status"] == "running";
    let peak = (0..2000).take_while(|_| running()).map(|_| pss_mib(server.pid())).fold(0.0, f64::max);
    assert_eq!(server.facts("read_job", json!({ "job": job }))["exit_code"], 0);
    println!("| Peak memory while printing 1 GiB, MiB | {peak:.1} | | |");

    let (idle, mut names) = (pss_mib(server.pid()), (0..).map(|number| format!("s{number}")));
    let first_output = median_ms(100, || {
        // Sandboxes are seldom made back to back, and the kernel moves a process into a cgroup faster when they are.
        sleep(0.05);
        let name = names.next().unwrap();
        timed(|| {
            (
                server.facts("sandbox_create", json!({ "name": name })),
                server.facts("run_command", json!({ "sandbox": name, "command": "echo hi" })),
            )
        })
    });
    let bare = ["--unshare-all", "--ro-bind", "/", "/", "--proc", "/proc", "--dev", "/dev", "bash", "-c", "echo hi"];
    let bare = median_ms(40, || {
        (sleep(0.05), timed(|| Command::new("bwrap").args(bare).env("SHLVL", "2").output().unwrap())).1
    });
    row("New sandbox to first output, ms", first_output, "bare bubblewrap", bare);
    println!("| Each of 100 idle sandboxes, MiB | {:.1} | | |", (pss_mib(server.pid()) - idle) / 100.0);

    let target = Target { port, headers: format!("authorization: Bearer {token}\r\n") };
    let fresh = median_ms(20, || timed(|| run(production.ssh("ssh", &server, &[]).arg("status project=app")).ok()));
    row(
        "Gateway `status`, warm, ms",
        latency_ms(&target, 200, &call("prod_status", json!({ "project": "app" }))),
        "a fresh `ssh`",
        fresh,
    );
}
