//! The cluster in which sandboxes run.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::image_name::ImageName;
use super::size::Size;

const SERVICE_ACCOUNT_TOKEN: &str = "/var/run/secrets/kubernetes.io/serviceaccount/token";

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
#[cfg_attr(not(feature = "kubernetes"), expect(dead_code, reason = "it is read so that it can be refused"))]
pub struct Kubernetes {
    #[serde(default = "usual_namespace")]
    pub namespace: String,
    /// If this is not set, the server uses its own service account.
    pub kubeconfig_file: Option<PathBuf>,
    /// The image for a sandbox that names none, and for what the server itself runs in a pod.
    pub image: ImageName,
    pub runtime_class: Option<String>,
    pub storage_class: Option<String>,
    #[serde(default)]
    pub node_selector: BTreeMap<String, String>,
    #[serde(default)]
    pub tolerations: Vec<Toleration>,
    /// Each pod gets these annotations, such as those that keep an autoscaler from evicting it.
    #[serde(default)]
    pub annotations: BTreeMap<String, String>,
    pub priority_class: Option<String>,
    /// A pod that reaches its own node is no sign that the policy is not enforced.
    #[serde(default)]
    pub allow_node_traffic: bool,
    /// If this is set, the host workspace is a pod of this size.
    pub host_workspace: Option<Size>,
}

/// A toleration, as in a pod's manifest.
#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Toleration {
    key: Option<String>,
    operator: Option<Operator>,
    value: Option<String>,
    effect: Option<Effect>,
    toleration_seconds: Option<i64>,
}

#[derive(Clone, Serialize, Deserialize)]
enum Operator {
    Equal,
    Exists,
}

#[derive(Clone, Serialize, Deserialize)]
enum Effect {
    NoSchedule,
    PreferNoSchedule,
    NoExecute,
}

impl Kubernetes {
    pub fn secrets(&self) -> Vec<PathBuf> {
        let file = self.kubeconfig_file.clone().unwrap_or(SERVICE_ACCOUNT_TOKEN.into());
        named_by(&file).into_iter().chain([file]).collect()
    }
}

/// A kubeconfig can leave its key or token in a file of its own.
#[cfg(feature = "kubernetes")]
fn named_by(kubeconfig: &std::path::Path) -> Vec<PathBuf> {
    let users = kube::config::Kubeconfig::read_from(kubeconfig).into_iter().flat_map(|config| config.auth_infos);
    let files = users.filter_map(|user| user.auth_info).flat_map(|user| [user.client_key, user.token_file]);
    files.flatten().map(Into::into).collect()
}

#[cfg(not(feature = "kubernetes"))]
fn named_by(_: &std::path::Path) -> Vec<PathBuf> {
    Vec::new()
}

fn usual_namespace() -> String {
    "mcp-sandbox".into()
}
