//! The audit trail.

use crate::support::flow::Flow;
use crate::support::server::send;
use crate::support::*;

#[test]
fn a_call_is_recorded_before_it_acts_and_its_outcome_after() {
    let server = Server::start();
    parallel(2, |role| match role {
        0 => drop(server.run("touch began; until [ -e go ]; do sleep 0.05; done; exit 3")),
        _ => {
            eventually("it acts", || server.file("began").exists());
            has(server.trail(&["--event", "call"])[0]["detail"]["arguments"]["command"].str(), "touch began");
            assert!(server.trail(&["--event", "result"]).is_empty());
            server.put("go", "");
        }
    });
    let call = &server.trail(&["--event", "call"])[0];
    let result = &server.trail(&["--event", "result"])[0]["detail"];
    assert_eq!(
        (&result["call"], &result["outcome"]["exit_code"], result["ms"].is_number()),
        (&call["id"], &json!(3), true)
    );
}

#[test]
fn contents_are_kept_as_size_and_hash_and_text_cannot_drive_the_terminal() {
    let server = Server::start();
    server.texts("write_file", json!({ "path": "a", "content": "abc" }));
    server.run("true '\x1b[2J\u{9b}\u{202e}'");
    server.texts("edit_file", json!({ "path": "a", "edits": r#"[{"old": "abc", "new": "private"}]"# }));
    assert!(!server.setup.cli(&["audit", "tail"]).ok().contains("private"));
    let content = &server.trail(&["--grep", "WRITE_FILE"])[0]["detail"]["arguments"]["content"];
    assert_eq!(
        content,
        &json!({ "bytes": 3, "sha256": "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad" })
    );
    assert!(!server.setup.cli(&["audit", "tail"]).ok().contains(['\x1b', '\u{9b}', '\u{202e}']));
}

#[test]
fn sign_ins_and_refusals_are_recorded_and_a_flood_is_counted() {
    let mut server = Server::start();
    let flow = Flow::new(&server);
    flow.submit("my other password", &["host"], "allow");
    flow.tokens();
    server.call_as(&server.new_token(&["--scope", "github"]), "run_command", json!({ "command": "id" }));
    let trail = server.setup.cli(&["audit", "tail"]).ok();
    for part in ["wrong password", " consent ", "authorization_code", "needs the scope `host`"] {
        has(&trail, part);
    }
    assert!(!trail.contains("my other password"));
    (0..100).for_each(|_| drop(send(server.post("/mcp").bearer_auth("guess"))));
    server.stop("TERM");
    assert_eq!(server.trail(&["--client", "-", "--event", "refusal"]).len(), 20);
    assert_eq!(server.trail(&["--event", "more"])[0]["detail"]["count"], 81);
}

#[test]
fn verify_names_a_changed_record_and_the_logged_head_shows_a_cut_tail() {
    let mut server = Server::start();
    (0..3).for_each(|_| drop(server.sh("true")));
    server.stop("TERM");
    let head = server.log().lines().find_map(|line| Some(line.split_once("audit head ")?.1.to_owned())).unwrap();
    has(&server.setup.cli(&["audit", "verify", "--head", &head]).ok(), &head);
    let db = rusqlite::Connection::open(server.setup.path("state/state.db")).unwrap();
    db.execute("DELETE FROM audit WHERE id > 5", []).unwrap();
    server.setup.cli(&["audit", "verify", "--head", &head]).fails("record 6 and all after it were removed");
    has(&db.execute("UPDATE audit SET client = 'x' WHERE id = 3", []).unwrap_err().to_string(), "cannot be changed");
    db.execute_batch("DROP TRIGGER audit_is_append_only; UPDATE audit SET client = 'x' WHERE id = 3").unwrap();
    server.setup.cli(&["audit", "verify"]).fails("record 3 was changed");
}

#[test]
fn tail_follows() {
    let server = Server::start();
    let output = server.setup.path("followed");
    let _tail = Process(
        server
            .setup
            .command(&["audit", "tail", "--follow"])
            .stdout(std::fs::File::create(&output).unwrap())
            .spawn()
            .unwrap(),
    );
    eventually("it has started", || read(&output).contains("token"));
    server.sh("echo followed");
    eventually("the call is printed once", || read(&output).matches("echo followed").count() == 1);
}

#[test]
fn the_gateway_key_is_masked_should_it_ever_reach_the_workspace() {
    let mut production = Production::new("", "");
    let server = production.with_server("");
    let key = read(server.setup.path("state/gateway_key"));
    server.put("leaked", &key);
    let line = key.lines().nth(3).unwrap();
    for result in [
        server.call("read_file", json!({ "path": "leaked" })),
        server.call("run_command", json!({ "command": format!("cat leaked # {line}") })),
    ] {
        assert!(result.to_string().contains("[redacted]") && !result.to_string().contains(line));
    }
    assert!(!server.setup.cli(&["audit", "tail"]).ok().contains(line));
    assert_eq!(server.sh(&format!("echo {PASSWORD}")), format!("{PASSWORD}\n"), "masking it would confirm a guess");
}

#[test]
fn variables_typed_input_and_misnamed_contents_are_not_kept() {
    let server = Server::start();
    let start = json!({ "command": "read word", "env": { "KEY": "secret-1" }, "stdin": "", "wait_seconds": 0 });
    let job = server.facts("run_command", start)["job"].clone();
    server.facts("control_job", json!({ "job": job, "input": "secret-2\n" }));
    for (tool, arguments) in [
        ("run_command", json!({ "command": "true", "env": "{\"KEY\": \"secret-3\"}" })),
        ("run_command", json!({ "command": "true", "env": "KEY=secret-4" })),
        ("write_file", json!({ "path": "a", "file_text": "secret-5" })),
        ("write_file", json!({ "path": "a", "content": ["secret-6"] })),
        ("edit_file", json!({ "path": "a", "edits": [{ "oldText": "secret-7", "new": 123456 }] })),
        ("sandbox_create", json!({ "name": "a", "files": { "a": "secret-8" } })),
        ("create_file", json!({ "path": "a", "text": "secret-9" })),
    ] {
        server.call_as(&server.token, tool, arguments);
    }
    let trail = server.setup.cli(&["audit", "tail"]).ok();
    assert!(!trail.contains("secret-") && !trail.contains("123456"), "{trail}");
    for kept in
        ["read word", "\"env\":{\"KEY\":{\"bytes\":8}}", "\"input\":{\"bytes\":9}", "Unknown argument `file_text`"]
    {
        has(&trail, kept);
    }
}
