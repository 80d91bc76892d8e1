//! What `doctor` asks of the cluster itself.

use anyhow::ensure;
use k8s_openapi::api::authorization::v1::SelfSubjectAccessReview as Review;
use k8s_openapi::api::core::v1::PersistentVolumeClaim as Claim;
use kube::api::PostParams;
use kube::{Api, ResourceExt};
use serde_json::json;

use super::api::{Cluster, NAME, SANDBOX, call};
use crate::base::text::list;
use crate::protocol::runner::SandboxInfo;

/// Each group, resource and verbs. `deploy/kubernetes/sandboxes.yaml` grants just these.
const RIGHTS: [(&str, &str, &str); 5] = [
    ("", "pods", "get list create delete"),
    ("", "pods/exec", "get create"),
    ("", "persistentvolumeclaims", "get list create patch delete"),
    ("", "events", "list"),
    ("networking.k8s.io", "networkpolicies", "list create"),
];

impl Cluster {
    /// Fails for a right that it lacks. Returns what it has and should not.
    pub async fn check_rights(&self) -> anyhow::Result<Option<&'static str>> {
        let mut lacking = Vec::new();
        for (group, resource, verbs) in RIGHTS {
            for verb in verbs.split(' ') {
                if !self.may(&self.settings.namespace, group, resource, verb).await? {
                    lacking.push(format!("{verb} {resource}"));
                }
            }
        }
        ensure!(
            lacking.is_empty(),
            "in the namespace {}, its credential may not: {}. Check sandboxes.kubernetes.namespace, and that it is bound to the Role of deploy/kubernetes/sandboxes.yaml",
            self.settings.namespace,
            list(lacking)
        );
        Ok(self.may("kube-system", "", "pods", "create").await?.then_some("create pods in kube-system"))
    }

    /// This server's claims that are none of these sandboxes'.
    pub async fn stray_claims(&self, sandboxes: &[SandboxInfo]) -> anyhow::Result<Vec<String>> {
        let is_known = |claim: &Claim| {
            let name = claim.annotations().get(NAME).map_or("", String::as_str);
            // A broken sandbox's id is not known.
            let has = |info: &SandboxInfo| match info.spec {
                Some(_) => claim.labels().get(SANDBOX) == Some(&info.id.to_string()),
                None => info.name.as_str() == name,
            };
            // The installer and the host workspace are not listed.
            name.starts_with('.') || sandboxes.iter().any(has)
        };
        let claims = self.list::<Claim>(None).await?.into_iter();
        Ok(claims
            .filter(|claim| claim.metadata.deletion_timestamp.is_none() && !is_known(claim))
            .map(|claim| claim.name_any())
            .collect())
    }

    async fn may(&self, namespace: &str, group: &str, resource: &str, verb: &str) -> anyhow::Result<bool> {
        let (resource, part) = resource.split_once('/').unwrap_or((resource, ""));
        let asked =
            json!({ "namespace": namespace, "group": group, "resource": resource, "subresource": part, "verb": verb });
        let review: Review = serde_json::from_value(json!({ "spec": { "resourceAttributes": asked } }))?;
        let answer = call(Api::all(self.client.clone()).create(&PostParams::default(), &review)).await?;
        Ok(answer.status.is_some_and(|status| status.allowed))
    }
}
