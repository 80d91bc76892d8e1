//! The network policy that leaves a pod only its connection. Whether the cluster enforces it, each pod tries out itself.

use std::collections::BTreeMap;

use k8s_openapi::api::networking::v1::NetworkPolicy;
use kube::ResourceExt;
use kube::api::ListParams;
use kube::core::{Selector, SelectorExt};

use super::api::{Cluster, call};
use super::manifests::{self, POLICY};
use crate::protocol::error::{Error, Result};

impl Cluster {
    /// Makes it if need be. Policies add up, so any other that lets a pod with these labels out or in is refused.
    pub(super) async fn check_policy(&self, labels: &BTreeMap<String, String>) -> Result<()> {
        let list = async || call(self.api::<NetworkPolicy>().list(&ListParams::default())).await;
        let mut policies = list().await?.items;
        if policies.iter().all(|policy| policy.name_any() != POLICY) {
            self.create::<NetworkPolicy>(manifests::policy()).await?;
            policies = list().await?.items;
        }
        let mut denies_all = false;
        for (name, spec) in policies.into_iter().filter_map(|policy| Some((policy.name_any(), policy.spec?))) {
            if Selector::try_from(spec.pod_selector.unwrap_or_default()).is_ok_and(|chosen| !chosen.matches(labels)) {
                continue;
            }
            let covers = |direction: &str| spec.policy_types.iter().flatten().any(|covered| covered == direction);
            if (covers("Egress") && spec.egress.iter().flatten().next().is_some())
                || (covers("Ingress") && spec.ingress.iter().flatten().next().is_some())
            {
                return Err(Error::invalid(format!(
                    "The network policy {name} lets traffic to or from sandboxes past the proxy. \
                     The owner must remove it, or narrow its podSelector."
                )));
            }
            denies_all |= covers("Egress") && covers("Ingress");
        }
        if !denies_all {
            return Err(Error::invalid(format!(
                "The network policy {POLICY} has been changed. The owner must delete it."
            )));
        }
        Ok(())
    }
}
