//! `run_code` with a session.

use crate::sandboxes::{create, sh};
use crate::support::registry::Registry;
use crate::support::*;

fn cell(server: &Server, language: &str, code: &str) -> Value {
    server.facts("run_code", json!({ "sandbox": "a", "session": true, "language": language, "code": code }))
}

#[track_caller]
fn value(server: &Server, language: &str, code: &str) -> String {
    let result = cell(server, language, code);
    assert_eq!((&result["exit_code"], &result["stderr"]), (&json!(0), &json!("")), "{code}: {result}");
    result["value"].as_str().unwrap_or_default().to_owned()
}

fn started(setup: Setup) -> Server {
    let server = setup.start();
    create(&server, "a");
    server
}

#[test]
pub fn python_keeps_its_variables_through_errors_and_each_cell_has_its_own_output_and_files() {
    let server = started(Setup::new(""));
    assert_eq!(
        value(&server, "python", "import asyncio, os, pickle\nclass A: pass\nx = 20\ndef f():\n    return 1 / x"),
        ""
    );
    assert_eq!(
        value(&server, "python", "await asyncio.sleep(0, (x + 1, type(pickle.loads(pickle.dumps(A()))).__name__))"),
        "(21, 'A')"
    );
    let failed = cell(&server, "python", "x = 0\nf()");
    has(failed["stderr"].str(), "File \"<cell 1>\", line 5, in f\n    return 1 / x");
    assert!(failed["exit_code"] == 1 && !failed["stderr"].str().contains("driver"), "{failed}");
    assert_eq!(
        [&cell(&server, "python", "def (")["exit_code"], &cell(&server, "python", "exit(4)")["exit_code"]],
        [1, 4]
    );
    for number in 0..50 {
        let result = cell(
            &server,
            "python",
            &format!("print('p' * 9000); os.system('echo {number} >&2'); open('f{number}', 'w').close()"),
        );
        assert_eq!((result["stdout"].str().len(), result["stderr"].str()), (9001, &*format!("{number}\n")));
        assert_eq!(
            (result["files"].as_array().unwrap().len(), &result["files"][0]["path"]),
            (1, &json!(format!("f{number}")))
        );
    }
    assert_eq!(value(&server, "python", "%matplotlib inline\nx"), "0");
    has(cell(&server, "python", "!pip list")["stderr"].str(), "without IPython's");
    has(
        server.facts("run_code", json!({ "sandbox": "a", "language": "python", "code": "x" }))["stderr"].str(),
        "NameError",
    );
}

#[test]
fn javascript_keeps_what_a_cell_declares_and_can_declare_it_again() {
    for setup in [Setup::new(""), Setup::new("").with_new_node()] {
        let server = started(setup);
        sh(&server, "a", "echo 'export const own = 7' >lib.mjs");
        for (code, expected) in [
            ("import fs, { existsSync as there } from 'node:fs'\nimport * as lib from './lib.mjs'\nlib.own", "7"),
            ("const a = 1, { b, c: [d = 4, ...e] } = { b: 2, c: [undefined, 5] }; let n; var v = await 3", ""),
            ("[a, b, d, e, n, v, there('.'), typeof fs.stat].join()", "'1,2,4,5,,3,true,function'"),
            (
                "let count = 0\nconst first = next()\nfunction next() { return ++count }\nexport class K { k = next() }",
                "",
            ),
            ("[new K().k, count, first]", "[ 2, 2, 1 ]"),
            ("function a() { return 'again' }\nconst next = 5;\n[a(), next]", "[ 'again', 5 ]"),
            ("const URL = 'data:,hi', process = 1; await (await fetch(URL)).text() + process", "'hi1'"),
            (
                "[URL, (await import('node:path')).sep, require('node:path').sep, `import x from 'y'\u{2028}`.length]",
                "[ 'data:,hi', '/', '/', 18 ]",
            ),
            (
                "function f() { return 1 }; function g() { return f() }\n;({ g: g(), name: f.name })",
                "{ g: 1, name: 'f' }",
            ),
            ("function f() { return 2 }\n(await g())", "2"),
            (
                "if (f) var q = 3; else q = 0\nfor (var i = 0, j; i < 2; i++) for (var [k] of [[i]]) var { z } = { z: k }",
                "",
            ),
            ("[q, i, j, k, z]", "[ 3, 2, undefined, 1, 1 ]"),
            (
                "export default function main() { return 3 }\nif (require.main === module) module.exports = { m: main() }",
                "",
            ),
            ("{ m: module.exports.m, b }", "{ m: 3, b: 2 }"),
            ("setTimeout(() => {}, 200)", ""),
        ] {
            assert_eq!(value(&server, "javascript", code), expected, "{code}");
        }
        has(
            cell(
                &server,
                "javascript",
                "setTimeout(() => { throw new Error('later') }); await new Promise((done) => setTimeout(done, 50))",
            )["stderr"]
                .str(),
            "Error: later",
        );
        has(cell(&server, "javascript", "const ok = 1\nnull.x")["stderr"].str(), "<cell 17>:2");
        has(cell(&server, "javascript", "import { nope } from 'node:fs'")["stderr"].str(), "export named 'nope'");
        has(cell(&server, "javascript", "let let = (")["stderr"].str(), "SyntaxError");
        assert_eq!(cell(&server, "javascript", "console.log('x'.repeat(2e6)); count")["cursor"], "2000001:0");
    }
}

#[test]
fn a_timeout_or_a_signal_interrupts_the_cell_and_keeps_the_session() {
    [Setup::new(""), Setup::new("").with_new_node()].into_iter().map(started).for_each(interrupt_each_kind_of_loop);
}

fn interrupt_each_kind_of_loop(server: Server) {
    for (language, loops) in [
        (
            "python",
            &[
                "while True: pass",
                "import time; time.sleep(600)",
                "import subprocess; subprocess.run('sleep 600', shell=True)",
                "import asyncio; await asyncio.sleep(600)",
            ][..],
        ),
        (
            "javascript",
            &[
                "for (;;);",
                "await 0; for (;;);",
                "for (;;) await 0",
                "for await (const _ of require('timers/promises').setInterval(5)) console.log(1)",
                "await new Promise((done) => setTimeout(done, 5)); for (;;);",
                "await new Promise(() => setTimeout(() => { for (;;); }))",
                "await new Promise(() => setImmediate(() => { for (;;); }))",
                "await new Promise(() => process.nextTick(() => { for (;;); }))",
                "await new Promise(() => require('fs').stat('.', () => { for (;;); }))",
                "require('child_process').execSync('sleep 600'); for (;;);",
                "for (;;) { await new Promise((done) => setTimeout(done, 5)); kept++; kept-- ; console.log(1) }",
            ],
        ),
    ] {
        value(&server, language, "kept = 41");
        for code in loops {
            let arguments =
                json!({ "sandbox": "a", "session": true, "language": language, "code": code, "timeout_seconds": 0.5 });
            let result = server.facts("run_code", arguments);
            assert_eq!([&result["status"], &result["reason"]], ["killed", "timeout"], "{code}: {result}");
            assert!(result["note"].str().contains("The session goes on"), "{code}: {result}");
            sleep(0.05);
            let after = cell(
                &server,
                language,
                if language == "python" {
                    "kept + 1"
                } else {
                    "await new Promise((done) => setTimeout(done, 2, kept + 1))"
                },
            );
            assert_eq!([&after["value"], &after["stdout"]], ["42", ""], "{code}: {after}");
        }
    }
    assert_eq!(server.pids("sleep 600"), [0; 0]);
}

#[test]
fn a_long_cell_is_a_job_and_the_next_waits_for_it() {
    let server = started(Setup::new("limits.max_wait_seconds = 2"));
    let finished = |job: &Value| {
        eventually("it ends", || server.job(job)["status"] != "running");
        server.job(job)
    };
    let long = cell(
        &server,
        "python",
        "import os, time\nwhile not os.path.exists('go'): time.sleep(0.02)\nopen('out', 'w'); x = 1; 'late'",
    );
    let next = cell(&server, "python", "x + 1");
    let dropped = cell(&server, "python", "x = 'never'");
    has(next["note"].str(), &format!("waits for the session's earlier cell, {}", long["job"].str()));
    assert_eq!(server.facts("control_job", json!({ "job": dropped["job"], "signal": "TERM" }))["status"], "killed");
    sh(&server, "a", "touch go");
    assert_eq!([&finished(&long["job"])["value"], &finished(&next["job"])["value"]], ["'late'", "2"]);
    has(server.job(&long["job"])["note"].str(), "It made these, for read_file or share: go, out.");

    let endless = cell(&server, "python", "time.sleep(600)");
    server.facts("control_job", json!({ "job": endless["job"], "signal": "INT" }));
    assert_eq!((&finished(&endless["job"])["signal"], value(&server, "python", "x")), (&json!("INT"), "1".into()));
}

#[test]
fn a_lost_session_says_so() {
    let server = started(Setup::new(""));
    let deaf = json!({
        "sandbox": "a", "session": true, "language": "python", "timeout_seconds": 0.3,
        "code": "import signal, time; signal.signal(signal.SIGINT, signal.SIG_IGN); time.sleep(600)",
    });
    let stop_its_job = || {
        let jobs = server.facts("read_job", json!({}))["jobs"].take();
        let session = jobs.as_array().unwrap().iter().find(|job| job["status"] == "running").unwrap();
        server.facts("control_job", json!({ "job": session["job"], "signal": "TERM" }));
    };
    let losses: [&dyn Fn(); 4] = [
        &|| {
            has(cell(&server, "python", "import os; os._exit(3)")["note"].str(), "The session has ended with this cell")
        },
        &|| has(server.facts("run_code", deaf.clone())["note"].str(), "The session has ended with this cell"),
        &|| drop(server.facts("sandbox_stop", json!({ "sandbox": "a" }))),
        &stop_its_job,
    ];
    for lose in losses {
        cell(&server, "python", "x = 1");
        assert_eq!(cell(&server, "python", "x")["note"], Value::Null);
        lose();
        let after = cell(&server, "python", "x");
        has(after["stderr"].str(), "NameError");
        has(after["note"].str(), "The earlier session has ended, and its variables are gone");
    }
}

#[test]
fn a_running_session_gets_further_packages() {
    let registry = Registry::start();
    for name in ["one", "two"] {
        registry.add_npm(name, "1.0.0", json!({}));
        registry.add_source(name, "");
    }
    let server = started(registry.setup(""));
    for (language, missing, cells) in [
        (
            "javascript",
            "require('two')",
            [("one", "const one = require('one')"), ("two", "import two from 'two'; one !== two")],
        ),
        ("python", "import two", [("one", "import one"), ("two", "import two; one != two")]),
    ] {
        let results = cells.map(|(package, code)| {
            assert_eq!(cell(&server, language, missing)["exit_code"], 1);
            server.finished(
                "run_code",
                json!({ "sandbox": "a", "session": true, "language": language, "packages": [package], "code": code }),
            )
        });
        assert_eq!(results[1]["value"].str().to_lowercase(), "true", "{results:?}");
    }
}

#[test]
fn a_session_keeps_the_versions_that_it_has_unless_the_list_needs_others_and_then_says_so() {
    let server = started(Setup::new(""));
    let with = |package, code| {
        server.finished(
            "run_code",
            json!({ "sandbox": "a", "session": true, "language": "python", "packages": [package], "code": code }),
        )
    };
    let version = "import importlib.metadata as m; m.version('idna')";
    assert_eq!(with("idna==3.4", version)["value"], "'3.4'");
    let loosened = with("idna>=3", version);
    assert_eq!((&loosened["value"], &loosened["note"]), (&json!("'3.4'"), &Value::Null));
    let replaced = with("idna==3.7", version);
    assert_eq!(replaced["value"], "'3.7'");
    has(replaced["note"].str(), "These have been replaced: idna==3.4.");
}

#[test]
fn a_javascript_cell_keeps_names_apart_and_hoists_its_imports() {
    let server = started(Setup::new(""));
    value(&server, "javascript", "const user$ = 7");
    assert_eq!(value(&server, "javascript", "function user() {}; user$"), "7");
    assert_eq!(
        value(&server, "javascript", "const name = basename('/a/b');\nimport { basename } from 'node:path';\nname"),
        "'b'"
    );
}
