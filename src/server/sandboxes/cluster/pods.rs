//! Makes sandboxes' pods, connects to their workers, and lists them.

use k8s_openapi::api::core::v1::{ContainerStatus, Event, PersistentVolumeClaim as Claim, Pod};
use kube::ResourceExt;
use kube::api::{AttachParams, AttachedProcess, ListParams};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, ReadHalf, SimplexStream, WriteHalf};

use super::api::{Cluster, IMAGE, SANDBOX, call};
use super::claims::megabytes;
use super::manifests::{self, FIRST, MAIN};
use super::stage;
use crate::base::json::unquoted;
use crate::base::text::one_line;
use crate::protocol::cluster::{ListedPod, PodFacts, Prepared, StartPod};
use crate::protocol::error::{Error, Result};
use crate::protocol::names::SandboxId;
use crate::protocol::worker::Reason;
use crate::server::sandboxes::settings::image_name::ImageName;
use crate::server::sandboxes::settings::size::Size;

const BUFFER: usize = 64 << 10;

pub struct Pipes {
    /// Dropping it ends the connection.
    _process: AttachedProcess,
    pub input: WriteHalf<SimplexStream>,
    pub output: ReadHalf<SimplexStream>,
}

impl Cluster {
    /// `lost_for` is why the previous pod ended, which the new worker records for the jobs that ran there.
    pub(super) async fn make_pod(&self, start: &StartPod, lost_for: Option<Reason>) -> Result<()> {
        let size: Size = serde_json::from_value(Value::from(start.size.as_str())).unwrap_or_default();
        let limits = self.owner.sandboxes.sizes.limits(size);
        let disk_mb = self.owner.sandboxes.sizes.disk_mb(size);
        let options = lost_for.map(|reason| format!("--lost-for={}", unquoted(reason))).into_iter().collect();
        let image = self.image(start)?;
        let claim = self.prepare_claim(start, disk_mb).await?;
        let pinned = claim.as_ref().and_then(|claim| claim.annotations().get(IMAGE));
        let image = pinned.filter(|pinned| pinned.starts_with(&format!("{image}@"))).unwrap_or(&image);
        let pod = self.sandbox_pod(start, image, limits, options)?;
        let labels = pod.pointer("/metadata/labels").and_then(|labels| serde::Deserialize::deserialize(labels).ok());
        self.check_policy(&labels.unwrap_or_default()).await?;
        self.create::<Pod>(pod).await
    }

    /// Only events say why a claim is not made or mounted, or why a runtime does not start.
    pub(super) async fn warning(&self, start: &StartPod, pod: &Pod) -> Option<String> {
        let is_scheduled = pod.spec.as_ref()?.node_name.is_some();
        let about =
            if is_scheduled { format!("uid={}", pod.uid()?) } else { format!("name={}", self.name(&start.claim)) };
        let filter =
            ListParams::default().fields(&format!("type=Warning,reason!=FailedScheduling,involvedObject.{about}"));
        // The warning only adds detail to the progress, so a failure to get it does not matter.
        let latest = call(self.api::<Event>().list(&filter)).await.ok()?.items.pop()?;
        Some(one_line(&latest.message?, 400))
    }

    /// Nodes may be able to pull images that the agent is not to have, so the image that the runner names is checked
    /// again at each start.
    fn image(&self, start: &StartPod) -> Result<String> {
        let Some(name) = &start.image else { return Ok(self.settings.image.to_string()) };
        let owner = &self.owner.sandboxes;
        let image = ImageName::try_from(name.clone()).map_err(Error::invalid)?;
        let mut of_templates = owner.templates.values().filter_map(|template| template.image.as_ref());
        if !owner.images.iter().any(|pattern| pattern.covers(&image)) && !of_templates.any(|other| other.0 == image.0) {
            return Err(Error::invalid(format!("the owner no longer allows its image {image} in sandboxes.images.")));
        }
        Ok(image.to_string())
    }

    pub(super) async fn connect(&self, start: &StartPod, pod: &Pod) -> Result<(Pipes, PodFacts)> {
        let options = AttachParams::default().container(MAIN).stdin(true).stderr(false);
        let options = options.max_stdin_buf_size(BUFFER).max_stdout_buf_size(BUFFER);
        let pods = self.api::<Pod>();
        let name = pod.name_any();
        let claim = self.name(&start.claim);
        let connector = call(pods.exec(&name, manifests::step("connect")?, &options));
        let (mut process, claim) = tokio::try_join!(connector, self.get::<Claim>(&claim))?;
        let silent = || Error::unavailable("Its pod runs, but its worker cannot be reached.");
        let (input, mut output) = process.stdin().zip(process.stdout()).ok_or_else(silent)?;
        output.read_u8().await.map_err(|_| silent())?;

        let Some(claim) = claim else { return Ok((Pipes { _process: process, input, output }, PodFacts::default())) };
        if !claim.annotations().contains_key(IMAGE)
            && let Some(pinned) = start.image.as_ref().and_then(|name| with_digest(name, pod))
        {
            self.patch_claim(&start.claim, json!({ "metadata": { "annotations": { IMAGE: pinned } } })).await?;
        }
        Ok((Pipes { _process: process, input, output }, PodFacts { disk_mb: enforced_size_mb(&claim, pod) }))
    }

    /// Lists the pods, and removes those of copies that nobody waits for any more.
    pub(super) async fn list_pods(&self) -> Result<Vec<ListedPod>> {
        let mut listed = Vec::new();
        for pod in self.list::<Pod>(None).await?.into_iter().filter(|pod| !is_deleted(pod)) {
            let sandbox = pod.labels().get(SANDBOX).and_then(|id| SandboxId::try_from(id.clone()).ok());
            match sandbox.filter(|sandbox| self.name(sandbox) == pod.name_any()) {
                Some(sandbox) => listed.push(ListedPod { sandbox, uid: pod.uid().unwrap_or_default() }),
                None if self.copying.lock().contains(&pod.name_any()) => {}
                None => self.delete::<Pod>(&pod.name_any(), pod.uid()).await?,
            }
        }
        Ok(listed)
    }
}

pub fn is_deleted(pod: &Pod) -> bool {
    pod.metadata.deletion_timestamp.is_some()
}

pub fn container<'a>(pod: &'a Pod, name: &str) -> Option<&'a ContainerStatus> {
    stage::container(pod.status.as_ref()?, name)
}

/// The claim's size, if the file system that the pod has found on it is no larger. A claim that is only a directory
/// shows the size of the whole disk.
fn enforced_size_mb(claim: &Claim, pod: &Pod) -> Option<u64> {
    let claimed_mb = megabytes(claim.status.as_ref()?.capacity.as_ref()?.get("storage")?)?;
    let message = container(pod, FIRST)?.state.as_ref()?.terminated.as_ref()?.message.as_ref()?;
    let Prepared { disk_bytes } = serde_json::from_str(message).ok()?;
    (disk_bytes >> 20 <= claimed_mb).then_some(claimed_mb)
}

/// Adds the digest that the pod's node has pulled to an image's name. Returns `None` if the name has one already, or
/// if the node got the image in another way than from that repository.
fn with_digest(name: &str, pod: &Pod) -> Option<String> {
    let ImageName(asked) = ImageName::try_from(name.to_owned()).ok()?;
    let ImageName(pulled) = ImageName::try_from(container(pod, MAIN)?.image_id.clone()).ok()?;
    if asked.digest().is_some() || (pulled.registry(), pulled.repository()) != (asked.registry(), asked.repository()) {
        return None;
    }
    Some(format!("{asked}@{}", pulled.digest()?))
}
