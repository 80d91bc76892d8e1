//! Whatever breaks, `live_revision` is true or null, and going back needs neither the network nor free disk.

use std::path::Path;
use std::process::Command;

use crate::support::*;

const SWITCH: &str = r#"cat version >"$ROOT/public/live""#;

fn deployed(production: &Production, version: &str) -> String {
    let commit = production.push(version);
    assert_eq!(production.ask("deploy project=app").ok()["live_revision"], commit);
    commit
}

fn is_running(command: &str) -> bool {
    processes().iter().any(|(.., line)| line.trim_end() == command)
}

fn with_slow_ssh(nap: &str) -> Production {
    Production::new(
        "",
        &format!("git_env = {{ GIT_SSH_COMMAND = \"sh -c '{nap}' --\", GIT_SSH_VARIANT = \"simple\" }}"),
    )
}

/// Takes every block that is left.
fn fill(disk: &Path) {
    let mut file = std::fs::File::options().create(true).append(true).open(disk.join("filler")).unwrap();
    assert_eq!(std::io::copy(&mut std::io::repeat(1), &mut file).unwrap_err().kind(), std::io::ErrorKind::StorageFull);
}

#[test]
fn nothing_outlives_a_failed_script() {
    let production = Production::new("", "");
    let good = deployed(&production, "one");
    let slow = format!("trap '' TERM; sleep 7101; {SWITCH}").replace('"', "\\\"");
    production.push_script("two", &format!("sh -c \"{slow}\" &\nsetsid -f env -i sleep 7102\nsleep 0.3; exit 1"));
    let job = production.ask("deploy project=app").json;
    assert_eq!([&job["status"], &job["live_revision"]], ["rolled_back", &good]);
    assert!(!is_running("sleep 7101") && !is_running("sleep 7102") && production.live() == "one");
}

#[test]
fn nothing_outlives_a_killed_helper_even_if_its_job_is_killed_too() {
    for (victims, nap) in [(&["step"][..], "sleep 7103"), (&["step", "run"], "sleep 7104")] {
        let production = Production::new("", "");
        let good = deployed(&production, "one");
        production.push_script("two", &format!("setsid {nap} &\nwait\n{SWITCH}"));
        let job = production.ask("deploy project=app wait_seconds=0").ok();
        eventually("the script runs", || is_running(nap));
        let pids: Vec<u32> = victims.iter().flat_map(|victim| production.gate_pids(victim)).collect();
        for name in ["STOP", "KILL"] {
            pids.iter().for_each(|&pid| signal(pid, name));
        }
        let mut job = production.finish(&job);
        if victims.contains(&"run") {
            assert_eq!((job["status"].str(), &job["live_revision"]), ("interrupted", &Value::Null));
            job = production.ask("rollback project=app").ok();
        }
        assert_eq!(job["live_revision"], good, "{job}");
        assert!(!is_running(nap) && production.live() == "one");
    }
}

#[test]
fn a_failed_deploys_files_stay_until_its_processes_have_gone() {
    let production = Production::new("", "");
    deployed(&production, "one");
    let script = "prlimit --locks=unlimited sleep 77.06 &\necho $! >$ROOT/pid; pwd >$ROOT/source; sleep 0.3; exit 1";
    production.push_script("two", script);
    assert_eq!(production.ask("deploy project=app wait_seconds=100").json["status"], "rollback_failed");
    let is_there = || Path::new(read(production.path("source")).trim()).join("version").exists();
    let was_there = is_there();
    signal(read(production.path("pid")).trim().parse().unwrap(), "KILL");
    assert!(was_there);
    production.push_script("three", SWITCH);
    production.ask("deploy project=app").ok();
    assert!(!is_there());
}

/// As `sudo` can, this one clears the mark by which the gate would kill it.
#[test]
fn what_is_live_is_not_known_while_a_failed_deploys_process_lives_on() {
    let production = Production::new("", "");
    let good = deployed(&production, "one");
    production.push_script("two", "prlimit --locks=unlimited sleep 77.05 &\necho $! >$ROOT/pid; sleep 0.3; exit 1");
    let job = production.ask("deploy project=app wait_seconds=100").json;
    let pid = read(production.path("pid"));
    signal(pid.trim().parse().unwrap(), "KILL");
    assert_eq!((job["status"].str(), &job["live_revision"]), ("rollback_failed", &Value::Null));
    has(job["message"].str(), &format!("{} (sleep)", pid.trim()));
    assert_eq!(production.ask("rollback project=app").ok()["live_revision"], good);
}

#[test]
fn a_daemon_that_a_healthy_deploy_started_stays() {
    let production = Production::new("", "");
    production.push_script("one", &format!("[ -e $ROOT/pid ] || {{ sleep 71.06 & echo $! >$ROOT/pid; }}\n{SWITCH}"));
    production.ask("deploy project=app").ok();
    production.push("unhealthy");
    assert_eq!(production.ask("deploy project=app").json["status"], "rolled_back");
    assert!(is_running("sleep 71.06"));
    signal(read(production.path("pid")).trim().parse().unwrap(), "KILL");
}

#[test]
fn a_build_that_fills_the_disk_is_rolled_back_and_the_cause_is_named() {
    for (options, build) in [
        ("size=8m", "cat /dev/zero >big"),
        ("size=8m", "cat /dev/zero >$ROOT/state/cache"),
        ("size=8m", "cat /dev/zero >big; echo unhealthy >$ROOT/public/live; exit 0"),
        ("size=8m,nr_inodes=400", "seq 400 | xargs touch"),
    ] {
        let mut production = Production::new("", "");
        production.shrink_disk(options);
        write(production.path("clone/asset"), "x".repeat(700_000));
        let first = deployed(&production, "one");
        let good = deployed(&production, "two");
        production.push_script("three", &format!("{build} || exit 1"));
        let job = production.ask("deploy project=app").json;
        assert_eq!([&job["status"], &job["live_revision"]], ["rolled_back", &good], "{build}: {job}");
        has(job["message"].str(), "full");
        assert_eq!(production.ask("restart project=app").ok()["status"], "succeeded");
        assert_eq!(production.ask("rollback project=app").ok()["live_revision"], first);
        assert_eq!(production.live(), "one");
    }
}

#[test]
fn a_slow_remote_hides_no_job_and_holds_up_no_rollback() {
    let production = with_slow_ssh("sleep 7107");
    let first = deployed(&production, "one");
    deployed(&production, "two");
    production.reconfigure("repository = \"", "repository = \"ssh://localhost");
    let job = production.ask("deploy project=app wait_seconds=0").ok();
    assert_eq!(job["status"], "running");
    assert_eq!(production.ask("status project=app").ok()["recent"][0]["job"], job["job"]);

    assert!(is_running("sleep 7107"));
    assert_eq!(production.ask("rollback project=app").ok()["live_revision"], first);
    has(production.finish(&job)["message"].str(), "A rollback began during its fetch");
    eventually("the fetch is ended", || !is_running("sleep 7107"));
}

#[test]
fn a_health_check_has_all_of_its_time_and_one_try_that_hangs_does_not_use_it_up() {
    let checks = ["sleep 12", "[ -e $ROOT/tried ] || { touch $ROOT/tried; sleep 7108; }"];
    parallel(2, |index| {
        let production = Production::new("", "");
        production.reconfigure("health = [\"grep\", ", &format!("health = [\"sh\", \"-c\", \"{}\", ", checks[index]));
        production.reconfigure("health_timeout_seconds = 1", "");
        production.push("one");
        assert_eq!(production.ask("deploy project=app wait_seconds=60").json["status"], "succeeded");
    });
    eventually("the try that hung is ended", || !is_running("sleep 7108"));
}

#[test]
fn a_second_rollback_says_that_it_was_a_repeat_and_how_to_go_further() {
    let production = Production::new("", "");
    let commits = ["one", "two", "three"].map(|version| deployed(&production, version));
    production.ask("rollback project=app").ok();
    let again = production.ask("rollback project=app").ok();
    has(again["message"].str(), "taken as a repeat");
    has(again["message"].str(), &format!("To go further back, ask with from={}", commits[1]));
    production.ask(&format!("rollback project=app from={}", commits[0])).refused("is not what is live");
    for _ in 0..2 {
        assert_eq!(
            production.ask(&format!("rollback project=app from={}", commits[1])).ok()["live_revision"],
            commits[0]
        );
    }
    assert_eq!(production.runs().len(), 5);
}

#[test]
fn a_ledger_of_a_later_format_is_called_newer_and_is_left_alone() {
    let production = Production::new("", "");
    let ledger = write(production.path("state/ledgers/app/ledger.json"), r#"{"format": 2, "live": {"id": "a"}}"#);
    let error = production.ask("restart project=app").json["error"].str().to_owned();
    assert!(error.contains("newer than this gate") && !error.contains("remove"), "{error}");
    has(&read(ledger), "\"format\": 2");
}

/// It serves from its source directory, and switches in a process of its own. So what is truly live is whatever
/// `current/version` says, and a directory that is removed too early, or a process that is left, shows there.
const RACY: &str = r#"touch built
(sleep 0.05; ln -sfn "$PWD" "$ROOT/next.$$"; mv -T "$ROOT/next.$$" "$ROOT/current"; sleep 0.05) &
wait $!"#;

#[test]
fn under_random_kills_and_a_full_disk_live_revision_is_never_false_and_the_next_rollback_works() {
    let outcomes = parallel(4, |seed| {
        let mut production = Production::new("", "");
        let disk = production.shrink_disk("size=6m");
        production.reconfigure(
            "health = [\"grep\", ",
            "health = [\"sh\", \"-c\", \"sleep 0.03; cat $ROOT/current/version\", ",
        );
        write(production.path("clone/asset"), "x".repeat(200_000));
        let commits: Vec<String> = (0..5).map(|number| production.push_script(&number.to_string(), RACY)).collect();
        production.git("for n in 0 1 2 3 4; do git tag v$n HEAD~$((4 - n)); done; git push -q origin --tags");
        let truth = || {
            let source = std::fs::read_link(production.path("current")).ok()?;
            let version = read(disk.join(source.strip_prefix(production.path("state")).unwrap()).join("version"));
            Some(commits[version.trim().parse::<usize>().ok()?].clone())
        };
        let mut random = fastrand::Rng::with_seed(seed as u64);
        production.ask("deploy project=app ref=v0").ok();
        let round = |round| {
            let others = |but: &[&Option<String>]| {
                (0..5).filter(|&n| !but.contains(&&Some(commits[n].clone()))).collect::<Vec<_>>()
            };
            let before = truth();
            let good = random.choice(others(&[&before])).unwrap();
            let began = std::time::Instant::now();
            production.ask(&format!("deploy project=app ref=v{good}")).ok();
            let moment = began.elapsed().as_secs_f64() * random.f64();
            let next = random.choice(others(&[&truth()])).unwrap();
            let faults = *random
                .choice(&[
                    "run",
                    "step",
                    "script",
                    "run step",
                    "request",
                    "fill",
                    "fill run",
                    "fill step",
                    "fill script",
                    "fill run step",
                ])
                .unwrap();
            let context = format!("seed {seed}, round {round}: {faults} after {moment:.3} s");

            let mut request = production.gate(&[]);
            request
                .env("SSH_ORIGINAL_COMMAND", format!("deploy project=app ref=v{next}"))
                .stdout(std::process::Stdio::null());
            let mut request = Process(request.spawn().unwrap());
            sleep(moment);
            for fault in faults.split(' ') {
                let scripts = || {
                    production.gate_pids("step").into_iter().filter_map(|helper| Some(descendants(helper).first()?.0))
                };
                let victims = match fault {
                    "fill" => {
                        fill(&disk);
                        Vec::new()
                    }
                    "request" => vec![request.0.id()],
                    "script" => scripts().collect(),
                    part => production.gate_pids(part),
                };
                victims.into_iter().for_each(|pid| signal(pid, "KILL"));
            }
            request.0.wait().unwrap();
            let job = production.finish(&production.ask("status project=app").ok()["recent"][0]);
            let live = job["live_revision"].as_str().map(String::from);
            assert!(live.is_none() || live == truth(), "{context}: {:?} is live, but {job}", truth());

            if faults.contains("fill") {
                fill(&disk);
            }
            let back = production.ask("rollback project=app wait_seconds=100").json;
            assert_eq!((&back["status"], &back["repeated"]), (&json!("succeeded"), &Value::Null), "{context}: {back}");
            // Long enough for a process that was left to have its say.
            sleep(0.1);
            assert_eq!(Some(back["live_revision"].str().to_owned()), truth(), "{context}: {job} {back}");
            run(Command::new("rm").arg("-f").arg(disk.join("filler"))).ok();
            job["status"].str().to_owned()
        };
        (0..50).map(round).collect::<Vec<_>>()
    })
    .concat();
    let count = |status: &str| outcomes.iter().filter(|outcome| *outcome == status).count();
    let counts =
        ["succeeded", "interrupted", "rolled_back", "rollback_failed", "failed"].map(|status| (status, count(status)));
    eprintln!("{counts:?}");
    assert!(counts[..3].iter().all(|(_, count)| *count > 0), "the faults missed their mark: {counts:?}");
}

#[test]
fn a_rollback_gets_past_a_revision_that_is_no_longer_healthy() {
    let production = Production::new("", "");
    let [first, second, third] = ["one", "two", "three"].map(|version| deployed(&production, version));
    production.reconfigure("\"unhealthy\"", "\"two\"");
    let job = production.ask("rollback project=app").json;
    assert_eq!([&job["status"], &job["live_revision"]], ["rolled_back", &third]);
    has(job["message"].str(), &format!("passes over {second}, and goes to {first}"));
    assert_eq!(production.ask("rollback project=app").ok()["live_revision"], first);
}

#[test]
fn a_fetch_that_hangs_can_be_cancelled_and_then_holds_up_nothing() {
    let production = with_slow_ssh("sleep 7109");
    let commit = production.push("one");
    production.reconfigure("repository = \"", "repository = \"ssh://localhost");
    let job = production.ask("deploy project=app wait_seconds=0").ok();
    assert_eq!(production.ask(&format!("cancel job={}", job["job"].str())).ok()["status"], "denied");
    production.reconfigure("ssh://localhost", "");
    assert_eq!(production.ask("deploy project=app").ok()["live_revision"], commit);
    assert!(!is_running("sleep 7109"));
}
