//! Pods in the real cluster, beside kubectl.

use crate::compare::row;
use crate::load::*;
use crate::support::cluster::{IMAGE, Namespace};
use crate::support::*;

pub fn main() {
    let namespace = Namespace::new();
    let server = namespace.allow(Setup::new("limits.calls_per_minute = 0"), "").start();
    let restricted = json!({ "spec": {
        "securityContext": { "runAsNonRoot": true, "seccompProfile": { "type": "RuntimeDefault" } },
        "containers": [{
            "name": "main",
            "image": IMAGE,
            "command": ["echo", "hi"],
            "securityContext": { "allowPrivilegeEscalation": false, "capabilities": { "drop": ["ALL"] } },
        }],
    } });
    let mut names = (0..).map(|number| format!("s{number}"));
    let times = alternately(7, |which| {
        let name = names.next().unwrap();
        let took = timed(|| match which {
            0 => {
                server.facts("sandbox_create", json!({ "name": name }));
                assert_eq!(
                    server.facts("run_command", json!({ "sandbox": name, "command": "echo hi" }))["stdout"],
                    "hi\n"
                );
            }
            _ => has(
                &namespace.kubectl(&format!(
                    "run {name} --image {IMAGE} --attach --restart Never --overrides '{restricted}'"
                )),
                "hi",
            ),
        });
        took.as_secs_f64() * 1000.0
    });
    row("A new pod to first output, ms", "`kubectl run`", times);

    let pod = namespace.names("pods").into_iter().find(|name| name.starts_with("mcp-")).unwrap();
    let target = Target::new(server.setup.port, &server.token);
    let command = json!({ "sandbox": "s0", "command": "true" });
    let times = alternately(5, |which| match which {
        0 => latency_ms(&target, 200, &call("run_command", command.clone())),
        _ => median_ms(10, || timed(|| namespace.kubectl(&format!("exec {pod} -c sandbox -- bash -c true")))),
    });
    row("A warm `run_command(\"true\")`, median ms", "`kubectl exec`", times);
}
