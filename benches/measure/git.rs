//! git through the server, beside a direct clone over SSH.

use std::process::Command;

use crate::compare::row;
use crate::load::*;
use crate::support::git_host::GitHost;
use crate::support::*;

/// 100 commits, each with ten new files of 100 KiB that do not compress.
const FILL: &str = "for n in $(seq 100); do mkdir $n; head -c 1000K /dev/urandom | split -b 100K - $n/; \
                    git add $n; git commit -qm $n; done; git push -q origin main; git -C ../app.git gc -q";

pub fn main() {
    let mut host = GitHost::start();
    host.owner.git(FILL);
    let mut setup = host.ssh_setup();
    setup.config += "[limits]\ncalls_per_minute = 0\n";
    let server = setup.start();
    let clone = format!("git clone -q {} app", host.ssh_url());
    server.sh(&clone);

    let known_hosts = write(host.path("known_hosts"), format!("* {}", read(host.path("host_key.pub"))));
    let ssh =
        format!("ssh -F none -i {} -oUserKnownHostsFile={}", server.setup.path("key").display(), known_hosts.display());
    let times = alternately(7, |which| {
        std::fs::remove_dir_all(server.file("app")).unwrap();
        let mut direct = Command::new("sh");
        direct.args(["-c", &clone]).env("GIT_SSH_COMMAND", &ssh).current_dir(server.file(""));
        timed(|| if which == 0 { server.sh(&clone) } else { run(&mut direct).ok() }).as_secs_f64() * 1000.0
    });
    row("A second clone of 100 MB, ms", "directly over SSH", times);
    let peak: f64 = usage::own_processes(&server).into_iter().map(|pid| usage::mib(pid, "status", "VmHWM")).sum();
    println!("| Peak memory for those clones, without git's own, MiB | {peak:.1} | | |");

    let run_true = call("run_command", json!({ "command": "true" }));
    let without = Setup::new("limits.calls_per_minute = 0").start();
    let targets = [&server, &without].map(|server| Target::new(server.setup.port, &server.token));
    let latency = alternately(9, |which| latency_ms(&targets[which], 200, &run_true));
    row("`run_command(\"true\")` with git access, median ms", "without", latency);
}
