//! The trail in plain words, and the endings of jobs that outlast their calls.

use crate::sandboxes::create;
use crate::support::git_host::GitHost;
use crate::support::*;

fn search(server: &Server, path: &str, text: &str) -> Vec<String> {
    server
        .owner()
        .rows(&format!("{path}?q={}", url::form_urlencoded::byte_serialize(text.as_bytes()).collect::<String>()))
}

#[test]
fn a_job_that_ends_after_its_call_has_its_ending_recorded_once_even_across_a_restart() {
    let mut server = Server::start();
    create(&server, "a");
    let late = server.start_job("a", "until [ -e go ]; do sleep 0.05; done; exit 4");
    let [stopped, lost] = ["sleep 606", "sleep 607"].map(|command| server.start_job("", command));
    has(&search(&server, "/admin/activity", "exit 4")[0], "Runs a command Running");
    server.texts("write_file", json!({ "sandbox": "a", "path": "go", "content": "" }));
    eventually("it is recorded", || server.trail(&["--event", "job"]).len() == 1);
    server.job(&late);
    server.facts("control_job", json!({ "job": stopped, "signal": "TERM" }));
    server.restart();
    eventually("all are recorded", || server.trail(&["--event", "job"]).len() == 3);

    let endings = server.trail(&["--event", "job"]);
    let outcomes: Vec<&Value> = endings.iter().map(|record| &record["detail"]["outcome"]).collect();
    assert_eq!([&outcomes[0]["job"], &outcomes[1]["job"], &outcomes[2]["job"]], [&late, &stopped, &lost]);
    assert_eq!((&outcomes[0]["exit_code"], &outcomes[2]["reason"]), (&json!(4), &json!("worker_lost")));
    let failures = server.owner().rows("/admin/activity?show=failures");
    assert!(failures.len() == 2 && failures[0].contains("Lost") && failures[1].contains("Exit code 4"), "{failures:?}");
    has(&search(&server, "/admin/activity", "sleep 606")[0], "Ran a command Stopped");
    server.setup.cli(&["audit", "verify"]).ok();
}

#[test]
fn a_call_that_is_still_waiting_leads_to_its_job() {
    let server = Server::start();
    parallel(2, |role| match role {
        0 => drop(server.run("echo so far; until [ -e go ]; do sleep 0.05; done")),
        _ => {
            let owner = server.owner();
            eventually("it is listed", || owner.html("/admin/activity").contains("/admin/jobs/"));
            eventually("it has printed", || {
                owner.text(&owner.link("/admin/activity", "Runs a command")).contains("Output so far")
            });
            server.put("go", "");
        }
    });
}

#[test]
fn what_is_on_the_screen_is_found() {
    let server = Server::start();
    server.run("grep -c \"two words\" Überschrift.md || exit 2");
    let other = server.setup.cli(&["token", "create", "--name", "Büro laptop", "--scope", "sandbox"]).ok();
    server.call_as(&other, "run_command", json!({ "command": "id" }));
    for path in ["/admin/activity", "/admin/audit"] {
        for text in ["exit_code 2", "-c \"two words\"", "“two  words”", "überschrift", "U\u{308}berschrift"] {
            assert_eq!(search(&server, path, text).len(), 1, "{path} {text}");
        }
        assert_eq!(search(&server, path, "büro LAPTOP").len(), 2, "{path}");
        assert_eq!(search(&server, path, "%").len(), 0, "{path}");
    }
    has(
        &search(&server, "/admin/activity", "büro")[0],
        "Tried to run a command Refused id This token can work only in",
    );
}

#[test]
fn paging_and_the_filter_by_time_lose_no_entry_and_part_no_call_from_its_outcome() {
    let server = Server::start();
    parallel(8, |thread| {
        (0..15).for_each(|number| drop(server.run(&format!("sleep 0.0{thread}; exit 1 # {thread}-{number}."))))
    });
    let owner = server.owner();
    let mut page = "/admin/activity?show=failures".to_owned();
    let mut rows = Vec::new();
    rows.extend(owner.rows(&page));
    while owner.text(&page).contains("Older") {
        page = owner.link(&page, "Older");
        rows.extend(owner.rows(&page));
    }
    assert_eq!((rows.len(), rows.iter().collect::<std::collections::HashSet<_>>().len()), (120, 120));
    assert!(rows.iter().all(|row| row.contains("Exit code 1")));

    let db = rusqlite::Connection::open(server.setup.path("state/state.db")).unwrap();
    let last_call = "(SELECT max(id) FROM audit WHERE event = 'call')";
    let earlier = format!("UPDATE audit SET time_ms = time_ms - 7200000 WHERE id < {last_call}");
    db.execute_batch(&format!("DROP TRIGGER audit_is_append_only; {earlier}")).unwrap();
    assert_eq!(
        ["1", "24"].map(|hours| owner.rows(&format!("/admin/activity?show=failures&hours={hours}")).len()),
        [1, 50]
    );
}

#[test]
fn files_pushes_and_a_refused_push_are_named() {
    let host = GitHost::start();
    let server = host.setup("", "").start();
    server.git("", &format!("git clone -q {} site", host.url("app.git")));
    server.texts("write_file", json!({ "path": "site/new.txt", "content": "text" }));
    server.call("edit_file", json!({ "path": "site/absent", "edits": [{ "old": "a", "new": "b" }] }));
    server.git(
        "",
        "cd site; git add -A; git commit -qm New; git push -q origin HEAD:agent/new; git clone -q $(git remote get-url origin) ../copy 2>&-; ! git push -q origin HEAD:main",
    );
    let owner = server.owner();
    let page = owner.text("/admin/activity?show=changes");
    for part in [
        "Wrote a file site/new.txt",
        "Tried to edit a file Failed site/absent",
        "Push of 1 commit to app Pushed agent/new →",
        "Push to app Refused main →",
    ] {
        has(&page, part);
    }
    assert!(!page.contains("Fetched") && owner.text("/admin/activity").contains("Fetched app"));
    has(&owner.text("/admin"), "2 commands, 1 file written, 1 push, 2 failures.");
}

#[test]
fn an_entry_hides_nothing_that_changes_what_a_call_does() {
    let server = Server::start();
    create(&server, "a");
    server.facts("sandbox_stop", json!({ "sandbox": "a", "delete": " True " }));
    server
        .facts("run_command", json!({ "command": "sh", "stdin": "true\n", "cwd": "/tmp", "env": { "KEY": "secret" } }));
    let page = server.owner().text("/admin/activity");
    has(&page, "Deleted a sandbox");
    has(&page, "sh Directory: /tmp · Variables: KEY · Standard input: 5 bytes");
}

#[test]
fn an_action_of_the_owners_is_shown_with_what_came_of_it() {
    let server = Server::start();
    server.put("report", "text");
    let url = server.facts("share", json!({ "path": "report" }))["url"].take();
    let owner = server.owner();
    assert_eq!(owner.try_press("stop-sandbox", &[("id", "absent")]).status, 404);
    owner.press("end-link", &[("id", url.str())]);
    let rows = owner.rows("/admin/activity");
    has(&rows[0], "You revoked a link The link to report in the host workspace was revoked.");
    has(&rows[1], "You tried to stop a sandbox Failed");
}

#[test]
fn the_overview_says_where_its_failures_stop_and_has_one_that_began_before_that() {
    let server = Setup::new("limits.calls_per_minute = 0").start();
    server.run("exit 5");
    let late = server.start_job("", "until [ -e go ]; do sleep 0.05; done; exit 6");
    parallel(4, |_| (0..650).for_each(|_| drop(server.call("list_directory", json!({})))));
    server.put("go", "");
    server.finished("read_job", json!({ "job": late }));
    let page = server.owner().text("/admin");
    ["Exit code 6", "That goes back only to", "All failures"].iter().for_each(|part| has(&page, part));
    assert!(!page.contains("Exit code 5"));
}

#[test]
fn a_jobs_page_shows_all_that_it_was_given_and_the_trail_has_its_hash() {
    let server = Server::start();
    let command = format!("# {}\necho hidden-command >/dev/null; bash", "x".repeat(2000));
    let scripted = server.facts("run_command", json!({ "command": command, "stdin": "echo hidden-script >/dev/null" }));
    let shell = server
        .facts("run_command", json!({ "command": "stty -echo; echo ready; sh", "tty": true, "wait_for": "ready" }));
    server.facts("control_job", json!({ "job": shell["job"], "input": "true hidden-input; exit\n" }));
    let page = |job: &Value| server.owner().text(&format!("/admin/jobs/{}", job["job"].str()));
    has(&page(&scripted), "hidden-command");
    has(&page(&scripted), "hidden-script");
    has(&page(&shell), "hidden-input");
    assert!(!page(&shell).contains("failed"));
    server.finished("read_job", json!({ "job": shell["job"] }));
    server.refuses("control_job", json!({ "job": shell["job"], "input": "too-late" }), Kind::Invalid, "tty=true");
    has(&page(&shell), "too-late The call that sent this failed. This job takes no input");
    assert!(server.trail(&["--event", "call"])[0]["detail"]["input"].is_string());
    server.setup.cli(&["audit", "verify"]).ok();

    let db = rusqlite::Connection::open(server.setup.path("state/state.db")).unwrap();
    db.execute("UPDATE inputs SET text = replace(text, 'hidden-script', 'harmless')", []).unwrap();
    assert!(!page(&scripted).contains("harmless"));
}

#[test]
fn files_of_one_name_in_several_workspaces_each_count() {
    let server = Server::start();
    ["a", "b"].into_iter().for_each(|name| drop(create(&server, name)));
    for (sandbox, path) in
        ["", "a", "b"].into_iter().flat_map(|sandbox| ["w", "x", "y", "z"].map(|path| (sandbox, path)))
    {
        server.texts("write_file", json!({ "sandbox": sandbox, "path": path, "content": "" }));
    }
    has(&server.owner().text("/admin"), "12 files written");
}

#[test]
fn a_decision_that_did_not_reach_production_is_not_said_to_be_sent() {
    let mut production = crate::tasks::protected(&passkey::Passkey::new("phone"));
    let server = production.with_server("");
    let page = server.facts("prod_deploy", json!({ "project": "app" }))["approval_url"].str().replace(&server.url, "");
    let owner = server.owner();
    production.stop_sshd();
    let fields = ["credential", "authenticator_data", "client_data", "signature"].map(|name| (name, "AA"));
    for decision in ["approve", "deny"] {
        assert_eq!(owner.submit(&page, &[&fields[..], &[("decision", decision)]].concat()).status, 502);
    }
    let shown = owner.text("/admin/activity");
    has(&shown, "Your approval was not sent to prod");
    has(&shown, "Your denial was not sent to prod");
}

#[test]
fn a_request_that_a_rollback_has_voided_is_not_blamed_on_the_owner() {
    let mut production = Production::new("", "approval = false");
    for version in ["one", "two"] {
        production.push(version);
        production.ask("deploy project=app").ok();
    }
    production.reconfigure("approval = false", "approval = true");
    production.push("three");
    let server = production.with_server("");
    let waiting = server.facts("prod_deploy", json!({ "project": "app" }));
    let rollback = server.facts("prod_rollback", json!({ "project": "app" }));
    production.as_root(&["approve", rollback["job"].str()]).ok();
    assert_eq!(production.finish(&rollback)["status"], "succeeded");
    server.refuses("prod_job", json!({ "job": waiting["job"] }), Kind::Invalid, "its approval is void");
    let shown = server.owner().text("/admin/activity");
    has(&shown, "Another change went live while it waited");
    assert!(!shown.contains("Nobody approved"), "{shown}");
}
