//! The right to use git belongs to a job.

use crate::support::git_host::GitHost;
use crate::support::*;

const LIST: &str = "git ls-remote git@localhost:app HEAD";

fn start(top: &str) -> (GitHost, Server) {
    let host = GitHost::start();
    host.owner.push("one");
    let server = host.setup(top, "").start();
    (host, server)
}

fn run_as(server: &Server, token: &str, arguments: Value) -> Value {
    server.call_as(token, "run_command", arguments).json["result"]["structuredContent"].take()
}

/// Starts a job that runs `command` once the file `go` is there.
fn start_waiting(server: &Server, token: &str, command: &str) -> Value {
    let command = format!("echo ready; until [ -e go ]; do sleep 0.05; done; {command}");
    run_as(server, token, json!({ "command": command, "wait_for": "ready" }))["job"].take()
}

fn finish(server: &Server, job: &Value) -> Value {
    server.put("go", "");
    server.facts("read_job", json!({ "job": job }))
}

fn client_of(server: &Server, job: &Value) -> String {
    server.trail(&["--event", "result", "--grep", job.str()])[0]["client"].str().to_owned()
}

#[test]
fn it_takes_the_scope_and_a_sandbox_has_only_what_it_was_given() {
    let (host, server) = start("");
    let list = format!("git ls-remote {}", host.url("app.git"));
    for scopes in [["host", "git"], ["host", "github"]] {
        let token = server.new_token(&[&["--scope"], &scopes[..]].concat());
        let result = run_as(&server, &token, json!({ "command": list }));
        assert_eq!(result["exit_code"], 0, "{result}");
        assert!(server.tools(&token).iter().any(|tool| tool["name"] == "git_repositories"));
    }

    let without = server.new_token(&["--scope", "sandbox"]);
    let given = json!({ "name": "given", "repositories": ["app"] });
    has(&server.call_as(&without, "sandbox_create", given.clone()).text, "repositories needs the scope `git`");
    server.refuses("sandbox_create", json!({ "name": "a", "repositories": ["ap"] }), Kind::NotFound, ": app");
    server.facts("sandbox_create", given);
    server.facts("sandbox_create", json!({ "name": "other" }));
    server.git("given", &list);
    assert!(server.tools(&without).iter().all(|tool| tool["name"] != "git_repositories"));
    server.call_as(&without, "sandbox_create", json!({ "name": "own" }));
    has(
        run_as(&server, &without, json!({ "sandbox": "own", "command": list }))["note"].str(),
        "only for a token with the scope `git`",
    );
    let other = server.facts(
        "run_command",
        json!({ "sandbox": "other", "command": format!("env | grep ^GIT_CONFIG_COUNT; {list}") }),
    );
    assert_eq!((&other["exit_code"], &other["stdout"]), (&json!(128), &json!("")));
    has(other["note"].str(), "This one lacks: app.");
    let unlisted = json!({ "sandbox": "other", "command": format!("git ls-remote {}", host.url("else.git")) });
    assert!(!server.facts("run_command", unlisted).to_string().contains("listed repositor"));
    let code = format!("import os; os.system('{LIST}')");
    has(
        server.facts("run_code", json!({ "sandbox": "given", "language": "python", "code": code }))["stdout"].str(),
        "HEAD",
    );

    let mut server = server;
    server.restart();
    server.git("given", &list);
}

#[test]
fn a_ticket_is_of_no_use_in_another_workspace_or_after_its_job() {
    let (host, mut server) = start("");
    host.owner.git("git clone -q --bare . ../lib.git");
    server.setup.config += &host.listing("lib");
    server.restart();
    server.facts("sandbox_create", json!({ "name": "a", "repositories": ["app"] }));
    let job = start_waiting(&server, &server.token, "true");
    let ticket =
        server.sh("grep -hzs '^GIT_CONFIG_VALUE_1=' $(pgrep -f 'unti[l]' | sed 's|.*|/proc/&/environ|') | tr -d '\\0'");
    let stolen = ticket.replacen('=', "='", 1) + "'";
    let forged = ticket.replacen('=', "='", 1).replacen(": e", ": f", 1) + "'";
    // The limit that security.md states: those who share a workspace can borrow a running job's right.
    server.git("", &format!("{stolen} {LIST}"));
    server.git_fails("a", &format!("{stolen} {LIST}"), "from no job of this workspace");
    server.git_fails("", &format!("{forged} {LIST}"), "from no job of this workspace");
    server.git_fails(
        "a",
        "url=$(git ls-remote --get-url git@localhost:app); git ls-remote ${url%app}lib",
        "This sandbox was not given lib",
    );
    finish(&server, &job);
    server.git_fails("", &format!("{stolen} {LIST}"), "has ended, and its right to use git with it");

    server.sh(&format!("(until [ -e later ]; do sleep 0.05; done; {LIST}) >left 2>&1 &"));
    server.put("later", "");
    eventually("the process that was left is refused", || {
        read(server.file("left")).contains("Run git in the foreground")
    });
    assert_eq!(server.trail(&["--event", "refusal", "--grep", "has ended"]).len(), 2);
}

#[test]
fn revoking_a_client_ends_the_right_of_its_running_jobs() {
    let (_host, server) = start("");
    let job = start_waiting(&server, &server.new_token(&["--scope", "host", "git"]), LIST);
    let others = start_waiting(&server, &server.token, LIST);
    server.setup.cli(&["clients", "revoke", &client_of(&server, &job)]).ok();
    has(finish(&server, &job)["stderr"].str(), "was revoked");
    assert_eq!(finish(&server, &others)["exit_code"], 0);
}

#[test]
fn revoking_and_pause_cut_a_transfer_off() {
    let (host, server) = start("");
    host.owner.git("head -c 2000000 /dev/urandom >large");
    host.owner.push("two");
    host.fault("stall");
    let clone = json!({ "command": "git clone git@localhost:app $RANDOM", "wait_seconds": 0 });
    let job = run_as(&server, &server.new_token(&["--scope", "host", "git"]), clone.clone())["job"].take();
    eventually("the clone is under way", || host.path("stalled").exists());
    server.setup.cli(&["clients", "revoke", &client_of(&server, &job)]).ok();
    assert_eq!(server.facts("read_job", json!({ "job": job }))["exit_code"], 128);

    // This process has shed its job's mark and group, so only the server can stop it.
    let escaped =
        "setsid bash -c 'ulimit -Sx unlimited; git clone git@localhost:app $RANDOM; echo $? >ended' & sleep 600";
    let requests = || read(host.path("git-requests")).lines().count();
    let before = requests();
    server.start_job("", escaped);
    eventually("the second clone is under way", || requests() > before);
    server.press("pause", "");
    eventually("the second clone is cut off", || read(server.file("ended")) == "128\n");

    server.press("resume", "");
    host.fault("");
    server.git("", "git clone -q git@localhost:app; git -C app fsck");
}

#[test]
fn each_operation_counts_against_the_clients_quota() {
    let (_host, server) = start("limits.calls_per_minute = 5");
    server.git_fails("", &format!("for n in $(seq 20); do {LIST}; done"), "over its 5 calls a minute");
    assert!((4..=6).contains(&server.git_trail("list").len()));

    // The right is lost between the two requests of a push.
    let (_host, server) = start("limits.run_minutes_per_day = 0.2");
    server.git("", "git clone -q git@localhost:app; printf '#!/bin/sh\nuntil [ -e ../go ]; do echo ready; sleep 0.1; done' >hook; install -D hook app/.git/hooks/pre-push");
    let push = json!({ "command": "git -C app push origin HEAD:agent/a", "wait_for": "ready" });
    let job = run_as(&server, &server.token, push)["job"].take();
    parallel(12, |_| server.call("run_command", json!({ "command": "sleep 1" })));
    server.put("go", "");
    has(server.facts("read_job", json!({ "job": job }))["stderr"].str(), "remote: This client has used its");
}
