//! The host workspace is a sandbox too: what it reaches, and what works there.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};

use crate::connections::{probe, refusal};
use crate::sandboxes::{create, inside, sh};
use crate::support::registry::Registry;
use crate::support::site::{Site, response};
use crate::support::*;

#[test]
fn the_machines_loopback_and_abstract_sockets_are_closed_until_the_owner_opens_them() {
    let [listed, unlisted] = [(); 2].map(|()| Site::start(&[], |_| response(200, "", "reached")));
    let name = format!("mcp-sandbox-test-{}", listed.port);
    let _socket = UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name).unwrap()).unwrap();
    let to_socket = format!("python3 -c 'import socket; socket.socket(socket.AF_UNIX).connect(\"\\0{name}\")'");
    let config = format!("sandboxes.private_hosts = [\"localhost:{}\"]\n", listed.port);
    for setup in [Setup::new(&config), Setup::new(&config).for_ordinary_user()] {
        let mut server = setup.start();
        for port in [unlisted.port, server.setup.port] {
            has(&refusal(&server, "", "127.0.0.1", port), &format!("list localhost:{port} in sandboxes.private_hosts"));
        }
        has(server.run(&to_socket)["note"].str(), "agent.network = \"host\"");
        assert_eq!(server.sh(&format!("curl -fsS localhost:{0} 127.0.0.1:{0}", listed.port)), "reachedreached");
        // A script that waits for a server of its own gets no advice.
        assert_eq!(server.run(&format!("({}) 2>&-; true", probe("localhost", unlisted.port)))["note"], Value::Null);
        // What the workspace may reach is no page of its own.
        server.refuses("share", json!({ "port": listed.port }), Kind::NotFound, "Nothing listens");
        has(&server.setup.cli(&["doctor"]).ok(), "ok    network: the host workspace reaches public addresses");

        server.setup.config += "agent.network = \"host\"";
        server.restart();
        server.sh(&format!("{to_socket} && {}", probe("localhost", unlisted.port)));
        has(&server.setup.cli(&["doctor"]).ok(), "warn  network: with agent.network = \"host\"");
    }
    assert!(unlisted.seen.lock().unwrap().is_empty());
}

#[test]
fn its_network_is_the_owners_choice_and_not_the_sandboxes() {
    let site = Site::start(&[], |_| response(200, "", "reached"));
    for (config, cure) in [
        ("sandboxes.network = \"none\"", None),
        ("agent = { network = \"domains\", domains = [\"Allowed.test\"] }", None),
        ("agent = { network = \"domains\", domains = [\"other.test\"] }", Some("agent.domains")),
        ("agent.network = \"none\"", Some("agent.network")),
    ] {
        let server =
            Setup::new(&format!("sandboxes.private_hosts = [\"allowed.test\"]\n{config}")).with_test_hosts().start();
        let job = server.run(&format!("curl -fsS allowed.test:{}", site.port));
        match cure {
            Some(cure) => has(job["note"].str(), cure),
            None => assert_eq!(job["stdout"], "reached", "{job}"),
        }
    }
    for (config, reason) in [
        ("agent.network = \"lan\"", "`none`, `domains`, `public`, `host`"),
        ("agent.network = \"domains\"", "set both"),
        ("agent = { network = \"domains\", domains = [\"https://a.test\"] }", "with no scheme or port"),
        ("agent.repositories = [\"site\"]", "agent.repositories names `site`"),
    ] {
        Setup::new(config).cli(&["check-config"]).fails(reason);
    }
}

#[test]
fn its_registries_stay_in_reach_and_code_runs_there_in_a_session_with_packages() {
    let registry = Registry::start();
    registry.add_npm("left", "1.0.0", json!({}));
    registry.add_npm("right", "2.0.0", json!({}));
    let server = registry.setup("agent.env = { PYTHONPATH = \"/own\", TOKEN = \"given\" }").start();
    assert_eq!(server.sh("mkdir app; cd app; npm install --silent right; ls node_modules"), "right\n");
    assert!(server.sh("echo $PYTHONPATH").starts_with("/own:"));

    let cell = |code: &str, packages: &[&str]| {
        server.finished("run_code", json!({ "session": true, "code": code, "packages": packages }))
    };
    cell("kept = require('left'); require('fs').writeFileSync('made', process.env.TOKEN)", &["left"]);
    assert_eq!(cell("kept", &[])["value"], "'left 1.0.0'");
    assert_eq!(read(server.file("made")), "given");
    assert_eq!(server.sh("node -p 'require(\"left\")'"), "left 1.0.0\n");
    server.refuses(
        "run_code",
        json!({ "session": true, "code": "1", "network": "public" }),
        Kind::Invalid,
        "host workspace",
    );
    let only_sandboxes = server.new_token(&["--scope", "sandbox"]);
    for (tool, arguments) in
        [("run_code", json!({ "session": true, "code": "1" })), ("sandbox_browse", json!({ "url": "about:blank" }))]
    {
        has(&server.call_as(&only_sandboxes, tool, arguments).text, "lacks the scope `host`");
    }
}

#[test]
fn its_dev_server_can_be_browsed() {
    let server = Server::start();
    server.put("index.html", "<h1>From the host</h1><script>fetch('http://localhost:8101').catch(() => {})</script>");
    server.facts("run_command", json!({ "command": "python3 -m http.server 8100", "wait_for": "Serving" }));
    has(&server.texts("sandbox_browse", json!({ "url": "localhost:8100" }))[0], "From the host");
    let own = json!({ "url": format!("localhost:{}", server.setup.port) });
    server.refuses("sandbox_browse", own, Kind::Invalid, "agent.network");
}

#[test]
fn it_can_make_namespaces_and_sees_no_sandbox_even_where_the_owner_shows_the_runners_directory() {
    let server = Setup::new("agent.read_only = [\"state/runner/sandboxes\"]").for_ordinary_user().start();
    create(&server, "a");
    sh(&server, "a", "echo secret >file");
    server.press("pause", "");
    server.press("resume", "");
    server.denied(
        "",
        &format!("cat {}", server.setup.path("state/runner/sandboxes/a/workspace/file").display()),
        "No such file",
    );
    assert_eq!(server.sh("bwrap --ro-bind / / --unshare-user --uid 0 id -u"), "0\n");
    assert_ne!(inside(&server, "a", "bwrap --ro-bind / / --unshare-user true")["exit_code"], 0);
    server.denied("", "python3 -c 'import socket; socket.socket(socket.AF_VSOCK)'", "not permitted");
}
