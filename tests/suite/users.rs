//! An image's users: their files, their processes, and the servers that insist on them.

use std::process::Command;

use tar::EntryType;

use crate::images::{create_from, with_busybox};
use crate::sandboxes::{inside, listed, sh};
use crate::snapshots::save;
use crate::support::images::*;
use crate::support::*;

/// A server that root starts, and one of an ordinary user who has a range of ids.
fn on_both_hosts(config: &str, check: impl Fn(Setup)) {
    if !is_root() {
        return skipped("it needs root");
    }
    check(Setup::new(config));
    check(Setup::new(config).with_subordinate_ids());
}

fn with_owners() -> Layer {
    let archive =
        Archive::new().owned_by(70).add(EntryType::Directory, "data", 0o700, "", b"").file("data/given", "given");
    let archive = archive.add(EntryType::Directory, "run/app", 0o2775, "", b"").link("data/link", "/etc/passwd");
    archive.owned_by(3_000_000).file("beyond", "").layer()
}

#[test]
fn owners_outlast_a_pull_a_stop_a_snapshot_a_fork_and_a_merge_and_all_is_deleted() {
    let check = |setup: Setup| {
        let (registry, mut server, _) = with_busybox(setup);
        let created = create_from(&server, "a", &registry.push("owned", &[busybox(), with_owners()]));
        assert!(!created["note"].str().contains("only one user"), "{created}");
        let of_image = "stat -c '%n %u:%g %a' /data /data/given /data/link /run/app /beyond /etc/passwd";
        let expected = "/data 70:70 700\n/data/given 70:70 644\n/data/link 70:70 777\n/run/app 70:70 2775\n/beyond 0:0 644\n/etc/passwd 0:0 644\n";
        assert_eq!(sh(&server, "a", of_image), expected);
        server.denied("a", "su app -c 'touch /etc/x'", "Permission denied");
        sh(
            &server,
            "a",
            "set -e; chown 70:70 /workspace /run/mcp-sandbox/jobs; chmod 770 /workspace /run/mcp-sandbox/jobs",
        );
        save(&server, "a", "empty");
        sh(&server, "a", "su app -c 'mkdir -m 700 own && touch own/file /dev/shm/x /tmp/x /run/app/x'");
        server.restart();
        let own = "stat -c '%U %a' /workspace own own/file";
        // Enough for the layers to be merged.
        for number in 0..if server.setup.path("old").exists() { 1 } else { 34 } {
            sh(&server, "a", &format!("touch /{number}"));
            save(&server, "a", &format!("n{number}"));
        }
        server.facts("sandbox_create", json!({ "name": "fork", "from": "a" }));
        for sandbox in ["a", "fork"] {
            assert_eq!(
                sh(&server, sandbox, &format!("{of_image}; {own}")),
                format!("{expected}app 770\napp 700\napp 644\n")
            );
        }
        server.texts(
            "edit_file",
            json!({ "sandbox": "a", "path": "/data/given", "edits": [{ "old": "given", "new": "edited" }] }),
        );
        assert_eq!(sh(&server, "a", "stat -c %U /data/given"), "app\n");
        server.facts("sandbox_restore", json!({ "sandbox": "a", "name": "empty" }));
        assert_eq!(sh(&server, "a", "stat -c '%U %a' /workspace; ls"), "app 770\n");

        let state = server.setup.path("state");
        let mut search = Command::new(&server.setup.program);
        has(
            &run(search.args(["runner", "as-root", "find"]).arg(&state).args(["-name", "given"]).current_dir("/"))
                .stdout,
            "data/given",
        );
        for sandbox in ["a", "fork"] {
            server.facts("sandbox_stop", json!({ "sandbox": sandbox, "delete": true }));
        }
        eventually("only the image is left", || stored_layers(&server).len() == 1);
        assert_eq!(std::fs::read_dir(state.join("runner/sandboxes")).unwrap().count(), 1);
    };
    on_both_hosts("", check);
    if is_root() {
        check(without_overlays(Setup::new("")).with_subordinate_ids());
    }
}

#[test]
fn another_users_processes_and_files_are_within_the_limits() {
    on_both_hosts("sandboxes.sizes.medium = { disk_mb = 20, tasks = 60, memory_mb = 200 }", |setup| {
        let (_registry, server, image) = with_busybox(setup);
        create_from(&server, "a", &image);
        // As PAM does at `su`, it resets the limit that holds the job's mark.
        let job = inside(&server, "a", "su app -c 'ulimit -x unlimited; setsid sleep 618 >&- 2>&- &'");
        eventually("it runs", || !server.pids("sleep 618").is_empty());
        server.facts("control_job", json!({ "job": job["job"], "signal": "KILL" }));
        eventually("it has ended", || server.pids("sleep 618").is_empty());

        let hog = inside(&server, "a", "su app -c 'exec awk \"BEGIN { s = 1; while (1) s = s s }\"'");
        assert_eq!(hog["reason"], "memory", "{hog}");
        let forks = "for _ in $(seq 40); do sleep 619 >&- 2>&- & done";
        for user in ["1", "2", "3"] {
            server.call("run_command", json!({ "sandbox": "a", "user": user, "command": forks }));
        }
        assert!((40..60).contains(&server.pids("sleep 619").len()), "{}", server.pids("sleep 619").len());
        server.facts("sandbox_stop", json!({ "sandbox": "a" }));
        assert!(server.pids("sleep 619").is_empty());

        for writer in ["mkdir -m 700 /tmp/own; exec 3>/tmp/own/big", "exec 3>/tmp/gone; rm /tmp/gone"] {
            let command = format!("rm -rf /tmp/own; su app -c '{writer}; head -c 40000000 /dev/zero >&3; sleep 40'");
            assert_eq!(
                server.finished("run_command", json!({ "sandbox": "a", "command": command }))["reason"],
                "disk",
                "{writer}"
            );
            server.facts("sandbox_stop", json!({ "sandbox": "a", "delete": true }));
            create_from(&server, "a", &image);
        }
    });
}

#[test]
fn root_of_several_users_has_no_power_beyond_them() {
    on_both_hosts("", |setup| {
        let (_registry, server, image) = with_busybox(setup);
        create_from(&server, "a", &image);
        for (command, reason) in [
            ("mount -t tmpfs x /tmp", "denied"),
            ("unshare -U true", "not permitted"),
            ("mknod /tmp/disk b 8 0", "not permitted"),
            ("hostname other", "not permitted"),
            ("ip route del table local default", "not permitted"),
            ("ping -c 1 127.0.0.1", "denied"),
            ("echo 9 >/proc/sys/user/max_user_namespaces", "can't create"),
            ("echo 1 >/proc/sys/net/ipv4/ip_forward", "can't create"),
            ("cat /proc/1/environ", "Permission denied"),
            ("chown app /run/mcp-sandbox/worker/mcp-sandbox", "Read-only"),
            ("chown 65536 /tmp", "Invalid argument"),
        ] {
            server.denied("a", command, reason);
        }
        assert_eq!(
            sh(&server, "a", "cat /proc/sys/user/max_user_namespaces; su app -c 'grep CapPrm /proc/self/status'"),
            "0\nCapPrm:\t0000000000000000\n"
        );
    });
}

#[test]
fn the_reply_has_the_images_own_command_which_runs_as_its_user() {
    on_both_hosts("", |setup| {
        let (registry, server, _) = with_busybox(setup);
        let config = json!({
            "Entrypoint": ["sh", "-c"],
            "Cmd": ["echo \"$USER in $HOME's place\" >/dev/stderr; exec httpd -fp 80"],
            "WorkingDir": "/data",
            "User": "70",
            "ExposedPorts": { "80/tcp": {}, "53/udp": {} },
        });
        registry.push_configured("web", &[busybox(), with_owners()], ARCHITECTURE, &config);
        let created = create_from(&server, "web", &registry.name("web"));
        assert_eq!((&created["user"], &created["ports"]), (&json!("70"), &json!([80])));
        has(created["note"].str(), created["command"].str());
        let start =
            json!({ "sandbox": "web", "command": created["command"], "user": created["user"], "wait_for": "place\n" });
        assert_eq!(server.facts("run_command", start)["stderr"], "app in /home/app's place\n");
        eventually("it listens", || server.run("curl -fsS web.sandbox/given")["stdout"] == "given");

        sh(&server, "web", "echo certs:x:71:other,app >>/etc/group");
        for (user, tty, ids) in [
            ("app", false, "70 70 71\n"),
            ("app:root", false, "70 0\n"),
            ("1001", true, "1001 0\n"),
            ("root", false, "0 0\n"),
        ] {
            let arguments =
                json!({ "sandbox": "web", "command": "echo $(id -u) $(id -G) >/dev/stdout", "user": user, "tty": tty });
            assert_eq!(server.facts("run_command", arguments)["stdout"], ids);
        }
        server.refuses(
            "run_command",
            json!({ "sandbox": "web", "command": "id", "user": "ap" }),
            Kind::Invalid,
            "no user `ap`",
        );
        server.refuses("run_command", json!({ "command": "id", "user": "root" }), Kind::Invalid, "only one user");
    });
}

#[test]
fn without_a_range_there_is_one_user_and_everyone_is_told() {
    // In a namespace with one user, no range can be had, whatever the host's files say.
    let (registry, server, _) = with_busybox(Setup::new("").with_test_hosts());
    has(create_from(&server, "a", &registry.push("owned", &[busybox(), with_owners()]))["note"].str(), "only one user");
    assert_eq!(sh(&server, "a", "chown app /data && stat -c %U /data /run/app"), "root\nroot\n");
    has(inside(&server, "a", "su app -c id")["note"].str(), "an image has no other user");
    has(&server.setup.cli(&["doctor"]).ok(), "warn  users: an image has only root");
}

#[test]
fn apt_installs_postgresql_and_redis_which_answer_there_and_as_peers() {
    let Some(debian) = debian().filter(|_| is_root()) else { return skipped("it needs root and an image") };
    let registry = ImageRegistry::private();
    let image = registry.push("debian:13", &[debian]);
    let server = registry.allow(Setup::new("")).start();
    server.facts("sandbox_create", json!({ "name": "db", "image": image, "network": "public" }));
    eventually("it runs", || listed(&server)[0]["state"] == "running");
    let finish = |sandbox: &str, command: &str| {
        let job =
            server.finished("run_command", json!({ "sandbox": sandbox, "command": format!("set -e; {command}") }));
        assert_eq!(job["exit_code"], 0, "{job}");
        job["stdout"].str().to_owned()
    };
    let packages = "postgresql redis-server openssh-client libcap2-bin cron";
    finish("db", &format!("apt-get update -qq; apt-get install -qqy --no-install-recommends {packages}; dpkg --audit"));
    finish("db", "cp /bin/id /usr/local/bin; setcap cap_net_bind_service,cap_net_raw=ep /usr/local/bin/id");

    server.facts("sandbox_create", json!({ "name": "app", "from": "db", "network": "none", "peers": ["db"] }));
    has(&finish("app", "getcap /usr/local/bin/id; su postgres -c /usr/local/bin/id"), "cap_net_raw=ep\nuid=");
    assert!(!finish("app", "ssh -G example.com").contains("proxycommand"));
    finish(
        "db",
        "service postgresql start; service redis-server start; su postgres -c \"psql -c \\\"alter user postgres password 'x'\\\"\"",
    );
    let clients = "psql -At postgres://postgres:x@db.sandbox -c 'select 6 * 7'; redis-cli -h db.sandbox ping";
    assert_eq!(finish("app", clients), "42\nPONG\n");

    finish("app", "redis-cli -h db.sandbox set kept 1");
    save(&server, "db", "seeded");
    finish("db", "service postgresql start; service redis-server start");
    assert_eq!(finish("db", "redis-cli get kept; sed -n '/not properly shut down/p' /var/log/postgresql/*"), "1\n");
    // It reads its key through a further group.
    let restart = json!({ "sandbox": "db", "user": "postgres", "command": "pg_ctlcluster 17 main restart" });
    let restarted = server.finished("run_command", restart);
    assert_eq!(restarted["exit_code"], 0, "{restarted}");
}
