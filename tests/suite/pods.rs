//! Sandboxes as pods, and the server's own image, in a real cluster. `again.rs` has the tests that they share.

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};

use crate::sandboxes::{create, inside, listed, sh};
use crate::snapshots::{contents, delete, forget, fork, restore, save};
use crate::support::cluster::{self, Namespace, apply, kubectl, nft};
use crate::support::flow::Flow;
use crate::support::images::{Archive, ImageRegistry, busybox};
use crate::support::registry::Registry;
use crate::support::*;

#[test]
#[ignore = "it needs scripts/test --cluster"]
fn a_pod_is_restricted_has_its_size_and_no_credential_and_a_stop_keeps_only_its_claim() {
    let namespace = Namespace::new();
    let setup = Setup::new("sandboxes.sizes.small = { memory_mb = 100, cpus = 0.05, disk_mb = 30 }");
    let server = namespace
        .allow(setup, "storage_class = \"sized\"\nnode_selector.\"kubernetes.io/hostname\" = \"node\"")
        .start();
    let created = server.facts("sandbox_create", json!({ "name": "a", "size": "small" }));
    assert_eq!((&created["unenforced_limits"], &created["disk_mb"]), (&json!(["tasks"]), &json!(30)));
    let size = json!({ "cpu": "50m", "memory": "100Mi" });
    let resources = namespace.kubectl("get pods -o 'jsonpath={.items[0].spec.containers[0].resources}'");
    assert_eq!(resources, json!({ "limits": size, "requests": size }).to_string());

    assert_eq!(sh(&server, "a", "id -un; cd; pwd; echo kept >file; ! env | grep KUBERNETES"), "agent\n/home/agent\n");
    server.denied("a", "ls /run/secrets/kubernetes.io", "No such file");
    server.denied("a", "touch /run/mcp-sandbox/worker/x", "Read-only");
    has(inside(&server, "a", "touch /usr/x")["note"].str(), "In a pod you are not root");
    has(inside(&server, "a", "sleep 1; head -c 40M /dev/zero >big")["note"].str(), "its limit of 30 MB");
    assert_eq!(inside(&server, "a", "rm big; python3 -c 'x = b\"x\" * 300_000_000'")["reason"], "memory");
    assert_ne!(server.run(&format!("cat {}", server.setup.path("kubeconfig").display()))["exit_code"], 0);
    let token =
        serde_json::from_str::<Value>(&read(server.setup.path("kubeconfig"))).unwrap()["users"][0]["user"]["token"]
            .take();
    assert_eq!(run(Command::new("grep").args(["-rqF", token.str()]).arg(server.setup.path("state"))).code, 1);

    server.facts("sandbox_stop", json!({ "sandbox": "a" }));
    assert_eq!((namespace.names("pods").len(), namespace.names("pvc").len()), (0, 1));
    assert_eq!(sh(&server, "a", "cat ~/file"), "kept\n");
    delete(&server, "a");
    assert_eq!((namespace.names("pods").len(), namespace.names("pvc").len()), (0, 0));
}

fn saves_restores_and_forks(class: &str, is_copied: bool) {
    let namespace = Namespace::new();
    let server = namespace.allow(Setup::new(""), &format!("storage_class = \"{class}\"")).start();
    create(&server, "a");
    sh(&server, "a", "mkdir d; echo 1 | tee d/a ~/home /tmp/t; ln -s /etc/passwd link; chmod 551 d");
    let first = contents(&server, "a");
    assert_eq!(save(&server, "a", "one")["note"].str().contains("the files were copied"), is_copied);
    let job = inside(&server, "a", "rm link; echo 2 | tee ~/home")["job"].take();
    fork(&server, "b", "a@one");
    restore(&server, "a", "one");
    assert_eq!((contents(&server, "a"), &server.job(&job)["stdout"]), (first.clone(), &json!("2\n")));
    forget(&server, "a", "one");
    assert_eq!(namespace.names("pvc").len(), 2);
    delete(&server, "a");
    assert_eq!((namespace.names("pvc").len(), contents(&server, "b")), (1, first));
}

#[test]
#[ignore = "it needs scripts/test --cluster"]
fn snapshots_and_forks_are_clones_where_the_storage_clones() {
    saves_restores_and_forks("cloning", false);
}

#[test]
#[ignore = "it needs scripts/test --cluster"]
fn they_are_copies_where_it_ignores_the_request_to() {
    saves_restores_and_forks("plain", true);
}

#[test]
#[ignore = "it needs scripts/test --cluster"]
fn they_are_copies_where_it_refuses_to() {
    saves_restores_and_forks("sized", true);
}

#[test]
#[ignore = "it needs scripts/test --cluster"]
fn a_pod_keeps_its_images_digest_and_variables_and_only_an_allowed_image_runs() {
    let namespace = Namespace::new();
    let registry = ImageRegistry::open();
    let server = namespace.allow(registry.allow(Setup::new("")), "").start();
    let push = |version: &str| {
        let layers = [busybox(), Archive::new().file("version", version).layer()];
        registry.push_with("app:1", &layers, images::ARCHITECTURE, &["PATH=/own:/bin", "OWN=value"]);
    };
    push("first");
    let image = registry.name("app:1");
    assert_eq!(server.facts("sandbox_create", json!({ "name": "a", "image": image }))["image"], image);
    server.facts("sandbox_stop", json!({ "sandbox": "a" }));
    push("second");
    run(Command::new("ctr").args(["--namespace", "k8s.io", "images", "remove", &image])).ok();
    assert_eq!(sh(&server, "a", "cat /version; echo \" $OWN ${PATH#*:/own}\""), "first value :/bin\n");

    let absent = json!({ "name": "b", "image": registry.name("absent") });
    server.refuses("sandbox_create", absent, Kind::Unavailable, "/absent:latest");
    assert_eq!((namespace.names("pods").len(), namespace.names("pvc").len()), (1, 1));

    // As a shell that shares the runner's user could.
    let mut server = server;
    let record = "state/runner/sandboxes/a/sandbox.json";
    server.facts("sandbox_stop", json!({ "sandbox": "a" }));
    server.stop("TERM");
    write(server.setup.path(record), read(server.setup.path(record)).replace(&image, cluster::IMAGE));
    server.launch();
    server.refuses("run_command", json!({ "sandbox": "a", "command": "true" }), Kind::Unavailable, "sandboxes.images");
}

#[test]
#[ignore = "it needs scripts/test --cluster"]
fn a_default_image_that_lacks_a_program_is_named() {
    let namespace = Namespace::new();
    let registry = ImageRegistry::open();
    let program = |all: Archive, name: &str, path: &str| {
        all.add(tar::EntryType::Regular, name, 0o755, "", &std::fs::read(path).unwrap())
    };
    let needed = run(Command::new("ldd").arg("/bin/dash")).ok();
    let libraries = needed.split_whitespace().filter(|word| word.starts_with('/'));
    let only_sh =
        libraries.fold(program(Archive::new(), "bin/sh", "/bin/dash"), |all, path| program(all, &path[1..], path));
    for (name, layer, reason) in
        [("sh", only_sh, "image has no cat"), ("none", Archive::new().file("a", ""), "may lack sh")]
    {
        let mut setup = namespace.allow(Setup::new(""), "");
        setup.config = setup.config.replace(cluster::IMAGE, &registry.push(name, &[layer.layer()]));
        setup.start().setup.cli(&["doctor"]).fails(reason);
    }
}

#[test]
#[ignore = "it needs scripts/test --cluster"]
fn with_the_host_workspace_as_a_pod_git_packages_and_pause_work_without_bubblewrap() {
    let namespace = Namespace::new();
    let host = git_host::GitHost::start();
    let registry = Registry::start();
    registry.add_npm("tiny", "1.0.0", json!({}));
    registry.add_source("small", "");
    let packages =
        registry.setup("").config.lines().filter(|line| line.starts_with("sandboxes.")).collect::<Vec<_>>().join("\n");
    let mut setup = namespace.allow(host.setup(&packages, ""), "host_workspace = \"small\"");
    let refusing = write_program(setup.path("bin/bwrap"), "#!/bin/sh\nexit 1\n");
    setup.env.push(("PATH".into(), format!("{}:/usr/bin:/bin", refusing.parent().unwrap().display())));
    let server = setup.start();
    server.git(
        "",
        &format!(
            "git clone -q {} app; cd app; git commit -qm New --allow-empty; git push -q origin HEAD:agent/new",
            host.url("app.git")
        ),
    );
    assert_eq!(host.git("log -1 --format=%s agent/new"), "New");

    create(&server, "a");
    for (language, package, code, printed) in [
        ("javascript", "tiny", "import tiny from 'tiny'; console.log(tiny)", "tiny 1.0.0\n"),
        ("python", "small", "import small; print(small.__name__)", "small\n"),
    ] {
        let ran = server
            .finished("run_code", json!({ "sandbox": "a", "language": language, "packages": [package], "code": code }));
        assert_eq!(ran["stdout"], printed, "{ran}");
    }
    assert_eq!(server.facts("run_code", json!({ "code": "6 * 7" }))["value"], "42");
    assert_eq!(sh(&server, "a", "python3 -c 'import small'; node -p 'require(\"tiny\")'"), "tiny 1.0.0\n");

    let job = server.start_job("", "sleep 701");
    server.start_job("a", "sleep 701");
    server.press("pause", "");
    assert_eq!((server.pids("sleep 701"), namespace.names("pods")), (vec![], vec![]));
    server.press("resume", "");
    assert_eq!([&listed(&server)[0]["state"], &server.job(&job)["reason"]], ["stopped", "owner"]);
}

#[test]
#[ignore = "it needs scripts/test --cluster"]
fn under_gvisor_a_job_is_killed_with_all_that_it_has_started() {
    // Debian lacks the shim that a pod would need. So the whole server runs there, and the job in its host workspace.
    let mut runsc = Command::new("runsc");
    runsc.args(["--network=none", "--ignore-cgroups", "do"]).arg(std::env::var_os("CLUSTER_PROGRAM").unwrap());
    runsc.args(["stdio", "--no-isolation", "--state-dir", "/tmp/state", "--workspace", "/tmp/workspace"]);
    let mut gvisor = Process(runsc.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap());
    let mut input = gvisor.0.stdin.take().unwrap();
    let mut lines = BufReader::new(gvisor.0.stdout.take().unwrap()).lines();
    writeln!(
        input,
        "{}\n{}",
        server::initialize("2025-11-25"),
        json!({ "jsonrpc": "2.0", "method": "notifications/initialized" })
    )
    .unwrap();
    lines.next();
    let mut call = |name: &str, arguments: Value| {
        let params = json!({ "name": name, "arguments": arguments });
        writeln!(input, "{}", json!({ "jsonrpc": "2.0", "id": 2, "method": "tools/call", "params": params })).unwrap();
        serde_json::from_str::<Value>(&lines.next().unwrap().unwrap()).unwrap()["result"]["structuredContent"].take()
    };
    has(call("run_command", json!({ "command": "dmesg" }))["stdout"].str(), "gVisor");
    let [job, _] = ["setsid sleep 705 & echo started; sleep 706", "echo started; sleep 707"]
        .map(|command| call("run_command", json!({ "command": command, "wait_for": "started" }))["job"].take());
    call("control_job", json!({ "job": job, "signal": "KILL" }));
    let timed = call("run_command", json!({ "command": "setsid sleep 708 & sleep 709", "timeout_seconds": 1 }));
    assert_eq!(timed["reason"], "timeout");
    eventually("only the other job is left", || {
        call("run_command", json!({ "command": "ps -o args= -C sleep" }))["stdout"] == "sleep 707\n"
    });
}

#[test]
#[ignore = "it needs scripts/test --cluster"]
fn doctor_checks_the_rights_the_policy_and_the_storage() {
    let namespace = Namespace::new();
    let server = namespace.allow(Setup::new(""), "").start();
    let report = server.setup.cli(&["doctor"]).ok();
    for line in
        ["ok    cluster", "could not reach past the network policy", "NOT enforced; snapshots and forks are COPIED"]
    {
        has(&report, line);
    }
    namespace.kubectl(r#"patch role server --type json -p '[{"op": "remove", "path": "/rules/1/verbs/0"}]'"#);
    server.setup.cli(&["doctor"]).fails("its credential may not: get pods/exec");
    assert_eq!(listed(&server).len(), 0);
}

#[test]
#[ignore = "it needs scripts/test --cluster"]
fn the_manifests_bring_up_the_image_and_a_client_signs_in_and_runs_a_command() {
    let _cluster = Namespace::new();
    let own = |arguments: &str| kubectl(&format!("--namespace mcp-sandbox-server {arguments}"));
    let small = "sandboxes.sizes.medium.cpus = 0.05\n    [sandboxes.kubernetes]";
    apply(&cluster::manifest("sandboxes.yaml"));
    apply(&cluster::manifest("server.yaml").replace("[sandboxes.kubernetes]", small));
    run(&mut own(&format!("create secret generic secrets --from-literal 'admin-password={PASSWORD}'"))).ok();
    run(&mut own("rollout status deployment/server --timeout 100s")).ok();
    let address = run(&mut own("get pods -o 'jsonpath={.items[0].status.podIP}'")).ok();
    nft(&format!("add element ip cluster exempt {{ {address} }}"));
    let _forward = Process(own("port-forward service/server 8750").stdout(Stdio::null()).spawn().unwrap());
    eventually("the port is forwarded", || std::net::TcpStream::connect("127.0.0.1:8750").is_ok());

    let mut server = Setup { port: 8750, ..Setup::new("") }.elsewhere();
    server.token = Flow::new(&server).tokens()["access_token"].str().into();
    create(&server, "a");
    assert_eq!((sh(&server, "a", "id -u"), server.sh("pwd; ls /data")), ("1000\n".into(), "/workspace\n".into()));
    has(&run(&mut own("exec deployment/server -- mcp-sandbox doctor")).ok(), "ok    cluster");
    run(&mut own("exec deployment/server -- curl -fsS http://127.0.0.1:8750/health")).ok();

    run(&mut own("exec deployment/server -- kill 1")).ok();
    let ending = "get pods -o 'jsonpath={.items[0].status.containerStatuses[0].lastState.terminated.exitCode}'";
    eventually("it has stopped cleanly", || run(&mut own(ending)).ok() == "0");
    run(&mut kubectl("delete namespace mcp-sandbox mcp-sandbox-server --wait=false")).ok();
}

#[test]
#[ignore = "it needs scripts/test --cluster"]
fn a_pull_that_fails_for_a_moment_is_waited_out() {
    let namespace = Namespace::new();
    let registry = ImageRegistry::open();
    registry.push("app:1", &[busybox(), Archive::new().file("flaky", fastrand::u64(..).to_string().as_str()).layer()]);
    let port = registry.port;
    let first = std::sync::OnceLock::new();
    let flaky =
        site::Site::start(&[], move |request| match first.get_or_init(std::time::Instant::now).elapsed().as_secs() {
            0..3 => site::response(503, "", ""),
            _ => request.forward(port),
        });
    let allowed = format!("sandboxes.images = [\"localhost:{}/*\"]", flaky.port);
    let server = namespace.allow(Setup::new(&allowed), "").start();
    server.facts("sandbox_create", json!({ "name": "a", "image": format!("localhost:{}/app:1", flaky.port) }));
    eventually("it runs", || listed(&server)[0]["state"] == "running");
    has(&namespace.kubectl("get events"), "ErrImagePull");
    sh(&server, "a", "test -s /flaky");
}

#[test]
#[ignore = "it needs scripts/test --cluster"]
fn a_pod_gets_onto_a_tainted_node_with_the_owners_annotations_and_priority() {
    let namespace = Namespace::alone();
    let keys = "tolerations = [{ key = \"agents\", operator = \"Exists\", effect = \"NoSchedule\" }]\n\
                annotations.\"karpenter.sh/do-not-disrupt\" = \"true\"\npriority_class = \"agents\"";
    namespace.kubectl("create priorityclass agents --value 10");
    let server = namespace.allow(Setup::new(""), keys).start();
    namespace.kubectl("taint nodes --all agents=yes:NoSchedule");
    let created = server.call("sandbox_create", json!({ "name": "a" }));
    let forked = server.call("sandbox_create", json!({ "name": "b", "from": "a" }));
    namespace.kubectl("taint nodes --all agents-");
    assert_eq!(
        [&created["structuredContent"]["state"], &forked["structuredContent"]["state"]],
        ["running"; 2],
        "{forked}"
    );
    let pods: Value = serde_json::from_str(&namespace.kubectl("get pods -o json")).unwrap();
    let pod = &pods["items"][0];
    assert_eq!(pod["metadata"]["annotations"]["karpenter.sh/do-not-disrupt"], "true");
    assert_eq!(pod["spec"]["priority"], 10);
}

#[test]
#[ignore = "it needs scripts/test --cluster"]
fn two_forks_of_one_volume_are_copied_one_after_another() {
    let namespace = Namespace::new();
    let server = namespace.allow(Setup::new(""), "").start();
    create(&server, "a");
    sh(&server, "a", "echo saved >file");
    server.facts("sandbox_snapshot", json!({ "sandbox": "a", "name": "one" }));
    let copying = || {
        let pods: Value = serde_json::from_str(&namespace.kubectl("get pods -o json")).unwrap();
        let is_copying = |pod: &&Value| {
            pod["spec"]["volumes"][0]["name"] == "from"
                && pod["status"]["containerStatuses"][0]["state"]["terminated"].is_null()
        };
        pods["items"].as_array().unwrap().iter().filter(is_copying).count()
    };
    let most = std::thread::scope(|scope| {
        let server = &server;
        let forks = ["b", "c"]
            .map(|name| scope.spawn(move || server.facts("sandbox_create", json!({ "name": name, "from": "a@one" }))));
        std::iter::from_fn(|| (!forks.iter().all(|fork| fork.is_finished())).then(copying)).max()
    });
    assert_eq!(most, Some(1));
    assert_eq!([sh(&server, "b", "cat file"), sh(&server, "c", "cat file")], ["saved\n"; 2]);
}
