//! A token never reaches a workspace in which a stronger token works.

use crate::peers::serve_name;
use crate::sandboxes::{create, sh};
use crate::support::git_host::GitHost;
use crate::support::server::send;
use crate::support::*;

fn start(top: &str) -> (GitHost, Server) {
    let host = GitHost::start();
    host.owner.push("one");
    let server = host.setup(top, "").start();
    (host, server)
}

fn token(server: &Server, scopes: &[&str]) -> String {
    server.new_token(&[&["--scope"], scopes].concat())
}

#[track_caller]
fn facts_as(server: &Server, token: &str, tool: &str, arguments: Value) -> Value {
    let mut answer = server.call_as(token, tool, arguments);
    assert_eq!(answer.json["result"]["isError"], false, "{}", answer.text);
    answer.json["result"]["structuredContent"].take()
}

fn names(server: &Server, token: &str) -> Vec<Value> {
    let listed = facts_as(server, token, "sandbox_list", json!({}));
    listed["sandboxes"].as_array().unwrap().iter().map(|sandbox| sandbox["name"].clone()).collect()
}

#[test]
fn a_weaker_token_finds_nothing_of_a_sandbox_by_any_way() {
    let (_host, mut server) = start("");
    let (weak, with_git) = (token(&server, &["sandbox"]), token(&server, &["sandbox", "git"]));
    facts_as(&server, &with_git, "sandbox_create", json!({ "name": "hidden", "repositories": ["app"] }));
    facts_as(&server, &weak, "sandbox_create", json!({ "name": "own", "peers": ["hidden"] }));
    create(&server, "strongest");
    server.facts("sandbox_snapshot", json!({ "sandbox": "hidden", "name": "one" }));
    server.restart();
    serve_name(&server, &with_git, "hidden");
    let job = server.facts(
        "run_command",
        json!({ "sandbox": "hidden", "command": "echo ready; cat", "tty": true, "wait_for": "ready" }),
    )["job"]
        .take();

    let hidden = |more: Value| {
        Value::Object(
            [("sandbox".into(), "hidden".into())].into_iter().chain(more.as_object().unwrap().clone()).collect(),
        )
    };
    for (tool, arguments) in [
        ("run_command", hidden(json!({ "command": "env" }))),
        ("run_code", hidden(json!({ "code": "1" }))),
        ("read_file", hidden(json!({ "path": "name" }))),
        ("write_file", hidden(json!({ "path": "name", "content": "" }))),
        ("list_directory", hidden(json!({}))),
        ("read_job", hidden(json!({}))),
        ("read_job", json!({ "job": job })),
        ("control_job", json!({ "job": job, "input": "typed\n" })),
        ("share", hidden(json!({ "port": 8000 }))),
        ("sandbox_browse", hidden(json!({ "url": "localhost:8000" }))),
        ("sandbox_update", hidden(json!({ "network": "public" }))),
        ("sandbox_snapshot", hidden(json!({ "name": "two" }))),
        ("sandbox_restore", hidden(json!({ "name": "one" }))),
        ("sandbox_stop", hidden(json!({}))),
        ("sandbox_stop", hidden(json!({ "delete": true }))),
        ("sandbox_create", json!({ "name": "fork", "from": "hidden@one" })),
        ("copy_files", json!({ "from_sandbox": "hidden", "from": "name", "to_sandbox": "own", "to": "name" })),
        ("copy_files", json!({ "from_sandbox": "own", "from": ".", "to_sandbox": "hidden", "to": "planted" })),
    ] {
        has(&server.call_as(&weak, tool, arguments).text, "There is no sandbox `hidden`. The sandboxes are: own.");
    }
    for request in [
        server.get("/sandbox/hidden/status"),
        server.post("/sandbox/hidden/stop"),
        server.post("/sandbox/hidden/run").json(&json!({ "code": "1" })),
    ] {
        assert_eq!(send(request.bearer_auth(&weak)).status, 404);
    }
    has(&server.call_as(&weak, "sandbox_create", json!({ "name": "hidden" })).text, "Choose another.");
    let resource = |uri: &str| send(server.request("resources/read", json!({ "uri": uri })).bearer_auth(&weak)).text;
    assert!(
        !resource("sandbox://list").contains("strongest") && !resource("sandbox://hidden/status").contains("ready")
    );
    assert!(!server.call_as(&weak, "read_job", json!({})).text.contains("hidden"));
    let by_peer = facts_as(
        &server,
        &weak,
        "run_command",
        json!({ "sandbox": "own", "command": "curl -sS hidden.sandbox:8000/name" }),
    );
    assert_eq!(by_peer["exit_code"], 7, "{by_peer}");
    assert_eq!((&server.job(&job)["status"], &server.job(&job)["stdout"]), (&json!("running"), &json!("ready\n")));

    // A fork needs what its source does, and what its own creator has.
    facts_as(&server, &with_git, "sandbox_create", json!({ "name": "fork", "from": "hidden@one" }));
    server.facts("sandbox_update", json!({ "sandbox": "fork", "repositories": [] }));
    server.facts("sandbox_create", json!({ "name": "stronger-fork", "from": "own" }));
    assert_eq!(names(&server, &weak), ["own"]);
    assert_eq!(names(&server, &with_git), ["fork", "hidden", "own"]);
    assert_eq!(names(&server, &token(&server, &["host"])), ["own"]);
    assert_eq!(names(&server, &server.token).len(), 5);
    let throwaway = server.facts("run_code", json!({ "code": "require('fs').writeFileSync('made', '')" }));
    has(&server.call_as(&with_git, "read_job", json!({ "job": throwaway["job"] })).text, "There is no sandbox");
}

#[test]
fn a_sandbox_that_gains_a_right_loses_the_weaker_tokens_jobs_and_links() {
    let (_host, server) = start("");
    let weak = token(&server, &["sandbox"]);
    create(&server, "db");
    for (name, change) in [("given", json!({ "repositories": ["app"] })), ("connected", json!({ "peers": ["db"] }))] {
        facts_as(&server, &weak, "sandbox_create", json!({ "name": name }));
        serve_name(&server, &weak, name);
        let link = |mut arguments: Value| {
            arguments["sandbox"] = name.into();
            facts_as(&server, &weak, "share", arguments)["url"].str().to_owned()
        };
        let (download, upload) = (link(json!({ "path": "name" })), link(json!({ "path": "new", "upload": true })));
        assert_eq!(send(server.http.get(&download)).status, 200);

        let mut change = change;
        change["sandbox"] = name.into();
        has(server.facts("sandbox_update", change)["note"].str(), "From now on, only a token with");
        assert!(server.pids("python3 -m http.server").is_empty() && names(&server, &weak).is_empty());
        assert_eq!(send(server.http.get(&download)).status, 404);
        assert_ne!(send(server.http.put(&upload).body("planted")).status, 200);
        assert_eq!(sh(&server, name, "ls"), "name\n");
    }
}

#[test]
fn the_host_workspace_needs_git_unless_the_owner_gives_it_no_repository() {
    let (host, mut server) = start("");
    let without_git = token(&server, &["host"]);
    let clone = format!("git clone -q {}", host.url("app.git"));
    let job = server.run(&clone)["job"].take();
    for (tool, arguments) in [
        ("read_file", json!({ "path": "app/version" })),
        ("read_job", json!({ "job": job })),
        ("share", json!({ "path": "app" })),
    ] {
        has(&server.call_as(&without_git, tool, arguments).text, "needs the scopes host and git");
    }
    assert_eq!(facts_as(&server, &without_git, "read_job", json!({}))["jobs"], json!([]));
    server.setup.cli(&["doctor"]).ok();

    server.setup.config = format!("agent.repositories = []\n{}", server.setup.config);
    server.restart();
    assert_eq!(facts_as(&server, &without_git, "run_command", json!({ "command": "rm -r app" }))["exit_code"], 0);
    has(server.run(&clone)["note"].str(), "agent.repositories does not give the host workspace app");
}

#[test]
fn the_host_workspace_reaches_a_sandbox_only_while_all_who_are_there_may() {
    let (_host, server) = start("agent.repositories = []");
    let without_git = token(&server, &["host"]);
    create(&server, "db");
    serve_name(&server, &server.token, "db");
    let fetch = json!({ "command": "curl -sS db.sandbox:8000/name" });
    let reaches = |token: &str| facts_as(&server, token, "run_command", fetch.clone())["stdout"] == "db\n";
    assert_eq!([&server.token, &without_git, &server.token].map(|token| reaches(token)), [true, false, true]);

    // This process has cleared its job's mark, and is still there to use another's connection.
    facts_as(&server, &without_git, "run_command", json!({ "command": "ulimit -Sx unlimited; sleep 617 >&- 2>&- &" }));
    assert!(!reaches(&server.token));
    server.sh("pkill -x sleep");
    eventually("it is reached again", || reaches(&server.token));
}

#[test]
fn where_git_is_not_offered_the_scope_host_sees_everything() {
    let server = Server::start();
    create(&server, "a");
    assert_eq!(names(&server, &token(&server, &["host"])), ["a"]);
    assert!(names(&server, &token(&server, &["sandbox", "git"])).is_empty());
}
