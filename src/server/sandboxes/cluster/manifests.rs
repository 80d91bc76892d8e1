//! Every object that the server makes. Each pod meets the Pod Security standard `restricted`.

use serde_json::{Value, json};

use super::api::{Cluster, MANAGED_BY, NAME, PROTOCOL, SANDBOX, SERVER};
use crate::base::json::{with, without_nulls};
use crate::base::portable;
use crate::protocol::cluster::{CopyClaim, DIRECTORIES, SUPPLIES, StartPod, USER_FILES, VOLUME};
use crate::protocol::error::{Error, Result};
use crate::protocol::names::SandboxId;
use crate::protocol::runner::{Limits, VERSION};

/// The container that gets the worker, and checks the network.
pub const FIRST: &str = "prepare";
pub const MAIN: &str = "sandbox";
/// An empty file at the end of the upload, for which the first container waits.
pub const ARRIVED: &str = "arrived";
pub const POLICY: &str = "mcp-sandbox-deny-all";
/// What a copy's pod says if its claim came with the files.
pub const CLONED: &str = "cloned";
pub const COPY_SECONDS: u64 = 1800;
const USER: u32 = 1000;

/// The command line of one of the runner's steps in a pod.
pub fn step(name: &str) -> Result<Vec<String>> {
    let program = portable::command().map_err(|error| Error::internal(format!("The worker is not found: {error}")))?;
    Ok(program.into_iter().chain(["runner", "pod", name].map(Into::into)).collect())
}

pub fn policy() -> Value {
    json!({
        "metadata": { "name": POLICY },
        "spec": { "podSelector": { "matchLabels": { MANAGED_BY: "mcp-sandbox" } }, "policyTypes": ["Ingress", "Egress"] },
    })
}

impl Cluster {
    pub(super) fn metadata(&self, id: &SandboxId, sandbox: &SandboxId, name: &str) -> Value {
        json!({
            "name": self.name(id),
            "labels": { MANAGED_BY: "mcp-sandbox", SERVER: self.id, SANDBOX: sandbox },
            "annotations": { NAME: name, PROTOCOL: VERSION.to_string() },
        })
    }

    pub(super) fn claim(&self, metadata: Value, size: &str, source: Option<&str>) -> Value {
        let spec = json!({
            "accessModes": ["ReadWriteOnce"],
            "storageClassName": self.settings.storage_class,
            "resources": { "requests": { "storage": size } },
            "dataSource": source.map(|name| json!({ "kind": "PersistentVolumeClaim", "name": name })),
        });
        json!({ "metadata": metadata, "spec": without_nulls(spec) })
    }

    /// `options` are for its worker.
    pub(super) fn sandbox_pod(
        &self,
        start: &StartPod,
        image: &str,
        limits: Limits,
        options: Vec<String>,
    ) -> Result<Value> {
        let node = if self.settings.allow_node_traffic { "" } else { "--node=$NODE" };
        let wait = format!(
            "trap exit TERM; for program in cat cp mkdir rm sleep sync tar; do command -v $program >/dev/null || \
             {{ echo \"mcp-sandbox: sandboxes.kubernetes.image has no $program. The owner must choose another.\"; exit 1; }}; \
             done; until [ -e {SUPPLIES}/{ARRIVED} ]; do sleep 0.05; done; exec \"$@\" {node}"
        );
        let first = json!({
            "command": ([vec!["sh".into(), "-c".into(), wait, "sh".into()], step("prepare")?].concat()),
            "env": [{ "name": "NODE", "valueFrom": { "fieldRef": { "fieldPath": "status.hostIP" } } }],
            "volumeMounts": [{ "name": "supplies", "mountPath": SUPPLIES }, { "name": "claim", "mountPath": VOLUME }],
        });
        let supplied = [SUPPLIES, "/template"].into_iter().chain(USER_FILES).map(|path| {
            let part = path.strip_prefix(SUPPLIES).unwrap_or(path).trim_start_matches('/');
            json!({ "name": "supplies", "mountPath": path, "subPath": part, "readOnly": true })
        });
        let claimed = DIRECTORIES.map(|(part, path)| json!({ "name": "claim", "mountPath": path, "subPath": part }));
        let mounts: Vec<Value> =
            supplied.chain(claimed).chain([json!({ "name": "memory", "mountPath": "/dev/shm" })]).collect();
        let main =
            json!({ "command": ([step("start")?, options].concat()), "workingDir": "/", "volumeMounts": mounts });
        let half_of_memory = format!("{}Ki", limits.memory_mb * 1024 / 2);
        let spec = json!({
            "initContainers": [container(FIRST, &self.settings.image.to_string(), limits, first)],
            "containers": [container(MAIN, image, limits, main)],
            "volumes": [
                { "name": "claim", "persistentVolumeClaim": { "claimName": self.name(&start.claim) } },
                { "name": "supplies", "emptyDir": {} },
                { "name": "memory", "emptyDir": { "medium": "Memory", "sizeLimit": half_of_memory } },
            ],
        });
        Ok(self.pod(self.metadata(&start.sandbox, &start.sandbox, &start.name), spec))
    }

    /// The pod that fills a new claim. It has that claim's name.
    pub(super) fn copy_pod(&self, copy: &CopyClaim, may_be_clone: bool, limits: Limits) -> Value {
        let script = format!(
            "trap exit TERM; if {may_be_clone} && [ -d /to/files ]; then printf {CLONED} >/dev/termination-log; \
             else cp -a /from/files /to/; fi; rm -rf /to/jobs; if [ -d /jobs/jobs ]; then cp -a /jobs/jobs /to/; fi; sync"
        );
        let claims = [("from", Some(&copy.from)), ("to", Some(&copy.to)), ("jobs", copy.jobs.as_ref())];
        let (mounts, volumes): (Vec<Value>, Vec<Value>) = claims
            .into_iter()
            .filter_map(|(name, claim)| {
                let volume = json!({ "name": name, "persistentVolumeClaim": { "claimName": self.name(claim?) } });
                Some((json!({ "name": name, "mountPath": format!("/{name}"), "readOnly": name != "to" }), volume))
            })
            .unzip();
        let copier = json!({ "command": ["sh", "-ec", script], "volumeMounts": mounts });
        let containers = [container(MAIN, &self.settings.image.to_string(), limits, copier)];
        let spec = json!({ "containers": containers, "volumes": volumes, "activeDeadlineSeconds": COPY_SECONDS });
        self.pod(self.metadata(&copy.to, &copy.sandbox, &copy.name), spec)
    }

    fn pod(&self, mut metadata: Value, spec: Value) -> Value {
        if let Some(own) = metadata.get_mut("annotations") {
            *own = with(json!(self.settings.annotations), own.take());
        }
        // The worker is the server's own program.
        let architecture = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };
        let nodes = json!({ "kubernetes.io/os": "linux", "kubernetes.io/arch": architecture });
        let common = json!({
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": 3,
            "automountServiceAccountToken": false,
            "enableServiceLinks": false,
            "hostname": "sandbox",
            // So a lookup fails at once, where the policy would leave it to time out.
            "dnsPolicy": "None",
            "dnsConfig": { "nameservers": ["127.0.0.1"] },
            "runtimeClassName": self.settings.runtime_class,
            "priorityClassName": self.settings.priority_class,
            "tolerations": self.settings.tolerations,
            "nodeSelector": with(nodes, json!(self.settings.node_selector)),
            "securityContext": {
                "runAsNonRoot": true,
                "runAsUser": USER,
                "runAsGroup": USER,
                "fsGroup": USER,
                // Otherwise each start would change the mode of every file.
                "fsGroupChangePolicy": "OnRootMismatch",
                "seccompProfile": { "type": "RuntimeDefault" },
            },
        });
        json!({ "metadata": metadata, "spec": with(spec, common) })
    }
}

fn container(name: &str, image: &str, limits: Limits, rest: Value) -> Value {
    let size = json!({ "cpu": format!("{:.0}m", limits.cpus * 1000.0), "memory": format!("{}Mi", limits.memory_mb) });
    let common = json!({
        "name": name,
        "image": image,
        "imagePullPolicy": "IfNotPresent",
        "resources": { "requests": size, "limits": size },
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {
            "allowPrivilegeEscalation": false,
            "readOnlyRootFilesystem": true,
            "capabilities": { "drop": ["ALL"] },
        },
    });
    with(common, rest)
}
