//! The owner can stop the agent however full it has made the disk.

use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::sandboxes::{create, inside, listed, sh};
use crate::support::server::{SERVER, send};
use crate::support::*;

const MB: u64 = 1 << 20;

/// The state and the workspace are on one small disk, which another process holds, so that the test can reach it too.
struct Host {
    server: Server,
    disk: std::path::PathBuf,
    _holder: Process,
}

impl Host {
    fn start(config: &str, megabytes: u64) -> Option<Self> {
        if !is_root() {
            skipped("only root can share a small disk with the server");
            return None;
        }
        let mut setup = Setup::new(&format!("limits.calls_per_minute = 10000\n{config}"));
        setup.config =
            setup.config.replace("\"state\"", "\"disk/state\"").replace("\"workspace\"", "\"disk/workspace\"");
        let path = setup.path("disk").display().to_string();
        let mount = format!(
            "mkdir {path}; mount -t tmpfs -o size={megabytes}m,mode=755 disk {path}; touch {path}/mounted; exec sleep 900"
        );
        let holder = Process(Command::new("unshare").args(["-m", "sh", "-ec", &mount]).spawn().unwrap());
        let disk = std::path::PathBuf::from(format!("/proc/{}/root{path}", holder.0.id()));
        eventually("the disk is mounted", || disk.join("mounted").exists());
        let server = setup.wrapped(&format!("exec nsenter -m -t {}", holder.0.id())).start();
        Some(Self { server, disk, _holder: holder })
    }

    fn free(&self) -> u64 {
        let space = rustix::fs::statvfs(&self.disk).unwrap();
        space.f_bavail * space.f_frsize
    }

    /// Takes every byte that comes free, as a service beside the server might.
    fn keep_full(&self, until: &AtomicBool) {
        let mut file = std::fs::File::create(self.disk.join("filler")).unwrap();
        let began = std::time::Instant::now();
        while !until.load(Relaxed) && began.elapsed().as_secs() < 120 {
            if std::io::Write::write_all(&mut file, &[0; 4096]).is_err() {
                sleep(0.001);
            }
        }
    }

    fn verify_trail(&self) {
        let copy = self.server.setup.path("copy");
        let mut backup = Command::new("sh");
        backup.args(["-ec", "mkdir -p \"$1\"; cp \"$0\"/state/state.db* \"$1\""]).arg(&self.disk).arg(&copy);
        run(&mut backup).ok();
        run(Command::new(SERVER).args(["audit", "verify", "--state-dir"]).arg(copy)).ok();
    }
}

fn newest_client(server: &Server) -> String {
    let created = server.trail(&["--event", "call"]);
    created.last().unwrap()["client"].str().to_owned()
}

/// What the agent is left with when it has been stopped in every way.
struct Victims {
    token: String,
    client: String,
    job: Value,
}

impl Victims {
    fn new(server: &Server) -> Self {
        create(server, "doomed");
        sh(server, "doomed", "echo small >file");
        let job = server.start_job("doomed", "sleep 670");
        create(server, "idle");
        server.start_job("idle", "sleep 671");
        let token = server.new_token(&["--all-scopes"]);
        server.call_as(&token, "sandbox_list", json!({}));
        Self { token, client: newest_client(server), job }
    }

    /// Uses the owner's four controls, in an order that the seed gives, and sees that each has its effect.
    fn stop(&self, server: &Server, rng: &mut fastrand::Rng) {
        let owner = server.owner();
        let mut controls = ["stop-job", "revoke"];
        rng.shuffle(&mut controls);
        for control in controls {
            if control == "revoke" {
                if rng.bool() {
                    server.setup.cli(&["clients", "revoke", &self.client]).ok();
                } else {
                    owner.press(control, &[("id", &self.client)]);
                }
                assert_eq!(server.call_as(&self.token, "sandbox_list", json!({})).status, 401);
            } else {
                assert_eq!(server.pids("sleep 670").len(), 1);
                owner.press(control, &[("id", self.job.str())]);
                eventually("the job has ended", || server.pids("sleep 670").is_empty());
            }
        }
        owner.press("delete-sandbox", &[("id", "doomed")]);
        assert!(!owner.text("/admin/sandboxes").contains("doomed Running"));
        assert_eq!(server.pids("sleep 671").len(), 1);
        owner.press("pause", &[]);
        assert_eq!(server.pids("sleep 671"), [0; 0]);
        has(&server.call_as(&server.token, "sandbox_list", json!({})).text, "paused");
    }

    /// With room on the disk again, all of it holds and is in the trail.
    fn stay_stopped(&self, host: &mut Host) {
        let server = &mut host.server;
        eventually("each is recorded", || {
            let trail = json!(server.trail(&[])).to_string();
            ["stop-job", "delete-sandbox", "pause", "revoke"].iter().all(|action| trail.contains(action))
        });
        server.restart();
        has(&server.call_as(&server.token, "sandbox_list", json!({})).text, "paused");
        server.press("resume", "");
        assert_eq!(server.call_as(&self.token, "sandbox_list", json!({})).status, 401);
        assert!(listed(server).iter().all(|sandbox| sandbox["name"] != "doomed"));
        host.verify_trail();
    }
}

fn seeded() -> fastrand::Rng {
    let seed = std::env::var("SEED").map_or(26, |seed| seed.parse().unwrap());
    eprintln!("SEED={seed}");
    fastrand::Rng::with_seed(seed)
}

#[test]
fn a_sandbox_cannot_take_space_faster_than_it_can_write_it() {
    let Some(host) = Host::start("sandboxes.sizes.medium.disk_mb = 100", 1000) else { return };
    create(&host.server, "a");
    for sandbox in ["a", ""] {
        let refused = inside(&host.server, sandbox, "fallocate -l 900M big");
        assert!(host.free() > 900 * MB, "{} MB are free", host.free() / MB);
        has(refused["note"].str(), "Space cannot be reserved here");
    }
    // The C library writes the blocks instead, so programs that reserve a file's space go on working.
    let reserve = "python3 -c 'import os; os.posix_fallocate(os.open(\"db\", os.O_CREAT | os.O_RDWR), 0, 1 << 20)'";
    assert_eq!(sh(&host.server, "a", &format!("{reserve}; du -k db")), "1024\tdb\n");
    assert_eq!(inside(&host.server, "a", "cat /dev/zero >big; sleep 30")["reason"], "disk");
    assert!(host.free() > 400 * MB, "{} MB are free", host.free() / MB);
}

#[test]
fn workspaces_fill_the_disk_while_others_work_and_each_of_the_owners_controls_works() {
    let Some(mut host) = Host::start("", 300) else { return };
    let server = &host.server;
    let mut rng = seeded();
    let victims = Victims::new(server);
    ["hog", "worker"].into_iter().for_each(|name| drop(create(server, name)));
    let hog = server.new_token(&["--all-scopes"]);
    let worker = server.new_token(&["--all-scopes"]);
    let ways = [
        "cat /dev/zero >>big",
        "fallocate -l 100G big$RANDOM; fallocate -xl 100G big$RANDOM",
        "while :; do for size in 64M 1M 64K 4K; do fallocate -xl $size big$RANDOM$RANDOM; done; done",
        "while head -c 30K /dev/zero >big$RANDOM$RANDOM; do :; done",
    ];
    let is_done = AtomicBool::new(false);
    let seeds = [rng.u64(..), rng.u64(..)];
    let filling = std::sync::Barrier::new(2);
    parallel(4, |role| match role {
        0 | 1 => {
            let mut rng = fastrand::Rng::with_seed(seeds[role]);
            let sandbox = ["hog", ""][role];
            for _ in 0..65 {
                let arguments =
                    json!({ "sandbox": sandbox, "command": rng.choice(ways).unwrap(), "timeout_seconds": 1 });
                assert_eq!(server.call_as(&hog, "run_command", arguments).status, 200);
            }
            filling.wait();
            is_done.store(true, Relaxed);
        }
        _ => {
            while !is_done.load(Relaxed) {
                let call = [
                    ("run_command", json!({ "sandbox": "worker", "command": "date >>log" })),
                    ("sandbox_list", json!({})),
                ];
                let (tool, arguments) = call[role - 2].clone();
                assert_eq!(server.call_as(&worker, tool, arguments).status, 200);
                sleep(0.05);
            }
        }
    });
    assert!(host.free() < 40 * MB, "{} MB are free", host.free() / MB);

    victims.stop(server, &mut rng);
    server.owner().press("delete-sandbox", &[("id", "hog")]);
    run(Command::new("sh").args(["-c", "rm -f \"$0\"/workspace/big*"]).arg(&host.disk)).ok();
    victims.stay_stopped(&mut host);
    assert_eq!(sh(&host.server, "worker", "test -s log && echo works"), "works\n");
}

#[test]
fn without_one_free_byte_the_owners_controls_work_and_are_recorded_later() {
    let Some(mut host) = Host::start("", 100) else { return };
    let server = &host.server;
    let mut rng = seeded();
    let victims = Victims::new(server);
    server.sh("echo shared >file");
    let link = server.facts("share", json!({ "path": "file" }))["url"].str().to_owned();
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| host.keep_full(&is_done));
        // Records use up the room in the server's journal. Its reserve would last for thousands more.
        std::fs::File::options().write(true).open(host.disk.join("state/reserve")).unwrap().set_len(0).unwrap();
        let padding = "x".repeat(1000);
        let is_refused =
            |_| server.call("read_file", json!({ "path": padding }))["content"].to_string().contains("trail");
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            assert!((0..5000).any(is_refused), "the trail can still be written");
            has(&server.owner().text("/admin"), "The audit trail cannot be written");
            server.setup.cli(&["doctor"]).fails("delete a sandbox in the console");
            let name =
                server.setup.cli(&["links", "list"]).ok().lines().last().unwrap().split(' ').next().unwrap().to_owned();
            server.setup.cli(&["links", "revoke", &name]).ok();
            assert_eq!(send(server.http.get(&link)).status, 404);
            has(&server.owner().try_press("narrow", &[("id", &victims.client)]).text, "The disk is full");
            victims.stop(server, &mut rng);
        }));
        is_done.store(true, Relaxed);
        outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
    });
    std::fs::remove_file(host.disk.join("filler")).unwrap();
    victims.stay_stopped(&mut host);
    assert_eq!(send(host.server.http.get(&link)).status, 404);
}

#[test]
fn on_a_full_disk_a_stopped_sandbox_takes_its_first_command_and_the_owner_is_told() {
    let Some(host) = Host::start("", 100) else { return };
    let server = &host.server;
    create(server, "a");
    sh(server, "a", "head -c 20M /dev/zero >big");
    server.facts("sandbox_stop", json!({ "sandbox": "a" }));
    let shell = server.facts("run_command", json!({ "command": "echo ready; sh", "tty": true, "wait_for": "ready" }));
    let is_done = AtomicBool::new(false);
    let (overview, removed) = std::thread::scope(|scope| {
        scope.spawn(|| host.keep_full(&is_done));
        eventually("the disk is full", || host.free() == 0);
        server.call("control_job", json!({ "job": shell["job"], "input": "exit\n" }));
        let overview = server.owner().text("/admin");
        let removed = server.call("run_command", json!({ "sandbox": "a", "command": "rm big" }));
        is_done.store(true, Relaxed);
        (overview, removed)
    });
    assert_eq!(removed["structuredContent"]["exit_code"], 0, "{removed}");
    assert!(!overview.contains("Needs you Nothing"), "{overview}");
    has(&server.owner().text(&format!("/admin/jobs/{}", shell["job"].str())), "This was not kept");
}
