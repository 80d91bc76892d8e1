//! What one client, repository or workspace holds up does not hold up the others.

use crate::sandboxes::{create, inside, sh};
use crate::support::git_host::GitHost;
use crate::support::*;

#[test]
fn a_rollback_does_not_wait_behind_reads() {
    rolls_back_during("prod_logs", json!({ "project": "app" }));
    rolls_back_during("prod_action_query", json!({}));
}

fn rolls_back_during(read: &str, arguments: Value) {
    let mut production = Production::new("", "");
    for version in ["one", "two"] {
        production.push(version);
        production.ask("deploy project=app").ok();
    }
    let root = production.dir.path().display();
    let stalls = format!(r#"["sh", "-c", "echo >>{root}/reading; until [ -e {root}/go ]; do sleep 0.1; done""#);
    production.configure("", &format!("[actions.query]\ndescription = \"Ask.\"\nread_only = true\nargv = {stalls}]"));
    production.reconfigure(r#"["tail", "-n""#, &stalls);
    let server = production.with_server("");
    let readers = [(); 2].map(|()| server.new_token(&["--scope", "prod:read"]));
    let has_answered = std::sync::atomic::AtomicBool::new(false);
    let was_held_up = parallel(17, |role| {
        if role < 16 {
            server.call_as(&readers[role % 2], read, arguments.clone());
            has_answered.store(true, std::sync::atomic::Ordering::Relaxed);
            return false;
        }
        eventually("all have asked", || server.trail(&["--event", "call", "--grep", read]).len() == 16);
        eventually("they are being read", || production.path("reading").exists());
        let rolled_back = server.call("prod_rollback", json!({ "project": "app" }));
        let was_held_up = has_answered.load(std::sync::atomic::Ordering::Relaxed);
        write(production.path("go"), "");
        assert_eq!(rolled_back["structuredContent"]["status"], "succeeded", "{rolled_back}");
        was_held_up
    });
    assert_eq!((was_held_up[16], production.live().as_str()), (false, "one"));
}

#[test]
fn a_stalled_git_host_leaves_room_for_another() {
    let stalled = GitHost::start();
    let sound = GitHost::start();
    stalled.owner.push("one");
    sound.owner.push("sound");
    sound.owner.git("ln -s app.git ../other.git");
    let mut setup = stalled.setup("", &sound.listing("other"));
    let both = write(setup.path("both.pem"), read(stalled.path("tls.pem")) + &read(sound.path("tls.pem")));
    setup.env = vec![("SSL_CERT_FILE".into(), both.display().to_string())];
    let server = setup.start();
    stalled.fault("hang");
    let list = format!("git ls-remote {}", stalled.url("app.git"));
    let job = server.start_job("", &format!("for _ in $(seq 32); do {{ {list}; touch answered; }} & done; wait"));
    eventually("they wait", || server.pids(&list).len() == 32);
    sleep(2.0);
    let fetch = format!("git clone -q {} other; cat other/version; ls", sound.url("other.git"));
    assert_eq!(server.git("", &fetch), "sound\nother", "{}", server.job(&job));
}

#[test]
fn without_cgroups_one_sandbox_cannot_take_all_processes_and_is_named() {
    if !is_root() {
        return skipped("it needs a user that no other test runs as");
    }
    let mut setup = Setup::new("").for_ordinary_user().wrapped("exec prlimit --nproc=400:400");
    run(std::process::Command::new("chown").args(["-R", "2:2"]).arg(setup.dir.path())).ok();
    setup.uid = Some(2);
    let server = setup.start();
    ["hog", "quiet"].into_iter().for_each(|name| drop(create(&server, name)));
    let forks = "python3 -c 'import os, time\nfor _ in range(400): os.fork() or (os.close(1), os.close(2), time.sleep(60), os._exit(0))'";
    let hog = inside(&server, "hog", forks);
    has(hog["stderr"].str(), "Resource temporarily unavailable");
    assert!(server.pids("python3").len() < 200);
    assert_eq!(sh(&server, "quiet", "seq 50 | xargs -P 50 -I @ sleep 0.5; echo unharmed"), "unharmed\n");
    assert_eq!(server.sh("echo unharmed"), "unharmed\n");
    has(hog["note"].str(), "The sandbox hog has the most processes");
}

#[test]
fn without_cgroups_a_job_that_passes_its_sandboxs_memory_is_killed_alone() {
    let server = Setup::new("sandboxes.sizes.medium.memory_mb = 100").for_ordinary_user().start();
    create(&server, "a");
    let bystander = server.start_job("a", "sleep 680");
    let hog = inside(&server, "a", "python3 -c 'import time; x = b\"x\" * 300_000_000; time.sleep(20)'");
    assert_eq!([&hog["reason"], &server.job(&bystander)["status"]], ["memory", "running"]);
}

#[test]
fn without_cgroups_a_job_that_fails_at_the_limit_on_tasks_is_told_so() {
    let server = Setup::new("sandboxes.sizes.medium.tasks = 30").for_ordinary_user().start();
    create(&server, "a");
    let threads = "import threading, time\nfor _ in range(50): threading.Thread(target=time.sleep, args=[9], daemon=True).start()";
    has(
        inside(&server, "a", &format!("python3 -c '{threads}'"))["note"].str(),
        "its limit of 30 processes and threads",
    );
}
