//! The time to a new sandbox's first output: a plain one, one from an image, and a fork.

use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Instant;

use crate::compare::{pss_mib, row};
use crate::load::*;
use crate::support::images::{ImageRegistry, busybox};
use crate::support::*;

/// Writes this many directories, each with 100 files of 10 KB.
const FILL: &str = "import os, sys
for directory in range(int(sys.argv[1])):
    os.makedirs(f'tree/{directory}')
    for file in range(100):
        open(f'tree/{directory}/{file}', 'wb').write(os.urandom(10_000))";

pub fn main() {
    let registry = ImageRegistry::open();
    let server = registry.allow(Setup::new("sandboxes.max = 200\nlimits.sandboxes_per_hour = 0")).start();
    plain(&server);
    from_image(&server, &registry.push("busybox", &[busybox().gzip()]));
    forks(&server);
}

/// In milliseconds. Sandboxes are seldom made back to back, and the kernel moves a process into a cgroup faster when they are.
fn after_a_rest<T>(work: impl FnOnce() -> T) -> f64 {
    sleep(0.05);
    timed(work).as_secs_f64() * 1000.0
}

fn first_output(server: &Server, create: Value) {
    let name = server.facts("sandbox_create", create)["name"].take();
    assert_eq!(server.facts("run_command", json!({ "sandbox": name, "command": "echo hi" }))["stdout"], "hi\n");
}

fn delete(server: &Server, name: &str) {
    server.facts("sandbox_stop", json!({ "sandbox": name, "delete": true }));
}

fn plain(server: &Server) {
    let idle = pss_mib(server.pid());
    let mut names = (0..).map(|number| format!("s{number}"));
    let mut bare = Command::new("bwrap");
    bare.args("--unshare-all --ro-bind / / --proc /proc --dev /dev".split(' '));
    bare.args(["bash", "-c", "echo hi"]).env("SHLVL", "2");
    let times = alternately(99, |which| match which {
        0 => after_a_rest(|| first_output(server, json!({ "name": names.next() }))),
        _ => after_a_rest(|| assert_eq!(bare.output().unwrap().stdout, b"hi\n")),
    });
    row("A new sandbox to first output, ms", "bare bubblewrap", times);
    println!("| Each of 100 idle sandboxes, MiB | {:.1} | | |", (pss_mib(server.pid()) - idle) / 100.0);
    (0..100).for_each(|number| delete(server, &format!("s{number}")));
}

fn from_image(server: &Server, image: &str) {
    let home = tempfile::tempdir().unwrap();
    std::os::unix::fs::chown(home.path(), Some(1), Some(1)).unwrap();
    let podman = |arguments: &[&str]| {
        let mut command = Command::new("podman");
        command.uid(1).gid(1).current_dir(&home).env_clear().env("PATH", "/usr/bin:/bin").stderr(Stdio::null());
        command.env("HOME", home.path()).env("XDG_RUNTIME_DIR", home.path());
        command.args(["--storage-driver=overlay", "--runtime=runc"]).args(arguments);
        command
    };
    assert!(podman(&["pull", "--tls-verify=false", image]).output().unwrap().status.success());
    let times = alternately(21, |which| {
        if which == 0 {
            let time = after_a_rest(|| first_output(server, json!({ "name": "image", "image": image })));
            delete(server, "image");
            return time;
        }
        sleep(0.05);
        let began = Instant::now();
        let mut line = String::new();
        let mut run = podman(&["run", "--rm", "--network=none", image, "sh", "-c", "echo hi"]);
        let mut child = run.stdout(Stdio::piped()).spawn().unwrap();
        BufReader::new(child.stdout.take().unwrap()).read_line(&mut line).unwrap();
        let time = began.elapsed().as_secs_f64() * 1000.0;
        assert!(child.wait().unwrap().success() && line == "hi\n");
        time
    });
    row("The same from a pulled image, ms", "rootless podman", times);
    // It keeps a process for its namespaces.
    podman(&["system", "migrate"]).output().unwrap();
}

fn forks(server: &Server) {
    let sh = |sandbox: &str, command: &str| {
        let job =
            server.finished("run_command", json!({ "sandbox": sandbox, "command": command, "timeout_seconds": 900 }));
        assert_eq!(job["exit_code"], 0, "{job}");
    };
    let sources = ["usual", "tenfold"];
    for (name, directories) in sources.into_iter().zip([300, 3000]) {
        let files = json!([{ "path": "fill.py", "content": FILL }]);
        server.facts("sandbox_create", json!({ "name": name, "size": "large", "files": files }));
        sh(name, &format!("python3 fill.py {directories}"));
    }
    let tree = server.setup.path("tree");
    let copy = server.setup.path("copy");
    run(Command::new("cp").arg("-a").arg(server.setup.path("state/runner/sandboxes/usual/workspace/tree")).arg(&tree))
        .ok();
    let mut snapshots = (0..).map(|number| format!("n{number}"));
    let [usual, tenfold, cp] = alternately(9, |which| {
        run_for(300, &mut Command::new("sync"), b"").ok();
        let Some(source) = sources.get(which) else {
            let time = after_a_rest(|| run_for(300, Command::new("cp").arg("-a").arg(&tree).arg(&copy), b"").ok());
            std::fs::remove_dir_all(&copy).unwrap();
            return time;
        };
        // So it runs, and has something new to save.
        sh(source, "date >>changed");
        let name = snapshots.next().unwrap();
        let time = after_a_rest(|| {
            server.facts("sandbox_snapshot", json!({ "sandbox": source, "name": name }));
            first_output(server, json!({ "name": "fork", "from": format!("{source}@{name}") }));
        });
        delete(server, "fork");
        time
    });
    row("Snapshot and fork of 30,000 files and 300 MB, to first output, ms", "`cp -a`", [usual, cp]);
    row("The same at ten times the size, ms", "the usual size", [tenfold, usual]);
}
