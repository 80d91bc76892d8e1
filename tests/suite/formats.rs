//! What a released version stored opens, whole, in this one.
//! The fixtures never change: a new format gets a new directory.

use std::process::Command;

use crate::support::flow::Flow;
use crate::support::*;

const FORMAT_1: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/format-1");

#[test]
fn the_servers_state_of_format_1_opens() {
    let mut setup = Setup::new("");
    setup.config = setup.config.replace("admin_password_file = \"password\"", "");
    std::fs::create_dir_all(setup.path("state/runner")).unwrap();
    let dump = read(format!("{FORMAT_1}/state.sql"));
    rusqlite::Connection::open(setup.path("state/state.db"))
        .unwrap()
        .execute_batch(&format!("PRAGMA foreign_keys = OFF; {dump}"))
        .unwrap();
    run(Command::new("cp").arg("-R").arg(format!("{FORMAT_1}/sandboxes")).arg(setup.path("state/runner"))).ok();
    let mut server = setup.for_ordinary_user().start();
    server.token = read(format!("{FORMAT_1}/token")).trim().into();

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
    let signed_in =
        crate::support::server::send(server.post("/admin/sign-in").form(&[("password", "fixture password")]));
    let request = server.get("/admin/activity?show=failures");
    let page = crate::support::server::send(
        request.header("cookie", signed_in.header("set-cookie").split(';').next().unwrap()),
    );
    has(&crate::support::owner::text_of(&page.text), "Ran a command Exit code 3 echo out; exit 3");
}

#[test]
fn the_gates_state_of_format_1_opens() {
    let production = Production::new("", "[projects.image]\nrefs = [\"v*\"]\ndeploy = [\"true\"]");
    write(production.path("state/ledgers/image/ledger.json"), read(format!("{FORMAT_1}/ledger.json")));
    let status = production.ask("status project=image").ok();
    assert_eq!([&status["live_revision"], &status["recent"][1]["revision"]], ["v2", "v1"]);
    assert_eq!(production.ask("rollback project=image").ok()["live_revision"], "v1");
}
