//! A workspace's connections: plain TCP beside the proxy and beside no sandbox at all, and a neighbour's flood.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::process::Command;

use crate::compare::row;
use crate::load::*;
use crate::support::*;

/// Prints the milliseconds for `count` connections, each of which gets `size` bytes.
const CLIENT: &str = "import socket, sys, time
host, port, way, count, size = sys.argv[1:]
buffer = bytearray(1 << 20)
began = time.perf_counter()
for _ in range(int(count)):
    server = socket.create_connection(('127.0.0.1', 3128) if way == 'proxy' else (host, int(port)))
    if way == 'proxy':
        server.sendall(f'CONNECT {host}:{port} HTTP/1.1\\r\\n\\r\\n'.encode())
        assert b' 200 ' in server.recv(100)
    server.sendall(int(size).to_bytes(8, 'big'))
    assert sum(iter(lambda: server.recv_into(buffer), 0)) == int(size)
    server.close()
print((time.perf_counter() - began) * 1000)";

/// Asks for new names, and for connections that are refused, as fast as it gets answers from 64 threads.
const FLOOD: &str = "import itertools, socket, threading
def flood(numbers=itertools.count()):
    for number in numbers:
        for host in f'{number}.test', 'localhost':
            try:
                socket.create_connection((host, 9))
            except OSError:
                pass
for _ in range(64):
    threading.Thread(target=flood).start()
print('flooding')";

/// Sends each client as many bytes as it asks for.
fn source() -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    std::thread::spawn(move || {
        let bytes = vec![7; 1 << 20];
        for mut client in listener.incoming().flatten() {
            let mut size = [0; 8];
            client.read_exact(&mut size).unwrap();
            let size = u64::from_be_bytes(size) as usize;
            (0..size)
                .step_by(bytes.len())
                .for_each(|at| client.write_all(&bytes[..bytes.len().min(size - at)]).unwrap());
        }
    });
    port
}

pub fn main() {
    let port = source();
    let config = "limits.calls_per_minute = 0\nsandboxes.private_hosts = [\"allowed.test\"]";
    let server = Setup::new(config).with_test_hosts().start();
    server.facts("sandbox_create", json!({ "name": "a", "domains": ["allowed.test"] }));
    let time = |way: &str, count: usize, size: usize| -> f64 {
        let arguments = format!("{port} {way} {count} {size}");
        let printed = if way == "outside" {
            run(Command::new("/usr/bin/python3").args(["-c", CLIENT, "127.0.0.1"]).args(arguments.split(' '))).ok()
        } else {
            let command = format!("/usr/bin/python3 - allowed.test {arguments}");
            server.facts("run_command", json!({ "sandbox": "a", "command": command, "stdin": CLIENT }))["stdout"]
                .str()
                .into()
        };
        printed.trim().parse().unwrap()
    };
    let ways = ["plain", "proxy", "outside"];
    let [plain, proxy, outside] = alternately(11, |which| time(ways[which], 1, 256 << 20));
    row("256 MiB over plain TCP, ms", "through the proxy", [plain, proxy]);
    row("The same", "outside any workspace", [plain, outside]);
    let [plain, proxy, outside] = alternately(7, |which| time(ways[which], 1000, 100));
    row("A lookup, a connection and 100 bytes, µs", "through the proxy", [plain, proxy]);
    row("The same", "outside any workspace", [plain, outside]);

    // A flood takes the CPU that its sandbox may have, and so does the reference.
    server.facts("sandbox_create", json!({ "name": "neighbour" }));
    let spin = "import os\nprint('flooding')\nos.fork()\nwhile True: pass";
    let [flooded, busy] = alternately(5, |which| {
        let start = json!({ "sandbox": "neighbour", "command": "python3", "stdin": ([FLOOD, spin][which]), "wait_for": "flooding" });
        let job = server.facts("run_command", start)["job"].take();
        let time = time("plain", 1000, 100);
        server.facts("control_job", json!({ "job": job, "signal": "KILL" }));
        time
    });
    row(
        "The same while a neighbour floods with lookups and connections, µs",
        "while it only computes",
        [flooded, busy],
    );
}
