//! Nothing takes a user's files or a job's result but a call that names them.

use std::path::PathBuf;
use std::process::Command;

use crate::sandboxes::{create, inside, listed, sh};
use crate::snapshots::{delete, save};
use crate::support::images::stored_layers;
use crate::support::server::send;
use crate::support::*;

/// A stopped server whose sandbox `app` has a file in a snapshot, and another that is newer.
fn stopped_with_a_snapshot() -> (Server, PathBuf) {
    let mut server = Server::start();
    create(&server, "app");
    sh(&server, "app", "echo saved >old");
    save(&server, "app", "one");
    sh(&server, "app", "echo unsaved >new");
    server.stop("TERM");
    let sandboxes = server.setup.path("state/runner/sandboxes");
    (server, sandboxes)
}

/// Each deletion of a sandbox with layers ends with a look for layers to remove.
fn collect_layers(server: &Server) {
    create(server, "other");
    save(server, "other", "one");
    server.call("sandbox_stop", json!({ "sandbox": "other", "delete": true }));
    sleep(1.0);
}

#[test]
fn the_layers_of_a_sandbox_that_was_moved_aside_or_has_lost_its_record_are_kept_and_named() {
    for (from, to) in [("app", "app.bak"), ("app/layers.json", "../layers.json"), ("app", "../app")] {
        let (mut server, sandboxes) = stopped_with_a_snapshot();
        let layers = stored_layers(&server);
        std::fs::rename(sandboxes.join(from), sandboxes.join(to)).unwrap();
        server.launch();
        collect_layers(&server);
        assert!(layers.iter().all(|layer| stored_layers(&server).contains(layer)), "{from} as {to}");
        let named = if to == "app.bak" { to.into() } else { format!(".layers/{}", layers[0]) };
        has(&server.setup.cli(&["doctor"]).stdout, &format!("orphan: sandboxes/{named}, in the runner's directory"));

        server.stop("TERM");
        std::fs::rename(sandboxes.join(to), sandboxes.join(from)).unwrap();
        server.launch();
        assert_eq!(sh(&server, "app", "cat old new"), "saved\nunsaved\n");
    }
}

#[test]
fn a_fork_that_was_moved_away_outlives_its_source() {
    let (mut server, sandboxes) = stopped_with_a_snapshot();
    server.launch();
    crate::snapshots::fork(&server, "fork", "app@one");
    server.stop("TERM");
    let place = sandboxes.join("fork");
    let aside = server.setup.path("aside");
    std::fs::rename(&place, &aside).unwrap();
    server.launch();
    delete(&server, "app");
    server.stop("TERM");
    std::fs::rename(aside, place).unwrap();
    server.launch();
    assert_eq!(sh(&server, "fork", "cat old"), "saved\n");
    delete(&server, "fork");
    eventually("no layer is left", || stored_layers(&server).is_empty());
}

#[test]
fn a_sandbox_that_root_has_copied_without_its_owner_is_shown_as_broken() {
    if !is_root() {
        return skipped("a copy that belongs to another user: only root can make it");
    }
    let (mut server, sandboxes) = stopped_with_a_snapshot();
    run(Command::new("cp").args(["-r", "app", "copy"]).current_dir(sandboxes)).ok();
    server.launch();
    assert_eq!([&listed(&server)[0]["state"], &listed(&server)[1]["state"]], ["stopped", "broken"]);
    server.refuses("run_command", json!({ "sandbox": "copy", "command": "true" }), Kind::Unavailable, "chown");
}

#[test]
fn a_sandbox_that_has_lost_a_layer_or_its_stack_is_shown_as_broken() {
    for lost in [".layers", "app/layers.json"] {
        let (mut server, sandboxes) = stopped_with_a_snapshot();
        std::fs::rename(sandboxes.join(lost), server.setup.path("aside")).unwrap();
        server.launch();
        assert_eq!(listed(&server)[0]["state"], "broken");
        has(listed(&server)[0]["problem"].str(), "is missing");
        has(&server.setup.cli(&["doctor"]).stdout, "sandbox app: it is broken");
        if lost != ".layers" {
            // It might have had any layer, so none is removed. The reply must not claim that the space is free.
            create(&server, "other");
            save(&server, "other", "one");
            server.refuses(
                "sandbox_stop",
                json!({ "sandbox": "other", "delete": true }),
                Kind::Internal,
                "app/layers.json is missing",
            );
        }
        delete(&server, "app");
    }
}

#[test]
fn a_copy_of_a_sandboxs_directory_is_a_sandbox_of_its_own() {
    let (mut server, sandboxes) = stopped_with_a_snapshot();
    run(Command::new("cp").args(["-a", "app", "copy"]).current_dir(sandboxes)).ok();
    server.launch();
    sh(&server, "copy", "echo copy >>new");
    sh(&server, "app", "echo app >>new");
    assert_eq!(sh(&server, "app", "cat new"), "unsaved\napp\n");
    delete(&server, "app");
    server.restart();
    assert_eq!(sh(&server, "copy", "cat old new"), "saved\nunsaved\ncopy\n");
}

#[test]
fn a_clients_throwaway_sandboxes_displace_neither_another_clients_nor_a_running_job() {
    let limits = "[limits]\ncalls_per_minute = 0\nsandboxes_per_hour = 1000\nmax_wait_seconds = 10";
    let server = Setup::new(limits).start();
    let run_code = |token: &str, code: &str| {
        let mut result = server.call_as(token, "run_code", json!({ "language": "python", "code": code })).json;
        assert_eq!(result["result"]["isError"], false, "{result}");
        result["result"]["structuredContent"].take()
    };
    let write = |token: &str| run_code(token, "open('result.csv', 'w').write('kept')")["files"][0]["url"].take();
    let link = write(&server.token);
    let other = server.new_token(&["--scope", "sandbox"]);
    let long = run_code(&other, "import time; time.sleep(600)")["job"].clone();
    let first = write(&other);
    parallel(2, |_| (0..101).for_each(|_| drop(write(&other))));

    assert_eq!(server.job(&long)["status"], "running");
    assert_eq!(send(server.http.get(link.str())).text, "kept");
    eventually("its own oldest has gone", || send(server.http.get(first.str())).status == 404);
}

#[test]
fn an_edit_of_a_large_file_in_a_small_sandbox_spares_its_jobs() {
    let server = Server::start();
    server.facts("sandbox_create", json!({ "name": "a", "size": "small" }));
    sh(&server, "a", "{ echo id,name; yes 1,a | head -c 50000000; } >data.csv");
    let bystander = server.start_job("a", "sleep 660");
    let edit = json!({ "sandbox": "a", "path": "data.csv", "edits": [{ "old": "id,name", "new": "key,name" }] });
    has(&server.texts("edit_file", edit).concat(), "+key,name");
    assert_eq!(sh(&server, "a", "head -n 2 data.csv; wc -c <data.csv"), "key,name\n1,a\n50000009\n");
    assert_eq!(server.job(&bystander)["status"], "running");
}

#[test]
fn an_upload_asks_about_a_file_that_was_made_or_changed_after_its_link() {
    let server = Server::start();
    for before in ["rm -f file", "echo first >file"] {
        server.sh(before);
        let url = server.facts("share", json!({ "path": "file", "upload": true }))["url"].str().to_owned();
        server.sh("echo precious >file");
        let asked = send(server.http.put(&url).body("uploaded"));
        assert_eq!((asked.status, read(server.file("file")).as_str()), (409, "precious\n"));
        let answer = asked.text.split(' ').find(|word| word.starts_with("?replace=")).unwrap();
        assert_eq!(send(server.http.put(format!("{url}{answer}")).body("uploaded")).status, 200);
        assert_eq!(read(server.file("file")), "uploaded");
    }
}

#[test]
fn the_console_keeps_the_last_output_and_the_exit_code_of_a_deleted_sandboxs_jobs() {
    let server = Server::start();
    create(&server, "a");
    let prints = server.start_job("a", "until [ -e go ]; do sleep 0.01; done; echo $((6 * 7))nd line; sleep 661");
    let fails = server.start_job("a", "until [ -e go ]; do sleep 0.01; done; echo $((5 * 7))th line; exit 4");
    inside(&server, "a", "touch go; sleep 0.2");
    delete(&server, "a");
    assert!(listed(&server).is_empty());
    let page = |job: &Value| server.owner().text(&format!("/admin/jobs/{}", job.str()));
    has(&page(&prints), "42nd line");
    has(&page(&fails), "35th line");
    has(&page(&fails), "Exit code 4");
}
