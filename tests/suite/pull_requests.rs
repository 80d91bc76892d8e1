//! Pull requests, against the stand-in for GitHub.

use crate::github::{GitHub, commit, with};
use crate::support::git_host::TOKEN;
use crate::support::*;

const READ: &str = "read_github_pull_request";
const WRITE: &str = "write_github_pull_request";

/// With an open pull request from `agent/x`.
fn start(rules: &str) -> GitHub {
    let github = GitHub::start(rules);
    github.remote.push("one");
    github.server.facts("commit_and_push_to_github", commit("agent/x", "a", "x"));
    let opened = github.server.facts(WRITE, with(with(by_branch(), "title", "Fix"), "body", "Why & how"));
    assert_eq!((&opened["number"], &opened["state"]), (&json!(1), &json!("open")));
    assert_eq!(opened["url"], "https://github.example/pull/1");
    github
}

fn by_branch() -> Value {
    json!({ "repo_id": "owner/repo", "branch": "agent/x" })
}

fn by_number(number: u64) -> Value {
    json!({ "repo_id": "owner/repo", "number": number })
}

fn set(github: &GitHub, name: &str, content: impl ToString) {
    write(github.remote.path(&format!("app.git/{name}")), content.to_string());
}

fn log_of_a_failed_job() -> String {
    let lines = (0..50_000).map(|number| format!("noise {number}"));
    let end = ["AssertionError: 2 != 3", "##[error]Process completed with exit code 1."].map(String::from);
    let clean_up = (0..500).map(|number| format!("Cleaning up {number}"));
    lines.chain(end).chain(clean_up).map(|line| format!("2026-01-01T00:00:00.0000000Z {line}\r\n")).collect()
}

#[test]
fn one_is_opened_updated_and_commented_on_only_for_a_writable_branch() {
    let github = start("");
    let server = &github.server;
    // As a model that fills in every field sends it.
    let update = json!({ "repo_id": "owner/repo", "number": 0, "branch": "agent/x", "title": "", "body": "Better", "comment": "Ready", "merge": false });
    assert_eq!(server.facts(WRITE, update)["note"], "Updated it. Commented.");
    let read = server.facts(READ, by_number(1));
    assert_eq!(
        json!([read["title"], read["body"], read["head"], read["checks_state"], read["comments"]]),
        json!(["Fix", "Better", github.git("rev-parse agent/x"), "none", [{ "author": "agent", "body": "Ready" }]])
    );

    let pull = |number, branch, repository| json!({ "number": number, "state": "open", "branch": branch, "repository": repository });
    set(
        &github,
        "world.json",
        json!({ "pulls": [pull(8, "main", "owner/repo"), pull(9, "agent/x", "stranger/repo")] }),
    );
    assert_eq!(server.facts(READ, by_number(8))["branch"], "main");
    let requests = || read_changes(&github);
    let before = requests();
    for (arguments, kind, reason) in [
        (with(by_number(8), "comment", "/deploy"), Kind::Invalid, "agent/*"),
        (with(by_number(9), "title", "Mine"), Kind::Invalid, "fork"),
        (with(by_number(1), "merge", read["head"].clone()), Kind::Invalid, "allow_merge"),
        (with(by_number(1), "branch", "agent/y"), Kind::Invalid, "agent/x"),
        (with(by_branch(), "branch", "agent/y"), Kind::NotFound, "agent/y"),
        (by_number(7), Kind::NotFound, "owner/repo"),
        (json!({ "repo_id": "owner/repo" }), Kind::Invalid, "number or branch"),
    ] {
        server.refuses(WRITE, arguments, kind, reason);
    }
    assert_eq!(requests(), before);
    server.refuses(
        WRITE,
        with(with(by_branch(), "branch", "agent/y"), "title", "T"),
        Kind::NotFound,
        "Push the branch first",
    );
    server.refuses(READ, with(by_branch(), "branch", "agent/y"), Kind::NotFound, "agent/y");
}

fn read_changes(github: &GitHub) -> usize {
    read(github.remote.path("app.git/requests")).lines().filter(|line| !line.starts_with("GET")).count()
}

#[test]
fn only_the_head_that_was_read_is_merged() {
    let github = start("allow_merge = true");
    let server = &github.server;
    let main = github.git("rev-parse main");
    let not_read = "head commit of #1";
    server.refuses(WRITE, with(by_number(1), "merge", true), Kind::Invalid, not_read);
    let old = server.facts(READ, by_branch())["head"].clone();
    server.facts("commit_and_push_to_github", commit("agent/x", "b", "unseen"));
    for merge in [old, true.into()] {
        server.refuses(WRITE, with(by_number(1), "merge", merge), Kind::Invalid, not_read);
    }
    let head = server.facts(READ, by_branch())["head"].clone();
    set(&github, "fault", "move");
    server.refuses(WRITE, with(by_number(1), "merge", true), Kind::Invalid, "Head branch was modified");
    assert_eq!(github.git("rev-parse main"), main);

    set(&github, "fault", "");
    let merged = server.facts(WRITE, with(by_number(1), "merge", head.clone()));
    assert_eq!((merged["state"].str(), merged["commit"].str()), ("merged", github.git("rev-parse main").as_str()));
    assert_eq!(server.facts(READ, by_branch())["state"], "merged");
    server.refuses(WRITE, with(by_number(1), "merge", head), Kind::Invalid, "merged");
}

#[test]
fn checks_logs_reviews_and_comments_are_read_from_every_page() {
    let github = start("");
    let run = |id: u64, conclusion: &str, app: &str| {
        let output = json!({ "title": "2 problems", "summary": "In app.py" });
        json!({ "id": id, "name": format!("check {id}"), "status": "completed", "conclusion": conclusion, "app": { "slug": app }, "output": output })
    };
    let mut check_runs: Vec<Value> = (1..=120).map(|id| run(id, "success", "github-actions")).collect();
    check_runs.extend([run(121, "failure", "github-actions"), run(122, "timed_out", "linter")]);
    let comment = |number| json!({ "user": { "login": "owner" }, "created_at": format!("2026-01-01T00:00:00.{number:03}Z"), "body": format!("{number} {}", "x".repeat(200)) });
    let review = |state, body| json!({ "user": { "login": "owner" }, "state": state, "body": body, "submitted_at": "2025-01-01T00:00:00Z" });
    let on_a_line = json!({ "path": "app.py", "line": 3, "body": "Off by one", "created_at": "2026-02-01T00:00:00Z", "user": { "login": "owner" } });
    let world = json!({
        "check_runs": check_runs,
        "statuses": [{ "context": "deploy", "state": "pending" }],
        "reviews": [review("CHANGES_REQUESTED", "Not yet"), review("COMMENTED", "")],
        "review_comments": [on_a_line],
        "comments": (1..=230).map(comment).collect::<Vec<_>>(),
    });
    set(&github, "world.json", world);
    set(&github, "log-121", log_of_a_failed_job());

    let read = github.server.facts(READ, by_branch());
    let checks = read["checks"].as_array().unwrap();
    let comments = read["comments"].as_array().unwrap();
    assert_eq!((checks.len(), &read["checks_state"], &checks[2]["state"]), (123, &json!("failure"), &json!("pending")));
    let end = "noise 49999\nAssertionError: 2 != 3\n##[error]Process completed with exit code 1.\n";
    assert!(checks[0]["log"].str().ends_with(end), "{}", checks[0]);
    assert_eq!(checks[1]["log"], "2 problems\nIn app.py");
    assert_eq!(read["reviews"], json!([{ "author": "owner", "state": "changes_requested", "body": "Not yet" }]));
    assert_eq!(
        comments.last().unwrap(),
        &json!({ "author": "owner", "path": "app.py", "line": 3, "body": "Off by one" })
    );
    assert!(comments[comments.len() - 2]["body"].str().starts_with("230 "));
    has(read["note"].str(), &format!("{} older reviews and comments are not shown.", 231 - comments.len()));

    let mut page = read.clone();
    let mut bodies = std::collections::BTreeSet::new();
    loop {
        bodies.extend(page["comments"].as_array().unwrap().iter().map(|comment| comment["body"].str().to_owned()));
        let Some(cursor) = page["cursor"].as_str() else { break };
        has(page["note"].str(), &format!("cursor={cursor}"));
        page = github.server.facts(READ, with(by_branch(), "cursor", cursor));
    }
    assert_eq!(bodies.len(), 231);
}

#[test]
fn a_fine_grained_token_reads_the_checks_of_actions_and_what_it_cannot_read_is_said() {
    let github = start("");
    let run = |id, status| json!({ "id": id, "workflow_id": id, "name": format!("run {id}"), "status": status });
    let job = json!({ "id": 5, "run_id": 1, "name": "test", "status": "completed", "conclusion": "failure" });
    set(&github, "world.json", json!({ "workflow_runs": [run(1, "in_progress"), run(2, "queued")], "jobs": [job] }));
    set(&github, "log-5", log_of_a_failed_job());
    set(&github, "fault", "fine-grained");
    let read = github.server.facts(READ, by_number(1));
    has(read["checks"][0]["log"].str(), "AssertionError");
    assert_eq!(read["checks"][1], json!({ "name": "run 2", "state": "queued" }));

    set(&github, "fault", "fine-grained, bare");
    let read = github.server.facts(READ, by_number(1));
    assert_eq!(read["checks_state"], "unknown");
    has(read["note"].str(), "read access to Actions");
    has(read["note"].str(), "read access to Commit statuses");
}

#[test]
fn githubs_failures_are_named_and_no_request_is_made_while_a_rate_limit_lasts() {
    let mut github = start("");
    for (fault, reason) in [("expired", "it has expired or was revoked"), ("echo", "Broken by [redacted]")] {
        set(&github, "fault", fault);
        github.server.refuses(READ, by_number(1), Kind::Unavailable, reason);
    }
    let arguments = with(commit("agent/x", "b", "x"), "create_pr", true);
    let partly = github.server.refuses(
        "commit_and_push_to_github",
        arguments,
        Kind::Unavailable,
        "The pull request was NOT opened",
    );
    assert_eq!(partly["commit"], github.git("rev-parse agent/x"));
    let doctor = github.server.setup.cli(&["doctor"]);
    assert!(!(json!(github.server.trail(&[])).to_string() + &github.server.log() + &doctor.stdout).contains(TOKEN));
    doctor.fails("FAIL  github owner/repo");

    for (fault, wait) in [("primary", 990..=1000), ("untimed", 59..=60), ("secondary", 2..=3)] {
        github.server.restart();
        set(&github, "fault", fault);
        let refusal = github.server.call(READ, by_number(1))["content"][0]["text"].take();
        let seconds = refusal.str().strip_prefix("GitHub's rate limit is reached. Try again in ").unwrap();
        assert!(wait.contains(&seconds.trim_end_matches(" s.").parse::<u64>().unwrap()), "{refusal}");
        set(&github, "fault", "");
        if fault != "secondary" {
            github.server.refuses(READ, by_number(1), Kind::Limit, "rate limit");
        }
    }
    eventually("the limit passes", || {
        sleep(0.2);
        github.server.call(READ, by_number(1))["isError"] == false
    });
}

#[test]
fn a_merge_uses_another_method_only_if_the_first_is_not_allowed_and_names_it() {
    for (fault, method) in [("base moves", "merge"), ("", "squash")] {
        let github = start("allow_merge = true");
        let head = github.server.facts(READ, by_branch())["head"].clone();
        set(&github, "fault", fault);
        let merged = github.server.facts(WRITE, with(by_number(1), "merge", head));
        assert_eq!(read(github.remote.path("app.git/merges")), method);
        has(merged["note"].str(), &format!("by the method `{method}`"));
    }
}

#[test]
fn only_the_newest_run_of_each_workflow_and_event_counts_and_its_log_has_no_colours() {
    let github = start("");
    // The first is repeated by the second. The third has another event.
    let runs = [(1, "push", "failure"), (2, "push", "success"), (3, "pull_request", "failure")];
    let world = |runs: &[(u64, &str, &str)]| {
        let each = |more: &dyn Fn(u64, &str) -> Value| -> Vec<Value> {
            let item = |&(id, event, conclusion): &(u64, &str, &str)| {
                let named = with(with(more(id, event), "id", id), "name", format!("test {id}"));
                with(with(named, "status", "completed"), "conclusion", conclusion)
            };
            runs.iter().map(item).collect()
        };
        json!({
            "workflow_runs": each(&|id, event| json!({ "workflow_id": 7, "event": event, "check_suite_id": id })),
            "check_runs": each(&|id, _| json!({ "check_suite": { "id": id }, "app": { "slug": "github-actions" } })),
            "jobs": each(&|id, _| json!({ "run_id": id })),
        })
    };
    set(&github, "log-1", "stale\n");
    set(&github, "log-3", "2026-01-01T00:00:00.0000000Z \x1b[31;1mFAILED\x1b[0m test_sum\n");
    for fault in ["", "fine-grained"] {
        set(&github, "fault", fault);
        set(&github, "world.json", world(&runs[..2]));
        let read = github.server.facts(READ, by_number(1));
        assert_eq!(read["checks"], json!([{ "name": "test 2", "state": "success" }]));
        assert_ne!(read["checks_state"], "failure");
        set(&github, "world.json", world(&runs));
        let read = github.server.facts(READ, by_number(1));
        assert_eq!([read["checks_state"].str(), read["checks"][0]["log"].str().trim()], ["failure", "FAILED test_sum"]);
    }
}
