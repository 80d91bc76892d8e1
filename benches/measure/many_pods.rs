//! What many pods cost one server. The cluster is `benches/baseline/cluster.mjs`, and each pod there is only a worker.

use std::process::Command;

use crate::load::*;
use crate::support::server::SERVER;
use crate::support::usage::{descriptors, mib};
use crate::support::*;

pub fn main() {
    raise_descriptor_limit();
    let port = free_port();
    let config = "limits = { calls_per_minute = 0, sandboxes_per_hour = 0 }\nsandboxes.max = 1000";
    let setup =
        Setup::new(&format!("{config}\n[sandboxes.kubernetes]\nimage = \"none\"\nkubeconfig_file = \"kubeconfig\""));
    let kubeconfig = json!({
        "current-context": "fake",
        "clusters": [{ "name": "fake", "cluster": { "server": format!("http://127.0.0.1:{port}") } }],
        "contexts": [{ "name": "fake", "context": { "cluster": "fake" } }],
    });
    write(setup.path("kubeconfig"), kubeconfig.to_string());
    let mut cluster = Command::new(std::env::var("NODE").unwrap_or("node".into()));
    cluster.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/benches/baseline/cluster.mjs"));
    let _cluster = Process::start(cluster.args([&port.to_string(), SERVER]).arg(setup.path("pods")));
    eventually("the cluster listens", || std::net::TcpStream::connect(("127.0.0.1", port)).is_ok());
    let server = setup.start();

    println!(
        "| Pods | Memory, MiB | Descriptors | Idle CPU, % of a core | `sandbox_list`, ms | CPU for a command, ms |"
    );
    println!("|---|---|---|---|---|---|");
    let mut made = 0;
    for count in [10, 100, 1000] {
        (made..count).for_each(|number| drop(server.facts("sandbox_create", json!({ "name": format!("s{number}") }))));
        made = count;
        let own = [vec![server.pid()], server.pids("mcp-sandbox runner")].concat();
        let cpu_ms = |work: &dyn Fn()| {
            let before = cpu_ms(&own);
            work();
            cpu_ms(&own) - before
        };
        let idle = cpu_ms(&|| sleep(20.0)) / 200.0;
        let list = median_ms(6, || timed(|| server.call("sandbox_list", json!({}))));
        let command = |number: usize| json!({ "sandbox": format!("s{}", number % count), "command": "true" });
        let busy = cpu_ms(&|| {
            drop(parallel(16, |thread| {
                (0..125).for_each(|round| drop(server.facts("run_command", command(thread * 125 + round))))
            }))
        }) / 2000.0;
        let memory: f64 = own.iter().map(|&pid| mib(pid, "smaps_rollup", "Pss")).sum();
        let open: usize = own.iter().copied().map(descriptors).sum();
        println!("| {count} | {memory:.0} | {open} | {idle:.1} | {list:.0} | {busy:.2} |");
    }
}

fn cpu_ms(pids: &[u32]) -> f64 {
    let ticks = |pid: &u32| {
        let stat = read(format!("/proc/{pid}/stat"));
        stat.rsplit_once(") ")
            .unwrap()
            .1
            .split(' ')
            .skip(11)
            .take(2)
            .map(|ticks| ticks.parse::<f64>().unwrap())
            .sum::<f64>()
    };
    pids.iter().map(ticks).sum::<f64>() * 10.0
}
