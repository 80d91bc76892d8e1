//! A workspace as an ordinary Linux machine, tried with the real programs.

use std::process::Command;

use crate::sandboxes::{create, inside, sh};
use crate::support::git_host::GitHost;
use crate::support::site::{Site, response};
use crate::support::*;

/// The host workspace and a sandbox, of a server that root starts and of one that a user does, and no isolation at all.
fn on_every_kind_of_host(check: impl Fn(&Server, &str)) {
    let unisolated = Setup { args: vec!["--no-isolation".into()], ..Setup::new("") };
    for (setup, sandboxes) in
        [(Setup::new(""), &["", "a"][..]), (Setup::new("").for_ordinary_user(), &["", "a"]), (unisolated, &[""])]
    {
        let mut setup = setup;
        // So that the agent's user can reach its workspace without a mount.
        set_mode(setup.dir.path(), 0o755);
        setup.env.push(("PATH".into(), "/usr/local/bin:/usr/bin:/bin".into()));
        let server = setup.start();
        for sandbox in sandboxes {
            if !sandbox.is_empty() {
                server.facts("sandbox_create", json!({ "name": sandbox, "network": "public" }));
            }
            check(&server, sandbox);
        }
    }
}

#[test]
fn git_commits_and_pip_and_npm_install_into_the_home_directory_on_every_kind_of_host() {
    on_every_kind_of_host(|server, sandbox| {
        let commit = "git commit -q --allow-empty -m x && git log -1 --format='%an <%ae>'";
        let script = format!("git init -q r && cd r && {commit} && git config --global user.name Me && {commit}");
        assert_eq!(sh(server, sandbox, &script), "Agent <agent@localhost>\nMe <agent@localhost>\n");
        let install = "pip -q install tabulate==0.9.0 && npm install --silent -g semver@7 && \
                       test \"$(dirname $(which tabulate semver) | uniq)\" = ~/.local/bin && semver 1.2.3";
        assert_eq!(sh(server, sandbox, install), "1.2.3\n");
        has(&sh(server, sandbox, "lscpu"), "Model name");
    });
}

#[test]
fn the_user_has_a_name_and_a_home_which_ssh_and_maven_go_by() {
    for setup in [Setup::new(""), Setup::new("").for_ordinary_user()] {
        let server = setup.start();
        create(&server, "a");
        for sandbox in ["", "a"] {
            let names =
                "echo $USER $LOGNAME $(whoami) $(id -gn) $(stat -c %U ~ /etc); test ~agent = $HOME && touch /var/tmp/x";
            assert_eq!(sh(&server, sandbox, names), "agent agent agent agent agent nobody\n");
            let ssh = "mkdir ~/.ssh && printf 'Host short\\nHostName long.example\\n' >~/.ssh/config && ssh -G short";
            has(&sh(&server, sandbox, ssh), "hostname long.example\n");
        }
        let project = "<project><modelVersion>4.0.0</modelVersion><groupId>a</groupId><artifactId>a</artifactId><version>1</version></project>";
        for sandbox in ["", "a"] {
            sh(&server, sandbox, &format!("echo '{project}' >pom.xml && mvn -q -o validate && test -d ~/.m2"));
        }
        assert_eq!(sh(&server, "a", "cat /etc/hostname; hostname -i"), "sandbox\n127.0.0.1\n");
    }
}

#[test]
fn a_sandbox_sees_its_own_limits_and_nothing_else_of_sys() {
    let server = Server::start();
    if server.facts("sandbox_create", json!({ "name": "a", "size": "small" }))["unenforced_limits"].is_array() {
        return skipped("there are no cgroups");
    }
    assert_eq!(
        sh(&server, "a", "node -p 'process.constrainedMemory() / 2 ** 20'; ls /sys /sys/devices"),
        "512\n/sys:\ndevices\nfs\n\n/sys/devices:\nsystem\n"
    );
    let heap = "java -XX:+PrintFlagsFinal -version 2>/dev/null | awk '/ MaxHeapSize/ { print $4 / 2 ^ 20 }'";
    assert_eq!(sh(&server, "a", heap), "128\n");
    server.denied("a", "echo max | tee $(find /sys/fs/cgroup -name pids.max)", "Read-only file system");
    assert_eq!(sh(&server, "a", "find /sys/fs/cgroup -name 'sandbox-*'"), "");
}

/// On a kernel that diverts a workspace's connections, and on one where there is only the proxy.
const KERNELS: [fn(Setup) -> Setup; 2] = [Setup::with_test_hosts, Setup::without_nftables];
const LISTED: &str = "sandboxes.private_hosts = [\"allowed.test\"]\n";

#[test]
fn the_usual_programs_reach_an_allowed_host_with_no_set_up() {
    KERNELS.into_iter().for_each(reach_an_allowed_host);
}

fn reach_an_allowed_host(kernel: fn(Setup) -> Setup) {
    let site = Site::start(&["allowed.test"], |_| response(404, "", "{}"));
    let plain = Site::start(&[], |_| response(404, "", "{}"));
    let mut setup = kernel(Setup::new(&format!("{LISTED}agent.read_only = [\"tools\"]\n")));
    let bundle = write(setup.path("tools/ca.pem"), read("/etc/ssl/certs/ca-certificates.crt") + &site.authority);
    setup.config += &format!("agent.env.PATH = \"{}:/usr/bin\"\n", setup.path("tools").display());
    setup.env.extend(
        ["SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS", "PIP_CERT", "REQUESTS_CA_BUNDLE"]
            .map(|name| (name.into(), bundle.display().to_string())),
    );
    std::fs::copy(env!("CARGO"), setup.path("tools/cargo")).unwrap();
    let uv = std::path::Path::new(&std::env::var("PYTHON").unwrap()).with_file_name("uv");
    std::fs::copy(uv, setup.path("tools/uv")).unwrap();
    let server = setup.start();
    server.facts("sandbox_create", json!({ "name": "a", "domains": ["allowed.test"] }));

    let url = format!("https://allowed.test:{}", site.port);
    let java_url = format!("http://allowed.test:{}", plain.port);
    let java = format!(
        "class A {{ public static void main(String[] a) throws Exception {{ new java.net.URL(\"{java_url}/by-java\").openStream(); }} }}"
    );
    let mirror = format!(
        "<settings><mirrors><mirror><id>m</id><mirrorOf>*</mirrorOf><url>{java_url}/by-maven</url></mirror></mirrors></settings>"
    );
    for (name, command) in [
        ("curl", format!("curl {url}/by-curl")),
        ("git", format!("git ls-remote {url}/by-git")),
        ("pip", format!("pip download x -i {url}/by-pip")),
        ("uv", format!("uv venv -q && uv pip install x --default-index {url}/by-uv")),
        ("npm", format!("npm view by-npm --registry {url}")),
        ("cargo", format!("cargo search x --index sparse+{url}/by-cargo/")),
        ("go", format!("GOPROXY={url}/by-go go install example.test/x@latest")),
        ("fetch", format!("node -e 'fetch(\"{url}/by-fetch\").then((reply) => console.log(reply.status))'")),
        ("python", format!("python3 -c 'import urllib.request as r; r.urlopen(\"{url}/by-python\")'")),
        // Java has a store of certificates of its own.
        ("java", format!("echo '{java}' >A.java && java A.java")),
        ("maven", format!("echo '{mirror}' >s.xml && mvn -q -s s.xml a:b:1:c")),
    ] {
        let result = server.finished("run_command", json!({ "sandbox": "a", "command": command }));
        let seen = [site.seen.lock().unwrap().join("\n"), plain.seen.lock().unwrap().join("\n")].concat();
        assert!(seen.contains(&format!("GET /by-{name}")), "{name}: {result}");
    }
    let refused = inside(&server, "a", "node -e 'fetch(\"https://other.test\")'");
    has(refused["note"].str(), " was refused: it is not in this sandbox's domains. sandbox_update");
}

#[test]
fn git_and_ssh_reach_an_allowed_host_with_the_key_in_the_home_directory() {
    KERNELS.into_iter().for_each(use_ssh);
}

fn use_ssh(kernel: fn(Setup) -> Setup) {
    let mut host = GitHost::start();
    host.owner.push("one");
    let key = read(host.ssh_setup().path("key"));
    let server = kernel(Setup::new(LISTED)).start();
    server.facts("sandbox_create", json!({ "name": "a", "domains": ["allowed.test"] }));
    let url = host.ssh_url().replace("127.0.0.1", "allowed.test");
    let user = run(Command::new("id").arg("-un")).ok();
    for sandbox in ["", "a"] {
        server.texts("write_file", json!({ "sandbox": sandbox, "path": "~/.ssh/id_ed25519", "content": key }));
        let script = format!(
            "chmod 600 ~/.ssh/id_ed25519 && git clone -q {url} && cd app && git commit -qm x --allow-empty && git push -q"
        );
        sh(&server, sandbox, &script);
        server.denied(
            sandbox,
            &format!("rm ~/.ssh/known_hosts; ssh -p {} {user}@allowed.test id", host.owner.port),
            "unrecognized command",
        );
    }
    assert_eq!(host.git("log -2 --format=%an main"), "Agent\nAgent");
    server.denied("a", "GIT_SSH=/no/such/ssh git ls-remote git@other.test:x", "/no/such/ssh");
    has(inside(&server, "a", "git ls-remote git@other.test:x")["note"].str(), "Access to other.test");
}

#[test]
fn a_sandbox_reaches_its_own_server_by_each_of_its_names() {
    let server = Server::start();
    server.facts("sandbox_create", json!({ "name": "a", "files": [{ "path": "page", "content": "own\n" }] }));
    server.start_job("a", "python3 -m http.server 8100 --bind ::");
    eventually("it listens", || inside(&server, "a", "curl -f localhost:8100")["exit_code"] == 0);
    for name in ["0.0.0.0", "[::]", "sandbox", "app.localhost"] {
        assert_eq!(sh(&server, "a", &format!("curl -fsS 'http://{name}:8100/page'")), "own\n");
    }
    assert_eq!(
        sh(&server, "a", "node -e 'fetch(\"http://0.0.0.0:8100/page\").then((r) => r.text()).then(console.log)'"),
        "own\n\n"
    );
}

#[test]
fn advice_on_the_network_goes_only_to_the_job_that_failed_for_it() {
    let server = Server::start();
    create(&server, "none");
    assert_eq!(inside(&server, "none", "curl https://a.test; true")["note"], "It could not reach a.test.");
    assert_eq!(inside(&server, "none", "sleep 0.01; false")["note"], Value::Null);
    let failed = inside(&server, "none", "curl https://a.test");
    has(failed["note"].str(), "this sandbox has no network. sandbox_update can give it");
    assert_eq!(server.job(&failed["job"])["note"], failed["note"]);
    let throwaway = server.facts("run_code", json!({ "code": "await fetch('https://a.test')" }));
    has(throwaway["note"].str(), "Give run_code network=public");

    for address in ["allowed.test", "192.0.2.1"] {
        let direct = format!("python3 -c 'import socket; socket.create_connection((\"{address}\", 5432))'");
        has(inside(&server, "none", &direct)["note"].str(), "this sandbox has no network. sandbox_update");
    }
}

#[test]
fn a_workspace_below_var_tmp_keeps_its_path() {
    let place = tempfile::tempdir_in("/var/tmp").unwrap();
    set_mode(place.path(), 0o755);
    let mut setup = Setup::new("");
    let workspace = place.path().join("work").display().to_string();
    setup.config = setup.config.replace("\"workspace\"", &format!("{workspace:?}"));
    assert_eq!(setup.start().sh("pwd -P; ls -A /tmp"), format!("{workspace}\n"));
}
