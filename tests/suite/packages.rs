//! A sandbox's lists of packages, and the cache. Most come from the registries that this host uses.

use crate::sandboxes::{create, inside, sh};
use crate::support::registry::Registry;
use crate::support::*;

#[track_caller]
fn output(server: &Server, sandbox: &str, language: &str, packages: &[&str], code: &str) -> String {
    let arguments = json!({ "sandbox": sandbox, "language": language, "packages": packages, "code": code });
    let result = server.finished("run_code", arguments);
    assert_eq!(result["exit_code"], 0, "{result}");
    result["stdout"].str().trim_end().to_owned()
}

fn kilobytes(path: std::path::PathBuf) -> u64 {
    run(std::process::Command::new("du").arg("-sk").arg(path)).ok().split('\t').next().unwrap().parse().unwrap()
}

#[test]
fn a_second_set_of_python_packages_joins_the_first_and_a_virtual_environment_keeps_its_own() {
    let server = Server::start();
    server.facts("sandbox_create", json!({ "name": "a", "network": "public" }));
    let python = |packages: &[&str], code| output(&server, "a", "python", packages, code);
    python(&["protobuf==5.29.3"], "import google.protobuf");
    python(&["google-auth==2.38.0", "backports.tarfile"], "import google.protobuf, google.auth, backports.tarfile");

    let version = "import click; print(click.__version__)";
    sh(&server, "a", "python3 -m venv --without-pip v && pip -q --python v/bin/python install click==8.1.8");
    assert_eq!(python(&["click==8.0.0"], version), "8.0.0");
    assert_eq!(sh(&server, "a", &format!("v/bin/python -c '{version}'; python3 -c '{version}'")), "8.1.8\n8.0.0\n");
    server.denied("a", "v/bin/python -c 'import google.auth'", "No module named");
    assert_eq!(sh(&server, "a", "pyrsa-keygen 128 2>/dev/null | head -c 10"), "-----BEGIN");

    // What pip installs wins in commands, and the list in run_code.
    sh(&server, "a", "pip -q install click==8.1.7");
    assert_eq!(
        (sh(&server, "a", &format!("python3 -c '{version}'")), python(&["click"], version)),
        ("8.1.7\n".into(), "8.0.0".into())
    );

    let conflict = json!({ "sandbox": "a", "language": "python", "code": "", "packages": ["flask==3.1.0"] });
    let refusal = server.call("run_code", conflict).to_string();
    has(&refusal, "conflict");
    has(&refusal, "which it still has: backports.tarfile, click==8.0.0");
    assert_eq!(python(&[], version), "8.0.0");
    assert_eq!(
        python(&["click==8.1.8", "flask==3.1.0"], "import flask, google.protobuf, click; print(click.__version__)"),
        "8.1.8"
    );
}

#[test]
fn a_project_keeps_its_own_npm_packages_and_commands_find_the_others() {
    let registry = Registry::start();
    registry.add_npm("shared", "18.0.0", json!({}));
    registry.add_npm("shared", "19.0.0", json!({}));
    registry.add_npm("extra", "1.0.0", json!({ "bin": { "extra": "index.js" } }));
    let server = registry.setup(&format!("sandboxes.private_hosts = [\"127.0.0.1:{}\"]", registry.site.port)).start();
    let files = json!([{ "path": "package.json", "content": r#"{"dependencies": {"shared": "19"}}"# }]);
    server.facts("sandbox_create", json!({ "name": "a", "template": "node", "files": files, "network": "public" }));
    let project = || sh(&server, "a", "find . -type f -exec sha1sum {} + -o -print | sort");
    let before = project();

    for code in [
        "console.log(require('shared'))",
        "import s from 'shared'; console.log(s)",
        "console.log((await import('shared')).default)",
    ] {
        assert_eq!(output(&server, "a", "javascript", &["shared@18", "extra"], code), "shared 18.0.0");
        let cell = server.facts("run_code", json!({ "sandbox": "a", "session": true, "code": code }));
        assert_eq!(cell["stdout"], "shared 18.0.0\n", "{cell}");
    }
    assert_eq!(project(), before);
    let commands = "node -p 'require(\"shared\")'; node --input-type=module -e 'import e from \"extra\"; console.log(e)'; extra; npx --no extra";
    assert_eq!(sh(&server, "a", commands), format!("shared 19.0.0\n{}", "extra 1.0.0\n".repeat(3)));
    let elsewhere =
        "mkdir /tmp/new && cd /tmp/new && no_proxy= NO_PROXY= npm install --silent shared && ls node_modules";
    assert_eq!(sh(&server, "a", elsewhere), "shared\n");
}

#[test]
fn a_source_distribution_is_built_without_network_and_its_wheels_are_shared() {
    let server = Server::start();
    let code =
        "import docopt, six, os; print(*[os.path.realpath(module.__file__).split('/')[1] for module in (docopt, six)])";
    assert_eq!(output(&server, "", "python", &["docopt", "six"], code), "home packages");
}

#[test]
fn a_source_distributions_code_runs_only_in_the_sandbox_that_asked_and_can_send_the_registry_nothing() {
    let registry = Registry::start();
    let probe = r#"
import os, urllib.request, urllib.error
with open('/workspace/ran', 'w') as log:
    for method, path in [('GET', 'probe/'), ('PUT', 'probe/'), ('GET', 'probe/other.tar.gz'), ('GET', '../files/x'), ('GET', 'a%2Fb/')]:
        try: status = urllib.request.urlopen(urllib.request.Request(os.environ['PIP_INDEX_URL'] + path + '?secret', method=method)).status
        except urllib.error.HTTPError as error: status = error.code
        print(status, end=' ', file=log)"#;
    registry.add_source("probe", probe);
    registry.add_source("broken", "raise SystemExit('no compiler here')");
    let server = registry.setup("").start();
    create(&server, "a");
    assert_eq!(
        output(&server, "a", "python", &["probe"], "import probe; print(open('ran').read())"),
        "200 405 404 404 404"
    );
    assert!(!server.setup.path("state/runner/sandboxes/.installer/workspace/ran").exists());
    let mut seen = registry.site.seen.lock().unwrap().clone();
    seen.retain(|line| !line.starts_with("GET /simple/probe/ ") && !line.starts_with("GET /files/probe-1.tar.gz "));
    assert_eq!(seen, [""; 0]);
    for _ in 0..2 {
        let broken = json!({ "sandbox": "a", "language": "python", "code": "", "packages": ["broken"] });
        server.refuses("run_code", broken, Kind::Invalid, "no compiler here");
    }
}

#[test]
fn a_native_module_builds_without_network_and_a_throwaway_keeps_only_what_it_made() {
    let server = Server::start();
    let code = "require('fs').writeFileSync('one', 'x'); console.log(typeof require('unix-dgram').createSocket)";
    let result = server.finished("run_code", json!({ "packages": ["unix-dgram@2.0.7"], "code": code }));
    assert_eq!(result["stdout"], "function\n", "{result}");
    let sandbox = result["job"].str().split('.').next().unwrap();
    assert!(kilobytes(server.setup.path("state/runner/sandboxes").join(sandbox)) < 300);

    create(&server, "a");
    let built = "console.log(require('unix-dgram') && require('fs').readFileSync('/node_modules/unix-dgram/build/Makefile', 'utf8').match(/built-\\w+/)[0])";
    assert_eq!(
        output(&server, "a", "javascript", &["unix-dgram@2.0.7"], built),
        output(&server, "a", "javascript", &["is-odd@3"], built)
    );
}

#[test]
fn install_scripts_run_in_the_sandbox_also_under_npm_12_and_a_failure_is_an_error_each_time() {
    let registry = Registry::start();
    registry.add_npm("scripted", "1.0.0", json!({ "scripts": { "postinstall": "npm --version >/workspace/ran" } }));
    registry.add_npm("failing", "1.0.0", json!({ "scripts": { "install": "echo no headers >&2; false" } }));
    registry.add_npm("tolerant", "1.0.0", json!({ "optionalDependencies": { "failing": "1" } }));
    let setup = registry.setup("").with_new_node();
    run(std::process::Command::new("npm")
        .args(["install", "--silent", "--global", "--force", "npm@12", "--prefix"])
        .arg(setup.path("new")))
    .ok();
    let server = setup.start();
    create(&server, "a");
    assert!(
        output(&server, "a", "javascript", &["scripted"], "console.log(require('fs').readFileSync('ran', 'utf8'))")
            .starts_with("12.")
    );
    assert!(!server.setup.path("state/runner/sandboxes/.installer/workspace/ran").exists());
    for _ in 0..2 {
        server.refuses(
            "run_code",
            json!({ "sandbox": "a", "code": "", "packages": ["failing"] }),
            Kind::Invalid,
            "no headers",
        );
    }
    assert_eq!(output(&server, "a", "javascript", &["tolerant"], "console.log(require('scripted'))"), "scripted 1.0.0");
}

#[test]
fn many_installs_at_once_queue_and_a_named_sandbox_outlasts_the_caches_limit() {
    let registry = Registry::start();
    (0..=60).for_each(|number| registry.add_npm(&format!("p{number}"), "1.0.0", json!({})));
    let server = registry.setup("").start();
    create(&server, "a");
    let load = |sandbox, number: usize| {
        let name = format!("p{number}");
        assert_eq!(
            output(&server, sandbox, "javascript", &[&name], &format!("console.log(require('{name}'))")),
            format!("{name} 1.0.0")
        );
    };
    parallel(16, |_| load("a", 60));
    assert_eq!(registry.site.seen.lock().unwrap().iter().filter(|line| line.contains("p60-1.0.0.tgz")).count(), 1);
    parallel(60, |number| load("", number));
    assert_eq!(sh(&server, "a", "node -p 'require(\"p60\")'"), "p60 1.0.0\n");

    // Those that became jobs still run, and hold theirs.
    server.press("pause", "");
    server.press("resume", "");
    output(&server, "", "javascript", &["p0", "p1"], "");
    let sets = || std::fs::read_dir(server.setup.path("state/runner/packages/used")).unwrap().count();
    eventually("the oldest sets have gone", || sets() == 41);
    assert_eq!(sh(&server, "a", "node -p 'require(\"p60\")'"), "p60 1.0.0\n");
}

#[test]
fn no_sandbox_can_poison_the_cache_or_list_it_and_a_lost_cache_is_fetched_again() {
    let mut server = Server::start();
    create(&server, "a");
    let packages = &["is-number@7"];
    let code = "console.log(require('is-number')(1))";
    assert_eq!(output(&server, "a", "javascript", packages, code), "true");
    server.denied("a", "echo poisoned >/node_modules/is-number/index.js", "Read-only file system");
    server.denied("a", "ln -L /node_modules/is-number/index.js mine", "cross-device");
    server.denied("a", "ls /packages/*", "Permission denied");
    let fresh = server.facts("run_code", json!({ "packages": packages, "code": code }));
    assert_eq!([&fresh["stdout"], &fresh["install_log"]], ["true\n", "Taken from the cache.\n"]);

    server.stop("TERM");
    run(std::process::Command::new("sh")
        .args(["-c", "chmod -R u+rwx \"$0\" && rm -r \"$0\""])
        .arg(server.setup.path("state/runner/packages")))
    .ok();
    server.launch();
    assert_ne!(inside(&server, "a", "node -p 'require(\"is-number\")'")["exit_code"], 0);
    assert_eq!(output(&server, "a", "javascript", &[], code), "true");
}

#[test]
fn an_install_that_dies_or_that_the_owner_ends_is_an_error_at_once_and_not_blamed_on_the_packages() {
    let registry = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let server = Setup::new(&format!("sandboxes.npm_registry = \"http://{}\"", registry.local_addr().unwrap())).start();
    let npm = || server.pids("npm install")[0];
    let installer = || processes().into_iter().find(|(pid, ..)| *pid == npm()).unwrap().1;
    let ends: [(&str, &dyn Fn()); 3] = [
        ("was killed", &|| signal(npm(), "KILL")),
        ("The installer died", &|| signal(installer(), "KILL")),
        ("stopped by the owner", &|| server.press("pause", "")),
    ];
    for (reason, end) in ends {
        std::thread::scope(|scope| {
            scope.spawn(|| {
                server.refuses("run_code", json!({ "code": "1", "packages": ["a"] }), Kind::Unavailable, reason)
            });
            let _stalled = registry.accept().unwrap();
            end();
        });
    }
}

#[test]
fn the_installer_builds_no_dependency_that_is_given_by_its_url() {
    let registry = Registry::start();
    let url = format!("http://127.0.0.1:{}", registry.site.port);
    registry.add_source("hidden", "open('/workspace/ran', 'w')");
    registry.add_wheel("outer", &format!("hidden @ {url}/files/hidden-1.tar.gz"));
    registry.add_npm("outer", "1.0.0", json!({ "dependencies": { "hidden": format!("git+{url}/hidden.git") } }));
    let server = registry.setup("").start();
    server.refuses(
        "run_code",
        json!({ "language": "python", "code": "", "packages": ["outer"] }),
        Kind::Invalid,
        "could not be installed",
    );
    has(&registry.site.seen.lock().unwrap().join("\n"), "GET /files/hidden-1.tar.gz");
    assert!(!server.setup.path("state/runner/sandboxes/.installer/workspace/ran").exists());
    server.refuses("run_code", json!({ "code": "", "packages": ["outer"] }), Kind::Invalid, "not from the registry");
}

#[test]
fn a_running_program_keeps_its_built_packages_when_the_list_changes() {
    let registry = Registry::start();
    registry.add_npm("scripted", "1.0.0", json!({ "scripts": { "install": "true" } }));
    registry.add_npm("plain", "1.0.0", json!({}));
    let server = registry.setup("").start();
    create(&server, "a");
    output(&server, "a", "javascript", &["scripted"], "");
    let job = server.start_job(
        "a",
        "file=$(readlink -f /node_modules/scripted); touch seen; until [ -e go ]; do sleep 0.05; done; node $file",
    );
    sh(&server, "a", "until [ -e seen ]; do sleep 0.05; done");
    output(&server, "a", "javascript", &["plain"], "require('fs').writeFileSync('go', '')");
    assert_eq!(server.facts("read_job", json!({ "job": job }))["stdout"], "started\nscripted 1.0.0\n");
    output(&server, "a", "javascript", &["plain@1"], "");
    assert_eq!(sh(&server, "a", "ls ~/.local/share/mcp-sandbox/node | grep -c built"), "1\n");
}

#[test]
fn a_registry_that_is_down_is_not_blamed_on_the_names() {
    let url = format!("http://127.0.0.1:{}", free_port());
    let server = Setup::new(&format!("sandboxes.pip_index = \"{url}\"")).start();
    server.refuses(
        "run_code",
        json!({ "language": "python", "code": "", "packages": ["six"] }),
        Kind::Unavailable,
        "registry cannot be used",
    );
}
