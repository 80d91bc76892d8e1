//! The owner's pages, but for the activity: in Chromium, and as plain requests.

use crate::official_clients::client;
use crate::sandboxes::{create, inside, listed};
use crate::support::flow::{Flow, try_access};
use crate::support::owner::text_of;
use crate::support::server::send;
use crate::support::*;

fn in_chromium(server: &Server, story: &str) -> std::process::Command {
    client("node", server, &["console.mjs", story])
}

fn actions(server: &Server) -> Vec<Value> {
    let mut actions: Vec<Value> =
        server.trail(&["--event", "console"]).iter().map(|record| record["detail"]["action"].clone()).collect();
    actions.dedup();
    actions
}

#[test]
fn chromium_shows_a_failed_build_follows_a_job_and_filters_the_activity() {
    run(&mut in_chromium(&Server::start(), "work")).ok();
}

#[test]
fn chromium_presses_each_switch_with_double_taps_reloads_and_an_ended_sign_in() {
    let server = Server::start();
    run(&mut in_chromium(&server, "switches")).ok();
    assert_eq!(actions(&server), ["stop-job", "stop-sandbox", "pause", "resume", "end-link", "delete-sandbox"]);
    assert_eq!(send(server.post("/admin/do/pause")).status, 401);
}

#[test]
fn chromium_narrows_revokes_and_removes_a_client() {
    let mut production = Production::new("", "approval = true");
    production.push("one");
    let server = production.with_server("");
    run(&mut in_chromium(&server, "clients")).ok();
    assert_eq!(actions(&server), ["narrow", "revoke", "remove-client"]);
    assert_eq!(server.pids("sleep 60"), [0; 0]);
    assert_eq!(production.ask("status project=app").ok()["recent"][0]["status"], "denied");
}

#[test]
fn chromium_follows_a_deploy_and_shows_production_ill_and_down() {
    let mut production = Production::new("", "");
    production.push("slow");
    let server = production.with_server("");
    let mut browser = in_chromium(&server, "production");
    browser.env("ROOT", production.dir.path());
    std::thread::scope(|threads| {
        let story = threads.spawn(move || run_for(200, &mut browser, b""));
        let wait_for = |file: std::path::PathBuf| {
            while !file.exists() && !story.is_finished() {
                sleep(0.05);
            }
        };
        wait_for(production.path("stop-sshd"));
        production.stop_sshd();
        write(production.path("stopped"), "");
        wait_for(production.path("start-sshd"));
        production.start_sshd("");
        story.join().unwrap().ok();
    });
}

#[test]
fn chromium_uploads_once_with_progress_and_a_warning() {
    let server = Server::start();
    run(&mut in_chromium(&server, "upload")).ok();
    assert_eq!(server.sh("wc -c <data.csv"), "3000000\n");
}

#[test]
fn a_deploy_that_waits_is_listed_however_slow_production_is_and_one_slow_project_hides_no_other() {
    let slow = "approval = true\n[projects.slow]\nstatus = [\"sleep\", \"9\"]";
    let mut production = Production::new("", slow);
    production.push("one");
    let server = production.with_server("");
    let deploy = server.facts("prod_deploy", json!({ "project": "app" }));
    let owner = server.owner();
    eventually("the quick project is shown", || owner.text("/admin").contains("app on prod Healthy"));
    let page = owner.text("/admin");
    for part in ["Deploy of app on prod Needs approval", "prod has not answered in full", "is not known yet"] {
        has(&page, part);
    }
    production.signal_connections("STOP");
    has(&owner.html("/admin"), deploy["job"].str());
    production.signal_connections("CONT");

    let client = server.trail(&["--event", "call"])[0]["client"].clone();
    has(&owner.text(&owner.press("revoke", &[("id", client.str())])), "Still waiting for approval: 1 request.");
    has(&owner.text(&owner.link("/admin", "Review")), "has since lost its access");
}

#[test]
fn an_old_deploys_page_is_in_the_past_tense() {
    let mut production = Production::new("", "");
    let server = production.with_server("");
    let pages = ["one", "broken", "two"].map(|version| {
        production.push(version);
        let job = server.call("prod_deploy", json!({ "project": "app" }))["structuredContent"]["job"].take();
        format!("/admin/approve/prod/{}", job.str())
    });
    let [first, broken, last] = pages.map(|page| server.owner().text(&page));
    has(&first, "It went live. It has since been replaced.");
    has(&broken, "At the time, production said:");
    assert!(!first.contains("is live") && !last.contains("replaced"), "{first}\n{last}");
}

#[test]
fn a_failed_rollback_needs_the_owner_until_a_deploy_succeeds_and_no_failed_command_hides_it() {
    let mut production = Production::new("", "[actions.purge]\ndescription = \"\"\nargv = [\"true\"]");
    let server = production.with_server("");
    let deploy = |version| {
        production.push(version);
        server.call("prod_deploy", json!({ "project": "app" }))
    };
    deploy("good");
    write(production.path("jammed"), "");
    deploy("next");
    (0..5).for_each(|_| drop(server.run("false")));
    let owner = server.owner();
    let alarm = "app on prod needs a deploy or a rollback";
    eventually("it is shown", || owner.text("/admin").contains(alarm));
    has(&owner.text("/admin"), "Recent failures Deploy of app on prod Rollback failed");

    std::fs::remove_file(production.path("jammed")).unwrap();
    deploy("mended");
    server.facts("prod_deploy", json!({ "project": "app" }));
    server.facts("prod_action_purge", json!({}));
    eventually("it has gone", || owner.text("/admin").contains("Needs you Nothing."));
    has(&owner.text("/admin"), "2 changes to production");
    has(&owner.text("/admin/activity"), "Deploy of app on prod Repeated");
    has(&owner.text("/admin/production"), "Actions on prod The action purge on prod Succeeded");
}

#[test]
fn a_deploy_is_followed_even_if_the_server_dies_in_its_call() {
    let mut production = Production::new("", "");
    production.push("slow");
    let mut server = production.with_server("");
    let call = server.request("tools/call", json!({ "name": "prod_deploy", "arguments": { "project": "app" } }));
    let call = call.bearer_auth(&server.token);
    let call = std::thread::spawn(|| call.send().and_then(|answer| answer.text()).unwrap_or_default());
    let owner = server.owner();
    eventually("it is listed", || owner.html("/admin/activity").contains("/admin/approve/prod/"));
    server.stop("KILL");
    assert!(!call.join().unwrap().contains("succeeded"));
    server.launch();
    write(production.path("go"), "");
    let owner = server.owner();
    eventually("its ending is known", || owner.text("/admin/activity").contains("Deploy of app on prod Succeeded"));
}

#[test]
fn looking_at_a_job_neither_wakes_its_sandbox_nor_counts_as_use() {
    let server = Server::start();
    create(&server, "a");
    let page = format!("/admin/jobs/{}", inside(&server, "a", "seq 30000; echo last line")["job"].str());
    server.facts("sandbox_stop", json!({ "sandbox": "a" }));
    let last_use =
        || server.setup.path("state/runner/sandboxes/a/sandbox.json").metadata().unwrap().modified().unwrap();
    let before = last_use();
    let owner = server.owner();
    for _ in 0..4 {
        sleep(1.0);
        has(&owner.text(&page), "30000 last line");
        assert_eq!(listed(&server)[0]["state"], "stopped");
    }
    let first = owner.link(&page, "Read all of it, page by page");
    has(&owner.text(&owner.link(&first, "Next page")), " 7000 7001 ");
    eventually("the borrowed worker has gone", || server.pids("/proc/self/fd").len() == 1);
    assert_eq!(last_use(), before);
}

#[test]
fn the_end_of_a_jobs_output_outlasts_its_sandbox() {
    let server = Server::start();
    server.facts("run_code", json!({ "language": "python", "code": "print('so far'); 1 / 0" }));
    let owner = server.owner();
    let page = owner.text(&owner.link("/admin/activity", "Ran Python"));
    for part in ["Exit code 1", "Its sandbox has been deleted", "Output so far", "ZeroDivisionError"] {
        has(&page, part);
    }

    create(&server, "a");
    let job = server.start_job("a", "sleep 0.3; echo first; seq 30000; echo last line");
    eventually("it ends", || server.facts("read_job", json!({ "job": job, "cursor": "0" }))["status"] == "exited");
    server.facts("sandbox_stop", json!({ "sandbox": "a", "delete": true }));
    has(&owner.text(&format!("/admin/jobs/{}", job.str())), "30000 last line");
    has(&owner.text("/admin/jobs/0123456789ab"), "There is no such job");
}

#[test]
fn the_consent_page_offers_what_exists_keeps_its_ticks_and_takes_earlier_rights_away() {
    let boxes = |page: &str| {
        let choice = regex::Regex::new("name=\"(?:grant|narrow)\" value=\"([^\"]*)\"( checked)?").unwrap();
        choice
            .captures_iter(page)
            .map(|found| format!("{}{}", &found[1], found.get(2).map_or("", |_| "*")))
            .collect::<Vec<_>>()
    };
    assert_eq!(boxes(&Flow::new(&Server::start()).page().text), ["host*", "sandbox*"]);

    let mut production = Production::new("", "");
    let server = production.with_server("");
    let flow = Flow::new(&server);
    let again = flow.submit("wrong", &["host", "prod:write"], "allow").text;
    assert_eq!(boxes(&again), ["host*", "sandbox", "prod:read", "prod:write*"]);

    let earlier = flow.tokens();
    let page = flow.page().text;
    assert_eq!(boxes(&page).last().unwrap(), "yes*");
    has(&text_of(&page), "it may already: Use the workspace");
    let can_deploy = |tokens: &Value| try_access(&server, tokens).text.contains("prod_deploy");
    assert_eq!(flow.submit(PASSWORD, &["host"], "allow").status, 303);
    assert!(can_deploy(&earlier), "without the tick, it keeps what it has");
    let flow = flow.with("narrow", "yes");
    assert_eq!(flow.submit(PASSWORD, &["host"], "allow").status, 303);
    let refreshed = flow.refresh(&earlier, &[("scope", "host prod:write")]).json;
    assert_eq!((refreshed["scope"].str(), can_deploy(&earlier), can_deploy(&refreshed)), ("host", false, false));
}

#[test]
fn links_are_listed_and_ended_on_the_command_line_and_go_with_their_clients_rights() {
    let server = Server::start();
    create(&server, "a");
    server.put("report", "text");
    let share = |arguments| server.facts("share", arguments)["url"].str().to_owned();
    let urls =
        [json!({ "path": "report" }), json!({ "path": "." }), json!({ "path": "in", "upload": true, "sandbox": "a" })]
            .map(share);
    let statuses = || urls.each_ref().map(|url| send(server.http.get(url)).status);
    let list = server.setup.cli(&["links", "list"]).ok();
    let lines: Vec<&str> = list.lines().collect();
    assert!(lines[1].contains(" upload ") && lines[1].ends_with("in in the sandbox a") && lines.len() == 4, "{list}");
    assert!(urls.iter().all(|url| !url.contains(&lines[3][..12])));
    server.setup.cli(&["links", "revoke", &lines[3][..12]]).ok();
    server.setup.cli(&["links", "revoke", &lines[3][..12]]).fails("there is no such link");
    assert_eq!(statuses(), [404, 200, 200]);

    let client = server.trail(&["--event", "call"])[0]["client"].clone();
    server.owner().press("narrow", &[("id", client.str()), ("grant", "sandbox")]);
    assert_eq!(statuses(), [404, 404, 200]);
}

#[test]
fn a_visitor_is_told_what_a_person_can_act_on_and_no_path_of_the_host() {
    let server = Server::start();
    server.sh("mkdir in; echo 1 >out");
    let [download, upload] =
        [json!({ "path": server.file("out") }), json!({ "path": server.file("in/file"), "upload": true })]
            .map(|arguments| server.facts("share", arguments)["url"].str().to_owned());
    server.sh("rm -r in out; touch in");
    let answers = [server.http.get(download), server.http.put(&upload).body("x")].map(|request| send(request).text);
    for answer in &answers {
        has(answer, "Ask whoever sent it for a new one.");
    }
    let all = answers.concat() + &send(server.http.get(upload)).text;
    assert!(!all.contains(server.setup.dir.path().to_str().unwrap()), "{all}");
}
