//! The two hosts upgrade separately. `scripts/test` builds the last release, and names its programs in `$RELEASE`.

use std::os::unix::fs::MetadataExt;

use crate::support::server::send;
use crate::support::*;

fn released(program: &str) -> Option<String> {
    let directory = std::env::var("RELEASE").inspect_err(|_| skipped("this checkout lacks the last release's commit"));
    Some(format!("{}/{program}", directory.ok()?))
}

/// The release has no `allow_gate_account`, and does what that allows.
fn configure(production: &Production, rest: &str) {
    production.configure("", rest);
    if std::env::var("RELEASE").is_ok_and(|release| production.program[0].starts_with(&release)) {
        production.require_helpers();
    }
}

fn switch_gate(production: &mut Production, program: &str, rest: &str) {
    production.program = vec![program.into()];
    configure(production, rest);
}

/// All that a server can ask of any gate. Returns the approval page of the job that it leaves waiting.
fn work(production: &Production, server: &Server) -> String {
    let app = || json!({ "project": "app" });
    let first = production.push("one");
    assert_eq!(server.facts("prod_deploy", app())["live_revision"], first);
    production.push("broken");
    assert_eq!(server.refuses("prod_deploy", app(), "exited with status 3")["status"], "rolled_back");
    server.refuses("prod_deploy", json!({ "project": "app", "ref": "v9" }), "Push it first");
    production.push("two");
    server.facts("prod_deploy", app());
    assert_eq!(server.facts("prod_rollback", app())["live_revision"], first);
    assert_eq!(server.facts("prod_restart", app())["status"], "succeeded");
    assert_eq!(server.facts("prod_status", json!({}))["projects"][0]["state"], "one");
    assert_eq!(server.facts("prod_logs", json!({ "project": "app", "lines": 1 }))["output"], "restarted\n");
    assert_eq!(server.facts("prod_read_file", json!({ "project": "app", "path": "live" }))["output"], "one\n");
    server.setup.cli(&["doctor"]).ok();

    configure(production, "approval = true");
    let link = server.facts("prod_deploy", app())["approval_url"].str().to_owned();
    let signed_in = send(server.post("/admin/sign-in").form(&[("password", PASSWORD)]));
    let cookie = signed_in.header("set-cookie").split(';').next().unwrap();
    has(&send(server.get("/admin").header("cookie", cookie)).text, link.rsplit('/').next().unwrap());
    send(server.http.get(link).header("cookie", cookie)).text
}

#[test]
fn this_server_works_with_the_last_releases_gate_and_this_gate_takes_over_its_state() {
    let Some(old_gate) = released("mcp-sandbox-gate") else { return };
    let mut production = Production::new("", "");
    switch_gate(&mut production, &old_gate, "");
    let server = production.with_server("");
    has(&owner::text_of(&work(&production, &server)), "+two");
    take_over(&mut production);
}

#[test]
fn this_server_hides_what_a_gate_does_not_offer() {
    let mut production = Production::new("", "");
    // The first gates listed no features and no command in an approval, and refused the requests that came later.
    let script = r#"#!/bin/bash
set -o pipefail
case $SSH_ORIGINAL_COMMAND in *match=* | *changes*) echo '{"error": "It is not known.", "refused": true}'; exit 77 ;; esac
GATE "$@" | sed -E 's/"(features|command)":/"unknown":/'
"#
    .replace("GATE", production::GATE);
    production.program = vec![write_program(production.path("early-gate"), &script).display().to_string()];
    let server = production.with_server("");
    has(&work(&production, &server), "too old to give a diff");
    let mut tools = server.tools(&server.token);
    tools.retain(|tool| tool["name"].str().starts_with("prod_"));
    let listed = json!(tools).to_string();
    assert!(["prod_changes", "prod_cancel", "\"since\"", "\"from\""].iter().all(|name| !listed.contains(name)));
    server.refuses("prod_logs", json!({ "project": "app", "match": "x" }), "is too old");
    server.refuses("prod_changes", json!({ "project": "app" }), "is too old");
}

/// This gate finishes the job that an older one has left waiting.
fn take_over(production: &mut Production) {
    switch_gate(production, production::GATE, "approval = true");
    let shown = production.as_root(&["pending"]).ok();
    has(&shown, "    -one\n    +two");
    let id = shown.split(' ').next().unwrap();
    production.as_root(&["approve", id]).ok();
    assert_eq!(production.finish(&json!({ "job": id }))["status"], "succeeded");
    production.configure("", "");
    production.ask("rollback project=app").ok();
    assert_eq!(production.live(), "one");
}

#[test]
fn the_released_server_works_with_this_gate_and_its_gate_can_take_over_again() {
    let Some((old_server, old_gate)) = released("mcp-sandbox").zip(released("mcp-sandbox-gate")) else {
        return;
    };
    let mut production = Production::new("", "");
    let mut setup = production.setup("");
    // This server has made the key, and the released one must find its own state.
    std::fs::rename(setup.path("state/gateway_key"), setup.path("key")).unwrap();
    std::fs::remove_dir_all(setup.path("state")).unwrap();
    setup.config += "key_file = \"key\"\n";
    setup.program = old_server.into();
    let server = setup.start();
    has(&work(&production, &server), "Approve this change?");

    production.rest();
    switch_gate(&mut production, &old_gate, "approval = true");
    let waiting = production.ask("deploy project=app").ok();
    production.as_root(&["approve", waiting["job"].str()]).ok();
    assert_eq!(production.finish(&waiting)["status"], "succeeded");
    assert_eq!(production.live(), "two");
}

/// A deploy can upgrade the gate, and its job then goes on with the new helper.
#[test]
fn the_released_gates_job_works_with_this_helper() {
    let Some(old_gate) = released("mcp-sandbox-gate") else { return };
    let mut production = Production::new("", "");
    let socket = production.path("helper.sock");
    let with_helper = format!("socket = \"{}\"", socket.display());
    let helper = production.gate(&["step", "project:app", production.dir.path().to_str().unwrap()]);
    let mut listener = std::process::Command::new("systemd-socket-activate");
    listener.args(["--inetd", "--accept", "--listen"]).arg(&socket).arg(helper.get_program()).args(helper.get_args());
    let _listener = Process(listener.stderr(std::process::Stdio::null()).spawn().unwrap());
    eventually("it listens", || socket.exists());

    switch_gate(&mut production, &old_gate, &with_helper);
    let good = production.push("one");
    production.ask("deploy project=app").ok();
    production.push("unhealthy");
    let job = production.ask("deploy project=app").json;
    assert_eq!([&job["status"], &job["live_revision"]], ["rolled_back", &good]);
}

#[test]
fn the_packages_of_a_sandbox_of_format_1_still_import_beside_new_ones() {
    let server = Server::start();
    server.facts("sandbox_create", json!({ "name": "a" }));
    let run = |server: &Server, language, packages: &[&str], code| {
        let result = server
            .finished("run_code", json!({ "sandbox": "a", "language": language, "packages": packages, "code": code }));
        assert_eq!(result["exit_code"], 0, "{result}");
    };
    // That release installed them so, and kept its cache in `sets`.
    let install = "pip3 install --target python protobuf==5.29.3 tabulate==0.9.0 && npm install --prefix . is-number@7";
    assert_eq!(server.finished("run_command", json!({ "command": install }))["exit_code"], 0);
    for (from, to) in [("python", "~/.packages"), ("node_modules", "node_modules")] {
        server.finished("copy_files", json!({ "from": from, "to": to, "to_sandbox": "a" }));
    }
    let (cache, owner) = (server.setup.path("state/runner/packages"), server.file("").metadata().unwrap());
    std::fs::create_dir_all(cache.join("sets")).unwrap();
    for directory in [cache.join("sets"), cache] {
        std::os::unix::fs::chown(directory, Some(owner.uid()), Some(owner.gid())).unwrap();
    }

    let commands =
        "python3 -c 'import google.protobuf' && tabulate --help >/dev/null && node -e 'require(\"is-number\")'";
    crate::sandboxes::sh(&server, "a", commands);
    run(&server, "python", &["google-auth==2.38.0"], "import google.protobuf, google.auth");
    run(&server, "javascript", &["is-odd@3"], "require('is-number'); require('is-odd')");
    crate::sandboxes::sh(&server, "a", commands);
    assert!(!server.setup.path("state/runner/packages/sets").exists());
}

/// The fixtures hold a sample of this. Here the release itself stores it.
#[test]
fn what_the_last_release_has_stored_opens_whole() {
    let Some(old_server) = released("mcp-sandbox") else { return };
    let mut server = Setup { program: old_server.into(), ..Setup::new("") }.start();
    crate::sandboxes::create(&server, "a");
    crate::sandboxes::sh(&server, "a", "echo saved >file");
    crate::snapshots::save(&server, "a", "one");
    crate::snapshots::fork(&server, "b", "a@one");
    let job = crate::sandboxes::inside(&server, "a", "echo changed | tee file; exit 3")["job"].clone();
    let link = |arguments| server.facts("share", arguments)["url"].str().to_owned();
    let download = link(json!({ "sandbox": "a", "path": "file" }));
    let upload = link(json!({ "sandbox": "b", "path": "new", "upload": true }));
    let (client, tokens) = {
        let flow = flow::Flow::new(&server);
        let tokens = flow.tokens();
        server.owner().press("narrow", &[("id", flow.id()), ("grant", "sandbox")]);
        (flow.id().to_owned(), tokens)
    };
    let trail = server.trail(&[]);
    server.stop("TERM");
    run(std::process::Command::new("touch")
        .args(["-d", "15 days ago"])
        .arg(server.setup.path("state/runner/sandboxes/a/sandbox.json")))
    .ok();
    server.setup.program = crate::support::server::SERVER.into();
    server.launch();

    assert_eq!(server.trail(&[])[..trail.len()], trail);
    server.setup.cli(&["audit", "verify"]).ok();
    assert_eq!(send(server.http.get(download)).text, "changed\n");
    assert_eq!(send(server.http.put(upload).body("uploaded")).status, 200);
    assert_eq!((&server.job(&job)["stdout"], &server.job(&job)["exit_code"]), (&json!("changed\n"), &json!(3)));
    let flow = flow::Flow::of(&server, &client, flow::CALLBACK);
    assert_eq!(flow.refresh(&tokens, &[]).json["scope"], "sandbox");
    has(&flow.page().text, "value=\"host\">");
    crate::snapshots::restore(&server, "a", "one");
    assert_eq!(crate::sandboxes::sh(&server, "a", "cat file"), "saved\n");
    crate::snapshots::delete(&server, "a");
    assert_eq!(crate::sandboxes::sh(&server, "b", "cat file new"), "saved\nuploaded");
    crate::snapshots::delete(&server, "b");
    eventually("its layers are freed", || images::stored_layers(&server).is_empty());
}
