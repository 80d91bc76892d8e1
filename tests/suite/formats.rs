//! What a released version stored opens, whole, in this one.
//! The fixtures never change: a new format gets a new directory.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::process::Command;

use crate::github::{GitHub, commit};
use crate::support::flow::{CALLBACK, Flow};
use crate::support::registry::Registry;
use crate::support::server::send;
use crate::support::*;

const FORMAT_1: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/format-1");
const FORMAT_2: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/format-2");

/// Returns their directory.
fn copy_sandboxes(fixture: &str, setup: &Setup) -> PathBuf {
    std::fs::create_dir_all(setup.path("state/runner")).unwrap();
    run(Command::new("cp").arg("-R").arg(format!("{fixture}/sandboxes")).arg(setup.path("state/runner"))).ok();
    let sandboxes = setup.path("state/runner/sandboxes");
    run(Command::new("sh").args(["-c", &read(format!("{fixture}/complete.sh"))]).current_dir(&sandboxes)).ok();
    sandboxes
}

/// `more` is SQL that adds rows in the fixture's format.
fn start_from(fixture: &str, more: &str, setup: Setup) -> Server {
    copy_sandboxes(fixture, &setup);
    let dump = read(format!("{fixture}/state.sql"));
    rusqlite::Connection::open(setup.path("state/state.db"))
        .unwrap()
        .execute_batch(&format!("PRAGMA foreign_keys = OFF; {dump} {more}"))
        .unwrap();
    let mut server = setup.for_ordinary_user().start();
    server.token = read(format!("{fixture}/token")).trim().into();
    server
}

#[test]
fn the_servers_state_of_format_1_opens() {
    let mut setup = Setup::new("");
    setup.config = setup.config.replace("admin_password_file = \"password\"", "");
    let server = start_from(FORMAT_1, "", setup);

    assert_eq!(Flow::new(&server).submit("fixture password", &["host"], "allow").status, 303);
    let sandbox = &server.facts("sandbox_list", json!({}))["sandboxes"][0];
    assert_eq!([&sandbox["name"], &sandbox["size"], &sandbox["domains"][0]], ["kept", "small", "example.com"]);
    assert_eq!(server.texts("read_file", json!({ "sandbox": "kept", "path": "file" })), ["kept"]);
    let job = server.facts("read_job", json!({ "job": server.facts("read_job", json!({}))["jobs"][0]["job"] }));
    assert_eq!((&job["stdout"], &job["exit_code"]), (&json!("out\n"), &json!(3)));
    for (tool, arguments) in [
        ("sandbox_snapshot", json!({ "sandbox": "kept", "name": "before" })),
        ("write_file", json!({ "sandbox": "kept", "path": "file", "content": "changed" })),
        ("sandbox_restore", json!({ "sandbox": "kept", "name": "before" })),
    ] {
        server.texts(tool, arguments);
    }
    assert_eq!(server.texts("read_file", json!({ "sandbox": "kept", "path": "file" })), ["kept"]);
    assert_eq!(server.trail(&["--event", "call"])[1]["detail"]["arguments"]["command"], "echo out; exit 3");
    server.setup.cli(&["audit", "verify"]).ok();
    let failures = server.owner_with("fixture password").text("/admin/activity?show=failures");
    has(&failures, "Ran a command Exit code 3 echo out; exit 3");
}

#[test]
fn the_gates_state_of_format_1_opens() {
    let production = Production::new("", "[projects.image]\nrefs = [\"v*\"]\ndeploy = [\"true\"]");
    write(production.path("state/ledgers/image/ledger.json"), read(format!("{FORMAT_1}/ledger.json")));
    let status = production.ask("status project=image").ok();
    assert_eq!([&status["live_revision"], &status["recent"][1]["revision"]], ["v2", "v1"]);
    assert_eq!(production.ask("rollback project=image").ok()["live_revision"], "v1");
}

#[test]
fn the_servers_state_of_format_2_opens() {
    let registry = Registry::start();
    registry.add_npm("left", "1.0.0", json!({}));
    let server = start_from(FORMAT_2, "", registry.setup("sandboxes.images = [\"localhost:1/*\"]"));
    let files = |sandbox| crate::sandboxes::sh(&server, sandbox, "grep -r . | sort");
    let before = "file:before\ngone:gone\nrenewed/old:old\n";
    let after = "file:after\nrenewed/new:new\n";

    assert_eq!([files("saved"), files("fork")], [after, before]);
    let code = json!({ "sandbox": "saved", "code": "require('left')" });
    assert_eq!(server.finished("run_code", code)["value"], "'left 1.0.0'");
    assert_eq!(server.job(&"saved.cdd1b6db712c".into())["value"], "'left 1.0.0'");
    server.facts("sandbox_restore", json!({ "sandbox": "saved", "name": "first" }));
    assert_eq!(files("saved"), before);

    // The image's registry is gone, so a new sandbox can get it only by its stored name.
    server.facts("sandbox_create", json!({ "name": "again", "image": "localhost:1/words:1" }));
    let file = |sandbox, path| server.texts("read_file", json!({ "sandbox": sandbox, "path": path })).concat();
    assert_eq!(file("pictured", "/own"), "its own");
    assert_eq!([file("pictured", "/word"), file("again", "/word")], ["from the image"; 2]);

    let listed = server.facts("sandbox_list", json!({}));
    let pod = listed["sandboxes"].as_array().unwrap().iter().find(|sandbox| sandbox["name"] == "pod").unwrap();
    assert_eq!([&pod["state"], &pod["snapshots"][0]["name"]], ["stopped", "one"]);

    // Only the database has the output of this job, whose sandbox was deleted.
    has(&server.owner().text("/admin/jobs/fork.158be36ded56?call=18"), "Exit code 4");
    has(&server.owner().html("/admin/jobs/fork.158be36ded56?call=18"), "started\nlate");
    server.setup.cli(&["audit", "verify"]).ok();
}

#[test]
fn what_a_client_had_read_in_format_2_still_protects_a_later_change() {
    let github = GitHub::start("");
    github.remote.push("two");
    github.server.texts("read_github_file", json!({ "repo_id": "owner/repo", "file_path": "version" }));
    let state = github.server.setup.path("state");
    let file = run(Command::new("find").arg(state).args(["-name", "views.json"])).ok();
    let client = serde_json::from_str::<Value>(&read(&file)).unwrap()[0]["viewer"].take();
    write(file, read(format!("{FORMAT_2}/views.json")).replace("f2ebd6a485c80e10564f", client.str()));
    github.server.refuses(
        "commit_and_push_to_github",
        commit("agent/a", "version", "mine"),
        Kind::Invalid,
        "newer changes to: version",
    );
}

#[test]
fn the_gates_state_of_format_2_opens() {
    let production = Production::new("", "[projects.image]\nrefs = [\"v*\"]\ndeploy = [\"true\"]");
    // As after a deploy that failed.
    let unsettled = r#""unsettled": [{ "mark": 4611686018427387905, "session": null, "boot": "earlier" }]"#;
    let ledger = read(format!("{FORMAT_2}/ledger.json")).replace(r#""unsettled": []"#, unsettled);
    write(production.path("state/ledgers/image/ledger.json"), ledger);
    assert_eq!(production.ask("status project=image").ok()["live_revision"], "v2");
    assert_eq!(production.ask("rollback project=image").ok()["live_revision"], "v1");
    let waited = production.ask("job job=image-f54ba32beeaa").json;
    assert_eq!([&waited["revision"], &waited["status"]], ["v3", "expired"]);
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
    server.facts("sandbox_create", json!({ "name": "layered" }));
    for sandbox in ["a", "layered"] {
        for (from, to) in [("python", "~/.packages"), ("node_modules", "node_modules")] {
            server.finished("copy_files", json!({ "from": from, "to": to, "to_sandbox": sandbox }));
        }
    }
    server.facts("sandbox_stop", json!({ "sandbox": "a" }));
    crate::snapshots::save(&server, "layered", "one");
    let cache = server.setup.path("state/runner/packages");
    let owner = server.file("").metadata().unwrap();
    std::fs::create_dir_all(cache.join("sets")).unwrap();
    for directory in [cache.join("sets"), cache] {
        std::os::unix::fs::chown(directory, Some(owner.uid()), Some(owner.gid())).unwrap();
    }

    let commands =
        "python3 -c 'import google.protobuf' && tabulate --help >/dev/null && node -e 'require(\"is-number\")'";
    crate::sandboxes::sh(&server, "layered", commands);
    crate::sandboxes::sh(&server, "a", commands);
    crate::sandboxes::sh(&server, "a", "test -L ~/.packages && test -d ~/.packages/tabulate");
    run(&server, "python", &["google-auth==2.38.0"], "import google.protobuf, google.auth");
    run(&server, "javascript", &["is-odd@3"], "require('is-number'); require('is-odd')");
    crate::sandboxes::sh(&server, "a", commands);
    assert!(!server.setup.path("state/runner/packages/sets").exists());
}

#[test]
fn the_links_and_narrowed_clients_of_format_2_open() {
    // A link's hash is the SHA-256 of its token.
    let rows = format!(
        r#"INSERT INTO links VALUES (X'1074c3d56ba74f8c5bc2e4d260925e5fc9ec104cc000848b66289d0897c4942a',
               '1ce1bc513efe17ee01f1', 'saved', '{{"download":"file"}}', 4102444800);
           INSERT INTO links VALUES (X'4a20c909f099426cae19a337ffcde23ee36a7c50a0470b6c77174b6627265150',
               '1ce1bc513efe17ee01f1', 'fork', '{{"upload":"new"}}', 4102444800);
           INSERT INTO clients VALUES ('narrowed', 'registered', 'Narrowed', '["{CALLBACK}"]', NULL, 1, NULL, 1, 1);
           INSERT INTO grants VALUES (2, 'narrowed', 'sandbox', 'host', NULL);"#
    );
    let server = start_from(FORMAT_2, &rows, Setup::new(""));
    let link = |letter: &str| format!("{}/share/{}", server.url, letter.repeat(40));

    assert_eq!(send(server.http.get(link("d"))).text, "after\n");
    assert_eq!(send(server.http.put(link("e")).body("uploaded")).status, 200);
    assert_eq!(crate::sandboxes::sh(&server, "fork", "cat new"), "uploaded");
    let consent = Flow::of(&server, "narrowed", CALLBACK).page().text;
    has(&consent, "value=\"host\">");
    has(&consent, "value=\"sandbox\" checked>");
}

#[test]
fn a_sandbox_of_format_2_needs_git_if_it_has_a_repository_and_its_image_gets_users() {
    if !is_root() {
        return skipped("it needs root");
    }
    let setup = Setup::new("");
    let sandboxes = copy_sandboxes(FORMAT_2, &setup);
    let record = sandboxes.join("fork/sandbox.json");
    write(&record, read(&record).replacen('{', r#"{"repositories":["app"],"#, 1));
    let server = setup.with_subordinate_ids().start();

    let weak = server.new_token(&["--scope", "sandbox"]);
    let listed = server.call_as(&weak, "sandbox_list", json!({})).text;
    assert!(listed.contains("saved") && !listed.contains("fork"), "{listed}");
    server.facts("copy_files", json!({ "from": "/bin/busybox", "to": "/bin/sh", "to_sandbox": "pictured" }));
    let job =
        server.facts("run_command", json!({ "sandbox": "pictured", "command": "cat /word; id -u", "user": "70" }));
    assert_eq!(job["stdout"], "from the image70\n", "{job}");
}
