//! Deploys, from the tool through a real sshd to the gate.

use crate::support::*;

fn started() -> (Production, Server) {
    let mut production = Production::new("", "");
    let server = production.with_server("limits.max_wait_seconds = 20");
    (production, server)
}

fn app() -> Value {
    json!({ "project": "app" })
}

#[test]
fn a_deploy_shows_in_status_and_logs_and_a_repeat_is_the_same_job() {
    let (production, server) = started();
    let commit = production.push("one");
    let job = server.facts("prod_deploy", app());
    assert_eq!(
        [&job["status"], &job["revision"], &job["live_revision"], &job["subject"]],
        ["succeeded", &commit, &commit, "Release one"]
    );
    has(job["output"].str(), "deploying one");
    let again = server.facts("prod_deploy", json!({ "project": "app", "ref": "main" }));
    assert_eq!((&again["job"], &again["repeated"], production.runs().len()), (&job["job"], &json!(true), 1));

    let status = server.facts("prod_status", app());
    assert_eq!(
        [&status["state"], &status["live_revision"], &status["recent"][0]["job"]],
        ["one", &commit, job["job"].str()]
    );
    assert_eq!(server.facts("prod_restart", app())["status"], "succeeded");
    assert_eq!(
        server.facts("prod_logs", json!({ "project": "app", "lines": 2 }))["output"],
        format!("started one at {commit}\nrestarted\n")
    );
    assert_eq!(server.facts("prod_read_file", json!({ "project": "app", "path": "live" }))["output"], "one\n");
}

#[test]
fn a_deploy_survives_a_dropped_connection_and_a_restart_of_the_server() {
    let (mut production, mut server) = started();
    let commit = production.push("slow");
    let job = parallel(2, |role| match role {
        0 => server.call("prod_deploy", app()),
        _ => {
            eventually("the deploy runs", || !production.runs().is_empty());
            production.signal_connections("KILL");
            Value::Null
        }
    });
    has(&job[0].to_string(), "the outcome is unknown");
    production.stop_sshd();
    server.stop("KILL");
    write(production.path("go"), "");
    eventually("it finishes with nobody watching", || production.live() == "slow");
    production.start_sshd("");
    server.launch();
    let id = &server.facts("prod_status", app())["recent"][0]["job"];
    let done = server.facts("prod_job", json!({ "job": id }));
    assert_eq!([&done["status"], &done["live_revision"]], ["succeeded", &commit]);
    production.push("next");
    assert_eq!(server.facts("prod_deploy", app())["status"], "succeeded");
}

#[test]
fn a_failed_health_check_or_command_goes_back_to_what_was_live() {
    let (production, server) = started();
    let good = production.push("good");
    server.facts("prod_deploy", app());
    for (version, reason) in [("unhealthy", "The health check did not pass"), ("broken", "status 3")] {
        let bad = production.push(version);
        let job = server.refuses("prod_deploy", app(), Kind::Invalid, reason);
        assert_eq!([&job["status"], &job["revision"], &job["live_revision"]], ["rolled_back", &bad, &good]);
        assert_eq!(production.live(), "good");
    }
}

#[test]
fn a_first_deploy_that_fails_has_nothing_to_go_back_to() {
    let (production, server) = started();
    production.push("broken");
    let job = server.refuses("prod_deploy", app(), Kind::Invalid, "nothing to go back to");
    assert_eq!((&job["status"], job.get("live_revision")), (&json!("failed"), Some(&Value::Null)));
    let sick = production.push("unhealthy");
    assert_eq!(
        server.refuses("prod_deploy", app(), Kind::Invalid, "is live, and is not healthy")["live_revision"],
        sick
    );
    server.refuses("prod_rollback", app(), Kind::Invalid, "nothing to go back to");
}

#[test]
fn a_rollback_that_fails_too_says_that_nothing_is_known() {
    let (production, server) = started();
    let good = production.push("good");
    server.facts("prod_deploy", app());
    write(production.path("jammed"), "");
    production.push("next");
    let job = server.refuses("prod_deploy", app(), Kind::Invalid, "what is live now is not known");
    assert_eq!((&job["status"], &job["live_revision"]), (&json!("rollback_failed"), &Value::Null));
    std::fs::remove_file(production.path("jammed")).unwrap();
    assert_eq!(server.facts("prod_rollback", app())["live_revision"], good);
}

#[test]
fn a_rollback_finds_a_commit_that_was_force_pushed_away_and_is_not_doubled() {
    let (production, server) = started();
    let commits = ["one", "two", "three"].map(|version| {
        production.git("git update-ref -d HEAD");
        let commit = production.push(version);
        server.facts("prod_deploy", app());
        commit
    });
    // The gate's own tidying would clear this git's temporary files away.
    production.rest();
    production
        .git("cd ../state/ledgers/app/repository.git && git reflog expire --all --expire=now && git gc -q --prune=now");
    let job = server.facts("prod_rollback", app());
    assert_eq!((job["live_revision"].str(), production.live().as_str()), (&*commits[1], "two"));
    assert_eq!(server.facts("prod_rollback", app())["job"], job["job"]);
    server.facts("prod_restart", app());
    assert_eq!(server.facts("prod_rollback", app())["live_revision"], commits[0]);
}

#[test]
fn there_is_one_job_at_a_time_and_parallel_requests_share_it() {
    let production = Production::new("", "");
    production.push("slow");
    let jobs = parallel(6, |_| production.ask("deploy project=app wait_seconds=0").ok());
    assert!(jobs.iter().all(|job| job["job"] == jobs[0]["job"] && job["status"] == "running"));
    production.push("other");
    for request in ["deploy project=app", "restart project=app"] {
        production.ask(request).refused("one job at a time");
    }
    write(production.path("go"), "");
    assert_eq!(
        production.ask(&format!("job job={} wait_seconds=20", jobs[0]["job"].str())).ok()["status"],
        "succeeded"
    );
    assert_eq!((production.runs().len(), production.live().as_str()), (1, "slow"));
}

#[test]
fn a_crash_in_mid_deploy_leaves_no_lock_no_process_and_no_false_status() {
    let production = Production::new("", "");
    let good = production.push("good");
    production.ask("deploy project=app").ok();
    production.push("slow");
    let job = production.ask("deploy project=app wait_seconds=0").ok();
    eventually("the deploy runs", || production.runs().len() == 2);
    let [runner] = production.gate_pids("run")[..] else { panic!() };
    let family = descendants(runner);
    signal(runner, "KILL");
    eventually("its command has been ended", || {
        processes().iter().all(|(pid, ..)| family.iter().all(|member| member.0 != *pid))
    });
    let seen = production.ask(&format!("job job={}", job["job"].str()));
    assert_eq!(
        (seen.code, &seen.json["status"], &seen.json["live_revision"]),
        (1, &json!("interrupted"), &Value::Null)
    );
    assert_eq!(production.ask("rollback project=app").ok()["live_revision"], good);
}

#[test]
fn a_failed_fetch_or_a_missing_ref_refuses_the_deploy() {
    let production = Production::new("", "");
    let commit = production.push("one");
    production.git("git tag -am release v1; git tag v10; git tag latest; git push -q origin --tags main:v2");
    assert_eq!(production.ask("deploy project=app ref=v1").ok()["revision"], commit);
    production.git("git push -q origin :v1");
    for (name, reason) in [
        ("v1", "has no refs/tags/v1"),
        ("v2", "has no refs/tags/v2"),
        ("latest", "may not be deployed"),
        // How `git describe` would name that commit.
        (&format!("v1-0-g{}", &commit[..12]), "has no refs/tags/v1-0-g"),
        (&commit, "may not be deployed"),
    ] {
        production.ask(&format!("deploy project=app ref={name}")).refused(reason);
    }
    std::fs::rename(production.path("app.git"), production.path("gone")).unwrap();
    production.ask("deploy project=app").refused("The fetch failed");
    assert_eq!(
        (production.runs().len(), production.ask("status project=app").ok()["live_revision"].str()),
        (1, &*commit)
    );
}

#[test]
fn a_deploy_gets_the_commits_files_and_old_ones_are_cleared_away() {
    let production = Production::new("", "");
    production.git("echo 'version export-ignore' >.gitattributes");
    for version in ["a", "b", "c", "d", "e"] {
        production.push(version);
        production.ask("deploy project=app").ok();
        assert_eq!(production.live(), version);
    }
    assert_eq!(std::fs::read_dir(production.path("state/work/app/sources")).unwrap().count(), 3);
}

#[test]
fn without_a_repository_the_ref_is_the_revision() {
    let production = Production::new(
        "",
        "[projects.image]\nrefs = [\"v*\"]\ndeploy = [\"echo\", \"tag={revision}\"]\n[projects.lost]\nrefs = \
         [\"v1\"]\ndeploy = [\"/missing\"]",
    );
    let job = production.ask("deploy project=image ref=v1.2").ok();
    assert_eq!(job["live_revision"], "v1.2");
    has(job["output"].str(), "tag=v1.2");
    production.ask("deploy project=image").refused("`ref` is missing");
    has(production.ask("deploy project=lost").json["message"].str(), "Nothing was changed");
}

#[test]
fn every_action_has_a_limit_on_time_and_output() {
    let actions = "[actions.look]\ndescription = \"\"\nargv = [\"yes\"]\nread_only = true\ntimeout_seconds = \
                   1\n[actions.change]\ndescription = \"\"\nargv = [\"sh\", \"-c\", \"trap '' TERM; \
                   yes\"]\ntimeout_seconds = 1";
    let production = Production::new("", &format!("timeout_seconds = 1\n{actions}"));
    production.push("slow");
    for request in ["look", "change", "deploy project=app"] {
        let reply = production.ask(request);
        assert!(reply.code == 1 && reply.json["output"].str().len() < 25_000);
        has(&reply.json.to_string(), "did not finish in 1 s");
    }
    let stored = std::fs::read_dir(production.path("state/ledgers/change"))
        .unwrap()
        .map(|file| file.unwrap().metadata().unwrap().len());
    assert!(stored.sum::<u64>() < 2 << 20);
}

#[test]
fn a_rollback_after_the_clock_was_set_back_is_no_repeat() {
    let production = Production::new("", "");
    for version in ["one", "two", "three"] {
        production.push(version);
        production.ask("deploy project=app").ok();
    }
    production.ask("rollback project=app").ok();
    production.rest();
    // As the ledger looks ten minutes later, if the clock has meanwhile lost an hour.
    let file = production.path("state/ledgers/app/ledger.json");
    let times = regex::Regex::new(r#""(requested|started|finished|seconds)": ?(\d+)"#).unwrap();
    let ledger = read(&file);
    let shifted = times.replace_all(&ledger, |found: &regex::Captures| {
        let shift = if &found[1] == "seconds" { -600 } else { 3000 };
        format!("\"{}\":{}", &found[1], found[2].parse::<i64>().unwrap() + shift)
    });
    write(file, shifted.as_bytes());
    let job = production.ask("rollback project=app").ok();
    assert_eq!(production.live(), "one");
    assert_eq!(production.ask("status project=app").ok()["recent"][0]["job"], job["job"]);
}

#[test]
fn a_process_that_a_deploy_leaves_behind_can_go_on_printing() {
    let production = Production::new("", "");
    let worker = "for step in $(seq 30); do echo working; echo working >&2; sleep 0.1; done; touch $ROOT/finished";
    production.push_script("one", &format!("sh -ec '{worker}' &"));
    assert_eq!(production.ask("deploy project=app").ok()["status"], "succeeded");
    eventually("it has lived to its end", || production.path("finished").exists());
}

#[test]
fn a_parameter_is_refused_for_the_rule_that_it_broke() {
    let action =
        "[actions.say]\ndescription = \"Say.\"\nargv = [\"echo\", \"{text}\"]\nparams.text.pattern = \"(?s).*\"";
    let mut production = Production::new("", action);
    let server = production.with_server("");
    for (text, rule) in [("a\nb", "line break"), ("-n", "does not start with -")] {
        server.refuses("prod_action_say", json!({ "text": text }), Kind::Invalid, rule);
    }
}
