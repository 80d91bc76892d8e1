//! git when upstream, the connection or the disk fails.

use std::process::Command;

use crate::support::git_host::{GitHost, TOKEN, basic};
use crate::support::*;

const CLONE: &str = "rm -rf app; git clone -q git@localhost:app; cat app/version";

fn mirror(server: &Server) -> std::path::PathBuf {
    let entries = std::fs::read_dir(server.setup.path("state/git")).unwrap().map(|entry| entry.unwrap().path());
    entries.map(|path| path.join("mirror.git")).find(|path| path.exists()).unwrap()
}

fn kilobytes(path: &std::path::Path) -> u64 {
    run(Command::new("du").arg("-sk").arg(path)).stdout.split('\t').next().unwrap().parse().unwrap()
}

fn add_large_file(host: &GitHost, bytes: u64, version: &str) {
    host.owner.git(&format!("head -c {bytes} /dev/urandom >large"));
    host.owner.push(version);
}

#[test]
fn a_failing_upstream_is_named_and_the_mirror_is_never_passed_off_as_current() {
    let mut host = GitHost::start();
    host.owner.push("one");
    let server = host.setup("git.timeout_seconds = 3", "").start();
    server.git("", CLONE);
    let mut told = String::new();
    for (fault, reason) in [
        ("expired", "localhost refuses the server's credential for app"),
        ("hang", "does not answer in time"),
        ("moved", "The owner must list its new URL"),
        ("echo", "Broken by x-access-token:[redacted] in Basic [redacted]"),
    ] {
        host.fault(fault);
        told += &server.git_fails("", "git -C app fetch", reason);
        told += &server.git_fails("", "git -C app push origin HEAD:agent/a", reason);
        let doctor = server.setup.cli(&["doctor"]);
        told += &doctor.stdout;
        doctor.fails(reason);
        has(server.git_trail("list").last().unwrap()["error"].str(), reason);
    }
    told += &(json!(server.trail(&[])).to_string() + &server.log());
    assert!(!told.contains(TOKEN) && !told.contains(&basic()[6..]));

    host.fault("read-only");
    server.git_fails(
        "",
        "git -C app fetch; git -C app push origin HEAD:agent/a",
        "must give the credential for app more rights",
    );
    server.setup.cli(&["doctor"]).fails("git app: it can be read, but not written");
    host.stop_web();
    server.git_fails("", "git -C app fetch", "request to localhost for app failed: fatal: unable to access");
    host.start_web();
    host.owner.push("two");
    assert_eq!(server.git("", CLONE), "two");
    assert!(server.pids("git").is_empty() && server.pids("/usr/lib/git-core").is_empty());
}

#[test]
fn a_cut_connection_leaves_upstream_and_the_mirror_whole() {
    let host = GitHost::start();
    host.owner.push("one");
    let server = host.setup("", "").start();
    server.git("", CLONE);
    add_large_file(&host, 3_000_000, "two");
    host.fault("cut");
    server.git_fails("", "git -C app pull", "request to localhost for app failed");
    assert!(kilobytes(&mirror(&server)) < 300);
    host.fault("");
    assert_eq!(server.git("", CLONE), "two");

    // Upstream takes the push, and its answer is lost.
    host.fault("lose the reply");
    let pushed = server
        .git("", "cd app; git commit -q --allow-empty -m Mine; git push -q origin HEAD:agent/a; git rev-parse HEAD");
    assert_eq!(host.git("rev-parse agent/a"), pushed);
    host.fault("");

    // The job is killed in mid-push.
    let half = "cd app; head -c 3000000 /dev/urandom >more; git add .; git commit -qm More; \
                line=\"$(git rev-parse HEAD^ HEAD | xargs) refs/heads/agent/a\"; \
                (printf '%04x%s0000' $((${#line} + 4)) \"$line\"; printf 'HEAD\\n^HEAD^\\n' | git pack-objects -q --revs --stdout | head -c 2000000; sleep 600) | \
                curl -sS -X POST -T - -H \"$GIT_CONFIG_VALUE_1\" $(git remote get-url origin)/git-receive-pack";
    let job = server.start_job("", &format!("{}; {half}", git_host::IDENTITY));
    let scratch = server.setup.path("state/git/tmp");
    eventually("half of the push has arrived", || kilobytes(&scratch) > 1000);
    server.facts("control_job", json!({ "job": job, "signal": "KILL" }));
    eventually("it is removed", || std::fs::read_dir(&scratch).unwrap().count() == 0);
    assert_eq!(host.git("rev-parse agent/a"), pushed);
    server.git("", "git -C app push -q origin HEAD:agent/a");
    host.git("fsck");
    run(Command::new("git").arg("--git-dir").arg(mirror(&server)).arg("fsck")).ok();
}

#[test]
fn a_killed_server_and_a_damaged_mirror_are_recovered_from() {
    let host = GitHost::start();
    add_large_file(&host, 3_000_000, "one");
    let mut server = host.setup("", "").start();
    host.fault("stall");
    server.start_job("", "git clone git@localhost:app");
    eventually("the fetch is under way", || host.path("stalled").exists());
    let (fetch, _) = descendants(server.pid()).into_iter().find(|(_, command)| command.contains("git fetch")).unwrap();
    assert_eq!(read(format!("/proc/{fetch}/oom_score_adj")), "500\n");
    server.stop("KILL");
    host.fault("");
    server.launch();
    assert_eq!(server.git("", CLONE), "one");

    write(mirror(&server).join("refs/heads/main.lock"), "");
    host.owner.push("two");
    assert_eq!(server.git("", CLONE), "two");
    for damage in ["rm HEAD", ": >refs/heads/main", "rm -f objects/pack/*", "echo nonsense >packed-refs"] {
        host.owner.push(&damage.len().to_string());
        server.git("", CLONE);
        run(Command::new("flock").arg("..").args(["sh", "-c", damage]).current_dir(mirror(&server))).ok();
        assert_eq!(server.git("", CLONE), damage.len().to_string(), "{damage}");
    }

    // Only reading the pack shows this.
    let damage = "dd if=/dev/zero of=$(ls -S objects/pack/*.pack | head -1) bs=4k seek=100 count=1 conv=notrunc";
    run(Command::new("sh").args(["-c", &format!("chmod -R u+w .; {damage}")]).current_dir(mirror(&server))).ok();
    server.git_fails("", CLONE, "index-pack");
    has(&server.setup.cli(&["doctor"]).stdout, "warn  git app: its mirror was damaged");
    assert_eq!(server.git("", CLONE), "26");
    assert!(!server.setup.cli(&["doctor"]).stdout.contains("damaged"));
}

#[test]
fn a_full_disk_is_named_and_leaves_everything_whole() {
    let host = GitHost::start();
    host.owner.push("one");
    let server = host.setup("", "").with_small_disk("state/git", 4 << 20).start();
    server.git("", CLONE);
    let large =
        "cd app; head -c 6000000 /dev/urandom >large; git add .; git commit -qm Large; git push origin HEAD:agent/a";
    server.git_fails("", large, "The server's disk is full");
    assert_eq!(host.git("branch --list agent/a"), "");
    add_large_file(&host, 6_000_000, "two");
    server.git_fails("", "git -C app fetch", "The server's disk is full");
    host.owner.git("git reset -q --hard HEAD^");
    add_large_file(&host, 2_000_000, "three");
    assert_eq!(server.git("", CLONE), "three");
}

#[test]
fn the_mirror_follows_upstream_and_levels_off() {
    let host = GitHost::start();
    let mut server = host.setup("", "").start();
    server.git("", "git clone -q git@localhost:app; cd app; git commit -q --allow-empty -m First; git push -q origin HEAD:agent/first");
    host.owner.push("base");
    let mut largest = 0;
    for round in 0..12 {
        add_large_file(&host, 1_000_000, &round.to_string());
        host.owner.git("git reset -q --hard HEAD^");
        assert_eq!(server.git("", CLONE), round.to_string());
        largest = largest.max(kilobytes(&mirror(&server)));
    }
    assert!(largest < 6000, "{largest} KB");

    host.git("branch -m agent/first agent/first/moved");
    host.git("tag v1 main");
    host.git("symbolic-ref HEAD refs/heads/agent/first/moved");
    let listing = "ls-remote --symref";
    let clones = parallel(6, |_| server.git("", &format!("git {listing} git@localhost:app")));
    assert_eq!(clones, vec![host.git(&format!("{listing} .")); 6]);

    let directory = mirror(&server);
    server.setup.config = server.setup.config.replace("app", "other");
    let owners = write(server.setup.path("state/git/mine/file"), "");
    server.restart();
    assert!(!directory.exists() && owners.exists());
}

#[test]
fn a_push_whose_commands_come_a_byte_at_a_time_is_answered_promptly() {
    let host = GitHost::start();
    let server = host.setup("", "").start();
    let script = r#"
import http.client, os, sys, urllib.parse
url = urllib.parse.urlsplit(sys.argv[1])
commands = b"000dshallow a" * 8000 + b"0009wrong"
chunks = b"".join(b"1\r\n%c\r\n" % byte for byte in commands) + b"0\r\n\r\n"
header, ticket = os.environ["GIT_CONFIG_VALUE_1"].split(": ")
connection = http.client.HTTPConnection(url.netloc, timeout=20)
connection.request("POST", url.path + "/git-receive-pack", chunks, {header: ticket, "Transfer-Encoding": "chunked"})
print(connection.getresponse().read())
"#;
    let url = format!("$(git ls-remote --get-url {})", host.url("app"));
    has(&server.git("", &format!("python3 - {url} <<'END'{script}END")), "not a request of git's protocol");
}

#[test]
fn a_failure_is_not_named_after_words_that_happen_to_be_in_it() {
    let host = GitHost::start();
    host.owner.push("one");
    let bare = host.listing("bare").replace("bare.git", "group/app");
    let server = host.setup("", &(host.listing("certificate-tools") + &bare)).start();
    let missing = server.git_fails("", "git ls-remote git@localhost:certificate-tools", "certificate-tools");
    assert!(!missing.contains("TLS") && missing.contains("or hides it"), "{missing}");

    write_program(host.path("app.git/hooks/pre-receive"), "#!/bin/sh\necho 'Total size exceeds limit'; exit 1\n");
    server.git_fails("", &format!("{CLONE}; git -C app push origin HEAD:agent/a"), "Total size exceeds limit");

    // GitLab answers so for a URL without .git.
    host.fault("moved");
    server.git_fails("", "git ls-remote git@localhost:group/app", "does not end in .git");
}

#[test]
fn a_git_whose_default_hash_is_sha_256_serves_the_server_and_the_gate() {
    let mut host = GitHost::start();
    host.owner.push("one");
    let git = write_program(host.path("bin/git"), "#!/bin/sh\nGIT_DEFAULT_HASH=sha256 exec /usr/bin/git \"$@\"\n");
    let path = format!("{}:/usr/bin:/bin", git.parent().unwrap().display());
    let mut setup = host.setup("", "");
    setup.env.push(("PATH".into(), path.clone()));
    assert_eq!(setup.start().git("", CLONE), "one");

    host.owner.configure("", "git_env.GIT_DEFAULT_HASH = \"sha256\"");
    host.owner.program.splice(..0, ["env".into(), format!("PATH={path}")]);
    host.owner.ask("deploy project=app").ok();
    assert_eq!(host.owner.live(), "one");
}
