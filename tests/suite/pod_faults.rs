//! Pods in a cluster that does not enforce its policy, that loses its API server, or that ends or cannot start a pod.

use std::path::PathBuf;

use crate::sandboxes::{create, inside, listed, sh};
use crate::support::cluster::{self, Namespace, apply, kubectl, nft};
use crate::support::*;

const WAITS: &str = "until [ -e go ]; do sleep 0.1; done; echo done";

fn with_sandbox(namespace: &Namespace, config: &str) -> Server {
    let server = namespace.allow(Setup::new(config), "").start();
    create(&server, "a");
    server
}

#[track_caller]
fn finishes(server: &Server, job: &Value) {
    server.texts("write_file", json!({ "sandbox": "a", "path": "go", "content": "" }));
    assert_eq!(server.finished("read_job", json!({ "job": job }))["stdout"], "started\ndone\n");
    sh(server, "a", "rm go");
}

/// Does its work when it is dropped, so that a failed test leaves the cluster whole.
struct Undo<F: Fn()>(F);

impl<F: Fn()> Drop for Undo<F> {
    fn drop(&mut self) {
        self.0();
    }
}

#[test]
#[ignore = "it needs scripts/test --cluster"]
fn a_cluster_that_does_not_enforce_the_policy_is_found_out() {
    let namespace = Namespace::alone();
    let server = with_sandbox(&namespace, "");
    assert_eq!(inside(&server, "a", "curl -sk --noproxy '*' -m 1 https://10.96.0.1")["exit_code"], 28);
    server.facts("sandbox_stop", json!({ "sandbox": "a" }));

    let _undo = Undo(|| nft("flush chain ip cluster enforce; add rule ip cluster enforce ip saddr != @exempt drop"));
    nft("flush chain ip cluster enforce");
    let touch = json!({ "sandbox": "a", "command": "touch ran" });
    server.refuses("run_command", touch.clone(), Kind::Unavailable, "10.96.0.1:443");
    nft("add rule ip cluster enforce tcp dport 443 drop");
    server.refuses("sandbox_create", json!({ "name": "b" }), Kind::Unavailable, ":10250");
    assert_eq!(
        (namespace.names("pods").len(), listed(&server).len(), &listed(&server)[0]["state"]),
        (0, 1, &json!("stopped"))
    );

    let mut server = server;
    server.setup.config += "allow_node_traffic = true\n";
    server.restart();
    assert_eq!(sh(&server, "a", "ls"), "");
}

#[test]
#[ignore = "it needs scripts/test --cluster"]
fn another_policy_that_opens_a_way_out_is_refused() {
    let namespace = Namespace::new();
    let server = namespace.allow(Setup::new(""), "").start();
    let policy = |selector: Value| {
        let spec =
            json!({ "podSelector": selector, "policyTypes": ["Egress"], "egress": [{ "ports": [{ "port": 53 }] }] });
        let metadata = json!({ "name": "dns", "namespace": namespace.name });
        apply(&json!({ "apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": metadata, "spec": spec }).to_string());
    };
    policy(json!({}));
    server.refuses("sandbox_create", json!({ "name": "a" }), Kind::Unavailable, "policy dns");
    policy(json!({ "matchLabels": { "app": "other" } }));
    create(&server, "a");
    assert_eq!(namespace.names("networkpolicies"), ["dns", "mcp-sandbox-deny-all"]);
}

#[test]
#[ignore = "it needs scripts/test --cluster"]
fn a_job_survives_a_dropped_connection_and_a_restart_or_a_crash_of_the_server() {
    let namespace = Namespace::new();
    let site = site::Site::start(&[], |_| site::response(200, "", "through"));
    let mut server = with_sandbox(&namespace, &format!("sandboxes.private_hosts = [\"localhost:{}\"]", site.port));
    server.facts("sandbox_update", json!({ "sandbox": "a", "network": "public" }));
    let job = server.start_job("a", WAITS);
    let connector = |server: &Server| {
        let is_connector = |pid: &u32| read(format!("/proc/{pid}/cmdline")).ends_with("connect\0");
        server.pids("/run/mcp-sandbox").into_iter().find(is_connector).unwrap()
    };
    signal(connector(&server), "KILL");
    finishes(&server, &job);

    for signal in ["TERM", "KILL"] {
        let fetch = format!(
            "until [ -e down ]; do sleep 0.1; done; rm down; curl -s --noproxy '' http://localhost:{} >page; {WAITS}",
            site.port
        );
        let job = server.start_job("a", &fetch);
        let workspace = cluster::file("volumes").join(&namespace.names("pvc")[0]).join("files/workspace");
        let process = PathBuf::from(format!("/proc/{}", connector(&server)));
        server.stop(signal);
        eventually("the pod has seen its connection end", || !process.exists());
        write(workspace.join("down"), "");
        server.launch();
        eventually("its request goes through, with no call to wake it", || read(workspace.join("page")) == "through");
        assert_eq!(listed(&server)[0]["running_jobs"], 1);
        finishes(&server, &job);
        sh(&server, "a", "rm page");
    }
}

#[test]
#[ignore = "it needs scripts/test --cluster"]
fn a_job_survives_a_restart_of_the_api_server_and_a_stop_meanwhile_is_carried_out_later() {
    let namespace = Namespace::alone();
    let server = with_sandbox(&namespace, "");
    create(&server, "b");
    let job = server.start_job("a", WAITS);
    server.start_job("b", "sleep 702");
    let back = Undo(|| {
        std::fs::remove_file(cluster::file("hold")).unwrap();
        assert!((0..600).any(|_| run(&mut kubectl("get --raw /readyz")).code == 0 || {
            sleep(0.2);
            false
        }));
    });
    write(cluster::file("hold"), "");
    signal(read(cluster::file("api-server.pid")).trim().parse().unwrap(), "KILL");
    server.refuses("read_job", json!({ "job": job }), Kind::Unavailable, "The cluster cannot be reached");
    server.refuses(
        "sandbox_stop",
        json!({ "sandbox": "b" }),
        Kind::Unavailable,
        "A pod may still run, and is ended once the cluster answers.",
    );
    drop(back);
    finishes(&server, &job);
    eventually("the other pod is deleted", || namespace.names("pods").len() == 1);
    assert_eq!(listed(&server)[1]["state"], "stopped");
}

#[test]
#[ignore = "it needs scripts/test --cluster"]
fn an_evicted_pod_and_one_killed_for_memory_give_their_jobs_that_reason() {
    let namespace = Namespace::new();
    let server = with_sandbox(&namespace, "");
    let evicted = server.start_job("a", "sleep 703");
    let pod = namespace.names("pods").remove(0);
    let eviction = json!({ "apiVersion": "policy/v1", "kind": "Eviction", "metadata": { "name": pod } }).to_string();
    let route = format!("create --raw /api/v1/namespaces/{}/pods/{pod}/eviction -f -", namespace.name);
    run_with(&mut kubectl(&route), eviction.as_bytes()).ok();
    let ended = server.finished("read_job", json!({ "job": evicted }));
    assert_eq!((&ended["reason"], &ended["stdout"]), (&json!("evicted"), &json!("started\n")));

    // On cgroup v2, the kernel kills a whole container. Here it is made to pick the worker.
    eventually("there is a new pod", || {
        server.call("run_command", json!({ "sandbox": "a", "command": "true" }))["isError"] == false
            && namespace.names("pods").len() == 1
    });
    let bystander = server.start_job("a", "sleep 704");
    let hog = "until [ -e go ]; do sleep 0.1; done; python3 -c 'x = b\"x\" * 900_000_000'";
    server.start_job("a", &format!("echo 0 >/proc/self/oom_score_adj; {hog}"));
    for pid in server
        .pids("/run/mcp-sandbox")
        .into_iter()
        .filter(|pid| read(format!("/proc/{pid}/cmdline")).contains("--listen"))
    {
        write(format!("/proc/{pid}/oom_score_adj"), "1000");
    }
    server.texts("write_file", json!({ "sandbox": "a", "path": "go", "content": "" }));
    assert_eq!(server.finished("read_job", json!({ "job": bystander }))["reason"], "memory");
    assert_eq!(server.job(&evicted)["reason"], "evicted");
}

#[test]
#[ignore = "it needs scripts/test --cluster"]
fn a_pod_that_fits_no_node_says_why_and_pause_does_not_wait_for_it() {
    let namespace = Namespace::new();
    let server =
        namespace.allow(Setup::new("limits.max_wait_seconds = 1\nsandboxes.sizes.large.cpus = 500"), "").start();
    assert_eq!(server.facts("sandbox_create", json!({ "name": "a", "size": "large" }))["state"], "starting");
    eventually("it says why", || listed(&server)[0]["progress"].str().contains("Insufficient cpu"));
    server.press("pause", "");
    assert_eq!((namespace.names("pods").len(), namespace.names("pvc").len()), (0, 0));
}

#[test]
#[ignore = "it needs scripts/test --cluster"]
fn pause_ends_a_fork_that_is_slow_and_the_jobs_of_its_source() {
    let namespace = Namespace::new();
    let mut server = with_sandbox(&namespace, "");
    server.facts("sandbox_snapshot", json!({ "sandbox": "a", "name": "one" }));
    server.setup.config = format!("limits.max_wait_seconds = 1\n{}storage_class = \"absent\"", server.setup.config);
    server.restart();
    sh(&server, "a", "sleep 710 >/dev/null 2>&1 &");
    assert_eq!(server.facts("sandbox_create", json!({ "name": "b", "from": "a@one" }))["progress"], "copying files");
    sh(&server, "a", "true");
    server.press("pause", "");
    assert_eq!((server.pids("sleep 710"), namespace.names("pvc").len()), (vec![], 2));
}

#[test]
#[ignore = "it needs scripts/test --cluster"]
fn a_storage_class_or_a_runtime_class_that_the_cluster_lacks_is_named() {
    let namespace = Namespace::new();
    let server = namespace.allow(Setup::new("limits.max_wait_seconds = 1"), "storage_class = \"absent\"").start();
    create(&server, "a");
    eventually("it says why", || listed(&server)[0]["progress"].str().contains("\"absent\" not found"));
    let server = namespace.allow(Setup::new(""), "runtime_class = \"absent\"").start();
    server.refuses("sandbox_create", json!({ "name": "a" }), Kind::Unavailable, "RuntimeClass \"absent\" not found");
}

#[test]
#[ignore = "it needs scripts/test --cluster"]
fn an_orphaned_pod_is_removed_and_no_claim_is_removed_or_replaced_by_guess() {
    let namespace = Namespace::new();
    let mut server = with_sandbox(&namespace, "");
    let neighbour = with_sandbox(&namespace, "");
    let job = neighbour.start_job("a", WAITS);
    server.stop("TERM");
    let record = server.setup.path("state/runner/sandboxes/a");
    let aside = server.setup.path("aside");
    std::fs::rename(&record, &aside).unwrap();
    server.launch();
    eventually("its pod goes", || namespace.names("pods").len() == 1);
    finishes(&neighbour, &job);
    let report = server.setup.cli(&["doctor"]).ok();
    let stray = report.split("kept until you delete them: ").nth(1).unwrap().lines().next().unwrap().to_owned();
    assert!(namespace.names("pvc").contains(&stray));

    server.stop("TERM");
    std::fs::rename(aside, record).unwrap();
    namespace.kubectl(&format!("delete pvc {stray}"));
    server.launch();
    server.refuses(
        "run_command",
        json!({ "sandbox": "a", "command": "true" }),
        Kind::Unavailable,
        "which has its files, is not in the namespace",
    );
}

#[test]
#[ignore = "it needs scripts/test --cluster"]
fn a_host_workspace_whose_claim_the_runner_has_forgotten_gets_no_empty_one() {
    let namespace = Namespace::new();
    let mut server = namespace.allow(Setup::new(""), "host_workspace = \"small\"").start();
    server.sh("echo kept >file");
    let claims = namespace.names("pvc");
    server.stop("TERM");
    let directory = server.setup.path("state/runner/sandboxes/.host");
    let aside = server.setup.path("aside");
    std::fs::rename(&directory, &aside).unwrap();
    server.launch();
    server.refuses(
        "run_command",
        json!({ "command": "true" }),
        Kind::Unavailable,
        &format!("its files may be on {}", claims[0]),
    );
    assert_eq!(namespace.names("pvc"), claims);

    server.stop("TERM");
    std::fs::rename(aside.join("pod.json"), directory.join("pod.json")).unwrap();
    server.launch();
    assert_eq!(server.sh("cat file"), "kept\n");
}
