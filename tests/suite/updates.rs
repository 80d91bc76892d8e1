//! `sandbox_update`.

use crate::sandboxes::{create, inside, listed, sh};
use crate::support::git_host::GitHost;
use crate::support::site::{Site, response};
use crate::support::*;

fn update(server: &Server, mut changes: Value) -> Value {
    changes["sandbox"] = "a".into();
    server.facts("sandbox_update", changes)
}

#[test]
pub fn network_is_given_to_running_jobs_and_taken_from_open_connections_and_outlasts_a_restart() {
    let site = Site::start(&[], |_| response(200, "", "reached"));
    let mut server = Setup::new("sandboxes.private_hosts = [\"localhost\"]").start();
    server.facts("sandbox_create", json!({ "name": "a", "files": [{ "path": "kept", "content": "kept" }] }));
    let curl = format!("curl -fs --noproxy '' localhost:{}", site.port);
    let waiting = server.start_job("a", &format!("until {curl}; do sleep 0.05; done"));
    assert_eq!(update(&server, json!({ "domains": ["localhost"], "auto_stop_minutes": 5 }))["network"], "domains");
    assert_eq!(server.facts("read_job", json!({ "job": waiting }))["stdout"], "started\nreached");

    server.restart();
    let info = &listed(&server)[0];
    assert_eq!(
        [&info["domains"], &info["auto_stop_minutes"], &info["size"]],
        [&json!(["localhost"]), &json!(5), &json!("medium")]
    );
    assert_eq!(sh(&server, "a", &format!("cat kept; {curl}")), "keptreached");

    let tunnel = format!(
        "exec 3<>/dev/tcp/127.0.0.1/3128; printf 'CONNECT localhost:{} HTTP/1.1\\r\\n\\r\\n' >&3; cat <&3",
        site.port
    );
    let open =
        server.facts("run_command", json!({ "sandbox": "a", "command": tunnel, "wait_for": "200" }))["job"].take();
    assert_eq!(update(&server, json!({ "network": "public" }))["domains"], Value::Null);
    assert_eq!(server.job(&open)["status"], "running");
    update(&server, json!({ "network": "none" }));
    assert_eq!(server.facts("read_job", json!({ "job": open }))["status"], "exited");
    assert_eq!(inside(&server, "a", &curl)["stdout"], "");
}

#[test]
fn it_keeps_to_the_owners_limits_and_a_refusal_changes_nothing() {
    let server = Setup::new("sandboxes.network = \"domains\"\nsandboxes.domains = [\"*.example.com\"]").start();
    create(&server, "a");
    for (changes, kind, reason) in [
        (json!({ "sandbox": "a", "size": "large", "network": "public" }), Kind::Invalid, "sandboxes.network"),
        (json!({ "sandbox": "a", "size": "large", "domains": ["example.org"] }), Kind::Invalid, "sandboxes.network"),
        (
            json!({ "sandbox": "a", "size": "large", "network": "domains" }),
            Kind::Invalid,
            "network=domains and domains",
        ),
        (json!({ "sandbox": "a", "size": "large", "repositories": ["x"] }), Kind::NotFound, "`x`"),
        (json!({ "sandbox": "a" }), Kind::Invalid, "auto_stop_minutes"),
        (json!({ "sandbox": "b", "size": "large" }), Kind::NotFound, "`b`"),
    ] {
        server.refuses("sandbox_update", changes, kind, reason);
    }
    assert_eq!([&listed(&server)[0]["size"], &listed(&server)[0]["network"]], ["medium", "none"]);
    let refused = inside(&server, "a", "curl https://example.org");
    assert!(refused["note"].str().ends_with("The owner can add it to sandboxes.domains."), "{refused}");
}

#[test]
fn a_sandbox_grows_while_it_runs_and_is_stopped_to_shrink() {
    let server = Server::start();
    if server.facts("sandbox_create", json!({ "name": "a", "size": "small" }))["unenforced_limits"].is_array() {
        return skipped("there are no cgroups");
    }
    let job = server.start_job("a", "echo kept >file; sleep 600");
    let hungry = "python3 -c 'b\"x\" * (700 << 20)'";
    has(inside(&server, "a", hungry)["note"].str(), "sandbox_update can give the sandbox a larger size");
    update(&server, json!({ "size": "medium" }));
    sh(&server, "a", hungry);
    assert_eq!(server.job(&job)["status"], "running");
    has(update(&server, json!({ "size": "small" }))["note"].str(), "stopped for that, which ended its jobs");
    assert_eq!([&server.job(&job)["reason"], &inside(&server, "a", hungry)["reason"]], ["stopped", "memory"]);
    assert_eq!(sh(&server, "a", "cat file"), "kept\n");
}

#[test]
pub fn repositories_are_given_with_the_scope_and_taken_from_running_jobs() {
    let host = GitHost::start();
    host.owner.push("one");
    let server = host.setup("", "").start();
    create(&server, "a");
    let list = format!("git ls-remote {}", host.url("app.git"));
    let without = server.new_token(&["--scope", "sandbox"]);
    server.call_as(&without, "sandbox_create", json!({ "name": "own" }));
    has(inside(&server, "a", &list)["note"].str(), "sandbox_update");
    has(
        &server.call_as(&without, "sandbox_update", json!({ "sandbox": "own", "repositories": ["app"] })).text,
        "needs the scope `git`",
    );
    update(&server, json!({ "repositories": ["app"] }));
    server.git("a", &list);
    let cell = json!({ "sandbox": "a", "session": true, "language": "python", "code": format!("import os; os.system('{list}')") });
    assert_eq!(server.facts("run_code", cell)["value"], "0");

    let job = server.start_job("a", &format!("until [ -e go ]; do sleep 0.05; done; {list}"));
    has(update(&server, json!({ "repositories": [] }))["note"].str(), "It no longer has app");
    sh(&server, "a", "touch go");
    has(server.facts("read_job", json!({ "job": job }))["stderr"].str(), "This sandbox was not given app");
}
