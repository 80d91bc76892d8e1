//! The agent cannot reach the server's secrets, in standalone mode, as root or as an ordinary user.

use crate::support::*;

const GATEWAY: &str = "[gateways.prod]\naddress = \"127.0.0.1:1\"\nhost_key = \"ssh-ed25519 \
                       AAAAC3NzaC1lZDI1NTE5AAAAIOMqqnkVzrm0SdG6UOoqKLsabgH5C9okWi0dh2l9GKJl\"\n";

fn secrets_are_out_of_reach(mut setup: Setup) {
    setup.env.push(("SERVER_ONLY".into(), "canary-4711".into()));
    let server = setup.start();
    assert_eq!(server.sh("echo works >file; cat file"), "works\n");
    assert_ne!(server.sh("id -u"), "0\n");
    has(&server.sh("cat /proc/self/status"), "CapEff:\t0000000000000000");

    for name in ["password", "state/state.db", "state/gateway_key", "config.toml"] {
        let path = server.setup.path(name);
        assert!(path.exists());
        server.sh(&format!("ln -sf {} link", path.display()));
        for path in [
            path.display().to_string(),
            format!("../{name}"),
            "link".into(),
            format!("/proc/1/root{}", path.display()),
            format!("/run/mcp-sandbox/jobs/../../../../{name}"),
        ] {
            let reason = if path.starts_with("/proc/1") { "Permission denied" } else { "No such file" };
            server.denied("", &format!("cat {path}"), reason);
            server.refuses("read_file", json!({ "path": path }), Kind::NotFound, "os error 2");
        }
    }
    let config = server.setup.path("config.toml");
    let program = server.setup.program.metadata().unwrap();
    for path in [config.display().to_string(), "/etc/mcp-sandbox-test".into(), "/usr/bin/mcp-sandbox-test".into()] {
        server.denied("", &format!("echo x >{path}"), "Read-only file system");
        server.refuses("write_file", json!({ "path": path, "content": "x" }), Kind::Invalid, "os error 30");
    }
    assert_eq!(read(config), server.setup.config);
    server.denied("", "chmod 700 /proc/1/exe", "Permission denied");
    assert_eq!(server.setup.program.metadata().unwrap().permissions(), program.permissions());

    // No process of the server's is visible, and nothing of its environment or descriptors is inherited.
    assert!(!server.run("env; cat /proc/*/environ /proc/*/cmdline")["stdout"].str().contains("canary-4711"));
    assert!(!server.texts("read_file", json!({ "path": "/proc/self/cmdline" }))[0].contains("canary"));
    assert!(!server.sh("cat /proc/[0-9]*/cmdline").contains("serve"));
    server.denied("", &format!("head -c1 /proc/{}/mem", server.pid()), "No such file");
    assert_eq!(server.sh("ls /proc/$$/fd; true"), "0\n1\n2\n");
    server.denied("", "ls /proc/1/fd/", "Permission denied");
    assert_eq!(server.sh("find /home /root /run /var /tmp -type s -o -name state.db 2>/dev/null; true"), "");
}

#[test]
fn started_as_root() {
    if is_root() { secrets_are_out_of_reach(Setup::new(GATEWAY)) } else { skipped("it needs root") }
}

#[test]
fn started_as_an_ordinary_user() {
    secrets_are_out_of_reach(Setup::new(GATEWAY).for_ordinary_user());
}

#[test]
fn the_next_call_works_after_the_worker_or_the_runner_is_killed() {
    let server = Server::start();
    // Were the isolation broken, `kill -9 -1` would end every process of that user on this machine.
    let outside = std::fs::read_link("/proc/self/ns/pid").unwrap().display().to_string();
    let is_inside = format!("inside=$(readlink /proc/self/ns/pid) && [ \"$inside\" != '{outside}' ] && [ $PPID = 1 ]");
    let killed = server.run(&format!("{is_inside} || exit; echo inside; kill -9 $PPID; kill -STOP $PPID; kill -9 -1"));
    assert_eq!(killed["stdout"], "inside\n");
    assert_eq!(server.sh("echo ok"), "ok\n");
    for victim in ["/proc/self/fd/", "mcp-sandbox runner", "/proc/self/fd/", "mcp-sandbox runner"] {
        let [pid] = server.pids(victim)[..] else { panic!("{:?}", descendants(server.pid())) };
        signal(pid, "KILL");
        assert_eq!(server.sh("echo ok"), "ok\n", "{victim}");
    }
}

#[test]
fn a_command_that_kills_or_stops_its_worker_runs_once_and_says_so() {
    let mut setup = Setup::new("").for_ordinary_user();
    setup.args.push("--no-isolation".into());
    let server = setup.start();
    has(&server.log(), "--no-isolation: the agent can read and change");
    let result = server.run("echo ran >>count; setsid sleep 507 & echo $! >pid; kill -9 $PPID; sleep 507");
    assert_eq!([&result["status"], &result["reason"]], ["killed", "worker_lost"]);
    assert_eq!(server.sh("cat count"), "ran\n");
    let orphan: u32 = read(server.file("pid")).trim().parse().unwrap();
    eventually("the orphan has been ended", || processes().iter().all(|process| process.0 != orphan));
    assert_eq!(server.sh("kill -STOP $PPID; echo woken"), "woken\n");
}

#[test]
fn a_secret_that_a_worker_could_open_stops_start_up() {
    let mut setup = Setup::new("");
    setup.config = setup.config.replace("\"password\"", "\"workspace/password\"");
    write(setup.path("workspace/password"), PASSWORD);
    setup.cli(&["serve"]).fails("which the agent must not reach");

    let setup = Setup::new("");
    run(setup.command(&["serve", "--workspace"]).arg(setup.dir.path())).fails("Give the agent a directory of its own");
    setup.cli(&["serve", "--workspace", "/etc"]).fails("the workspace cannot be /etc");

    let setup = Setup::new("agent.read_only = [\"password\"]").for_ordinary_user();
    setup.cli(&["serve"]).fails("the agent could read or change");
}

#[test]
fn without_namespaces_it_stops_and_says_how_to_mend_that() {
    let mut setup = Setup::new("");
    // What bubblewrap does where the kernel refuses it a user namespace.
    let script = "#!/bin/sh\necho 'bwrap: No permissions to create new namespace' >&2; exit 1\n";
    write_program(setup.path("bin/bwrap"), script);
    setup.env.push(("PATH".into(), setup.path("bin").display().to_string()));
    let ran = setup.for_ordinary_user().cli(&["serve"]);
    has(&ran.stderr, "No permissions to create new namespace");
    ran.fails("--no-isolation");
}

#[test]
fn root_leaves_no_file_that_the_servers_user_cannot_open() {
    use std::os::unix::fs::MetadataExt;
    if !is_root() {
        return skipped("it needs root");
    }
    let mut server = Setup::new("").for_ordinary_user().start();
    server.stop("TERM");
    let user = server.setup.uid.take();
    server.token = server.new_token(&["--scope", "host"]);
    server.setup.cli(&["gateway", "key"]).ok();
    for file in std::fs::read_dir(server.setup.path("state")).unwrap().flatten() {
        let metadata = file.metadata().unwrap();
        assert!(Some(metadata.uid()) == user && (metadata.is_dir() || metadata.mode() & 0o077 == 0), "{file:?}");
    }
    server.setup.uid = user;
    server.launch();
    assert_eq!(server.sh("echo ok"), "ok\n");
}
