//! No reply cuts a list off without a way to the rest.

use crate::sandboxes::{create, inside, listed};
use crate::snapshots::save;
use crate::support::git_host::GitHost;
use crate::support::*;

/// One field of each item of every page.
fn all(server: &Server, tool: &str, mut arguments: Value, list: &str, field: &str) -> Vec<Value> {
    let mut found = Vec::new();
    for _ in 0..20 {
        let result = server.call(tool, arguments.clone());
        let page = &result["structuredContent"];
        let text = result["content"][0]["text"].str();
        let items: Vec<Value> = page[list].as_array().unwrap().iter().map(|item| item[field].clone()).collect();
        items.iter().for_each(|item| has(text, item.str()));
        found.extend(items);
        if page["cursor"].is_null() {
            return found;
        }
        has(text, &format!("cursor={}", page["cursor"].str()));
        arguments["cursor"] = page["cursor"].clone();
    }
    panic!("the pages do not end");
}

#[test]
fn sandboxes_with_snapshots_come_in_pages() {
    let server =
        Setup::new("limits.calls_per_minute = 10000\nlimits.sandboxes_per_hour = 200\nsandboxes.max = 100").start();
    let names: Vec<String> = (0..100).map(|number| format!("a-sandbox-with-a-long-name-{number:03}")).collect();
    parallel(4, |part| {
        for name in &names[25 * part..25 * (part + 1)] {
            create(&server, name);
            (0..4).for_each(|number| drop(save(&server, name, &format!("before-the-change-{number}"))));
            server.facts("sandbox_stop", json!({ "sandbox": name }));
        }
    });
    assert_eq!(all(&server, "sandbox_list", json!({}), "sandboxes", "name"), names);
    assert_eq!(all(&server, "sandbox_list", json!({ "sandbox": names[99] }), "sandboxes", "name"), names[99..]);
}

#[test]
fn the_jobs_of_a_stopped_sandbox_are_listed_in_pages_and_it_stays_stopped() {
    let server = Server::start();
    create(&server, "a");
    let mut jobs: Vec<Value> = (0..30).map(|_| inside(&server, "a", "true")["job"].clone()).collect();
    server.facts("sandbox_stop", json!({ "sandbox": "a" }));
    jobs.reverse();
    assert_eq!(all(&server, "read_job", json!({}), "jobs", "job"), jobs);
    assert_eq!(all(&server, "read_job", json!({ "sandbox": "a" }), "jobs", "job"), jobs);
    assert_eq!(listed(&server)[0]["state"], "stopped");
}

#[test]
fn repositories_come_in_pages() {
    let git = GitHost::start();
    let names: Vec<String> = (0..400).map(|number| format!("service-{number:03}")).collect();
    let listings: String = names.iter().map(|name| git.listing(name)).collect();
    let server = git.trusted_by(Setup::new(&listings)).start();
    assert_eq!(all(&server, "git_repositories", json!({}), "repositories", "name"), names);
    server.refuses("git_repositories", json!({ "cursor": "2" }), Kind::Invalid, "cursor");
}
