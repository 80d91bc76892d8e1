//! `run_code` and templates. Packages come from the registries that this host uses.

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
        "code": "import six\nprint(six.__version__)\nopen('out.csv', 'w').write('a,b')",
    });
    let first = server.facts("run_code", arguments.clone());
    assert_eq!([&first["stdout"], &first["files"][0]["path"]], ["1.17.0\n", "out.csv"], "{first}");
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
fn packages_come_from_the_hosts_registry_and_never_from_a_url_or_path() {
    let registry = Site::start(&[], |_| response(404, "", "{}"));
    let mut setup = Setup::new("");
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
                Kind::Invalid,
                "not a package from the registry",
            );
        }
        server.refuses(
            "run_code",
            json!({ "language": language, "code": "", "packages": [format!("for-{language}")] }),
            Kind::Invalid,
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
    has(server.facts("run_code", json!({ "code": "" }))["stderr"].str(), "node is not installed here");
    create(&server, "a");
    server.refuses("sandbox_browse", json!({ "sandbox": "a", "url": "localhost:1" }), Kind::Invalid, "Chromium");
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
        assert!(!started["note"].str().contains("network") && !started["note"].str().contains("proxy"), "{started}");
        // The first request compiles the page, which can outlast a call on a busy machine.
        inside(&server, template, &format!("curl -s {}", &said[4]));
        has(
            &server.texts("sandbox_browse", json!({ "sandbox": template, "url": &said[4], "wait_seconds": 3 }))[0],
            &format!("Hello from {greeting}"),
        );
        let added = sh(&server, template, "git init -q && git add -A && git ls-files");
        assert!(added.lines().count() < 10, "{added}");
        server.facts("sandbox_stop", json!({ "sandbox": template, "delete": true }));
    }
}

#[test]
pub fn the_owners_template_brings_its_files_and_programs() {
    let setup = Setup::new(
        "[sandboxes.templates.own]\ndirectory = \"own\"\npath = [\"/template/bin\"]\ninstructions = \"Run greet.\"",
    );
    write(setup.path("own/bin/greet"), "#!/bin/sh\ncat notes");
    write(setup.path("own/notes"), "hello");
    run(std::process::Command::new("chmod").arg("555").arg(setup.path("own/bin/greet"))).ok();
    let server = if server::IN_CLUSTER.get() { setup } else { setup.for_ordinary_user() }.start();
    has(server.facts("sandbox_create", json!({ "name": "a", "template": "own" }))["note"].str(), "Run greet.");
    assert_eq!(sh(&server, "a", "echo ' you' >>notes; greet"), "hello you\n");
}

#[test]
fn the_files_that_code_made_are_found_whatever_else_it_did() {
    let server = Server::start();
    let code = "import os\nfor name in ['out.csv', 'two\\nlines', '~']: open(name, 'w').write(name)\nos.system('rm -rf /tmp/* /tmp/.*')";
    let result = server.facts("run_code", json!({ "language": "python", "code": code }));
    for (index, name) in ["out.csv", "two\nlines", "~"].into_iter().enumerate() {
        assert_eq!(result["files"][index]["path"], name, "{result}");
        assert_eq!(send(server.http.get(result["files"][index]["url"].str())).text, name);
    }
    let hidden = server.facts("run_code", json!({ "language": "python", "code": "open(b'\\xff', 'w')" }));
    has(hidden["note"].str(), "Not all of its files are listed");
    assert_eq!(sh(&server, hidden["sandbox"].str(), "ls | wc -l"), "1\n");
}

#[test]
fn a_program_runs_as_it_would_from_a_file_and_its_last_value_stays_out_of_its_output() {
    let server = Server::start();
    for (language, code, stdout, value) in [
        (
            "javascript",
            "function main() { for (i = 0; i < 1; i++) console.log('cjs') }\nif (require.main === module) main()",
            "cjs\n",
            None,
        ),
        ("javascript", "import os from 'os'\nif (require.main === module) console.log(os.EOL.length)", "1\n", None),
        (
            "javascript",
            "const module = 1; export const a = await (module); import.meta.url.endsWith('js')",
            "",
            Some("true"),
        ),
        (
            "javascript",
            "const { Worker, isMainThread } = require('worker_threads'); if (isMainThread) new Worker(__filename);\nconsole.log(isMainThread)",
            "true\nfalse\n",
            None,
        ),
        ("javascript", "async function main() { return { a: [1] } }\nmain(); // done", "", Some("{ a: [ 1 ] }")),
        (
            "python",
            "import multiprocessing as m\ndef f(x): return x + 1\nif __name__ == '__main__': print(m.get_context('spawn').Pool(1).map(f, [1]))",
            "[2]\n",
            None,
        ),
        (
            "python",
            "import sys, asyncio\nawait asyncio.sleep(0)\nprint(len(sys.argv), sys.stdin.read())\n{'é': 2}",
            "1 \n",
            Some("{'é': 2}"),
        ),
        ("python", "1 + 1;", "", None),
    ] {
        let result = server.facts("run_code", json!({ "language": language, "code": code }));
        assert_eq!(
            (result["stdout"].str(), result["value"].as_str(), &result["exit_code"]),
            (stdout, value, &json!(0)),
            "{result}"
        );
    }
    let failed = server.facts("run_code", json!({ "language": "python", "code": "x = 1\n1 / 0" }));
    assert!(
        regex::Regex::new(r#"^Traceback.*\n  File "/workspace/[^"]*", line 2"#)
            .unwrap()
            .is_match(failed["stderr"].str()),
        "{failed}"
    );
    assert_eq!(
        server.facts("run_code", json!({ "language": "python", "code": "raise SystemExit(3)" }))["exit_code"],
        3
    );
    assert_eq!(server.facts("run_code", json!({ "code": "Promise.reject(new Error('late'))" }))["exit_code"], 1);
    let failed = server.facts("run_code", json!({ "code": "const o = {} // none\nmissing(o.x)" }));
    assert!(
        failed["stderr"].str().contains(".mjs:2\nprocess.lastValue = (missing(o.x))\n") && failed["note"].is_null(),
        "{failed}"
    );
    for code in ["import os\nprint(os.name)", "print('hi')"] {
        has(server.facts("run_code", json!({ "code": code }))["note"].str(), "For Python, give language=python");
    }
}

#[test]
fn typescript_runs_where_node_can_and_else_says_why() {
    let code = "interface P { x: number }\nenum E { A = 4 }\nconst p: P = { x: E.A };\np.x";
    let server = Setup::new("").with_new_node().start();
    create(&server, "a");
    for session in [false, true] {
        let result = server
            .facts("run_code", json!({ "sandbox": "a", "session": session, "language": "typescript", "code": code }));
        assert_eq!([&result["value"], &result["stderr"]], ["4", ""], "{result}");
    }
    assert_eq!(server.facts("run_code", json!({ "sandbox": "a", "session": true, "code": "p" }))["value"], "{ x: 4 }");

    let server = Server::start();
    if server.sh("node -p \"'stripTypeScriptTypes' in require('module')\"") == "true\n" {
        return skipped("the refusal, as the system's Node can run TypeScript");
    }
    has(
        server.facts("run_code", json!({ "language": "typescript", "code": code }))["stderr"].str(),
        "needs Node 22.13",
    );
}
