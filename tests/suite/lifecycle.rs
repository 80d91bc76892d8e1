//! When a sandbox starts, stops and is deleted, and that nothing else loses its files.

use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::sandboxes::{create, listed, sh};
use crate::support::server::send;
use crate::support::site::{Site, response};
use crate::support::*;

fn directory(server: &Server, name: &str) -> PathBuf {
    server.setup.path("state/runner/sandboxes").join(name)
}

fn record(server: &Server, name: &str) -> PathBuf {
    directory(server, name).join("sandbox.json")
}

fn nothing_is_stored(server: &Server) -> bool {
    std::fs::read_dir(directory(server, "")).unwrap().count() == 0
}

fn state(server: &Server, name: &str) -> Value {
    listed(server).iter().find(|info| info["name"] == name).map_or(Value::Null, |info| info["state"].clone())
}

fn last_used(server: &Server, name: &str, when: &str) {
    run(Command::new("touch").args(["-d", when]).arg(record(server, name))).ok();
}

/// Changes one field of a stopped server's record.
fn edit_record(server: &Server, name: &str, field: &str, value: Value) {
    let mut fields: Value = serde_json::from_str(&read(record(server, name))).unwrap();
    fields[field] = value;
    write(record(server, name), fields.to_string());
}

/// A server with sandboxes that stop after 3 s without use.
fn with_short_idle_time(names: &[&str]) -> Server {
    let mut server = Server::start();
    for name in names {
        create(&server, name);
    }
    server.stop("TERM");
    for name in names {
        edit_record(&server, name, "idle_seconds", 3.into());
    }
    server.launch();
    server
}

#[test]
fn a_tree_of_15000_nested_directories_is_deleted_and_nobody_else_notices() {
    for descriptors in [8192, raise_descriptor_limit().min(20_000)] {
        let server = Setup::new("").wrapped(&format!("exec prlimit --nofile={descriptors}:{descriptors}")).start();
        let bystander = server.start_job("", "sleep 640");
        create(&server, "deep");
        sh(&server, "deep", "python3 -c 'import os\nfor _ in range(15000): os.mkdir(\"d\"); os.chdir(\"d\")'");
        server.facts("sandbox_stop", json!({ "sandbox": "deep", "delete": true }));
        assert!(nothing_is_stored(&server));
        assert_eq!(server.job(&bystander)["status"], "running");
    }
}

#[test]
fn by_default_a_sandbox_is_kept_however_long_it_goes_unused() {
    let mut server = Server::start();
    create(&server, "a");
    sh(&server, "a", "echo unpushed >file");
    server.stop("TERM");
    last_used(&server, "a", "400 days ago");
    server.launch();
    sleep(3.0);
    assert!(listed(&server)[0]["deletes_at"].is_null());
    assert_eq!(sh(&server, "a", "cat file"), "unpushed\n");
}

#[test]
fn an_age_limit_counts_no_downtime_shows_its_date_and_is_in_the_trail() {
    let mut server = Setup::new("sandboxes.max_age_days = 14").start();
    for name in ["kept", "old"] {
        create(&server, name);
    }
    server.stop("TERM");
    ["kept", "old"].into_iter().for_each(|name| last_used(&server, name, "15 days ago"));
    server.launch();
    sleep(3.0);
    let date = run(Command::new("date").args(["-ud", "14 days", "+%F"])).ok();
    assert_eq!(listed(&server).len(), 2);
    has(listed(&server)[0]["deletes_at"].str(), &date);
    has(&server.owner().text("/admin/sandboxes"), &format!("Will be deleted {date}"));

    // As if a server had run for 14 days, in which only one of them was used.
    server.stop("TERM");
    let db = rusqlite::Connection::open(server.setup.path("state/state.db")).unwrap();
    assert_eq!(db.execute("UPDATE unused SET seconds = 14 * 86400", []).unwrap(), 2);
    last_used(&server, "kept", "1 hour ago");
    server.launch();
    eventually("it is recorded", || server.trail(&["--event", "expiry"]).len() == 1);
    assert_eq!(server.trail(&["--event", "expiry"])[0]["detail"]["sandbox"], "old");
    assert_eq!([state(&server, "kept"), state(&server, "old")], [json!("stopped"), Value::Null]);
}

#[test]
fn a_create_that_fails_late_spares_a_newer_sandbox_of_the_same_name() {
    let stalled = Arc::new(AtomicBool::new(true));
    let stalls = stalled.clone();
    let registry = Site::start(&[], move |_| {
        eventually("the registry is released", || !stalls.load(Relaxed));
        response(404, "", "{}")
    });
    let server = Setup::new(&format!("sandboxes.npm_registry = \"http://127.0.0.1:{}/\"", registry.port)).start();
    parallel(2, |role| {
        if role == 0 {
            server.refuses(
                "sandbox_create",
                json!({ "name": "app", "template": "react" }),
                Kind::Unavailable,
                "was not created",
            );
            return;
        }
        eventually("the install has begun", || !registry.seen.lock().unwrap().is_empty());
        server.facts("sandbox_stop", json!({ "sandbox": "app", "delete": true }));
        create(&server, "app");
        sh(&server, "app", "echo precious >file");
        stalled.store(false, Relaxed);
    });
    assert_eq!(sh(&server, "app", "ls; cat file"), "file\nprecious\n");
}

#[test]
fn a_create_that_is_cut_off_leaves_the_sandbox_whole_or_gone() {
    let files: Vec<Value> = (0..500).map(|number| json!({ "path": number.to_string(), "content": "x" })).collect();
    let call = json!({ "name": "sandbox_create", "arguments": { "name": "a", "files": files } });
    for kill_runner in [false, true] {
        let mut server = Server::start();
        let runner = server.pids("mcp-sandbox runner")[0];
        parallel(2, |role| {
            if role == 0 {
                // The reply, if there is one, is not what this is about.
                let _ = server.request("tools/call", call.clone()).bearer_auth(&server.token).send();
                return;
            }
            eventually("the first files are there", || directory(&server, "a/workspace/3").exists());
            signal(server.pid(), "KILL");
            if kill_runner {
                signal(runner, "KILL");
            }
        });
        server.stop("KILL");
        server.launch();
        if listed(&server).is_empty() {
            eventually("its files have gone too", || nothing_is_stored(&server));
        } else {
            assert_eq!(sh(&server, "a", "ls | wc -l"), "500\n");
        }
    }
}

#[test]
fn a_sandbox_with_a_damaged_record_is_listed_as_broken_keeps_its_files_and_can_be_deleted() {
    let cases = [("empty", "is damaged"), ("missing", "No such file"), ("locked", "denied"), ("newer", "`gpu`")];
    let mut server = Server::start();
    for (name, _) in cases {
        create(&server, name);
        sh(&server, name, "echo precious >file");
    }
    server.stop("TERM");
    write(record(&server, "empty"), "");
    last_used(&server, "empty", "400 days ago");
    std::fs::remove_file(record(&server, "missing")).unwrap();
    set_mode(record(&server, "locked"), 0);
    edit_record(&server, "newer", "gpu", "any".into());
    server.launch();

    for (name, cause) in cases {
        let info = listed(&server).into_iter().find(|info| info["name"] == name).unwrap();
        assert_eq!(info["state"], "broken");
        has(info["problem"].str(), cause);
        server.refuses("run_command", json!({ "sandbox": name, "command": "true" }), Kind::Unavailable, "sandbox.json");
        server.refuses("sandbox_create", json!({ "name": name }), Kind::Invalid, "already");
        assert_eq!(read(directory(&server, name).join("workspace/file")), "precious\n");
        server.facts("sandbox_stop", json!({ "sandbox": name, "delete": true }));
        create(&server, name);
        assert_eq!(sh(&server, name, "ls"), "");
    }
}

#[test]
fn output_cpu_use_and_an_open_transfer_keep_a_sandbox_running() {
    let server = with_short_idle_time(&["prints", "computes", "transfers"]);
    sh(&server, "transfers", "truncate -s 1G big");
    let link = server.facts("share", json!({ "sandbox": "transfers", "path": "big" }));
    let download = server.http.get(link["url"].str()).send().unwrap();
    let jobs = [
        server.start_job("prints", "for step in $(seq 24); do echo $step; sleep 0.5; done"),
        server.start_job("computes", "while ((SECONDS < 12)); do :; done"),
        server.start_job("transfers", "sleep 12"),
    ];
    sleep(12.0);
    for job in jobs {
        let result = server.facts("read_job", json!({ "job": job }));
        assert_eq!(result["exit_code"], 0, "{result}");
    }
    drop(download);
    eventually("all have stopped", || listed(&server).iter().all(|info| info["state"] == "stopped"));
}

#[test]
fn polling_is_no_use_and_a_job_that_the_idle_stop_ends_says_so() {
    let server = with_short_idle_time(&["a"]);
    let job = server.start_job("a", "sleep 641");
    eventually("it stops", || {
        sleep(0.2);
        server.facts("read_job", json!({}));
        send(server.get("/sandbox/a/status").bearer_auth(&server.token)).json["state"] == "stopped"
    });
    let ended = server.job(&job);
    assert_eq!([&ended["status"], &ended["reason"], &ended["stdout"]], ["killed", "idle", "started\n"]);
    assert!(ended["elapsed_ms"].as_u64() > Some(2000), "{ended}");
    has(ended["note"].str(), "auto_stop_minutes");
    has(&server.log(), "stopped sandbox a: it was idle");
}

#[test]
pub fn what_the_owner_stops_says_so_and_stays_stopped() {
    let server = Server::start();
    let job = server.start_job("", "sleep 642");
    server.press("stop-job", job.str());
    assert_eq!(server.job(&job)["reason"], "owner");

    create(&server, "a");
    let serve = json!({ "sandbox": "a", "command": "python3 -m http.server", "wait_for": "Serving" });
    let job = server.facts("run_command", serve)["job"].clone();
    let link = server.facts("share", json!({ "sandbox": "a", "port": 8000 }));
    let visit = || send(server.get("/").header("host", link["url"].str().replace("http://", "").replace('/', "")));
    assert_eq!(visit().status, 200);
    let waited = parallel(2, |role| {
        if role == 1 {
            eventually("the call waits", || server.trail(&["--event", "call", "--grep", "never"]).len() == 1);
            server.press("stop-sandbox", "a");
            return Value::Null;
        }
        server.facts("read_job", json!({ "job": job, "wait_for": "never" }))
    });
    assert_eq!([&waited[0]["reason"], &server.job(&job)["reason"]], ["owner", "owner"]);
    let refused = visit();
    assert_eq!((refused.status, state(&server, "a")), (503, json!("stopped")));
    has(&refused.text, "is not running");

    let job = server.start_job("a", "sleep 642");
    server.facts("sandbox_stop", json!({ "sandbox": "a" }));
    assert_eq!(server.job(&job)["reason"], "stopped");

    let jobs = ["", "a"].map(|sandbox| server.start_job(sandbox, "sleep 642"));
    server.press("pause", "");
    server.press("resume", "");
    assert_eq!(jobs.map(|job| server.job(&job)["reason"].clone()), ["owner", "owner"]);
}

#[test]
fn a_call_that_a_pause_overtakes_leaves_no_job() {
    let server = Server::start();
    create(&server, "a");
    sh(&server, "a", "true");
    server.sh("true");
    // The frozen runner holds the calls back. They are so large that the pause, which is sent later, arrives first.
    let runner = server.pids("mcp-sandbox runner")[0];
    signal(runner, "STOP");
    parallel(4, |role| match role {
        0 | 1 => {
            let sandbox = ["", "a"][role];
            let arguments = json!({ "sandbox": sandbox, "command": "sleep 643", "stdin": "x".repeat(900_000) });
            server.call("run_command", arguments);
        }
        2 => {
            eventually("both calls have begun", || {
                server.trail(&["--event", "call", "--grep", "sleep 643"]).len() == 2
            });
            server.press("pause", "");
        }
        _ => {
            eventually("access is paused", || server.owner().text("/admin/clients").contains("access is paused"));
            signal(runner, "CONT");
        }
    });
    assert_eq!(server.pids("sleep 643"), [0; 0]);
}
