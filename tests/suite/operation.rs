//! Quotas and metrics, and what survives a crash.

use std::sync::Mutex;

use crate::support::flow::{Flow, try_access};
use crate::support::server::send;
use crate::support::*;

#[test]
fn metrics_need_a_token() {
    let server = Server::start();
    server.sh("true");
    server.call_as(&server.token, "a-strangers-text", json!({}));
    assert_eq!(send(server.get("/metrics")).status, 401);
    let metrics = send(server.get("/metrics").bearer_auth(&server.token)).text;
    for line in [
        "mcp_sandbox_calls_total{tool=\"run_command\",outcome=\"ok\"} 1\n",
        "outcome=\"refused\"} 1\n",
        "mcp_sandbox_jobs_running 0\n",
        "duration_seconds_count{tool=\"run_command\"} 1\n",
    ] {
        has(&metrics, line);
    }
    assert!(!metrics.contains("strangers"));
}

#[test]
fn the_run_time_quota_stops_new_jobs_and_says_until_when() {
    let server = Setup::new("limits.run_minutes_per_day = 0.01").start();
    let job = server.run("sleep 0.7")["job"].clone();
    server.refuses("run_command", json!({ "command": "true" }), Kind::Limit, "0.01 minutes");
    assert_eq!(server.facts("read_job", json!({ "job": job }))["exit_code"], 0);
}

#[test]
fn fifty_kills_under_load_lose_no_answered_call_and_no_issued_token() {
    let mut server = Setup::new("limits.calls_per_minute = 0").start();
    let flow = Flow::new(&server);
    let client = flow.id().to_owned();
    let tokens = Mutex::new(vec![flow.tokens()]);
    let answered = Mutex::new(Vec::new());
    for round in 0..50 {
        let before = answered.lock().unwrap().len();
        parallel(5, |role| match role {
            0 => {
                eventually("calls are answered", || answered.lock().unwrap().len() > before);
                sleep(fastrand::Rng::with_seed(round).f64() / 20.0);
                signal(server.pid(), "KILL");
            }
            1 => {
                for _ in 0..30 {
                    let latest = tokens.lock().unwrap().last().unwrap().clone();
                    let form = [
                        ("grant_type", "refresh_token"),
                        ("client_id", &client),
                        ("refresh_token", latest["refresh_token"].str()),
                    ];
                    let Ok(issued) =
                        server.post("/token").form(&form).send().and_then(|response| response.json::<Value>())
                    else {
                        break;
                    };
                    tokens.lock().unwrap().push(issued);
                }
            }
            _ => {
                for path in (0..10_000).map(|number| format!("{round}-{role}-{number}")) {
                    let call = server
                        .request("tools/call", json!({ "name": "read_file", "arguments": { "path": path } }))
                        .bearer_auth(&server.token);
                    let Ok(_) = call.send().and_then(|response| response.json::<Value>()) else { break };
                    answered.lock().unwrap().push(path);
                }
            }
        });
        server.stop("KILL");
        server.launch();
    }
    let finished: std::collections::HashSet<Value> =
        server.trail(&["--event", "result"]).iter().map(|record| record["detail"]["call"].clone()).collect();
    let calls = server.trail(&["--event", "call"]);
    let recorded: std::collections::HashSet<&str> = calls
        .iter()
        .filter(|call| finished.contains(&call["id"]))
        .map(|call| call["detail"]["arguments"]["path"].str())
        .collect();
    assert!(answered.lock().unwrap().iter().all(|path| recorded.contains(path.as_str())));
    assert!(tokens.lock().unwrap().iter().all(|issued| try_access(&server, issued).status == 200));
    server.setup.cli(&["audit", "verify"]).ok();
}

#[test]
fn a_copy_of_the_state_directory_restores_tokens_the_key_and_the_trail() {
    let mut server = Server::start();
    let key = server.setup.cli(&["gateway", "key"]).ok();
    server.stop("TERM");
    let copy = "mkdir backup && cp -a state/state.db* state/gateway_key backup && rm -rf state && mv backup state";
    run(std::process::Command::new("sh").args(["-c", copy]).current_dir(server.setup.dir.path())).ok();
    server.launch();
    assert_eq!((server.sh("echo ok").as_str(), server.setup.cli(&["gateway", "key"]).ok()), ("ok\n", key));
    server.setup.cli(&["audit", "verify"]).ok();
}

#[test]
fn the_manuals_live_backup_ends_under_writes_and_restores() {
    let manual = include_str!("../../docs/operations.md");
    let backup = manual.lines().find(|line| line.contains("sqlite3 ")).unwrap();
    let shell = |server: &Server, script: &str| {
        run(std::process::Command::new("timeout")
            .args(["30", "sh", "-ec", script])
            .current_dir(server.setup.path("state")))
        .ok()
    };
    let mut server = Setup::new("limits.calls_per_minute = 0").start();
    // Large enough that a copy spans many writes.
    shell(&server, "sqlite3 -cmd '.timeout 9000' state.db 'CREATE TABLE filler AS SELECT zeroblob(100000000)'");
    server.sh("echo before the backup");
    std::thread::scope(|scope| {
        let copying = scope.spawn(|| shell(&server, backup));
        while !copying.is_finished() {
            server.texts("list_directory", json!({}));
        }
    });
    server.sh("echo after the backup");
    server.stop("TERM");
    assert_eq!(shell(&server, "stat -c %a backup.db; rm state.db*; mv backup.db state.db"), "600");
    server.launch();
    server.setup.cli(&["audit", "verify"]).ok();
    assert_eq!(server.trail(&["--grep", "the backup"]).len(), 1);
    assert_eq!(server.sh("echo ok"), "ok\n");
}

#[test]
fn a_restored_database_that_the_user_cannot_write_is_named_with_its_cure() {
    let setup = Setup::new("").for_ordinary_user();
    setup.cli(&["clients", "list"]).ok();
    for mode in [0o000, 0o400] {
        set_mode(setup.path("state/state.db"), mode);
        setup.cli(&["clients", "list"]).fails("Make the server's user its owner");
    }
}
