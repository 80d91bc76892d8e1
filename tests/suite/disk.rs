//! The soft limit on a sandbox's disk, and the floor of free space. The VM tests have the hard limit.

use std::panic::AssertUnwindSafe;

use crate::sandboxes::{create, inside, listed, sh};
use crate::snapshots::{forget, save};
use crate::support::images::*;
use crate::support::*;

fn megabytes(server: &Server, sandbox: &str) -> u64 {
    listed(server).iter().find(|found| found["name"] == sandbox).unwrap()["disk_bytes"].as_u64().unwrap() >> 20
}

/// Runs a command that takes disk, and returns its job once the sandbox has been stopped for that.
#[track_caller]
fn is_stopped_for(server: &Server, sandbox: &str, command: &str) -> Value {
    let job = inside(server, sandbox, &format!("{command}; sleep 600"));
    assert_eq!([&job["status"], &job["reason"]], ["killed", "disk"], "{job}");
    job
}

#[track_caller]
fn wait_for_process(server: &Server, command: &str) -> u32 {
    eventually(&format!("`{command}` runs"), || !server.pids(command).is_empty());
    server.pids(command)[0]
}

/// Fills the disk to its last block with the file `big`. The runner is frozen meanwhile, or it might stop the sandbox
/// at the floor, with space left.
#[track_caller]
fn is_stopped_for_filling_the_disk(server: &Server, sandbox: &str) {
    let job = server.start_job(sandbox, "sleep 653; cat /dev/zero >big; test $(stat -f -c %a .) = 0 && sleep 654");
    let waiting = wait_for_process(server, "sleep 653");
    let runner = server.pids("mcp-sandbox runner")[0];
    signal(runner, "STOP");
    signal(waiting, "KILL");
    let filled = std::panic::catch_unwind(AssertUnwindSafe(|| wait_for_process(server, "sleep 654")));
    signal(runner, "CONT");
    filled.unwrap();
    let ended = server.finished("read_job", json!({ "job": job }));
    assert_eq!([&ended["status"], &ended["reason"]], ["killed", "disk"], "{ended}");
}

#[test]
fn a_sandbox_past_its_limit_is_stopped_alone_and_can_still_delete_files() {
    let server = Setup::new("sandboxes.sizes.medium.disk_mb = 20").start();
    create(&server, "b");
    let made = create(&server, "a");
    assert_eq!((&made["disk_mb"], &made["disk_limit"]), (&json!(20), &json!("soft")));
    let bystander = server.start_job("b", "sleep 650");
    sh(&server, "a", "head -c 5M /dev/zero | tee one ~/two >/tmp/three; ln one same; truncate -s 1T sparse");
    assert_eq!(megabytes(&server, "a"), 15);

    let job =
        is_stopped_for(&server, "a", "mkdir locked; exec 3>locked/big; chmod 0 locked; head -c 100M /dev/zero >&3");
    has(job["note"].str(), "MB of disk, and its limit is 20. Its files are kept. Delete files");
    assert_eq!(server.job(&bystander)["status"], "running");
    let still_over = inside(&server, "a", "sleep 2");
    assert_eq!(still_over["exit_code"], 0);
    has(still_over["note"].str(), "It is stopped whenever it grows further");
    is_stopped_for(&server, "a", "fallocate -xl 100M more");
    sh(&server, "a", "chmod 700 locked; rm -r locked more");
    assert_eq!(megabytes(&server, "a"), 15);
    assert!(inside(&server, "a", "true")["note"].is_null());

    is_stopped_for(&server, "a", "exec 3>open; rm open; head -c 100M /dev/zero >&3");
    is_stopped_for(&server, "a", "fallocate -xl 100M /run/mcp-sandbox/jobs/hidden");
    server.facts("sandbox_update", json!({ "sandbox": "a", "size": "large" }));
    assert_eq!(inside(&server, "a", "fallocate -xl 100M more; sleep 2")["exit_code"], 0);
}

#[test]
fn a_sandbox_that_is_over_when_the_limit_comes_keeps_its_files_and_runs() {
    let mut server = Server::start();
    create(&server, "a");
    sh(&server, "a", "head -c 30M /dev/zero >big");
    server.setup.config += "sandboxes.sizes.medium.disk_mb = 10";
    server.restart();
    assert_eq!(megabytes(&server, "a"), 30);
    assert_eq!(sh(&server, "a", "echo small >file; sleep 2; wc -c <big"), format!("{}\n", 30 << 20));
    is_stopped_for(&server, "a", "fallocate -xl 100M more");
}

#[test]
fn snapshots_count_until_they_are_deleted_and_their_space_then_comes_back() {
    let server = Server::start();
    let on_disk = || {
        let mut du = std::process::Command::new("du");
        let printed = run(du.arg("-sm").arg(server.setup.path("state/runner/sandboxes"))).stdout;
        printed.split('\t').next().unwrap().parse::<u64>().unwrap()
    };
    create(&server, "a");
    sh(&server, "a", "mkdir tree; head -c 10M /dev/zero | tee tree/old >kept");
    save(&server, "a", "one");
    sh(&server, "a", "rm -r tree; head -c 10M /dev/zero >new");
    save(&server, "a", "two");
    assert_eq!(megabytes(&server, "a"), 30);
    server.facts("sandbox_create", json!({ "name": "b", "from": "a@one" }));
    forget(&server, "a", "one");
    assert_eq!([megabytes(&server, "a"), megabytes(&server, "b")], [20, 20]);
    assert_eq!(sh(&server, "b", "wc -c <tree/old"), format!("{}\n", 10 << 20));

    server.facts("sandbox_stop", json!({ "sandbox": "a" }));
    sleep(1.5);
    assert_eq!(megabytes(&server, "a"), 20);
    // These files make the removal slow, and until it has ended, the fork holds the layer that the two share.
    let clutter = server.setup.path("state/runner/sandboxes/b/tmp");
    for number in 0..30_000 {
        write(clutter.join(number.to_string()), "");
    }
    set_mode(&clutter, 0o777);
    server.facts("sandbox_stop", json!({ "sandbox": "b", "delete": true }));
    // The runner keeps 4 MB in reserve.
    eventually("the space is back", || on_disk() < 26);
    server.facts("sandbox_restore", json!({ "sandbox": "a", "name": "two" }));
    assert_eq!(sh(&server, "a", "ls; cat kept new | wc -c"), format!("kept\nnew\n{}\n", 20 << 20));
}

#[test]
fn below_the_floor_the_sandbox_that_writes_is_stopped_and_no_image_is_stored() {
    let registry = ImageRegistry::open();
    let image = registry.push("busybox", &[busybox()]);
    let setup = Setup::new("sandboxes.min_free_mb = 100").with_small_disk("state/runner", 200 << 20);
    let server = registry.allow(setup).start();
    create(&server, "quiet");
    create(&server, "a");
    let bystander = server.start_job("quiet", "head -c 5M /dev/zero >file; sleep 651");
    eventually("it has written", || megabytes(&server, "quiet") == 5);
    has(is_stopped_for(&server, "a", "fallocate -xl 120M big")["note"].str(), "100 MB free. Delete files or sandboxes");
    server.setup.cli(&["doctor"]).fails("1 check(s) failed");
    server.refuses("sandbox_create", json!({ "name": "b", "image": image }), Kind::Limit, "100 MB");
    is_stopped_for(&server, "a", "fallocate -xl 20M more");
    sh(&server, "a", "sleep 1; rm big more");
    assert_eq!(server.job(&bystander)["status"], "running");
}

#[test]
fn a_tree_too_deep_to_measure_hides_nothing() {
    let server = Setup::new("sandboxes.sizes.medium.disk_mb = 20").with_small_disk("state/runner", 200 << 20).start();
    create(&server, "a");
    let deep = "python3 -c 'import os\nfor _ in range(1100): os.mkdir(\"d\"); os.chdir(\"d\")\nos.system(\"fallocate -xl 100M big\")'";
    has(is_stopped_for(&server, "a", deep)["note"].str(), "too deep to measure");
    sh(&server, "a", "rm -r d");
}

#[test]
fn a_smaller_size_does_not_stop_a_sandbox_for_what_it_has_already() {
    let server = Setup::new("sandboxes.sizes.small.disk_mb = 10").start();
    create(&server, "a");
    sh(&server, "a", "head -c 30M /dev/zero >big");
    server.facts("sandbox_update", json!({ "sandbox": "a", "size": "small" }));
    let job = server.start_job("a", "sleep 652");
    assert_eq!((megabytes(&server, "a"), &server.job(&job)["status"]), (30, &json!("running")));
}

#[test]
fn an_overlay_that_has_filled_the_disk_can_delete_files_and_be_restored() {
    let server = Setup::new("sandboxes.min_free_mb = 10").with_small_disk("state/runner", 100 << 20).start();
    create(&server, "a");
    sh(&server, "a", "echo 1 >old");
    save(&server, "a", "one");
    is_stopped_for_filling_the_disk(&server, "a");
    sh(&server, "a", "rm big");
    assert_eq!(megabytes(&server, "a"), 0);
    is_stopped_for_filling_the_disk(&server, "a");
    server.facts("sandbox_restore", json!({ "sandbox": "a", "name": "one" }));
    assert_eq!(sh(&server, "a", "ls"), "old\n");
}

#[test]
fn a_sandbox_that_has_just_been_restored_or_forked_is_held_to_its_limit() {
    let server = Setup::new("sandboxes.sizes.medium.disk_mb = 20").start();
    create(&server, "a");
    sh(&server, "a", "echo 1 >old");
    save(&server, "a", "one");
    for round in 0..4 {
        server.facts("sandbox_restore", json!({ "sandbox": "a", "name": "one" }));
        has(is_stopped_for(&server, "a", "fallocate -xl 100M big")["note"].str(), "the sandbox and its snapshots used");
        let fork = server.facts("sandbox_create", json!({ "name": format!("f{round}"), "from": "a@one" }));
        is_stopped_for(&server, fork["name"].str(), "fallocate -xl 100M big");
    }
}

/// On a shared disk, other tests' writes would cause measurements.
fn sandbox_on_a_quiet_disk(name: &str) -> Server {
    let server = Setup::new("sandboxes.min_free_mb = 10").with_small_disk("state/runner", 200 << 20).start();
    create(&server, name);
    server
}

/// Starts a job, has the sandbox measured, and only then lets the job run its command. No call reaches the sandbox after that.
fn run_after_a_measurement(server: &Server, sandbox: &str, command: &str) {
    server.start_job(sandbox, &format!("sleep 655; {command}; sleep 656"));
    let waiting = wait_for_process(server, "sleep 655");
    // A call in the same second as a measurement would be reason enough for another.
    sleep(1.1);
    megabytes(server, sandbox);
    signal(waiting, "KILL");
    wait_for_process(server, "sleep 656");
}

#[test]
fn the_list_shows_what_a_job_has_deleted_in_the_background() {
    let server = sandbox_on_a_quiet_disk("a");
    sh(&server, "a", "head -c 30M /dev/zero >big");
    run_after_a_measurement(&server, "a", "rm big");
    assert_eq!(megabytes(&server, "a"), 0);
}

#[test]
fn the_list_shows_what_a_job_wrote_before_its_sandbox_was_stopped() {
    let server = sandbox_on_a_quiet_disk("a");
    run_after_a_measurement(&server, "a", "head -c 30M /dev/zero >big");
    server.facts("sandbox_stop", json!({ "sandbox": "a" }));
    assert_eq!(megabytes(&server, "a"), 30);
}

#[test]
fn the_list_shows_what_a_command_wrote_after_a_measurement_that_it_overlapped() {
    let server = sandbox_on_a_quiet_disk("a");
    let second = || std::time::UNIX_EPOCH.elapsed().unwrap().as_secs();
    // Each file is too small to show in the disk's free space.
    for written in 1..=3 {
        std::thread::scope(|scope| {
            scope.spawn(|| sh(&server, "a", "sleep 657; head -c 1M /dev/zero >>big"));
            let waiting = wait_for_process(&server, "sleep 657");
            let began = second();
            eventually("the next second begins", || second() > began);
            megabytes(&server, "a");
            signal(waiting, "KILL");
        });
        assert_eq!(megabytes(&server, "a"), written);
    }
}
