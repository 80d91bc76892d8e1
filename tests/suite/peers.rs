//! One sandbox's ports, from another and from the host workspace.

use crate::connections::{probe, refusal};
use crate::sandboxes::{create, inside, listed, sh};
use crate::support::site::{Site, response};
use crate::support::*;

/// Serves the sandbox's name as `/name`, on its loopback.
pub fn serve_name(server: &Server, token: &str, sandbox: &str) {
    let command = format!("echo {sandbox} >name; python3 -m http.server --bind 127.0.0.1");
    let started =
        server.call_as(token, "run_command", json!({ "sandbox": sandbox, "command": command, "wait_for": "Serving" }));
    assert_eq!(started.json["result"]["structuredContent"]["matched"], true, "{}", started.text);
}

#[test]
pub fn a_sandbox_reaches_its_peers_and_nothing_else() {
    let server = Server::start();
    for name in ["My_Db", "other"] {
        create(&server, name);
        serve_name(&server, &server.token, name);
    }
    let created = server.facts("sandbox_create", json!({ "name": "app", "peers": ["My_Db.sandbox", "later"] }));
    assert_eq!((&created["peers"], &created["network"]), (&json!(["My_Db", "later"]), &json!("none")));
    has(created["note"].str(), "There is no sandbox later yet.");
    assert_eq!(sh(&server, "app", "curl -fsS My_Db.sandbox:8000/name"), "My_Db\n");
    has(inside(&server, "app", "curl -fsS other.sandbox:8000")["note"].str(), "sandbox_update can add it to peers");
    has(inside(&server, "app", "curl -fsS https://a.test")["note"].str(), "this sandbox has no network");
    has(inside(&server, "My_Db", "curl -fsS app.sandbox:8000")["note"].str(), "not among this sandbox's peers");
    assert_eq!(server.sh("curl -fsS my_db.sandbox:8000/name other.sandbox:8000/name"), "My_Db\nother\n");

    server.facts("sandbox_create", json!({ "name": "fork", "from": "app" }));
    assert_eq!(sh(&server, "fork", "curl -fsS my_db.sandbox:8000/name"), "My_Db\n");
    server.refuses("sandbox_update", json!({ "sandbox": "app", "peers": ["db:5432"] }), Kind::Invalid, "with no port");
}

#[test]
fn a_peer_that_is_unknown_not_listening_stopped_or_deleted_refuses_the_connection() {
    let mut server = Server::start();
    server.facts("sandbox_create", json!({ "name": "app", "peers": ["db"] }));
    server.restart();
    let refused = |reason: &str| ["", "app"].map(|sandbox| has(&refusal(&server, sandbox, "db.sandbox", 8000), reason));
    refused("there is no sandbox db");
    create(&server, "db");
    refused("nothing listens on that port");
    let waiting = server.start_job(
        "app",
        &format!("until ({}) 2>&-; do sleep 0.1; done; curl -fsS db.sandbox:8000/name", probe("db.sandbox", 8000)),
    );
    serve_name(&server, &server.token, "db");
    let waited = server.facts("read_job", json!({ "job": waiting }));
    assert_eq!((waited["stdout"].str(), waited["note"].as_str()), ("started\ndb\n", None));
    for sandbox in ["", "app", "db"] {
        has(inside(&server, sandbox, &probe("db", 8000))["note"].str(), "that sandbox's address is db.sandbox");
        assert_eq!(sh(&server, sandbox, "curl -fsS db.sandbox:8000/name"), "db\n");
    }
    // The connection that has just ended is still in the way of a server that listens at the same port.
    serve_name(&server, &server.token, "app");

    server.facts("sandbox_stop", json!({ "sandbox": "db" }));
    refused("the sandbox db is stopped");
    assert_eq!(listed(&server)[1]["state"], "stopped");
    server.facts("sandbox_stop", json!({ "sandbox": "db", "delete": true }));
    refused("there is no sandbox db");
}

#[test]
fn a_peer_lends_none_of_its_network_and_taking_it_away_ends_its_connections() {
    let site = Site::start(&[], |_| response(200, "", "reached"));
    let server = Setup::new("sandboxes.private_hosts = [\"localhost\"]").start();
    server.facts("sandbox_create", json!({ "name": "db", "network": "public" }));
    server.facts("sandbox_create", json!({ "name": "app", "peers": ["db"] }));
    assert_eq!(
        sh(&server, "db", &format!("curl -fsS localhost:{0}; curl -fsS -x 127.0.0.1:3128 localhost:{0}", site.port)),
        "reachedreached"
    );
    for port in [site.port, 3128] {
        has(&refusal(&server, "app", "db.sandbox", port), "nothing listens");
        server.refuses("share", json!({ "sandbox": "db", "port": port }), Kind::NotFound, "Nothing listens");
    }

    serve_name(&server, &server.token, "db");
    let command = format!("{}; echo open; cat <&3; echo ended", probe("db.sandbox", 8000));
    let job =
        server.facts("run_command", json!({ "sandbox": "app", "command": command, "wait_for": "open" }))["job"].take();
    server.facts("sandbox_update", json!({ "sandbox": "app", "peers": [] }));
    assert_eq!(server.facts("read_job", json!({ "job": job }))["stdout"], "open\nended\n");
}

#[test]
fn a_connection_that_waits_for_its_turn_is_noted() {
    let server = Server::start();
    server.facts("sandbox_create", json!({ "name": "app" }));
    let script = "import socket
server = socket.create_server(('', 8000), backlog=400)
held = [socket.create_connection(('app.sandbox', 8000), timeout=3) for _ in range(300)]";
    let job = server.finished("run_command", json!({ "sandbox": "app", "command": "python3", "stdin": script }));
    has(job["note"].str(), "too many connections");
}
