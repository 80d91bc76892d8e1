//! Hosts whose limits, paths and cgroups are not the usual ones.

use std::path::{Path, PathBuf};

use crate::sandboxes::{create, inside, sh};
use crate::support::*;

#[test]
fn a_hard_limit_on_file_locks_does_not_put_jobs_out_of_reach() {
    let server = Setup::new("").wrapped("exec prlimit --locks=1000:1000").start();
    let command = "setsid sleep 650 & sleep 12";
    let timed_out = server.facts("run_command", json!({ "command": command, "timeout_seconds": 1 }));
    assert_eq!(timed_out["reason"], "timeout", "{timed_out}");
    let job = server.start_job("", command);
    assert_eq!(server.facts("control_job", json!({ "job": job, "signal": "KILL" }))["status"], "killed");
    server.start_job("", command);
    server.press("pause", "");
    eventually("nothing is left", || server.pids("sleep ").is_empty());
}

#[test]
fn a_worker_with_no_way_to_mark_jobs_refuses_to_start() {
    let setup = Setup::new("").wrapped("exec timeout 20 prlimit --locks=1000:1000 --rss=1000:1000");
    let ran = setup.cli(&["serve"]);
    assert!(!ran.stderr.contains("AppArmor"), "{}", ran.stderr);
    ran.fails("RLIMIT_LOCKS");
}

#[test]
fn a_read_only_path_below_tmp_is_there_and_tmp_stays_on_disk() {
    let shown = tempfile::tempdir_in("/tmp").unwrap();
    set_mode(shown.path(), 0o755);
    let file = write(shown.path().join("tools/file"), "shown");
    let config = format!("agent.read_only = [{:?}]", file.parent().unwrap());
    for setup in [Setup::new(&config), Setup::new(&config).for_ordinary_user()] {
        let mut server = setup.start();
        create(&server, "a");
        for sandbox in ["", "a"] {
            assert_eq!(sh(&server, sandbox, &format!("echo kept >/tmp/mine; cat {}", file.display())), "shown");
            // A job must not be able to put a link where the next start mounts something.
            let moved = inside(&server, sandbox, &format!("mv {} /tmp/moved", shown.path().display()));
            has(moved["stderr"].str(), "busy");
        }
        server.restart();
        for sandbox in ["", "a"] {
            assert_eq!(sh(&server, sandbox, &format!("cat /tmp/mine {}", file.display())), "kept\nshown");
        }
    }
    Setup::new("agent.read_only = [\"/tmp\"]").cli(&["check-config", "--static"]).fails("cannot be /tmp");
}

#[test]
fn a_read_only_path_that_the_agent_cannot_reach_is_named() {
    let outside = tempfile::tempdir_in("/var/tmp").unwrap();
    let path = outside.path().join("tools");
    std::fs::create_dir(&path).unwrap();
    let config = format!("agent.read_only = [{path:?}]");
    set_mode(outside.path(), 0);
    let setups = [Setup::new(&config), Setup::new(&config).for_ordinary_user()];
    let runs = setups.each_ref().map(|setup| [setup.cli(&["check-config"]), setup.cli(&["serve"])]);
    set_mode(outside.path(), 0o700);
    for ran in runs.into_iter().flatten() {
        assert!(!ran.stderr.contains("AppArmor"), "{}", ran.stderr);
        has(&ran.stderr, "agent.read_only");
        ran.fails(path.to_str().unwrap());
    }
}

#[test]
fn the_agents_variables_are_on_no_command_line() {
    let server = Setup::new("agent.env = { API_KEY = \"canary-651\", TZ = \"canary-652\" }").start();
    create(&server, "a");
    assert_eq!([server.sh("echo $API_KEY"), sh(&server, "a", "echo $TZ")], ["canary-651\n", "canary-652\n"]);
    let mut shown = descendants(server.pid());
    shown.retain(|(_, command)| command.contains("canary"));
    assert_eq!(shown, []);
}

/// A cgroup that is removed when this is dropped.
struct Cgroup(PathBuf);

impl Drop for Cgroup {
    fn drop(&mut self) {
        if let Err(error) = std::fs::remove_dir(&self.0) {
            eprintln!("{} stays: {error}", self.0.display());
        }
    }
}

#[test]
fn below_a_cgroup_with_one_cpu_a_sandbox_gets_that_one() {
    let groups = read("/proc/self/cgroup");
    let own = groups.lines().find_map(|line| line.split_once(":cpu:").or(line.split_once(":cpu,cpuacct:")));
    let Some((_, own)) = own.filter(|_| is_root()) else { return skipped("it needs root and cgroup v1") };
    let parent = Path::new("/sys/fs/cgroup/cpu").join(own.trim_start_matches('/'));
    let group = Cgroup(parent.join(format!("one-cpu-{}", std::process::id())));
    write(group.0.join("cpu.cfs_quota_us"), "100000");
    let server = Setup::new("").wrapped(&format!("echo $$ >{}/cgroup.procs; exec", group.0.display())).start();
    assert_eq!(create(&server, "a")["unenforced_limits"], Value::Null);
    assert_eq!(sh(&server, "a", "echo ok"), "ok\n");
}

#[test]
fn ssh_reads_the_files_that_the_hosts_configuration_includes() {
    if !is_root() {
        return skipped("only root can make a file of root's");
    }
    let etc = tempfile::tempdir_in("/var/tmp").unwrap();
    set_mode(etc.path(), 0o755);
    let main = "Include /etc/ssh/absent/*.conf\nHost other\n  include=\"only other\"\nHost *\n  Include /etc/ssh/d/*.conf\nPort 4\n";
    write(etc.path().join("ssh_config"), main);
    write(etc.path().join("only other"), "Host *\n  User stranger\n");
    write(etc.path().join("d/1.conf"), "Include nested # a comment\r\nHost unmatched\r\n");
    write(etc.path().join("d/2.conf"), "User late\n");
    write(etc.path().join("nested"), "User nested\n");
    write(etc.path().join("ssh_known_hosts"), "known\n");
    let hidden = tempfile::tempdir_in("/var/tmp").unwrap();
    set_mode(hidden.path(), 0o755);
    let secret = write(hidden.path().join("secret"), "Port 5\n");
    std::os::unix::fs::symlink(secret, etc.path().join("d/3.conf")).unwrap();
    std::os::unix::fs::symlink(hidden.path(), etc.path().join("link")).unwrap();
    // `nobody` has the id that root's files are shown with, and would pass by chance.
    let setup = Setup::new("agent.user = \"daemon\"");
    let server = setup
        .wrapped(&format!("exec bwrap --dev-bind / / --die-with-parent --bind {} /etc/ssh", etc.path().display()))
        .start();
    create(&server, "a");
    for sandbox in ["", "a"] {
        let command =
            "for host in any other; do ssh -G $host | grep -E '^(user|port) '; done; cat /etc/ssh/ssh_known_hosts";
        assert_eq!(sh(&server, sandbox, command), "user nested\nport 4\nuser stranger\nport 4\nknown\n");
        server.denied(sandbox, "touch /etc/ssh/ssh_config", "Read-only");
        server.denied(sandbox, "cat /etc/ssh/link/secret", "No such file");
    }
}
