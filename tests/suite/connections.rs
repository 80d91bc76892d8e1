//! Programs that know no proxy, and what is left where the kernel cannot divert their connections.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener};
use std::time::Duration;

use crate::images::{create_from, with_busybox};
use crate::sandboxes::{create, inside, sh};
use crate::support::site::{Site, response};
use crate::support::*;

const LISTED: &str = "sandboxes.private_hosts = [\"allowed.test\"]\n";

/// A command that succeeds exactly if `connect` does.
pub fn probe(host: &str, port: u16) -> String {
    format!("exec 3<>/dev/tcp/{host}/{port}")
}

/// Asserts that the connection itself fails, and returns the note.
#[track_caller]
pub fn refusal(server: &Server, sandbox: &str, host: &str, port: u16) -> String {
    let job = inside(server, sandbox, &probe(host, port));
    has(job["stderr"].str(), "Connection refused");
    job["note"].as_str().unwrap_or_default().to_owned()
}

/// Greets first, as a database does, and then says how many bytes it got before the client ended its direction.
fn counter() -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            std::thread::spawn(move || {
                client.write_all(b"hello ")?;
                let count = client.read_to_end(&mut Vec::new())?;
                write!(client, "{count}")
            });
        }
    });
    port
}

#[test]
fn programs_that_know_no_proxy_connect_by_name_from_every_workspace() {
    let site = Site::start(&[], |request| response(200, "", request.path()));
    let tls = Site::start(&["allowed.test"], |_| response(200, "", "secure"));
    let server = Setup::new(LISTED).with_test_hosts().start();
    server.facts("sandbox_create", json!({ "name": "a", "domains": ["allowed.test"] }));
    let url = format!("http://allowed.test:{}", site.port);
    let go = format!(
        "package main\nimport (\"io\"; \"net\"; \"os\")\nfunc main() {{ c, e := net.Dial(\"tcp\", \"allowed.test:{}\"); \
         if e != nil {{ panic(e) }}; io.Copy(c, os.Stdin); c.(*net.TCPConn).CloseWrite(); io.Copy(os.Stdout, c) }}",
        counter()
    );
    server.put("client.go", go);
    assert_eq!(
        server.finished("run_command", json!({ "command": "CGO_ENABLED=0 go build client.go" }))["exit_code"],
        0
    );
    server.facts("copy_files", json!({ "from": "client", "to": "client", "to_sandbox": "a" }));
    for sandbox in ["", "a"] {
        for (command, expected) in [
            ("env | grep -ci proxy || true".into(), "0\n"),
            ("head -c 5000000 /dev/zero | ./client".into(), "hello 5000000"),
            (format!("busybox wget -qO- {url}/busybox"), "/busybox"),
            (format!("busybox wget -qO- --no-check-certificate https://allowed.test:{}", tls.port), "secure"),
            (format!("node -e 'http.get(\"{url}/node\", (reply) => reply.pipe(process.stdout))'"), "/node"),
            // A program's own choice of name server.
            ("busybox nslookup -type=a allowed.test 192.0.2.53 | grep -c 198.18".into(), "1\n"),
        ] {
            assert_eq!(sh(&server, sandbox, &command), expected, "{command}");
        }
    }
}

#[test]
fn a_connection_fails_exactly_when_the_far_end_or_the_policy_refuses_it() {
    let site = Site::start(&[], |_| response(200, "", "reached"));
    let server = Setup::new(LISTED).with_test_hosts().start();
    server.facts("sandbox_create", json!({ "name": "a", "network": "public" }));
    sh(&server, "a", &probe("allowed.test", site.port));
    let closed = free_port();
    has(&refusal(&server, "a", "allowed.test", closed), &format!("allowed.test:{closed} cannot be reached"));
    has(&refusal(&server, "a", "other.test", site.port), "sandboxes.private_hosts");
    assert_eq!(refusal(&server, "a", "localhost", site.port), "");
    // A server of its own does not get what is meant for another host.
    server.facts(
        "run_command",
        json!({ "sandbox": "a", "command": format!("python3 -m http.server {closed}"), "wait_for": "Serving" }),
    );
    refusal(&server, "a", "allowed.test", closed);
    sh(&server, "a", &probe("localhost", closed));

    let datagram = "python3 -c 'import socket; s = socket.socket(2, 2); s.connect((\"allowed.test\", 123)); s.send(b\"x\"); s.recv(1)'";
    has(inside(&server, "a", datagram)["note"].str(), "only TCP leaves a workspace");
    server.denied(
        "a",
        "python3 -c 'import socket; socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, 12)'",
        "not permitted",
    );
}

#[test]
fn a_connection_ends_as_its_far_end_ends_it() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    let (sender, uploaded) = std::sync::mpsc::channel();
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let sender = sender.clone();
            std::thread::spawn(move || {
                let mut kind = [0];
                client.read_exact(&mut kind).unwrap();
                match &kind {
                    b"b" => rustix::net::sockopt::set_socket_linger(&client, Some(Duration::ZERO)).unwrap(),
                    b"p" => client.write_all(&vec![0; 600_000]).unwrap(),
                    _ => {
                        client.shutdown(Shutdown::Write).unwrap();
                        sender.send(client.read_to_end(&mut Vec::new()).unwrap()).unwrap();
                    }
                }
            });
        }
    });
    let server = Setup::new(LISTED).with_test_hosts().start();
    let script = format!(
        "import socket, time
broken, paused, upload = [socket.create_connection(('allowed.test', {port})) for _ in range(3)]
for each, kind in zip([broken, paused, upload], [b'b', b'p', b'u']):
    each.sendall(kind)
for _ in range(13):
    time.sleep(1)
    upload.sendall(b'x')
print(len(paused.makefile('rb').read()))
broken.recv(1)"
    );
    let job = server.finished("run_command", json!({ "command": "python3", "stdin": script }));
    assert_eq!((job["stdout"].str(), uploaded.recv_timeout(Duration::from_secs(30))), ("600000\n", Ok(13)), "{job}");
    has(job["stderr"].str(), "ConnectionResetError");
}

#[test]
fn a_name_that_is_not_allowed_is_not_looked_up() {
    // The server's own name server is on the loopback of a namespace that has nothing else, and records each query.
    let setup = Setup::new("agent.network = \"none\"");
    let queries = write(setup.path("queries"), "");
    let script = format!(
        "import os, socket, sys
server = socket.socket(type=socket.SOCK_DGRAM)
server.bind(('127.0.0.1', 53))
if os.fork():
    os.execvp('bwrap', ['bwrap', '--dev-bind', '/', '/', '--unshare-user', '--uid', '1', '--cap-drop', 'ALL', *sys.argv[1:]])
while True:
    query, asker = server.recvfrom(512)
    open({queries:?}, 'a').write(repr(query))
    server.sendto(query[:2] + b'\\x81\\x83' + query[4:], asker)"
    );
    let script = write(setup.path("resolver.py"), script);
    let resolver = write(setup.path("resolv.conf"), "nameserver 127.0.0.1\n");
    let setup = setup.for_ordinary_user().wrapped(&format!(
        "exec bwrap --dev-bind / / --unshare-net --unshare-pid --proc /proc --uid 0 --cap-add ALL --ro-bind {} /etc/resolv.conf /usr/bin/python3 {}",
        resolver.display(),
        script.display()
    ));
    let look_up = |mut arguments: Value, name: &str| {
        arguments["language"] = "python".into();
        arguments["code"] = format!("import socket; socket.getaddrinfo('{name}', 80)").into();
        let job = setup.call_over_stdio("run_code", arguments)["structuredContent"].take();
        has(job["stderr"].str(), "Name or service not known");
        job["note"].as_str().unwrap_or_default().to_owned()
    };
    has(&look_up(json!({}), "secret1.test"), "this sandbox has no network");
    has(&look_up(json!({ "domains": ["wanted.test"] }), "secret2.test"), "not in this sandbox's domains");
    has(&look_up(json!({ "session": true }), "secret3.test"), "agent.network");
    look_up(json!({ "domains": ["wanted.test"] }), "wanted.test");
    let queries = read(queries);
    assert!(queries.contains("wanted") && !queries.contains("secret"), "{queries}");
}

#[test]
fn busybox_fetches_its_own_page_with_or_without_nftables() {
    for setup in [Setup::new(""), Setup::new("").without_nftables()] {
        let (_registry, server, image) = with_busybox(setup);
        create_from(&server, "a", &image);
        let fetch = "echo hi >index.html; httpd -p 80; wget -qO- http://localhost:80 http://sandbox";
        assert_eq!(sh(&server, "a", fetch), "hi\nhi\n");
    }
}

#[test]
fn where_connections_cannot_be_diverted_the_proxy_remains_and_everyone_is_told() {
    has_only_the_proxy(Setup::new(LISTED).without_nftables(), "the kernel refuses nftables");
    has_only_the_proxy(Setup::new(LISTED).without_own_namespaces(), "no network namespace can be made");
}

fn has_only_the_proxy(setup: Setup, cause: &str) {
    let site = Site::start(&[], |_| response(200, "", "reached"));
    let server = setup.start();
    create(&server, "web");
    server.facts(
        "run_command",
        json!({ "sandbox": "web", "command": "echo own >page; python3 -m http.server", "wait_for": "Serving" }),
    );
    let created = server.facts("sandbox_create", json!({ "name": "a", "network": "public", "peers": ["web"] }));
    has(created["note"].str(), "Only programs that use the HTTP proxy");
    for sandbox in ["", "a"] {
        assert_eq!(
            sh(&server, sandbox, &format!("curl -fsS allowed.test:{} web.sandbox:8000/page", site.port)),
            "reachedown\n"
        );
        has(inside(&server, sandbox, &probe("allowed.test", site.port))["note"].str(), "the HTTP proxy in $http_proxy");
    }
    let doctor = server.setup.cli(&["doctor"]).ok();
    has(&doctor, &format!("only programs that use an HTTP proxy can connect from a workspace, since {cause}"));
}

#[test]
fn a_flood_of_lookups_and_connections_leaves_other_workspaces_theirs() {
    let (port, site) = (counter(), Site::start(&[], |_| response(200, "", "reached")));
    let server = Setup::new(LISTED).with_test_hosts().start();
    for name in ["flood", "calm"] {
        server.facts("sandbox_create", json!({ "name": name, "domains": ["allowed.test"] }));
    }
    let flood = format!(
        "import socket, time
held = [socket.socket() for _ in range(900)]
for each in held:
    each.setblocking(False)
    each.connect_ex(('allowed.test', {port}))
asker = socket.socket(type=socket.SOCK_DGRAM)
print('flooding')
for number in range(2_000_000):
    asker.sendto(bytes(5) + b'\\1' + bytes(6) + b'\\x08%08d\\x04test\\0\\0\\1\\0\\1' % number, ('127.0.0.1', 53))
time.sleep(600)"
    );
    let job = server.facts(
        "run_command",
        json!({ "sandbox": "flood", "command": "python3", "stdin": flood, "wait_for": "flooding" }),
    );
    for sandbox in ["", "calm"] {
        assert_eq!(sh(&server, sandbox, &format!("curl -fsS allowed.test:{}", site.port)), "reached");
    }
    assert_eq!(server.job(&job["job"])["status"], "running");
    server.facts("control_job", json!({ "job": job["job"], "signal": "KILL" }));
    eventually("its own connections work again", || {
        inside(&server, "flood", &probe("allowed.test", site.port))["exit_code"] == 0
    });
}
