//! A worker that freezes or talks nonsense, a production host that goes silent, and a full disk.

use std::process::Command;

use crate::sandboxes::sh;
use crate::support::flow::{Flow, try_access};
use crate::support::*;

fn kill_workers(server: &Server) {
    server.pids("/proc/self/fd").into_iter().for_each(|pid| signal(pid, "KILL"));
}

#[test]
fn a_frozen_runner_is_replaced_within_the_call() {
    let server = Server::start();
    server.sh("echo kept >file");
    let frozen = server.pids("mcp-sandbox runner")[0];
    signal(frozen, "STOP");
    assert_eq!(server.texts("read_file", json!({ "path": "file" })), ["kept\n"]);
    has(&server.log(), "the runner does not answer, and is being replaced");
    assert!(!server.pids("mcp-sandbox runner").contains(&frozen));
}

#[test]
fn a_frozen_worker_is_replaced_and_holds_no_other_up() {
    let server = Server::start();
    let start = |sandbox| {
        let command = "echo kept >file; echo started; sleep 621";
        let job = server.facts("run_command", json!({ "sandbox": sandbox, "command": command, "wait_for": "started" }));
        (sandbox, job["job"].clone())
    };
    server.facts("sandbox_create", json!({ "name": "frozen" }));
    let jobs = ["", "frozen"].map(start);
    let frozen = server.pids("/proc/self/fd");
    let sleepers = server.pids("sleep 621");
    server.facts("sandbox_create", json!({ "name": "other" }));
    frozen.iter().for_each(|&pid| signal(pid, "STOP"));

    parallel(3, |role| match jobs.get(role) {
        Some((sandbox, job)) => {
            assert_eq!(sh(&server, sandbox, "echo once >>file; cat file"), "kept\nonce\n");
            let lost = server.facts("read_job", json!({ "job": job }));
            assert_eq!([&lost["reason"], &lost["stdout"]], ["worker_lost", "started\n"]);
        }
        None => {
            assert_eq!(sh(&server, "other", "echo ok"), "ok\n");
            assert!(frozen.iter().all(|pid| read(format!("/proc/{pid}/status")).contains("T (stopped)")));
        }
    });
    let gone = [frozen, sleepers].concat();
    eventually("the old processes have gone", || processes().iter().all(|process| !gone.contains(&process.0)));
}

#[test]
fn what_jobs_leave_among_the_records_does_not_keep_a_new_worker_from_starting() {
    let server = Server::start();
    server.sh("cd /run/mcp-sandbox/jobs; mkfifo 0123456789ab.json; truncate -s 100G 0123456789ac.json");
    let long = format!("sleep 622 #{}", "x".repeat(200_000));
    let job = &server.facts("run_command", json!({ "command": long, "wait_seconds": 0 }))["job"];
    let script = server.setup.path(&format!("state/runner/host/jobs/{}.sh", job.str()));
    assert!(script.exists());
    kill_workers(&server);
    assert_eq!(server.facts("read_job", json!({ "job": job }))["reason"], "worker_lost");
    assert!(!script.exists());
}

#[test]
fn a_call_that_cannot_be_recorded_does_not_act_and_health_recovers_by_itself() {
    let server = Server::start();
    let db = rusqlite::Connection::open(server.setup.path("state/state.db")).unwrap();
    db.execute_batch("CREATE TRIGGER jam BEFORE INSERT ON audit BEGIN SELECT RAISE(FAIL, 'jammed'); END").unwrap();
    server.refuses("run_command", json!({ "command": "touch ran" }), Kind::Unavailable, "jammed");
    let health = || server::send(server.get("/health")).status;
    assert_eq!(health(), 503);
    db.execute_batch("DROP TRIGGER jam").unwrap();
    eventually("it is healthy again", || health() == 200);
    assert_eq!(server.sh("ls"), "");
}

fn behind_a_liar() -> Server {
    let mut setup = Setup::new("");
    let bwrap = run(Command::new("sh").args(["-c", "command -v bwrap"])).ok();
    write_program(setup.path("bin/bwrap"), include_str!("../fixtures/lying-bwrap.py"));
    std::os::unix::fs::symlink(bwrap, setup.path("bin/real-bwrap")).unwrap();
    setup.env.push(("PATH".into(), setup.path("bin").display().to_string()));
    setup.for_ordinary_user().start()
}

#[test]
fn calls_that_queue_behind_a_worker_that_hangs_at_its_start_all_learn_why() {
    let server = behind_a_liar();
    write(server.setup.path("bin/lie"), "silent ");
    kill_workers(&server);
    parallel(4, |_| server.refuses("read_file", json!({ "path": "file" }), Kind::Unavailable, "no answer"));
    std::fs::remove_file(server.setup.path("bin/lie")).unwrap();
    assert_eq!(server.sh("echo ok"), "ok\n");
}

#[test]
fn the_runner_lets_go_of_a_request_when_the_server_has() {
    let server = behind_a_liar();
    write(server.setup.path("bin/lie"), "stalling ");
    kill_workers(&server);
    // The server gives this question 3 s.
    assert_eq!(server::send(server.get("/health")).status, 503);
    eventually("the request is withdrawn", || server.setup.path("bin/reset").exists());
    assert!(!server.log().contains("it does not answer"));
}

#[test]
fn a_worker_that_sends_garbage_gets_a_clear_error_and_is_replaced() {
    let server = behind_a_liar();
    server.sh("echo kept >file");

    let nested = format!("framed {}", "[".repeat(1 << 20));
    let oversized = format!("framed {}", " ".repeat(9 << 20));
    let lies = [
        "raw this is no frame at all",
        "raw \0\0\x01\0\0\0\0\0\0x",
        "framed ",
        "framed {\"Ok\":",
        "framed 7",
        &nested,
        &oversized,
    ];
    for lie in lies {
        write(server.setup.path("bin/lie"), lie);
        kill_workers(&server);
        server.refuses("read_file", json!({ "path": "file" }), Kind::OutcomeUnknown, "worker");
        std::fs::remove_file(server.setup.path("bin/lie")).unwrap();
        assert_eq!(server.sh("cat file"), "kept\n");
    }

    // Well-formed, but not what was asked for, or far too long.
    let long = format!(r#"framed {{"Ok":[{{"text":"{}"}}]}}"#, "x".repeat(4 << 20));
    write(server.setup.path("bin/lie"), long);
    kill_workers(&server);
    assert!(server.texts("read_file", json!({ "path": "file" }))[0].len() < 31_000);
    server.refuses("run_command", json!({ "command": "true" }), Kind::Internal, "reply");
    server.setup.cli(&["audit", "verify"]).ok();
}

#[test]
fn a_production_host_that_goes_silent_in_mid_deploy_is_named_and_found_again() {
    let mut production = Production::new("", "");
    let revision = production.push("slow");
    let server = production.with_server("");
    let results = parallel(2, |role| {
        if role == 0 {
            return server.call("prod_deploy", json!({ "project": "app" }))["structuredContent"].clone();
        }
        eventually("the deploy runs", || !production.runs().is_empty());
        // By then, the server has the job's id.
        sleep(2.0);
        production.signal_sshd("STOP");
        server.refuses("prod_status", json!({}), Kind::Unsent, "it does not answer. Nothing was sent.");
        server.run("echo ok")
    });
    assert_eq!([&results[0]["status"], &results[1]["stdout"]], ["running", "ok\n"]);
    has(results[0]["note"].str(), "the outcome is unknown. Ask prod_job");

    write(production.path("go"), "");
    production.signal_sshd("CONT");
    let job = server.facts("prod_job", json!({ "job": results[0]["job"] }));
    assert_eq!([&job["status"], &job["live_revision"]], ["succeeded", &revision]);
    assert_eq!(production.runs(), [revision]);
}

#[test]
fn on_a_disk_that_the_agent_has_filled_it_can_still_delete_files() {
    let mut setup = Setup::new("sandboxes.min_free_mb = 0").with_small_disk("disk", 100_000_000);
    setup.config = setup.config.replace("\"state\"", "\"disk/state\"").replace("\"workspace\"", "\"disk/workspace\"");
    let mut server = setup.start();
    server.token = Flow::new(&server).tokens()["access_token"].str().into();
    server.facts("sandbox_create", json!({ "name": "box" }));
    sh(&server, "box", "head -c 1M /dev/zero >file");
    server.sh("echo precious >kept");
    has(server.run("head -c 200M /dev/zero >big")["stderr"].str(), "No space left");
    for _ in 0..100 {
        assert_eq!(server.sh("cat /dev/zero 2>/dev/null >>big; echo still here"), "still here\n");
    }
    assert_eq!(try_access(&server, &Flow::new(&server).tokens()).status, 200);
    server.sh("cat /dev/zero 2>/dev/null >>big; true");
    server.refuses("write_file", json!({ "path": "kept", "content": "x".repeat(1 << 20) }), Kind::Limit, "os error 28");

    // New workers start without any room.
    server.facts("sandbox_stop", json!({ "sandbox": "box" }));
    kill_workers(&server);
    for sandbox in ["box", ""] {
        eventually("it runs commands", || {
            server.call("run_command", json!({ "sandbox": sandbox, "command": "true" }))["isError"] == false
        });
    }
    server.facts("sandbox_stop", json!({ "sandbox": "box", "delete": true }));
    assert_eq!(server.sh("rm big; echo works >file; cat kept file"), "precious\nworks\n");

    if !is_root() {
        return skipped("the check of the trail afterwards: only root can see that disk");
    }
    let inside = descendants(server.pid())[0].0;
    let copy = format!("mkdir copy && cp /proc/{inside}/root$PWD/disk/state/state.db* copy");
    run(Command::new("sh").args(["-c", &copy]).current_dir(server.setup.dir.path())).ok();
    run(Command::new(server::SERVER).args(["audit", "verify", "--state-dir"]).arg(server.setup.path("copy"))).ok();
}

#[test]
fn health_shows_a_runner_that_keeps_dying() {
    let server = Server::start();
    for _ in 0..3 {
        signal(server.pids("mcp-sandbox runner")[0], "KILL");
        assert_eq!(server.sh("echo ok"), "ok\n");
    }
    let health = server::send(server.get("/health"));
    assert_eq!((health.status, &health.json["runner"]), (503, &json!(false)));
}

#[test]
fn a_list_of_jobs_names_a_sandbox_that_did_not_answer() {
    let server = Server::start();
    let host_workers = server.pids("/proc/self/fd");
    server.facts("sandbox_create", json!({ "name": "frozen" }));
    server.start_job("frozen", "sleep 623");
    let worker = server.pids("/proc/self/fd").into_iter().find(|pid| !host_workers.contains(pid)).unwrap();
    signal(worker, "STOP");
    let listed = server.texts("read_job", json!({}));
    signal(worker, "CONT");
    has(&listed[0], "The jobs of the sandbox frozen are not shown");
}

#[test]
fn a_runner_of_another_release_is_named_with_the_cure() {
    let mut setup = Setup::new("");
    let socket = setup.path("runner.sock");
    setup.config += &format!("runner_socket = {socket:?}\n");
    let listener = std::os::unix::net::UnixListener::bind(socket).unwrap();
    // The runner of format 1 reads a length first, and hangs up because "PRI " is too large a one.
    std::thread::spawn(move || {
        for mut connection in listener.incoming().flatten().take(2) {
            std::io::Read::read_exact(&mut connection, &mut [0; 4]).unwrap();
        }
    });
    setup.cli(&["serve"]).fails("If it is from another release, restart it: systemctl restart mcp-sandbox-runner");
}
