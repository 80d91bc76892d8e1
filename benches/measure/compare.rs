//! This server beside the usual Node stack, in one run.

use std::net::TcpStream;
use std::process::{Command, Stdio};
use std::time::Instant;

use crate::load::*;
use crate::support::*;

/// Starts a server, and returns once it has replied to `initialize`.
fn start(command: &mut Command, port: u16, token: &str) -> (Process, Target) {
    let process = Process(command.stdin(Stdio::null()).stderr(Stdio::null()).spawn().unwrap());
    // This is timed, so it polls more often than `eventually` does.
    let began = Instant::now();
    while TcpStream::connect(("127.0.0.1", port)).is_err() {
        assert!(began.elapsed().as_secs() < 20, "it does not listen");
        sleep(0.001);
    }
    let mut target = Target::new(port, token);
    let initialize =
        r#"{"protocolVersion":"2025-11-25","capabilities":{},"clientInfo":{"name":"bench","version":"1"}}"#;
    let reply = block_on(async { Connection::open(&target).await.send("initialize", initialize).await.to_owned() });
    target.headers.extend(reply.split_inclusive('\n').filter(|line| line.starts_with("mcp-session-id:")));
    (process, target)
}

fn stop(mut process: Process) {
    process.signal("TERM");
    process.0.wait().unwrap();
}

pub fn row(measure: &str, reference: &str, [ours, theirs]: [f64; 2]) {
    let digits = usize::from(ours < 100.0);
    println!("| {measure} | {ours:.digits$} | {reference}: {theirs:.digits$} | {:.2} |", ours / theirs);
}

pub fn main() {
    let mut production = Production::new("", "");
    let mut server = production.with_server(mixed::CONFIG);
    println!("| Measure | mcp-sandbox | Reference | Ratio |\n|---|---|---|---|");
    server.stop("TERM");
    beside_node(&server);
    server.launch();
    a_gigabyte(&server);
    links(&server);

    let target = Target::new(server.setup.port, &server.token);
    let warm = latency_ms(&target, 200, &call("prod_status", json!({ "project": "app" })));
    let fresh = median_ms(20, || timed(|| run(production.ssh("ssh", &server, &[]).arg("status project=app")).ok()));
    row("Gateway `status`, warm, ms", "a fresh `ssh`", [warm, fresh]);
}

fn node(port: u16, token: &str) -> Command {
    let mut node = Command::new(std::env::var("NODE").unwrap_or("node".into()));
    node.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/benches/baseline/server.mjs")).env_clear();
    // Without SHLVL, its bash would read the start-up files.
    node.env("PATH", "/usr/bin:/bin").env("SHLVL", "2").env("TOKEN", token).env("PORT", port.to_string());
    // Its faster mode.
    node.env("MODE", "session").env("JSON", "1");
    node
}

fn beside_node(server: &Server) {
    let ports = [server.setup.port, free_port()];
    let mut commands = [server.setup.command(&["serve"]), node(ports[1], &server.token)];
    let mut start = |which: usize| start(&mut commands[which], ports[which], &server.token);
    let start_ms = alternately(7, |which| {
        let began = Instant::now();
        let (process, _) = start(which);
        let elapsed = began.elapsed();
        stop(process);
        elapsed.as_secs_f64() * 1000.0
    });
    let running = [0, 1].map(start);
    sleep(1.0);
    let idle = running.each_ref().map(|(process, _)| pss_mib(process.0.id()));

    let run_true = call("run_command", json!({ "command": "true" }));
    let read = call("read_file", json!({ "path": server.put("4k", "0123456789abcde\n".repeat(256)) }));
    let [ours, theirs, bare] = alternately(9, |which| match running.get(which) {
        Some((_, target)) => latency_ms(target, 200, &run_true),
        None => median_ms(200, || timed(bare_bash)),
    });
    row("`run_command(\"true\")`, median ms", "Node", [ours, theirs]);
    row("The same", "bare `bash -c`", [ours, bare]);
    let [ours, theirs, bare] = alternately(7, |which| match running.get(which) {
        Some((_, target)) => calls_a_second(target, &run_true),
        None => bare_bash_a_second(),
    });
    row("`run_command` calls a second, 64 clients", "Node", [ours, theirs]);
    row("The ceiling for that: bare `bash -c` a second, with no server", "Node", [bare, theirs]);
    let reads = alternately(7, |which| calls_a_second(&running[which].1, &read));
    row("`read_file` (4 KB) calls a second, 64 clients", "Node", reads);
    row("Idle memory, MiB", "Node", idle);
    row("Start to first answer, ms", "Node", start_ms);
    running.into_iter().for_each(|(process, _)| stop(process));
}

fn bare_bash() {
    let mut bash = Command::new("/bin/bash");
    bash.args(["--norc", "-c", "true"]).env_clear().env("LANG", "C.UTF-8").env("SHELL", "/bin/bash");
    assert!(bash.status().unwrap().success());
}

/// From enough threads to keep every core busy.
fn bare_bash_a_second() -> f64 {
    let threads = 2 * std::thread::available_parallelism().unwrap().get();
    let elapsed = timed(|| parallel(threads, |_| (0..500).for_each(|_| bare_bash())));
    (threads * 500) as f64 / elapsed.as_secs_f64()
}

pub fn links(server: &Server) {
    let [download, small] = crate::links::measure(server);
    row("A 256 MiB download through a link, ms", "Node directly", download);
    row("A small request through a preview, µs", "Node directly", small.map(|ms| ms * 1000.0));
}

fn a_gigabyte(server: &Server) {
    let print = json!({ "command": "yes 0123456789abcde | head -c 1G", "wait_seconds": 0 });
    let job = &server.facts("run_command", print)["job"];
    let running = || server.facts("read_job", json!({ "job": job, "wait_seconds": 0.05 }))["status"] == "running";
    let mut peak = 0.0;
    while running() {
        peak = pss_mib(server.pid()).max(peak);
    }
    assert_eq!(server.facts("read_job", json!({ "job": job }))["exit_code"], 0);
    println!("| Peak memory while printing 1 GiB, MiB | {peak:.1} | | |");
}

/// Of a process and all below it.
pub fn pss_mib(pid: u32) -> f64 {
    descendants(pid)
        .into_iter()
        .map(|(pid, _)| pid)
        .chain([pid])
        .map(|pid| usage::mib(pid, "smaps_rollup", "Pss"))
        .sum()
}
