//! The two hosts upgrade separately. `scripts/test` builds the last release, and names its programs in `$RELEASE`.

use crate::support::server::send;
use crate::support::*;

fn released(program: &str) -> Option<String> {
    let directory = std::env::var("RELEASE").inspect_err(|_| skipped("this checkout lacks the last release's commit"));
    Some(format!("{}/{program}", directory.ok()?))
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

    production.configure("", "approval = true");
    let link = server.facts("prod_deploy", app())["approval_url"].str().to_owned();
    let signed_in = send(server.post("/admin/sign-in").form(&[("password", PASSWORD)]));
    let cookie = signed_in.header("set-cookie").split(';').next().unwrap();
    has(&send(server.get("/admin").header("cookie", cookie)).text, link.rsplit('/').next().unwrap());
    send(server.http.get(link).header("cookie", cookie)).text
}

#[test]
fn this_server_works_with_the_released_gate_and_this_gate_takes_over_its_state() {
    let Some(old_gate) = released("mcp-sandbox-gate") else { return };
    let mut production = Production::new("", "");
    let new_gate = std::mem::replace(&mut production.program, vec![old_gate]);
    let server = production.with_server("");
    has(&work(&production, &server), "too old to give a diff");
    let mut tools = server.tools(&server.token);
    tools.retain(|tool| tool["name"].str().starts_with("prod_"));
    let listed = json!(tools).to_string();
    assert!(["prod_changes", "prod_cancel", "\"since\"", "\"from\""].iter().all(|name| !listed.contains(name)));
    server.refuses("prod_logs", json!({ "project": "app", "match": "x" }), "is too old");
    server.refuses("prod_changes", json!({ "project": "app" }), "is too old");

    production.program = new_gate;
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
    let Some((old_server, old_gate)) = released("mcp-sandbox").zip(released("mcp-sandbox-gate")) else { return };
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
    production.program = vec![old_gate];
    production.configure("", "");
    production.ask("deploy project=app").ok();
    assert_eq!(production.live(), "two");
}

/// A deploy can upgrade the gate, and its job then goes on with the new helper.
#[test]
fn the_released_gates_job_works_with_this_helper() {
    let Some(old_gate) = released("mcp-sandbox-gate") else { return };
    let mut production = Production::new("", "");
    let socket = production.path("helper.sock");
    production.configure("", &format!("socket = \"{}\"", socket.display()));
    let helper = production.gate(&["step", "project:app", production.dir.path().to_str().unwrap()]);
    let mut listener = std::process::Command::new("systemd-socket-activate");
    listener.args(["--inetd", "--accept", "--listen"]).arg(&socket).arg(helper.get_program()).args(helper.get_args());
    let _listener = Process(listener.stderr(std::process::Stdio::null()).spawn().unwrap());
    eventually("it listens", || socket.exists());

    production.program = vec![old_gate];
    let good = production.push("one");
    production.ask("deploy project=app").ok();
    production.push("unhealthy");
    let job = production.ask("deploy project=app").json;
    assert_eq!([&job["status"], &job["live_revision"]], ["rolled_back", &good]);
}

#[test]
fn the_packages_of_a_released_sandbox_still_import_beside_new_ones() {
    let Some(old_server) = released("mcp-sandbox") else { return };
    let mut server = Setup { program: old_server.into(), ..Setup::new("") }.start();
    server.facts("sandbox_create", json!({ "name": "a" }));
    let run = |server: &Server, language, packages: &[&str], code| {
        let result = server
            .finished("run_code", json!({ "sandbox": "a", "language": language, "packages": packages, "code": code }));
        assert_eq!(result["exit_code"], 0, "{result}");
    };
    run(&server, "python", &["protobuf==5.29.3", "tabulate==0.9.0"], "");
    run(&server, "javascript", &["is-number@7"], "");
    server.setup.program = crate::support::server::SERVER.into();
    server.restart();

    let commands =
        "python3 -c 'import google.protobuf' && tabulate --help >/dev/null && node -e 'require(\"is-number\")'";
    crate::sandboxes::sh(&server, "a", commands);
    run(&server, "python", &["google-auth==2.38.0"], "import google.protobuf, google.auth");
    run(&server, "javascript", &["is-odd@3"], "require('is-number'); require('is-odd')");
    crate::sandboxes::sh(&server, "a", commands);
    assert!(!server.setup.path("state/runner/packages/sets").exists());
}
