//! Snapshots and forks, with overlays and without, with an image and without.

use std::process::Command;

use crate::images::{create_from, with_busybox};
use crate::sandboxes::{create, inside, listed, sh};
use crate::support::images::*;
use crate::support::*;

#[track_caller]
pub fn save(server: &Server, sandbox: &str, name: &str) -> Value {
    server.facts("sandbox_snapshot", json!({ "sandbox": sandbox, "name": name }))
}

#[track_caller]
pub fn forget(server: &Server, sandbox: &str, name: &str) {
    server.facts("sandbox_snapshot", json!({ "sandbox": sandbox, "name": name, "delete": true }));
}

#[track_caller]
pub fn restore(server: &Server, sandbox: &str, name: &str) -> Value {
    server.facts("sandbox_restore", json!({ "sandbox": sandbox, "name": name }))
}

#[track_caller]
pub fn fork(server: &Server, name: &str, from: &str) -> Value {
    server.facts("sandbox_create", json!({ "name": name, "from": from }))
}

pub fn delete(server: &Server, sandbox: &str) {
    server.facts("sandbox_stop", json!({ "sandbox": sandbox, "delete": true }));
}

/// Every name below its three directories, with its kind, mode, size, time and content.
pub fn contents(server: &Server, sandbox: &str) -> String {
    let list = "find /workspace /tmp ~ -mindepth 1 ! -path '*/locked/*' 2>&- | sort | while read -r path; do \
                if [ -d \"$path\" ]; then stat -c '%n %a' \"$path\"; else stat -c '%N %F %a %s %Y' \"$path\"; fi; \
                [ ! -f \"$path\" ] || head -c 20 \"$path\"; done";
    sh(server, sandbox, list)
}

const FIRST: &str = "set -e; mkdir -p tree/sub replaced locked/in; echo 1 >tree/sub/a; echo 1 >replaced/old; echo 1 >gone; \
                     echo 1 >~/home; echo 1 >/tmp/t; ln -s /etc/passwd link; mkfifo pipe; truncate -s 1G sparse; \
                     touch -d '2020-01-01 00:00' tree/sub/a; chmod 751 gone; chmod 0 locked";
const SECOND: &str =
    "set -e; rm -r gone replaced; mkdir replaced; echo 2 >replaced/new; echo 2 >>tree/sub/a; echo 2 >~/home";

#[test]
fn a_snapshot_is_restored_and_forked_whole_and_outlives_its_parent_in_a_fork() {
    for (is_copied, has_image) in [(false, false), (false, true), (true, false), (true, true)] {
        let setup = if is_copied { without_overlays(Setup::new("")) } else { Setup::new("") };
        let (_registry, mut server, image) = with_busybox(setup);
        create_from(&server, "a", if has_image { &image } else { "" });
        sh(&server, "a", FIRST);
        let first = contents(&server, "a");
        let saved = save(&server, "a", "v1.0");
        assert_eq!(saved["note"].str().contains("the files were copied"), is_copied, "{saved}");
        assert_eq!(contents(&server, "a"), first);
        sh(&server, "a", SECOND);
        let second = contents(&server, "a");
        save(&server, "a", "two");

        assert_eq!(fork(&server, "old", "a@v1.0")["image"].is_string(), has_image);
        sh(&server, "a", "echo 3 >third");
        let third = contents(&server, "a");
        fork(&server, "live", "a");
        restore(&server, "a", "v1.0");
        server.restart();
        assert_eq!(contents(&server, "a"), first);
        restore(&server, "a", "two");
        assert_eq!(contents(&server, "a"), second);
        let names: Vec<_> =
            listed(&server)[0]["snapshots"].as_array().unwrap().iter().map(|saved| saved["name"].clone()).collect();
        assert_eq!(names, ["v1.0", "two"]);

        forget(&server, "a", "v1.0");
        sh(&server, "a", "rm -r tree");
        delete(&server, "a");
        server.restart();
        assert_eq!((contents(&server, "old"), contents(&server, "live")), (first, third));
        assert!(listed(&server)[0]["disk_bytes"].as_u64().unwrap() < 10 << 20);
        ["old", "live"].into_iter().for_each(|name| delete(&server, name));
        eventually("only the image is left", || stored_layers(&server).len() == usize::from(has_image));
    }
}

#[test]
pub fn the_reply_names_the_jobs_that_were_ended_and_a_refusal_ends_none() {
    let server = Server::start();
    server.facts("sandbox_create", json!({ "name": "a", "size": "small", "domains": ["example.com"] }));
    save(&server, "a", "empty");
    let job = server.start_job("a", "sleep 640");
    for (tool, arguments, kind, reason) in [
        ("sandbox_snapshot", json!({ "sandbox": "a", "name": "empty" }), Kind::Invalid, "snapshot empty"),
        ("sandbox_snapshot", json!({ "sandbox": "a", "name": "../x" }), Kind::Invalid, "`../x`"),
        ("sandbox_snapshot", json!({ "sandbox": "a", "name": "x", "delete": true }), Kind::NotFound, "snapshot x"),
        ("sandbox_restore", json!({ "sandbox": "a", "name": "x" }), Kind::NotFound, ": empty"),
        ("sandbox_restore", json!({ "sandbox": "z", "name": "x" }), Kind::NotFound, "`z`"),
        ("sandbox_create", json!({ "name": "b", "from": "a@x" }), Kind::NotFound, "snapshot x"),
        ("sandbox_create", json!({ "name": "b", "from": "z" }), Kind::NotFound, "`z`"),
        ("sandbox_create", json!({ "name": "a", "from": "a" }), Kind::Invalid, "already"),
        (
            "sandbox_create",
            json!({ "name": "b", "from": "a", "template": "node" }),
            Kind::Invalid,
            "image and template",
        ),
    ] {
        server.refuses(tool, arguments, kind, reason);
    }
    let made = fork(&server, "b", "a@empty");
    assert_eq!(
        [&made["size"], &made["domains"][0], &made["ended_jobs"]],
        [&json!("small"), &json!("example.com"), &json!([])]
    );
    assert_eq!(server.job(&job)["status"], "running");

    let saved = save(&server, "a", "next");
    assert_eq!((&saved["ended_jobs"], &server.job(&job)["reason"]), (&json!([job]), &json!("stopped")));
    has(saved["note"].str(), "It holds files, not processes");
    has(saved["note"].str(), &format!("{} (echo started; sleep 640)", job.str()));
    let daemon = inside(&server, "a", "sleep 641 >/dev/null 2>&1 &")["job"].take();
    assert_eq!(restore(&server, "a", "next")["ended_jobs"], json!([daemon]));
    let job = server.start_job("a", "sleep 642");
    let made = server.facts("sandbox_create", json!({ "name": "c", "from": "a", "network": "none", "size": "large" }));
    assert_eq!([&made["size"], &made["network"], &made["ended_jobs"][0]], [&json!("large"), &json!("none"), &job]);
}

#[test]
fn after_a_fork_npm_pip_cargo_and_git_work_and_neither_side_sees_the_others_changes() {
    let mut setup = Setup::new("");
    let toolchain = run(Command::new("rustc").args(["--print", "sysroot"])).ok();
    let copy = "mkdir rust && cp -al \"$0/bin\" \"$0/lib\" rust || cp -a \"$0/bin\" \"$0/lib\" rust";
    run(Command::new("sh").args(["-c", copy, &toolchain]).current_dir(setup.dir.path())).ok();
    set_mode(setup.dir.path(), 0o755);
    setup.config +=
        &format!("agent.read_only = [\"rust\"]\nagent.env.PATH = \"{}:/usr/bin\"\n", setup.path("rust/bin").display());
    let server = setup.start();
    server.facts("sandbox_create", json!({ "name": "a", "network": "public" }));
    let step = |sandbox: &str, command: &str| {
        let job =
            server.finished("run_command", json!({ "sandbox": sandbox, "command": format!("set -e; {command}") }));
        assert_eq!(job["exit_code"], 0, "{job}");
        job["stdout"].str().to_owned()
    };
    step(
        "a",
        "cargo init -q --name app; cargo build -q; git add -A; git commit -qm first; \
               npm init -y; npm install ms@2.0.0; pip install -q idna==3.6",
    );
    server.finished("run_code", json!({ "sandbox": "a", "language": "python", "code": "", "packages": ["tomli"] }));
    fork(&server, "b", "a");
    step(
        "b",
        "sed -i s/world/fork/ src/main.rs; cargo build -q; git commit -qam second; git gc -q; \
               npm install ms@2.1.3; pip install -q idna==3.7",
    );
    step("a", "git commit -q --allow-empty -m other");
    let show = "cargo run -q; git log -1 --format=%s; node -p 'require(\"ms/package.json\").version'; \
                python3 -c 'import idna, tomli; print(idna.__version__)'";
    assert_eq!(step("a", show), "Hello, world!\nother\n2.0.0\n3.6\n");
    assert_eq!(step("b", show), "Hello, fork!\nsecond\n2.1.3\n3.7\n");

    has(inside(&server, "b", "git mv src lib")["note"].str(), "For git mv, use mv and git add.");
    step("b", "mv src lib; git add -A; git mv lib source");
}

#[test]
fn any_number_of_snapshots_can_follow_each_other_and_what_was_deleted_stays_so() {
    let (_registry, server, image) = with_busybox(Setup::new("limits.calls_per_minute = 0"));
    create_from(&server, "a", &image);
    sh(&server, "a", &format!("{FIRST}; rm /bin/vi; rm -r /etc; mkdir /etc"));
    save(&server, "a", "first");
    sh(&server, "a", &format!("{SECOND}; rm tree/sub/a"));
    let before = contents(&server, "a");
    for round in 0..70 {
        sh(&server, "a", &format!("echo {round} >>/count; rm -f /last*; touch /last{round}"));
        save(&server, "a", "latest");
        forget(&server, "a", "latest");
    }
    assert_eq!(contents(&server, "a"), before);
    assert_eq!(sh(&server, "a", "wc -l </count; ls /last* /etc; test ! -e /bin/vi"), "70\n/last69\n\n/etc:\n");
    eventually("old layers have gone", || stored_layers(&server).len() < 40);
    restore(&server, "a", "first");
    assert_eq!(sh(&server, "a", "cat gone replaced/old tree/sub/a"), "1\n1\n1\n");
}

#[test]
fn a_kill_at_any_moment_leaves_the_old_state_or_the_new() {
    for setup in
        [Setup::new("limits.calls_per_minute = 0"), without_overlays(Setup::new("limits.calls_per_minute = 0"))]
    {
        let server = setup.start();
        let mut random = fastrand::Rng::with_seed(18);
        let state = |sandbox: &str| sh(&server, sandbox, "echo $(cat v ~/v /tmp/v)");
        for round in 0..12 {
            let name = format!("s{round}");
            let fork_name = format!("f{round}");
            create(&server, &name);
            sh(&server, &name, "echo 1 | tee v ~/v /tmp/v");
            let mut killed = |tool, arguments: Value| {
                let runner = server.pids("mcp-sandbox runner")[0];
                let delay = random.f64().powi(2) * 0.08;
                parallel(2, |role| match role {
                    0 => server.call(tool, arguments.clone())["isError"] == false,
                    _ => {
                        sleep(delay);
                        signal(runner, "KILL");
                        eventually("it has died", || !server.pids("mcp-sandbox runner").contains(&runner));
                        false
                    }
                })[0]
            };
            let listing = |name: &str| listed(&server).into_iter().find(|sandbox| sandbox["name"] == name);

            let was_saved = killed("sandbox_snapshot", json!({ "sandbox": name, "name": "one" }));
            assert_eq!(state(&name), "1 1 1\n");
            if listing(&name).unwrap()["snapshots"].is_null() {
                assert!(!was_saved);
                save(&server, &name, "one");
            }
            sh(&server, &name, "echo 2 | tee v ~/v /tmp/v");
            let was_forked = killed("sandbox_create", json!({ "name": fork_name, "from": name }));
            assert_eq!(state(&name), "2 2 2\n");
            match listing(&fork_name) {
                Some(_) => {
                    assert_eq!(state(&fork_name), "2 2 2\n");
                    delete(&server, &fork_name);
                }
                None => assert!(!was_forked),
            }
            let was_restored = killed("sandbox_restore", json!({ "sandbox": name, "name": "one" }));
            let now = state(&name);
            assert!(now == "1 1 1\n" || (now == "2 2 2\n" && !was_restored), "{now}");
            delete(&server, &name);
        }
        eventually("no layer is left", || stored_layers(&server).is_empty());
    }
}

#[test]
fn a_copy_that_starts_after_its_runner_has_died_leaves_no_layer() {
    let setup = without_overlays(Setup::new(""));
    // Until bubblewrap runs, nothing ends it with its parent. This one holds a copy back at that point.
    let script = r#"#!/bin/sh
case "$*" in *--overlay*) exit 1 ;; *"runner helper") ;; *) exec /usr/bin/bwrap "$@" ;; esac
here=${0%/*}
read -r order
case $order in *Flatten*) touch "$here/held"; timeout 60 sh -c 'while [ -e "$0" ]; do sleep 0.05; done' "$here/held" ;; esac
printf '%s\n' "$order" | /usr/bin/bwrap "$@"
case $order in *Flatten*) touch "$here/ended" ;; esac
"#;
    write_program(setup.path("old/bwrap"), script);
    set_mode(setup.path("old"), 0o777);
    let mut server = setup.start();
    create(&server, "a");
    sh(&server, "a", "echo 1 >v");
    std::thread::scope(|scope| {
        scope.spawn(|| server.call("sandbox_snapshot", json!({ "sandbox": "a", "name": "one" })));
        eventually("the copy is held", || server.setup.path("old/held").exists());
        signal(server.pids("mcp-sandbox runner")[0], "KILL");
    });
    server.restart();
    delete(&server, "a");
    std::fs::remove_file(server.setup.path("old/held")).unwrap();
    eventually("the copy has ended", || server.setup.path("old/ended").exists());
    assert_eq!(stored_layers(&server), [""; 0]);
}

#[test]
fn a_crash_after_the_record_was_saved_is_finished_and_a_damaged_record_costs_no_layer() {
    let mut server = Server::start();
    create(&server, "a");
    sh(&server, "a", "echo 1 | tee v ~/v");
    save(&server, "a", "one");
    server.stop("TERM");
    let sandboxes = server.setup.path("state/runner/sandboxes");
    // The record as it is first saved, when the directories have yet to move into their layer.
    let mut record: Value = serde_json::from_str(&read(sandboxes.join("a/layers.json"))).unwrap();
    let layer = record["lower"][0].str().to_owned();
    record["first"] = json!(layer);
    let record = record.to_string();
    std::fs::rename(sandboxes.join(".layers").join(&layer).join("home"), sandboxes.join("a/home")).unwrap();
    write(sandboxes.join("a/layers.json"), &record[1..]);
    server.launch();
    server.refuses(
        "run_command",
        json!({ "sandbox": "a", "command": "true" }),
        Kind::Unavailable,
        "layers.json is damaged",
    );
    // Each deletion ends with a collection.
    create(&server, "b");
    save(&server, "b", "one");
    server.refuses("sandbox_stop", json!({ "sandbox": "b", "delete": true }), Kind::Internal, "layers.json is damaged");
    write(sandboxes.join("a/layers.json"), record);
    restore(&server, "a", "one");
    assert_eq!(sh(&server, "a", "cat v ~/v"), "1\n1\n");
}

/// An early 0.1.0 does this to a newer state directory: it deletes the layers, and makes empty directories.
#[test]
fn lost_layers_are_an_error_and_not_an_empty_sandbox() {
    let mut server = Setup::new("").for_ordinary_user().start();
    create(&server, "a");
    sh(&server, "a", "echo kept >file");
    save(&server, "a", "one");
    server.stop("TERM");
    let mut lose = Command::new("sh");
    lose.args(["-ec", "rm -r .layers; mkdir a/workspace; chown --reference a a/workspace"]);
    run(lose.current_dir(server.setup.path("state/runner/sandboxes"))).ok();
    server.launch();
    server.refuses("run_command", json!({ "sandbox": "a", "command": "ls" }), Kind::Unavailable, "is missing");
    server.refuses("sandbox_restore", json!({ "sandbox": "a", "name": "one" }), Kind::Internal, "is missing");
    server.refuses("sandbox_create", json!({ "name": "b", "from": "a@one" }), Kind::Internal, "is missing");
    delete(&server, "a");
}
