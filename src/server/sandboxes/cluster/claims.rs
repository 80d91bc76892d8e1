//! Makes, copies and removes the claims that hold sandboxes' files and snapshots.

use std::time::Duration;

use k8s_openapi::api::core::v1::{Event, PersistentVolumeClaim as Claim, Pod};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use kube::ResourceExt;
use kube::api::{ListParams, Patch, PatchParams};
use serde_json::{Value, json};
use tokio::time::Instant;

use super::api::{Cluster, IMAGE, back_off, call};
use super::manifests::{CLONED, COPY_SECONDS};
use super::stage::{self, Stage};
use crate::base::text::list;
use crate::protocol::cluster::{ClaimId, CopyClaim, RemoveClaims, StartPod};
use crate::protocol::error::{Error, Result};
use crate::server::sandboxes::settings::size::Size;

/// A claim must have a size, even where the owner has set no limit.
const UNLIMITED_MB: u64 = 20_480;
/// A claim that has it was made on demand. One that the owner made by hand cannot be cloned.
const PROVISIONER: &str = "volume.kubernetes.io/storage-provisioner";
/// How long to wait for a pod to end, and for a copy's pod to start.
const WAIT_TIME: Duration = Duration::from_secs(300);

/// Reads a size as the API server writes it: a whole number, with or without a unit.
pub fn megabytes(Quantity(text): &Quantity) -> Option<u64> {
    let unit = text.trim_start_matches(|c: char| c.is_ascii_digit());
    let position = |units: [&str; 5]| units.iter().position(|known| *known == unit).map(|power| power as u32);
    let binary = position(["", "Ki", "Mi", "Gi", "Ti"]).map(|power| 1024u64.pow(power));
    let factor = binary.or(position(["", "k", "M", "G", "T"]).map(|power| 1000u64.pow(power)))?;
    Some(text.strip_suffix(unit)?.parse::<u64>().ok()?.checked_mul(factor)?.div_ceil(1 << 20))
}

fn requested(claim: &Claim) -> Option<&Quantity> {
    claim.spec.as_ref()?.resources.as_ref()?.requests.as_ref()?.get("storage")
}

impl Cluster {
    /// Returns it, unless it is new. It grows with its sandbox's size where its class allows that, and never shrinks.
    pub(super) async fn prepare_claim(&self, start: &StartPod, disk_mb: u64) -> Result<Option<Claim>> {
        let disk_mb = if disk_mb == 0 { UNLIMITED_MB } else { disk_mb };
        let size = format!("{disk_mb}Mi");
        if start.is_claim_new {
            self.check_has_no_other_claim(start).await?;
            let metadata = self.metadata(&start.claim, &start.sandbox, &start.name);
            return self.create::<Claim>(self.claim(metadata, &size, None)).await.map(|()| None);
        }
        let claim = self.existing(&start.claim).await?;
        let larger = json!({ "spec": { "resources": { "requests": { "storage": size } } } });
        if requested(&claim).and_then(megabytes).is_some_and(|mb| mb < disk_mb)
            && let Err(error) = self.patch_claim(&start.claim, larger).await
        {
            tracing::warn!("the claim of sandbox {} keeps its size. {error}", start.name);
        }
        Ok(Some(claim))
    }

    /// The host workspace has no record by which the runner could tell its first start from one after a lost
    /// `pod.json`.
    async fn check_has_no_other_claim(&self, start: &StartPod) -> Result<()> {
        let mut others = self.list::<Claim>(Some(&start.sandbox)).await?;
        others
            .retain(|claim| claim.metadata.deletion_timestamp.is_none() && claim.name_any() != self.name(&start.claim));
        if others.is_empty() {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "the runner has no record of its claim, and its files may be on {}. \
             The owner can restore sandboxes/{}/pod.json, or delete that claim to start afresh.",
            list(others.iter().map(Claim::name_any)),
            start.name
        )))
    }

    pub(super) async fn patch_claim(&self, id: &ClaimId, change: Value) -> Result<()> {
        call(self.api::<Claim>().patch(&self.name(id), &PatchParams::default(), &Patch::Merge(change))).await.map(drop)
    }

    /// Returns whether the files had to be copied. It gives up when `abandoned` completes.
    pub(super) async fn copy_claim(&self, copy: &CopyClaim, abandoned: impl Future<Output = ()>) -> Result<bool> {
        let name = self.name(&copy.to);
        self.copying.lock().insert(name.clone());
        let copied = tokio::select! {
            copied = self.clone_or_copy(copy) => copied,
            () = abandoned => Err(Error::unavailable("Nobody waits for the copy.")),
        };
        self.copying.lock().remove(&name);
        // If that fails, the pod goes with the next look for orphans.
        let _ = self.delete::<Pod>(&name, None).await;
        copied
    }

    /// A Role cannot read storage classes, so cloning is simply tried.
    async fn clone_or_copy(&self, copy: &CopyClaim) -> Result<bool> {
        // A volume is attached to one node at a time. A second copy's pod could be put on another, and wait there.
        let _turn = self.copy_turns.acquire(&[(self.name(&copy.from), 1)]).await;
        let source = self.existing(&copy.from).await?;
        let name = self.name(&copy.to);
        let sources: Vec<String> = [&copy.from].into_iter().chain(&copy.jobs).map(|id| self.name(id)).collect();
        self.until("the sandbox's pod has not ended", || async {
            let pods = self.list::<Pod>(None).await?;
            let volumes =
                pods.into_iter().filter_map(|pod| pod.spec?.volumes).flatten().filter(|volume| volume.name == "claim");
            Ok(volumes
                .filter_map(|volume| volume.persistent_volume_claim)
                .all(|used| !sources.contains(&used.claim_name)))
        })
        .await?;

        if source.annotations().contains_key(PROVISIONER) {
            if let Some(was_copied) = self.make_copy(copy, &source, true).await? {
                return Ok(was_copied);
            }
            self.delete::<Pod>(&name, None).await?;
            self.delete::<Claim>(&name, None).await?;
            self.until("a claim that could not be cloned has not gone", || async {
                Ok(self.get::<Claim>(&name).await?.is_none() && self.get::<Pod>(&name).await?.is_none())
            })
            .await?;
        }
        self.make_copy(copy, &source, false).await?.ok_or_else(|| Error::internal("The claim was not made."))
    }

    /// Makes the claim, and runs the pod that copies the files unless the storage has cloned them. Returns whether they
    /// were copied, or `None` if the storage refuses to clone.
    async fn make_copy(&self, copy: &CopyClaim, source: &Claim, as_clone: bool) -> Result<Option<bool>> {
        let size = requested(source).map_or("1Gi", |size| &size.0);
        let origin = as_clone.then(|| source.name_any());
        let claim = self.claim(self.metadata(&copy.to, &copy.sandbox, &copy.name), size, origin.as_deref());
        self.create::<Claim>(claim).await?;
        let limits = self.owner.sandboxes.sizes.limits(Size::Small);
        self.create::<Pod>(self.copy_pod(copy, as_clone, limits)).await?;
        let Some(message) = self.follow_copy(&self.name(&copy.to), as_clone).await? else { return Ok(None) };
        let image = json!({ "metadata": { "annotations": { IMAGE: source.annotations().get(IMAGE) } } });
        self.patch_claim(&copy.to, image).await?;
        Ok(Some(message != CLONED))
    }

    /// Returns the pod's termination message, or `None` if the storage refuses to clone.
    async fn follow_copy(&self, name: &str, is_clone: bool) -> Result<Option<String>> {
        let began = Instant::now();
        let mut first_pull_failure = None;
        let failure = |why: &str| Err(Error::unavailable(format!("The files could not be copied: {why}")));
        loop {
            match self.get::<Pod>(name).await?.as_ref().map(stage::of) {
                None => return failure("the pod for that was deleted."),
                Some(Stage::Succeeded(message)) => return Ok(Some(message)),
                Some(Stage::Failed { why, .. }) => return failure(&why),
                Some(Stage::NotPulled(why))
                    if first_pull_failure.get_or_insert_with(Instant::now).elapsed() > stage::PULL_PATIENCE =>
                {
                    return failure(&why);
                }
                Some(Stage::Waiting(_)) if is_clone && self.provisioning_failed(name).await? => return Ok(None),
                Some(Stage::Waiting(what)) if began.elapsed() > WAIT_TIME => {
                    return failure(&format!("its pod is {what}."));
                }
                Some(_) if began.elapsed() > WAIT_TIME + Duration::from_secs(COPY_SECONDS) => {
                    return failure("that took too long.");
                }
                Some(_) => back_off(began).await,
            }
        }
    }

    async fn provisioning_failed(&self, claim: &str) -> Result<bool> {
        let about = ListParams::default().fields(&format!("involvedObject.name={claim},reason=ProvisioningFailed"));
        Ok(!call(self.api::<Event>().list(&about)).await?.items.is_empty())
    }

    pub(super) async fn remove_claims(&self, RemoveClaims { sandbox, claim }: &RemoveClaims) -> Result<()> {
        let is_meant = |name: &String| claim.as_ref().is_none_or(|claim| *name == self.name(claim));
        // A claim goes only once no pod has it. A copy's pod has its claim's name.
        for pod in self.list::<Pod>(Some(sandbox)).await?.iter().map(Pod::name_any).filter(is_meant) {
            self.delete::<Pod>(&pod, None).await?;
        }
        for claim in self.list::<Claim>(Some(sandbox)).await?.iter().map(Claim::name_any).filter(is_meant) {
            self.delete::<Claim>(&claim, None).await?;
        }
        Ok(())
    }

    async fn existing(&self, id: &ClaimId) -> Result<Claim> {
        let name = self.name(id);
        self.get::<Claim>(&name).await?.filter(|claim| claim.metadata.deletion_timestamp.is_none()).ok_or_else(|| {
            Error::invalid(format!(
                "Its claim {name}, which has its files, is not in the namespace {}. The owner can put it back.",
                self.settings.namespace
            ))
        })
    }

    async fn until<F: Future<Output = Result<bool>>>(&self, otherwise: &str, is_so: impl Fn() -> F) -> Result<()> {
        let began = Instant::now();
        while !is_so().await? {
            if began.elapsed() > WAIT_TIME {
                return Err(Error::unavailable(format!("The files could not be copied: {otherwise}.")));
            }
            back_off(began).await;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_in_either_kind_of_unit() {
        let sizes = ["2Gi", "30Mi", "1G", "1048577", "1e9", ""].map(|text| megabytes(&Quantity(text.into())));
        assert_eq!(sizes, [Some(2048), Some(30), Some(954), Some(2), None, None]);
    }
}
