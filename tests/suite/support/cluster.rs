//! The cluster that `tests/cluster/run` has started, and a namespace in it for each test.

use std::process::Command;
use std::sync::{RwLock, RwLockReadGuard, RwLockWriteGuard};

use super::*;

/// Built from the `Containerfile`.
pub const IMAGE: &str = "registry.example.com/mcp-sandbox:1";

static CLUSTER: RwLock<()> = RwLock::new(());

/// Made from the manual's manifest. Its pods are deleted when this is dropped.
pub struct Namespace {
    pub name: String,
    _shared: Option<RwLockReadGuard<'static, ()>>,
    _alone: Option<RwLockWriteGuard<'static, ()>>,
}

pub fn file(name: &str) -> PathBuf {
    Path::new(&std::env::var_os("CLUSTER").expect("there is no cluster: run scripts/test --cluster")).join(name)
}

pub fn manifest(name: &str) -> String {
    read(Path::new(env!("CARGO_MANIFEST_DIR")).join("deploy/kubernetes").join(name))
}

/// As the cluster's admin.
pub fn kubectl(arguments: &str) -> Command {
    let mut command = Command::new("kubectl");
    command.args(shlex::split(arguments).unwrap());
    command
}

pub fn apply(manifest: &str) {
    run_with(&mut kubectl("apply --validate=false -f -"), manifest.as_bytes()).ok();
}

pub fn nft(command: &str) {
    run(Command::new("nft").arg(command)).ok();
}

impl Namespace {
    pub fn new() -> Self {
        Self::make(Some(CLUSTER.read().unwrap_or_else(|poisoned| poisoned.into_inner())), None)
    }

    /// For a test that disturbs the whole cluster. No other runs meanwhile.
    pub fn alone() -> Self {
        Self::make(None, Some(CLUSTER.write().unwrap_or_else(|poisoned| poisoned.into_inner())))
    }

    fn make(_shared: Option<RwLockReadGuard<'static, ()>>, _alone: Option<RwLockWriteGuard<'static, ()>>) -> Self {
        let name = format!("test-{}", fastrand::u32(..));
        let account =
            format!("---\n{{apiVersion: v1, kind: ServiceAccount, metadata: {{name: default, namespace: {name}}}}}");
        // The controller makes that too, so one of the two may find it there.
        let made = manifest("sandboxes.yaml").replace("mcp-sandbox", &name);
        apply(&made);
        run_with(&mut kubectl("create --validate=false -f -"), account.as_bytes());
        Self { name, _shared, _alone }
    }

    #[track_caller]
    pub fn kubectl(&self, arguments: &str) -> String {
        run(&mut kubectl(&format!("--namespace {} {arguments}", self.name))).ok()
    }

    /// The names of the objects of this kind that are not being deleted.
    pub fn names(&self, kind: &str) -> Vec<String> {
        let listed: Value = serde_json::from_str(&self.kubectl(&format!("get {kind} -o json"))).unwrap();
        let kept =
            listed["items"].as_array().unwrap().iter().filter(|item| item["metadata"]["deletionTimestamp"].is_null());
        kept.map(|item| item["metadata"]["name"].str().to_owned()).collect()
    }

    /// Gives a server the Role's rights and no others. `keys` go into its table.
    pub fn allow(&self, mut setup: Setup, keys: &str) -> Setup {
        let kubeconfig = json!({
            "current-context": "test",
            "clusters": [{ "name": "test", "cluster": { "server": "https://127.0.0.1", "certificate-authority": file("tls.crt") } }],
            "users": [{ "name": "test", "user": { "token": self.kubectl("create token server") } }],
            "contexts": [{ "name": "test", "context": { "cluster": "test", "user": "test" } }],
        });
        set_mode(write(setup.path("kubeconfig"), kubeconfig.to_string()), 0o600);
        for size in ["small", "medium", "large"] {
            if !setup.config.contains(&format!("sizes.{size}")) {
                setup.config += &format!("\n[sandboxes.sizes.{size}]\ncpus = 0.05\nmemory_mb = 512");
            }
        }
        let name = &self.name;
        setup.config += &format!(
            "\n[sandboxes.kubernetes]\nnamespace = \"{name}\"\nkubeconfig_file = \"kubeconfig\"\nimage = \"{IMAGE}\"\n{keys}\n"
        );
        // It has no symbols, and each pod is sent a copy.
        Setup { program: std::env::var_os("CLUSTER_PROGRAM").unwrap().into(), ..setup }
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        run(&mut kubectl(&format!("--namespace {} delete pods --all --wait=false", self.name)));
    }
}
