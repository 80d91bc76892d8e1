//! `run_code`, templates and `sandbox_browse`. Packages come from the registries that this host uses.

use crate::sandboxes::{create, inside, sh};
use crate::support::server::send;
use crate::support::site::{Site, response};
use crate::support::*;

#[test]
fn python_gets_its_packages_without_network_and_its_files_outlive_the_sandbox() {
    let server = Server::start();
    let arguments = json!({
        "language": "python",
        "packages": ["six==1.17.0"],
        "code": "import six\nprint(six.__file__)\nopen('out.csv', 'w').write('a,b')",
    });
    let first = server.facts("run_code", arguments.clone());
    assert_eq!(
        [&first["stdout"], &first["files"][0]["path"]],
        ["/home/agent/.packages/six.py\n", "out.csv"],
        "{first}"
    );
    has(first["install_log"].str(), "Successfully installed six-1.17.0");
    has(server.facts("run_code", arguments)["install_log"].str(), "from the cache");
    assert_eq!(server.facts("sandbox_list", json!({}))["sandboxes"], json!([]));
    assert_eq!(send(server.http.get(first["files"][0]["url"].str())).text, "a,b");
}

#[test]
fn a_throwaway_sandbox_that_made_nothing_is_gone_and_running_code_is_a_job() {
    let server = Setup::new("limits.max_wait_seconds = 3").start();
    let result = server.facts("run_code", json!({
        "code": "import os from 'node:os'; console.log(require('node:path').sep, os.EOL.length); throw new Error('boom')",
    }));
    assert_eq!((&result["stdout"], &result["exit_code"]), (&json!("/ 1\n"), &json!(1)));
    has(result["stderr"].str(), "boom");
    assert_eq!(std::fs::read_dir(server.setup.path("state/runner/sandboxes")).unwrap().count(), 0);
    let job = server.facts("run_code", json!({ "code": "setInterval(() => {}, 1000)" }));
    assert_eq!(job["status"], "running");
    assert_eq!(server.facts("control_job", json!({ "job": job["job"], "signal": "TERM" }))["status"], "killed");
}

#[test]
fn no_sandbox_can_poison_the_cache() {
    let server = Server::start();
    create(&server, "a");
    let arguments = |sandbox| {
        json!({
            "sandbox": sandbox,
            "packages": ["is-number@7"],
            "code": "console.log(require('is-number')(1))",
        })
    };
    assert_eq!(server.facts("run_code", arguments("a"))["stdout"], "true\n");
    let poison = "echo 'module.exports = () => \"poisoned\"' >";
    sh(&server, "a", &format!("{poison} node_modules/is-number/index.js"));
    has(
        inside(
            &server,
            "a",
            &format!("{poison} /packages/sets/$(cat node_modules/.set)/node_modules/is-number/index.js"),
        )["stderr"]
            .str(),
        "Read-only file system",
    );
    let fresh = server.facts("run_code", arguments(""));
    assert_eq!([&fresh["stdout"], &fresh["install_log"]], ["true\n", "Taken from the cache.\n"]);
}

#[test]
fn packages_come_from_the_hosts_registry_and_never_from_a_url_or_path() {
    let (registry, mut setup) = (Site::start(&[], |_| response(404, "", "{}")), Setup::new(""));
    setup.env.extend(
        ["NPM_CONFIG_REGISTRY", "PIP_INDEX_URL"]
            .map(|name| (name.into(), format!("http://127.0.0.1:{}/", registry.port))),
    );
    let server = setup.start();
    for language in ["javascript", "python"] {
        for package in [
            "../x",
            "--index-url=x",
            "a@file:/etc",
            "a@git+https://x/y",
            "a @ http://x/y",
            "x/y",
            "a; id",
            "a\n-r x",
            "a@b.tgz",
            "b.whl@",
        ] {
            server.refuses(
                "run_code",
                json!({ "language": language, "code": "", "packages": [package] }),
                "is not a package from the registry",
            );
        }
        server.refuses(
            "run_code",
            json!({ "language": language, "code": "", "packages": [format!("for-{language}")] }),
            "could not be installed",
        );
        has(&registry.seen.lock().unwrap().join("\n"), &format!("GET /for-{language}"));
    }
    let left: Vec<_> = std::fs::read_dir(server.setup.path("state/runner/sandboxes"))
        .unwrap()
        .map(|entry| entry.unwrap().file_name())
        .collect();
    assert_eq!(left, [".installer"]);
}

#[test]
fn a_missing_interpreter_or_browser_is_named() {
    let setup = Setup::new("[agent]\nread_only = [\"bin\"]");
    std::fs::create_dir(setup.path("bin")).unwrap();
    for program in ["bash", "touch"] {
        std::os::unix::fs::symlink(format!("/usr/bin/{program}"), setup.path("bin").join(program)).unwrap();
    }
    let server = Setup { config: format!("{}\nenv.PATH = {:?}", setup.config, setup.path("bin")), ..setup }
        .for_ordinary_user()
        .start();
    has(server.facts("run_code", json!({ "code": "" }))["stderr"].str(), "node is not installed on this host");
    create(&server, "a");
    server.refuses("sandbox_browse", json!({ "sandbox": "a", "url": "localhost:1" }), "Chromium is not installed");
}

/// The client test covers `react`.
#[test]
fn each_template_runs_as_its_reply_says() {
    let server = Server::start();
    let instructions = regex::Regex::new(
        r#"(?:job=(\S+)\. )?Start it with run_command: command="(.*?)", wait_for="(.*?)".*url=(\S+)\."#,
    )
    .unwrap();
    for (template, greeting) in [("node", "Node"), ("python", "Python"), ("vue", "Vue"), ("next", "Next")] {
        let created = server.facts("sandbox_create", json!({ "name": template, "template": template }));
        let said = instructions.captures(created["note"].str()).unwrap();
        if let Some(job) = said.get(1) {
            assert!((0..6).any(|_| server.facts("read_job", json!({ "job": job.as_str() }))["exit_code"] == 0));
        }
        let started =
            server.facts("run_command", json!({ "sandbox": template, "command": &said[2], "wait_for": &said[3] }));
        assert_eq!(started["matched"], true, "{started}");
        // The first request compiles the page, which can outlast a call on a busy machine.
        inside(&server, template, &format!("curl -s {}", &said[4]));
        has(
            &server.texts("sandbox_browse", json!({ "sandbox": template, "url": &said[4], "wait_seconds": 3 }))[0],
            &format!("Hello from {greeting}"),
        );
        server.facts("sandbox_stop", json!({ "sandbox": template, "delete": true }));
    }
}

#[test]
fn the_owners_template_brings_its_files_and_programs() {
    let setup = Setup::new(
        "[sandboxes.templates.own]\ndirectory = \"own\"\npath = [\"/template/bin\"]\ninstructions = \"Run greet.\"",
    );
    write(setup.path("own/bin/greet"), "#!/bin/sh\ncat notes");
    write(setup.path("own/notes"), "hello");
    run(std::process::Command::new("chmod").arg("555").arg(setup.path("own/bin/greet"))).ok();
    let server = setup.for_ordinary_user().start();
    has(server.facts("sandbox_create", json!({ "name": "a", "template": "own" }))["note"].str(), "Run greet.");
    assert_eq!(sh(&server, "a", "echo ' you' >>notes; greet"), "hello you\n");
}

#[test]
fn the_browser_reports_console_errors_and_failures_and_leaves_no_process() {
    let server = Server::start();
    let page =
        "<title>T</title><p>body</p><img src=gone.png><script>alert(1); console.error('logged', 2); missing()</script>";
    server.facts("sandbox_create", json!({ "name": "a", "files": [{ "path": "index.html", "content": page }] }));
    let browse = |url| json!({ "sandbox": "a", "url": url });
    server.refuses("sandbox_browse", browse("localhost:8000"), "start the server in this sandbox first");
    server.facts("run_command", json!({ "sandbox": "a", "command": "python3 -m http.server", "wait_for": "Serving" }));
    let seen = &server.texts("sandbox_browse", browse("localhost:8000"))[0];
    for part in ["Title: T\n", "- logged 2", "missing is not defined", "gone.png", "Text:\nbody"] {
        has(seen, part);
    }
    eventually("Chromium has gone", || descendants(server.pid()).iter().all(|(_, command)| !command.contains("chrom")));
}

#[test]
fn an_install_that_the_owner_ends_is_not_blamed_on_the_packages() {
    let registry = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let server = Setup::new(&format!("sandboxes.npm_registry = \"http://{}\"", registry.local_addr().unwrap())).start();
    std::thread::scope(|scope| {
        scope.spawn(|| server.refuses("run_code", json!({ "code": "1", "packages": ["a"] }), "stopped by the owner"));
        let _stalled = registry.accept().unwrap();
        server.press("pause", "");
    });
}
