//! Sandboxes: their life, their isolation, their limits and their network.

use crate::support::server::send;
use crate::support::site::{Site, response};
use crate::support::*;

pub fn create(server: &Server, name: &str) -> Value {
    server.facts("sandbox_create", json!({ "name": name }))
}

pub fn inside(server: &Server, sandbox: &str, command: &str) -> Value {
    server.facts("run_command", json!({ "sandbox": sandbox, "command": command }))
}

#[track_caller]
pub fn sh(server: &Server, sandbox: &str, command: &str) -> String {
    let result = inside(server, sandbox, command);
    assert_eq!(result["exit_code"], 0, "{result}");
    result["stdout"].str().to_owned()
}

pub fn listed(server: &Server) -> Vec<Value> {
    server.facts("sandbox_list", json!({}))["sandboxes"].as_array().unwrap().clone()
}

#[test]
pub fn stopping_ends_every_process_and_keeps_the_files_across_a_restart() {
    let mut server = Server::start();
    server.facts(
        "sandbox_create",
        json!({ "name": "a", "size": "small", "files": [{ "path": "d/x", "content": "aGk=", "encoding": "base64" }] }),
    );
    assert_eq!(sh(&server, "a", "true; ls -A; setsid sleep 610 >/dev/null 2>&1 &"), "d\n");
    let job = server.facts("run_command", json!({ "sandbox": "a", "command": "sleep 610", "wait_seconds": 0 }))["job"]
        .clone();
    let info = &listed(&server)[0];
    assert_eq!([&info["state"], &info["size"], &info["running_jobs"]], [&json!("running"), &json!("small"), &json!(1)]);

    server.facts("sandbox_stop", json!({ "sandbox": "a" }));
    assert_eq!((server.pids("sleep 610"), &listed(&server)[0]["state"]), (vec![], &json!("stopped")));
    server.restart();
    assert_eq!(server.texts("read_file", json!({ "sandbox": "a", "path": "d/x" })), ["hi"]);
    assert_eq!(server.facts("read_job", json!({ "job": job }))["status"], "killed");

    sh(&server, "a", "mkdir -p locked/in; chmod 0 locked/in locked; ln -s /tmp link");
    server.facts("sandbox_stop", json!({ "sandbox": "a", "delete": true }));
    assert_eq!(std::fs::read_dir(server.setup.path("state/runner/sandboxes")).unwrap().count(), 0);
    server.refuses("run_command", json!({ "sandbox": "a", "command": "true" }), Kind::NotFound, "`a`");
}

#[test]
pub fn bad_input_leaves_nothing_half_made() {
    let server = Setup::new(
        "limits.sandboxes_per_hour = 5\n[sandboxes]\nmax = 2\nnetwork = \"domains\"\ndomains = [\"*.example.com\"]",
    )
    .start();
    for (arguments, reason) in [
        (json!({ "name": "../x" }), "a sandbox's name"),
        (json!({ "name": ".installer" }), "a sandbox's name"),
        (json!({ "name": "a", "template": "rails" }), "node, python, react, next, vue"),
        (json!({ "name": "a", "network": "public" }), "network=domains"),
        (json!({ "name": "a", "domains": ["example.org"] }), "*.example.com"),
        (json!({ "name": "a", "domains": ["https://a.example.com"] }), "`https://a.example.com`"),
        (json!({ "name": "a", "files": [{ "path": "/usr/x", "content": "" }] }), "was not created"),
    ] {
        server.refuses("sandbox_create", arguments, Kind::Invalid, reason);
    }
    assert_eq!(
        (listed(&server), std::fs::read_dir(server.setup.path("state/runner/sandboxes")).unwrap().count()),
        (vec![], 0)
    );
    server.refuses(
        "run_command",
        json!({ "sandbox": ".installer", "command": "true" }),
        Kind::NotFound,
        "`.installer`",
    );
    create(&server, "a");
    server.refuses("sandbox_create", json!({ "name": "a" }), Kind::Invalid, "already");
    create(&server, "b");
    server.refuses("sandbox_create", json!({ "name": "c" }), Kind::Limit, "2 sandboxes");
    server.refuses("sandbox_create", json!({ "name": "c" }), Kind::Limit, "5 new sandboxes");
}

fn sees_nothing_of_the_host_or_of_others(server: &Server) {
    let site = Site::start(&[], |_| response(200, "", "host"));
    let secret = server.put("secret", "x");
    create(server, "a");
    create(server, "b");
    sh(server, "b", "echo x | tee secret /tmp/secret ~/secret /dev/shm/secret; ipcmk -Q; sleep 611 >/dev/null 2>&1 &");
    let fetch = format!("curl -s --noproxy '*' 127.0.0.1:{}", site.port);
    let namespaces = "readlink /proc/self/ns/{user,mnt,pid,ipc,net}";
    assert_eq!(server.sh(&format!("cat {}", secret.display())), "x");
    assert_eq!(inside(server, "a", &fetch)["exit_code"], 7);
    let all = [server.sh(namespaces), sh(server, "a", namespaces), sh(server, "b", namespaces)].concat();
    assert_eq!(all.lines().collect::<std::collections::HashSet<_>>().len(), 15);

    let search = "find / \\( -path /proc -o -path /usr -o -path /etc -o -path /opt -o -path /nix/store \\) -prune -o \
                  \\( -name secret -o -type s \\) -print 2>/dev/null; true";
    assert_eq!(sh(server, "b", search).lines().count(), 4);
    assert_eq!(sh(server, "a", search), "");
    assert_eq!(
        sh(server, "a", "cat /proc/[0-9]*/cmdline | grep -ac 'sleep.61[1]'; ipcs -q | grep -c 0x; true"),
        "0\n0\n"
    );
    server.denied("a", "touch /usr/x", "Read-only file system");
    server.denied("a", "touch /packages/x", "Read-only file system");
    server.denied("a", "ls /packages/*", "Permission denied");
    server.denied("a", "unshare --user true", "Operation not permitted");
    // io_uring_setup has this number on every architecture. Unfiltered, its bad arguments would give another error.
    let refused = "python3 -c 'import ctypes; c = ctypes.CDLL(None, use_errno=True); c.syscall(425, 0, 0); \
                   print(ctypes.get_errno())'; grep ^Seccomp: /proc/self/status";
    assert_eq!(sh(server, "a", refused), "95\nSeccomp:\t2\n");
}

#[test]
fn a_sandbox_sees_nothing_of_the_host_or_of_others() {
    let server = Setup::new("agent.env.HOST_ONLY = \"x\"").start();
    sees_nothing_of_the_host_or_of_others(&server);
    assert_eq!([server.sh("echo $HOST_ONLY"), sh(&server, "a", "echo $HOST_ONLY")], ["x\n", "\n"]);
}

#[test]
fn an_ordinary_user_gets_the_same_isolation_and_is_told_of_missing_limits() {
    let server = Setup::new("").for_ordinary_user().start();
    sees_nothing_of_the_host_or_of_others(&server);
    has(create(&server, "c")["note"].str(), "cannot enforce the limits on cpu");
    has(&server.setup.cli(&["doctor"]).ok(), "are NOT enforced");
}

#[test]
fn no_read_only_path_shows_one_sandbox_to_another() {
    let server = Setup::new("agent.read_only = [\"state/runner\"]").for_ordinary_user().start();
    create(&server, "a");
    create(&server, "b");
    sh(&server, "b", "echo x >secret");
    let secret = server.setup.path("state/runner/sandboxes/b/workspace/secret");
    assert_eq!(read(&secret), "x\n");
    server.denied("a", &format!("cat {}", secret.display()), "No such file");
}

#[test]
pub fn the_sandbox_scope_cannot_touch_the_host_workspace_or_its_jobs() {
    let server = Server::start();
    let token = server.new_token(&["--scope", "sandbox"]);
    let job = server.facts("run_command", json!({ "command": "sleep 612", "wait_seconds": 0 }))["job"].clone();
    let call = |tool, arguments| server.call_as(&token, tool, arguments);
    assert_eq!(call("sandbox_create", json!({ "name": "a" })).json["result"]["isError"], false);
    assert_eq!(
        call("run_command", json!({ "sandbox": "a", "command": "pwd" })).json["result"]["structuredContent"]["stdout"],
        "/workspace\n"
    );
    for (tool, arguments) in [
        ("run_command", json!({ "command": "true" })),
        ("run_command", json!({ "command": "true", "sandbox": "" })),
        ("list_directory", json!({ "sandbox": null })),
        ("write_file", json!({ "path": "x", "content": "" })),
        ("share", json!({ "port": 1 })),
    ] {
        let answer = call(tool, arguments);
        assert_eq!((answer.status, &answer.json["result"]["isError"]), (200, &json!(true)), "{tool}");
        has(&answer.text, "Name one in `sandbox`");
    }
    assert!(!server.file("x").exists());
    for (tool, arguments) in [
        ("read_job", json!({ "job": job })),
        ("control_job", json!({ "job": format!(" {}", job.str()), "signal": "KILL" })),
    ] {
        assert_eq!(call(tool, arguments).status, 403, "{tool}");
    }
    has(&call("read_job", json!({ "job": format!("a.{}", job.str()) })).text, "There is no job");
    let jobs = call("read_job", json!({})).text;
    assert!(jobs.contains("pwd") && !jobs.contains("sleep 612") && server.pids("sleep 612").len() == 1);
}

#[test]
fn a_memory_hog_a_fork_loop_and_a_spinner_stay_within_their_sandbox() {
    if !is_root() {
        return skipped("cgroups need root");
    }
    let server = Setup::new("sandboxes.sizes.small = { memory_mb = 64, cpus = 0.1, tasks = 20 }").start();
    assert_eq!(
        server.facts("sandbox_create", json!({ "name": "a", "size": "small" }))["unenforced_limits"],
        Value::Null
    );
    let take = |megabytes| inside(&server, "a", &format!("python3 -c 'x = b\"x\" * {megabytes}_000_000'"));
    assert_eq!((&take(20)["exit_code"], &take(200)["reason"]), (&json!(0), &json!("memory")));

    // The worker has a job's score until that has started, which the job can see.
    let scores = format!("500\n{}", read("/proc/self/oom_score_adj"));
    eventually("a job is killed before its worker", || {
        sh(&server, "a", "sleep 0.1; cat /proc/self/oom_score_adj /proc/1/oom_score_adj") == scores
    });

    let forks = inside(
        &server,
        "a",
        "python3 -c 'import os, time\nfor _ in range(100): os.fork() or (time.sleep(2), os._exit(0))'",
    );
    has(forks["stderr"].str(), "Resource temporarily unavailable");
    has(forks["note"].str(), "reached its limit of 20 processes");
    assert_eq!(server.sh("echo unharmed"), "unharmed\n");
    server.facts("sandbox_stop", json!({ "sandbox": "a" }));

    inside(&server, "a", "timeout 3 sh -c 'while :; do :; done'");
    let info = &listed(&server)[0];
    let cpu = info["cpu_seconds"].as_f64().unwrap();
    let uptime = info["uptime_seconds"].as_f64().unwrap();
    assert!(cpu > 0.0 && cpu < 0.15 * (uptime + 1.0) && info["memory_bytes"].as_u64() > Some(0), "{info}");
}

#[test]
fn filling_shared_memory_fails_the_write_and_spares_the_other_jobs() {
    if !is_root() {
        return skipped("cgroups need root");
    }
    let server = Server::start();
    server.facts("sandbox_create", json!({ "name": "a", "size": "small" }));
    let bystander = server.start_job("a", "sleep 614");
    for (path, refusal) in [("/dev/shm/big", "No space left"), ("/dev/big", "Read-only file system")] {
        has(inside(&server, "a", &format!("head -c 900M /dev/zero >{path}"))["stderr"].str(), refusal);
    }
    assert_eq!(server.job(&bystander)["status"], "running");
}

#[test]
fn two_hundred_rounds_leave_no_process_mount_cgroup_descriptor_or_file() {
    let server = Setup::new("limits.calls_per_minute = 0").start();
    let round = || {
        create(&server, "leak-check");
        sh(&server, "leak-check", "echo x >file; sleep 613 >/dev/null 2>&1 &");
        server.facts("sandbox_stop", json!({ "sandbox": "leak-check", "delete": true }));
    };
    let state = || {
        let pids = [server.pid(), server.pids("mcp-sandbox runner")[0]];
        let count = |path: String| std::fs::read_dir(path).map(Iterator::count).ok();
        let find = |root: &std::path::Path, name| {
            run(std::process::Command::new("find").arg(root).args(["-name", name])).stdout
        };
        let mounts = pids.map(|pid| read(format!("/proc/{pid}/mountinfo")).lines().count());
        let spare = read(format!("/proc/{}/cgroup", server.pids("launcher")[0]));
        let own = regex::Regex::new("/mcp-sandbox-[0-9a-f]+/").unwrap().find(&spare).map_or("none", |own| own.as_str());
        let groups = find("/sys/fs/cgroup".as_ref(), "sandbox-*").lines().filter(|group| group.contains(own)).count();
        let left = (groups, find(&server.setup.path("state/runner"), "*"));
        (descendants(server.pid()).len(), mounts, pids.map(|pid| count(format!("/proc/{pid}/fd"))), left)
    };
    round();
    sleep(0.5);
    let before = state();
    (0..200).for_each(|_| round());
    sleep(0.5);
    assert_eq!(state(), before);
}

#[test]
fn scripts_create_run_inspect_and_stop() {
    let server = Server::start();
    let post = |path: &str, body: Value| send(server.post(path).bearer_auth(&server.token).json(&body));
    let status = |id: &str| send(server.get(&format!("/sandbox/{id}/status")).bearer_auth(&server.token));
    assert_eq!(send(server.post("/sandbox/create")).status, 401);
    assert_eq!(send(server.post("/sandbox/create").bearer_auth(server.new_token(&["--scope", "github"]))).status, 403);
    let id = send(server.post("/sandbox/create").bearer_auth(&server.token)).json["id"].str().to_owned();
    assert_eq!(post("/sandbox//run", json!({ "code": "1" })).status, 404);
    let code = "console.log(require('is-number')(7)); console.error('e'); process.exit(3)";
    let ran = post(
        &format!("/sandbox/{id}/run"),
        json!({ "code": code, "packageJson": { "dependencies": { "is-number": "7.0.0" } }, "timeoutMs": 30_000 }),
    )
    .json;
    assert_eq!(
        [&ran["stdout"], &ran["stderr"], &ran["exitCode"]],
        [&json!("true\n"), &json!("e\n"), &json!(3)],
        "{ran}"
    );
    assert!(ran["installLog"].str().contains("added 1 package") && ran["elapsedMs"].is_number());
    assert_eq!(status(&id).json["recent_output"], "true\ne\n");
    assert_eq!(
        post(&format!("/sandbox/{id}/run"), json!({ "code": "for (;;);", "timeoutMs": 300 })).json["reason"],
        "timeout"
    );
    assert_eq!((post(&format!("/sandbox/{id}/stop"), json!({})).status, status(&id).status), (200, 404));
    assert_eq!(server.trail(&["--event", "call"]).len(), 6);
}

#[test]
fn a_script_over_its_sandbox_quota_is_told_when_to_try_again() {
    let server = Setup::new("limits.sandboxes_per_hour = 1").start();
    let create = || send(server.post("/sandbox/create").bearer_auth(&server.token));
    assert_eq!(create().status, 200);
    let refused = create();
    assert_eq!(refused.status, 429, "{}", refused.text);
    assert!((3000..=3600).contains(&refused.header("retry-after").parse::<u32>().unwrap()));
}

#[test]
fn a_job_that_survives_a_signal_and_then_runs_out_of_memory_says_so() {
    if !is_root() {
        return skipped("cgroups need root");
    }
    let server = Setup::new("sandboxes.sizes.medium.memory_mb = 64").start();
    create(&server, "a");
    let hog = "import signal, sys\nsignal.signal(signal.SIGHUP, lambda *_: None); print(\"ready\", flush=True)\n\
               signal.pause(); x = b\"x\" * 200_000_000";
    let command = format!("exec python3 -c '{hog}'");
    let job =
        server.facts("run_command", json!({ "sandbox": "a", "command": command, "wait_for": "ready" }))["job"].clone();
    server.facts("control_job", json!({ "job": job, "signal": "HUP" }));
    assert_eq!(server.finished("read_job", json!({ "job": job }))["reason"], "memory");
}

#[test]
fn no_sandbox_gets_a_registrys_password_or_another_registry_in_its_place() {
    let url = "https://build:hunter22@registry.example.com/simple";
    for key in ["pip_index", "npm_registry"] {
        let refused = Setup::new(&format!("sandboxes.{key} = \"{url}\"")).cli(&["check-config", "--static"]);
        assert!(!refused.stderr.contains("hunter22"), "{}", refused.stderr);
        refused.fails("Name a mirror that needs none");
    }
    let server = Setup::new(&format!("agent.env.PIP_INDEX_URL = \"{url}\"")).start();
    create(&server, "a");
    let variables = sh(&server, "a", "env; cat /proc/[0-9]*/environ 2>&-; true");
    assert!(!variables.contains("hunter22"), "{variables}");
    has(&variables, "PIP_INDEX_URL=https://registry.example.com/simple");
}

#[test]
fn the_host_workspace_keeps_the_login_in_the_systems_pip_configuration() {
    if !is_root() {
        return skipped("only root can put a file over /etc");
    }
    let etc = tempfile::tempdir_in("/var/tmp").unwrap();
    run(std::process::Command::new("cp").args(["-a", "/etc/."]).arg(etc.path())).ok();
    let file = write(
        etc.path().join("pip.conf"),
        "[global]\nindex-url = https://build:hunter22@registry.example.com/simple\n",
    );
    for (mode, login) in [(0o644, "build:hunter22@"), (0o600, "")] {
        set_mode(&file, mode);
        let over_etc = format!("bwrap --dev-bind / / --die-with-parent --bind {} /etc", etc.path().display());
        let server = Setup::new("").wrapped(&format!("exec env -u PIP_INDEX_URL HOME=/nonexistent {over_etc}")).start();
        create(&server, "a");
        assert_eq!(server.sh("echo $PIP_INDEX_URL"), format!("https://{login}registry.example.com/simple\n"));
        assert_eq!(sh(&server, "a", "echo $PIP_INDEX_URL"), "https://registry.example.com/simple\n");
    }
}

#[test]
fn a_stop_lets_jobs_save_their_data() {
    let server = Server::start();
    create(&server, "a");
    let saving = "trap 'sleep 0.3; echo saved >data; exit' TERM; echo ready; sleep 600 & wait";
    let job = server.facts("run_command", json!({ "sandbox": "a", "command": saving, "wait_for": "ready" }));
    let prompt = json!({ "sandbox": "a", "command": "PS1=ready bash --norc", "tty": true, "wait_for": "ready" });
    server.facts("run_command", prompt);
    server.facts("sandbox_stop", json!({ "sandbox": "a" }));
    assert_eq!(server.job(&job["job"])["reason"], "stopped");
    assert_eq!(sh(&server, "a", "cat data"), "saved\n");
}

#[test]
fn a_pause_does_not_wait_for_a_job_that_is_saving_its_data() {
    let server = Server::start();
    create(&server, "a");
    let saving = "trap 'sleep $((4 + 4)); touch late' TERM; echo ready; sleep 600 & wait";
    server.facts("run_command", json!({ "sandbox": "a", "command": saving, "wait_for": "ready" }));
    std::thread::scope(|scope| {
        scope.spawn(|| server.call("sandbox_stop", json!({ "sandbox": "a" })));
        eventually("it saves", || !server.pids("sleep 8").is_empty());
        server.press("pause", "");
    });
    server.press("resume", "");
    assert_eq!(sh(&server, "a", "ls"), "");
}
