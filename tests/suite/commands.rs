//! `run_command`, `read_job` and `control_job`.

use std::time::Duration;

use crate::support::*;

#[track_caller]
fn start(server: &Server, arguments: Value) -> Value {
    let result = server.facts("run_command", arguments);
    assert_eq!(result["status"], "running", "{result}");
    result["job"].clone()
}

/// Follows the cursor to the end.
fn all_pages(server: &Server, job: &Value, mut cursor: Value) -> String {
    let mut text = String::new();
    loop {
        let page = server.facts("read_job", json!({ "job": job, "cursor": cursor }));
        text += page["stdout"].str();
        cursor = page["cursor"].clone();
        if page["status"] != "running" && page["remaining_bytes"].is_null() {
            return text;
        }
    }
}

#[test]
pub fn output_and_exit_code_come_in_the_first_reply_in_both_forms() {
    let server = Server::start();
    let result = server.call("run_command", json!({ "command": "echo hi; echo b >&2; exit 7" }));
    let facts = &result["structuredContent"];
    let text = result["content"][0]["text"].str();
    assert_eq!(result["isError"], false);
    assert_eq!(
        [&facts["status"], &facts["exit_code"], &facts["stdout"], &facts["stderr"]],
        [&json!("exited"), &json!(7), &json!("hi\n"), &json!("b\n")]
    );
    assert_eq!(text, format!("hi\n[stderr]\nb\n[Job {} exited with code 7.]", facts["job"].str()));
    for _ in 0..2 {
        assert_eq!(&server.facts("read_job", json!({ "job": facts["job"], "cursor": 0 })), facts);
    }
}

#[test]
pub fn each_command_is_a_fresh_shell_with_closed_stdin_and_no_blocklist() {
    let server = Server::start();
    assert_eq!(server.run("mkdir d; cd d; X=1; exit 42")["exit_code"], 42);
    assert_eq!(server.sh("echo ok$X; wc -c; basename $PWD"), "ok\n0\nworkspace\n");
    assert_eq!(server.sh("cat <<'E'\nthen; format the disk; rm -rf /\nE"), "then; format the disk; rm -rf /\n");
    let given = server.facts(
        "run_command",
        json!({
            "command": "basename $PWD; echo \"$V\"; cat",
            "cwd": "d",
            "env": { "V": "$(x) y", "PATH": "/usr/bin:/bin" },
            "stdin": "in",
        }),
    );
    assert_eq!(given["stdout"], "d\n$(x) y\nin");
    assert_eq!(server.sh(&format!("wc -c <<'E'\n{}\nE", "x".repeat(300_000))), "300001\n");
    server.refuses("run_command", json!({ "command": "true", "cwd": "missing" }), Kind::Invalid, "/missing");
    server.refuses("read_job", json!({ "job": "0123456789ab" }), Kind::NotFound, "0123456789ab");
}

#[test]
pub fn large_input_to_a_command_that_ignores_or_echoes_it_does_not_hang() {
    let server = Server::start();
    for command in ["true", "cat"] {
        assert_eq!(
            server.facts("run_command", json!({ "command": command, "stdin": "x\n".repeat(1 << 20) }))["exit_code"],
            0
        );
    }
}

#[test]
pub fn a_build_that_outlasts_the_cap_on_waiting_is_followed_over_several_calls() {
    let server = Setup::new("limits.max_wait_seconds = 1").start();
    let build = "echo 1; until [ -e go ]; do sleep 0.05; done; echo 2";
    let job = start(&server, json!({ "command": build, "wait_seconds": 300 }));
    let waiting = server.facts("read_job", json!({ "job": job, "wait_seconds": 300 }));
    assert_eq!([&waiting["status"], &waiting["stdout"]], ["running", "1\n"]);
    server.put("go", "");
    eventually("it ends", || server.job(&job)["status"] == "exited");
    assert_eq!(server.job(&job)["stdout"], "1\n2\n");
}

#[test]
fn a_job_outlives_a_client_that_gave_up_and_another_client_reads_it() {
    let server = Server::start();
    let call = json!({
        "name": "run_command",
        "arguments": { "command": "echo one; until [ -e go ]; do sleep 0.05; done; echo two" },
    });
    let request = server.request("tools/call", call).bearer_auth(server.new_token(&["--scope", "host"]));
    assert!(request.timeout(Duration::from_secs(1)).send().unwrap_err().is_timeout());
    let listed = &server.facts("read_job", json!({}))["jobs"][0];
    assert_eq!(listed["status"], "running");
    server.put("go", "");
    assert_eq!(server.facts("read_job", json!({ "job": listed["job"] }))["stdout"], "one\ntwo\n");
    eventually("the outcome is recorded", || server.trail(&["--event", "result", "--grep", "run_command"]).len() == 1);
}

#[test]
pub fn background_processes_stay_alive_are_listed_and_can_be_stopped() {
    let server = Server::start();
    // Given only its name, busybox would run it without an exec.
    let sleep = "/bin/sleep 1000";
    for command in ["# &", "(trap '' HUP; exec # >/dev/null 2>&1) &", "(setsid env -i # >/dev/null 2>&1 &)"] {
        let result = server.run(&command.replace('#', sleep));
        assert_eq!(result["exit_code"], 0);
        eventually("it runs", || server.pids(sleep).len() == 1);
        let listed = &server.facts("read_job", json!({}))["jobs"][0];
        assert_eq!((&listed["job"], &listed["background"][0]["command"]), (&result["job"], &json!(sleep)));
        assert!(server.facts("control_job", json!({ "job": result["job"], "signal": "TERM" }))["background"].is_null());
        assert_eq!(server.pids(sleep), [0; 0]);
    }
    assert_eq!(server.sh("cat /proc/[0-9]*/stat | grep -c ') Z ' || true"), "0\n");
}

#[test]
pub fn what_the_background_prints_later_is_kept() {
    let server = Server::start();
    let result = server.run("(until [ -e go ]; do sleep 0.05; done; echo later) & echo now");
    has(result["note"].str(), "Still running");
    server.put("go", "");
    assert_eq!(
        server.facts("read_job", json!({ "job": result["job"], "cursor": result["cursor"], "wait_for": "later" }))["stdout"],
        "later\n"
    );
}

#[test]
pub fn a_signal_reaches_the_whole_tree_and_no_other_job() {
    let server = Server::start();
    let bystander = start(&server, json!({ "command": "sleep 999", "wait_seconds": 0 }));
    let job =
        start(&server, json!({ "command": "sleep 500 & setsid sleep 500 & echo up; sleep 500", "wait_for": "up" }));
    let result = server.facts("control_job", json!({ "job": job, "signal": "sigterm" }));
    assert_eq!([&result["status"], &result["reason"], &result["signal"]], ["killed", "signal", "TERM"]);
    assert_eq!(server.pids("sleep 500"), [0; 0]);
    assert_eq!(server.facts("read_job", json!({ "job": bystander, "wait_seconds": 0 }))["status"], "running");
    server.refuses("control_job", json!({ "job": bystander, "signal": "NOPE" }), Kind::Invalid, "`NOPE`");
    server.refuses("control_job", json!({ "job": bystander }), Kind::Invalid, "signal=TERM");
}

#[test]
pub fn a_job_that_ignores_a_signal_is_not_reported_as_stopped() {
    let server = Server::start();
    let job = start(&server, json!({ "command": "trap '' TERM; echo up; sleep 500", "wait_for": "up" }));
    assert_eq!(server.facts("control_job", json!({ "job": job, "signal": "TERM" }))["status"], "running");
    assert_eq!(server.facts("control_job", json!({ "job": job, "signal": 9 }))["signal"], "KILL");
}

#[test]
pub fn a_timeout_ends_everything_and_is_named() {
    let server = Server::start();
    let result = server.facts(
        "run_command",
        json!({ "command": "trap '' TERM; echo partial; setsid sleep 501 & sleep 501", "timeout_seconds": 0.5 }),
    );
    assert_eq!([&result["status"], &result["reason"], &result["stdout"]], ["killed", "timeout", "partial\n"]);
    eventually("nothing is left", || server.pids("sleep 501").is_empty());
    assert_eq!(server.run("kill -SEGV $$")["signal"], "SEGV");
}

#[test]
pub fn a_lost_worker_is_named_and_the_output_so_far_is_kept() {
    let mut server = Server::start();
    let finished = server.run("echo done; exit 5");
    let job = start(&server, json!({ "command": "echo so far; sleep 502", "wait_for": "so far" }));
    server.restart();
    let lost = server.facts("read_job", json!({ "job": job }));
    assert_eq!([&lost["status"], &lost["reason"], &lost["stdout"]], ["killed", "worker_lost", "so far\n"]);
    assert_eq!(server.facts("read_job", json!({ "job": finished["job"] })), finished);
}

#[test]
fn wait_for_returns_when_a_dev_server_is_ready() {
    let server = Server::start();
    let port = free_port();
    server.put("index.html", "hello");
    let started = server.facts(
        "run_command",
        json!({
            "command": format!("python3 -m http.server {port} --bind 127.0.0.1"),
            "wait_for": r"Serving HTTP on \S+",
        }),
    );
    assert_eq!((&started["status"], &started["matched"]), (&json!("running"), &json!(true)));
    assert_eq!(server.sh(&format!("curl -s 127.0.0.1:{port}")), "hello");
    assert_eq!(
        server.facts(
            "run_command",
            json!({ "command": "printf 'a\\e[1m [y/N] (\\e[0m'; sleep 503", "wait_for": "a [y/N] (" })
        )["matched"],
        true
    );
    assert_eq!(server.facts("run_command", json!({ "command": "echo other", "wait_for": "ready" }))["matched"], false);
}

#[test]
fn a_terminal_serves_a_repl_and_ctrl_c() {
    let server = Server::start();
    let answer = |job: &Value, input: &str, expected: &str| {
        let cursor = server.facts("read_job", json!({ "job": job, "wait_seconds": 0 }))["cursor"].clone();
        server.facts("control_job", json!({ "job": job, "input": input }));
        assert_eq!(
            server.facts("read_job", json!({ "job": job, "cursor": cursor, "wait_for": expected, "wait_seconds": 20 }))
                ["matched"],
            true,
            "{expected}"
        );
    };
    let python = start(&server, json!({ "command": "python3 -q", "tty": true, "wait_for": ">>> " }));
    assert_eq!(server.facts("control_job", json!({ "job": python, "input": "6 * 7\n" }))["stdout"], "6 * 7\n42\n>>> ");
    answer(&python, "import time; print('asl' + 'eep'); time.sleep(504)\n", "asleep");
    answer(&python, "\u{3}", "KeyboardInterrupt");
    answer(&python, "2 ** 10\n", "1024");
    server.facts("control_job", json!({ "job": python, "eof": true }));
    assert_eq!(server.facts("read_job", json!({ "job": python }))["exit_code"], 0);
}

#[test]
pub fn a_terminal_serves_a_prompt() {
    let server = Server::start();
    let prompt = start(
        &server,
        json!({ "command": "read -p 'Name? ' name; echo \"Hi $name\"", "tty": true, "wait_for": "Name?" }),
    );
    server.facts("control_job", json!({ "job": prompt, "input": "Zoë\n" }));
    assert_eq!(server.facts("read_job", json!({ "job": prompt }))["stdout"], "Name? Zoë\nHi Zoë\n");
    server.refuses("control_job", json!({ "job": prompt, "input": "x" }), Kind::Invalid, "tty=true");
}

#[test]
pub fn a_pipe_can_be_typed_into_and_closed() {
    let server = Server::start();
    let job = start(&server, json!({ "command": "sort", "stdin": "", "wait_seconds": 0 }));
    server.facts("control_job", json!({ "job": job, "input": "b\na\n", "eof": true }));
    assert_eq!(server.facts("read_job", json!({ "job": job }))["stdout"], "a\nb\n");
    let closed = start(&server, json!({ "command": "sleep 505", "wait_seconds": 0 }));
    server.refuses("control_job", json!({ "job": closed, "input": "x" }), Kind::Invalid, "tty=true");
}

#[test]
pub fn colours_and_progress_bars_come_back_as_plain_text() {
    let server = Server::start();
    for tty in [true, false] {
        let command = r"printf '\e[32mgreen\e[0m\n'; printf '%s%%\r' 10 50; printf '100%%\n\xff\n'";
        assert_eq!(
            server.facts("run_command", json!({ "command": command, "tty": tty }))["stdout"],
            "green\n100%\n\u{fffd}\n"
        );
    }
}

#[test]
pub fn the_middle_of_long_output_can_be_read_without_a_rerun() {
    let server = Server::start();
    let result = server.run("seq 50000 | sed 's/^25000$/error here/'; echo warning >&2");
    let (head, tail) =
        result["stdout"].str().split_once(&format!("[… {} bytes omitted …]\n", result["omitted_bytes"])).unwrap();
    assert!(head.starts_with("1\n2\n") && tail.ends_with("\n50000\n") && result["stdout"].str().len() < 30_000);
    assert_eq!(result["stderr"], "warning\n");
    has(result["note"].str(), &format!("cursor={}", result["omitted_cursor"].str()));
    let whole: String =
        (1..=50_000).map(|line| if line == 25_000 { "error here\n".into() } else { format!("{line}\n") }).collect();
    assert!(head.to_owned() + &all_pages(&server, &result["job"], result["omitted_cursor"].clone()) == whole);
    server.refuses("read_job", json!({ "job": result["job"], "cursor": "999999999:0" }), Kind::Invalid, "cursor");
}

#[test]
pub fn a_hundred_thousand_cjk_characters_are_never_split() {
    let server = Server::start();
    let result = server.run("printf '語%.0s' $(seq 100000)");
    assert!(!result["stdout"].str().contains('\u{fffd}'));
    assert!(all_pages(&server, &result["job"], json!("0")) == "語".repeat(100_000));
}

#[test]
fn a_gigabyte_of_output_costs_no_more_memory_than_a_megabyte() {
    let server = Server::start();
    let peak = || usage::own_processes(&server).into_iter().map(|pid| usage::mib(pid, "status", "VmHWM")).sum::<f64>();
    server.sh("yes | head -c 1M");
    let small = peak();
    let job = start(
        &server,
        json!({
            "command": "echo first; yes 0123456789abcde | head -c 1G; until [ -e go ]; do sleep 0.05; done; echo last",
            "wait_seconds": 0,
        }),
    );
    assert_eq!(server.sh("touch go; echo meanwhile"), "meanwhile\n");
    let done = (0..6)
        .map(|_| server.facts("read_job", json!({ "job": job })))
        .find(|result| result["status"] == "exited")
        .unwrap();
    assert!(done["stdout"].str().starts_with("first\n") && done["stdout"].str().ends_with("abcde\nlast\n"));
    assert_eq!(done["cursor"], format!("{}:0", (1 << 30) + 11));
    assert!(peak() < small + 4.0, "{small} MiB, then {} MiB", peak());
    let stored: u64 = std::fs::read_dir(server.setup.path("state/runner/host/jobs"))
        .unwrap()
        .map(|file| file.unwrap().metadata().unwrap().len())
        .sum();
    assert!(stored < 34 << 20, "{stored}");
    has(
        server.facts("read_job", json!({ "job": job, "cursor": "500000000:0" }))["stdout"].str(),
        "were over the output limit",
    );
    assert_eq!(server.sh("ls -A"), "go\n");
}

#[test]
fn old_jobs_make_room_but_never_one_that_has_a_process() {
    let server = Setup::new("limits.calls_per_minute = 0").start();
    let daemon = server.run("sleep 506 >/dev/null 2>&1 &")["job"].clone();
    let old = server.run("echo old")["job"].clone();
    parallel(4, |_| (0..280).for_each(|_| drop(server.sh("echo x"))));
    server.refuses("read_job", json!({ "job": old }), Kind::NotFound, "read_job");
    assert_eq!(server.facts("read_job", json!({}))["jobs"][0]["job"], daemon);
    assert!(std::fs::read_dir(server.setup.path("state/runner/host/jobs")).unwrap().count() <= 2200);
}

#[test]
fn stored_output_stays_within_its_total() {
    let server = Server::start();
    let jobs: Vec<Value> =
        (0..18).map(|_| server.run("head -c 33M /dev/zero; head -c 33M /dev/zero >&2")["job"].clone()).collect();
    let stored: u64 = std::fs::read_dir(server.setup.path("state/runner/host/jobs"))
        .unwrap()
        .map(|file| file.unwrap().metadata().unwrap().len())
        .sum();
    assert!(stored <= (1 << 30) + (1 << 20), "{stored}");
    server.refuses("read_job", json!({ "job": jobs[0] }), Kind::NotFound, "read_job");
    assert_eq!(server.facts("read_job", json!({ "job": jobs[17] }))["exit_code"], 0);
}

#[test]
fn what_a_model_sends_for_nothing_is_absent_and_a_near_miss_is_quoted() {
    let server = Server::start();
    let arguments = json!({ "command": "echo ${A-unset} $B", "env": { "A": null, "B": 1 } });
    assert_eq!(server.facts("run_command", arguments)["stdout"], "unset 1\n");
    assert_eq!(server.facts("run_code", json!({ "code": "console.log(1)", "packages": "[]" }))["stdout"], "1\n");
    server.refuses("run_code", json!({ "code": "1", "language": "Python" }), Kind::Invalid, "`Python`");
}
