//! What leaves a sandbox through its proxy, which every workspace has.

use std::net::TcpListener;
use std::sync::{Arc, Mutex};

use crate::sandboxes::{create, inside, sh};
use crate::support::server::send;
use crate::support::site::{Site, response};
use crate::support::*;

#[test]
pub fn traffic_leaves_only_as_the_sandbox_and_the_owner_allow() {
    let page = |request: site::Request| response(200, "", request.path());
    let listed = Site::start(&[], page);
    let unlisted = Site::start(&[], page);
    let tls = Site::start(&["localhost"], page);
    let server =
        Setup::new(&format!("sandboxes.private_hosts = [\"localhost:{}\", \"localhost:{}\"]", listed.port, tls.port))
            .start();
    create(&server, "none");
    server.facts(
        "sandbox_create",
        json!({ "name": "public", "network": "public", "files": [{ "path": "ca.pem", "content": tls.authority }] }),
    );
    server.facts("sandbox_create", json!({ "name": "named", "domains": ["localhost"] }));
    server.facts("sandbox_create", json!({ "name": "other", "domains": ["*.example.com"] }));
    // The stand-ins are on the host's loopback, and by default `localhost` means the sandbox's own.
    let through = |sandbox, command: String| {
        inside(
            &server,
            sandbox,
            &format!("unset no_proxy NO_PROXY; export {{http,https}}_proxy=http://127.0.0.1:3128; {command}"),
        )
    };
    let curl = |sandbox, host, port| through(sandbox, format!("curl -fsS 'http://{host}:{port}/a?b'"));
    for sandbox in ["public", "named"] {
        assert_eq!(curl(sandbox, "localhost", listed.port)["stdout"], "/a?b");
    }
    assert_eq!(
        through("public", format!("curl -fsS --cacert ca.pem https://localhost:{}/tls", tls.port))["stdout"],
        "/tls"
    );
    for (sandbox, host, port, cure) in [
        ("none", "localhost", listed.port, "sandbox_update can give it network=public"),
        ("other", "localhost", listed.port, "not in this sandbox's domains"),
        ("named", "localhost", unlisted.port, "sandboxes.private_hosts"),
        ("public", "127.0.0.1", unlisted.port, "sandboxes.private_hosts"),
        ("public", "[::ffff:127.0.0.1]", unlisted.port, "sandboxes.private_hosts"),
    ] {
        let result = curl(sandbox, host, port);
        assert_eq!(result["exit_code"], 22);
        has(result["note"].str(), cure);
    }
    assert!(unlisted.seen.lock().unwrap().is_empty());

    let url = format!("http://localhost:{}", listed.port);
    through(
        "public",
        format!(
            "git ls-remote {url}/by-git; npm view by-npm --registry {url} --no-update-notifier; \
             python3 -m pip download by-pip -i {url} --disable-pip-version-check"
        ),
    );
    for client in ["GET /by-git", "GET /by-npm", "GET /by-pip"] {
        has(&listed.seen.lock().unwrap().join("\n"), client);
    }
}

/// Asks the proxy for 128 tunnels to the port in `$1`, prints the last answer, and holds them.
const HOLD_TUNNELS: &str = r#"python3 -c '
import socket, sys, time
tunnels = [socket.create_connection(("127.0.0.1", 3128)) for _ in range(128)]
for tunnel in tunnels:
    tunnel.sendall(f"CONNECT localhost:{sys.argv[1]} HTTP/1.1\r\n\r\n".encode())
    tunnel.settimeout(15)
    answer = tunnel.recv(400)
print("held:", answer)
time.sleep(600)'"#;

#[test]
fn all_sandboxes_together_have_a_limit_on_connections_and_the_rest_go_on() {
    raise_descriptor_limit();
    let sink = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = sink.local_addr().unwrap().port();
    let held = Arc::new(Mutex::new(Vec::new()));
    let holder = Arc::downgrade(&held);
    std::thread::spawn(move || {
        while let (Ok((connection, _)), Some(held)) = (sink.accept(), holder.upgrade()) {
            held.lock().unwrap().push(connection);
        }
    });
    let site = Site::start(&[], |_| response(200, "", "reached"));
    let setup = Setup::new("sandboxes.private_hosts = [\"localhost\"]");
    let server = setup.wrapped("exec prlimit --nofile=8192:8192").start();
    let bystander = server.start_job("", "sleep 615");

    let mut last = Value::Null;
    for number in 0..33 {
        let name = format!("greedy-{number}");
        server.facts("sandbox_create", json!({ "name": name, "network": "public" }));
        let command = format!("{HOLD_TUNNELS} {port}");
        last = server.facts("run_command", json!({ "sandbox": name, "command": command, "wait_for": "held:.*\n" }));
    }
    has(last["stdout"].str(), "503");
    has(last["note"].str(), "too many connections");
    assert!((1024..3000).contains(&held.lock().unwrap().len()));

    server.facts("sandbox_create", json!({ "name": "modest", "network": "public" }));
    assert_eq!(sh(&server, "modest", &format!("curl -fsS --noproxy '' localhost:{}", site.port)), "reached");
    assert_eq!(server.job(&bystander)["status"], "running");
    assert_eq!(send(server.get("/health")).status, 200);
}

#[test]
fn documentation_addresses_are_open_until_the_owner_closes_them() {
    let fetch = |config| {
        // In this namespace there is only loopback, so nothing is sent anywhere.
        let setup = Setup::new(config).for_ordinary_user().wrapped("exec bwrap --dev-bind / / --unshare-net");
        let code = "import socket; socket.create_connection(('192.0.2.1', 80))";
        let result =
            setup.call_over_stdio("run_code", json!({ "language": "python", "network": "public", "code": code }));
        result["structuredContent"]["note"].str().to_owned()
    };
    has(&fetch(""), "Network is unreachable");
    has(&fetch("sandboxes.allow_documentation_addresses = false"), "was refused: that is a private address");
}

#[test]
fn connections_that_the_far_end_has_closed_make_room_for_those_that_wait() {
    let site = Site::start(&[], |_| response(200, "", "reached"));
    let server = Setup::new("sandboxes.private_hosts = [\"localhost\"]").start();
    server.facts("sandbox_create", json!({ "name": "a", "network": "public" }));
    // As a client with a pool does, it closes none of them.
    let script = r#"python3 -c '
import socket, sys
pool = [socket.create_connection(("127.0.0.1", 3128), timeout=30) for _ in range(140)]
for connection in pool:
    connection.sendall(f"GET http://localhost:{sys.argv[1]}/ HTTP/1.1\r\n\r\n".encode())
    assert connection.recv(400).endswith(b"reached")'"#;
    sh(&server, "a", &format!("{script} {}", site.port));
}
