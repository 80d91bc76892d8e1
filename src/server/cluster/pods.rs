//! Starts a sandbox's pod, or finds it again. Each step goes by the pod's status, so any can be cut off and repeated.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::{Event, PersistentVolumeClaim, Pod};
use kube::ResourceExt;
use kube::api::{AttachParams, AttachedProcess, ListParams};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, ReadHalf, SimplexStream, WriteHalf};
use tokio::sync::watch;
use tokio::time::Instant;

use super::api::{Cluster, IMAGE, PROTOCOL, SANDBOX, call, pause};
use super::claims::megabytes;
use super::manifests::{self, FIRST, MAIN};
use super::stage::{self, Stage};
use crate::base::json::unquoted;
use crate::base::sync::lock;
use crate::base::text::one_line;
use crate::protocol::cluster::{ListedPod, PodFacts, Prepared, StartPod};
use crate::protocol::error::{Error, Kind, Result};
use crate::protocol::names::SandboxId;
use crate::protocol::runner::VERSION;
use crate::protocol::worker::Reason;
use crate::server::config::{ImageName, Size};

const BUFFER: usize = 64 << 10;
/// A pod's status can show a container as running for this long after it has ended.
const STATUS_TIME: Duration = Duration::from_secs(10);
/// A wait of up to this is usual.
const QUIET_TIME: Duration = Duration::from_secs(5);
/// From the end of an upload, for the first container to check the network and end.
const PREPARE_TIME: Duration = Duration::from_secs(30);

pub struct Pipes {
    /// Dropping it ends the connection.
    _process: AttachedProcess,
    pub input: WriteHalf<SimplexStream>,
    pub output: ReadHalf<SimplexStream>,
}

/// The inner error says why the sandbox has no pod.
pub type Connected = Result<std::result::Result<(Pipes, PodFacts), String>>;

impl Cluster {
    pub(super) async fn start(self: &Arc<Self>, start: &StartPod, progress: &watch::Sender<String>) -> Connected {
        let (name, began) = (self.name(&start.sandbox), Instant::now());
        let (mut is_made, mut lost_for, mut sent, mut refused) = (false, None, None::<(Instant, String)>, None);
        loop {
            let pod = self.get::<Pod>(&name).await?;
            let (uid, is_going) = (pod.as_ref().and_then(Pod::uid), pod.as_ref().is_none_or(is_deleted));
            let failure = match pod.as_ref().map(|pod| (pod, stage::of(pod))) {
                _ if is_made && is_going => Some("its pod was deleted while it started.".into()),
                None => {
                    (is_made, refused) = (true, None);
                    match self.make(start, lost_for).await {
                        Err(error) if error.kind == Kind::Invalid => Some(error.message),
                        made => made.map(|()| None)?,
                    }
                }
                Some((pod, stage))
                    if !is_made && (is_going || start.is_fresh || !speaks_ours(pod) || has_run(pod, &stage)) =>
                {
                    if let Stage::Failed { reason: Some(reason), .. } = stage {
                        lost_for = Some(reason);
                    }
                    progress.send_replace(ending(pod, began));
                    if !is_going {
                        self.delete::<Pod>(&name, uid.clone()).await?;
                    }
                    None
                }
                Some((pod, Stage::Running)) => match self.connect(start, pod).await {
                    Err(_) if refused.get_or_insert_with(Instant::now).elapsed() < STATUS_TIME => None,
                    connected => return connected.map(Ok),
                },
                Some((_, Stage::Failed { why, .. })) => Some(why),
                Some((_, Stage::Succeeded(_))) => Some("its worker ended at once.".into()),
                Some((pod, Stage::Waiting(what))) => {
                    let warning = if began.elapsed() > QUIET_TIME { self.warning(start, pod).await } else { None };
                    progress.send_replace(what + &warning.map(|warning| format!(" ({warning})")).unwrap_or_default());
                    None
                }
                Some((_, Stage::Receiving)) => match &sent {
                    Some((time, printed)) => {
                        (time.elapsed() > PREPARE_TIME).then(|| format!("its worker did not arrive. {printed}"))
                    }
                    None => {
                        progress.send_replace("getting its worker, and checking its network".into());
                        match self.send_supplies(start, uid.clone().unwrap_or_default()).await {
                            Err(error) if error.kind == Kind::Invalid => Some(error.message),
                            printed => sent.replace((Instant::now(), printed?)).and(None),
                        }
                    }
                },
            };
            if let Some(why) = failure {
                if uid.is_some() {
                    self.delete::<Pod>(&name, uid).await?;
                }
                return Ok(Err(why));
            }
            pause(began).await;
        }
    }

    async fn make(&self, start: &StartPod, lost_for: Option<Reason>) -> Result<()> {
        let size: Size = serde_json::from_value(Value::from(start.size.as_str())).unwrap_or_default();
        let (limits, disk_mb) = self.config.sandboxes.sizes.of(size);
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
    async fn warning(&self, start: &StartPod, pod: &Pod) -> Option<String> {
        let is_scheduled = pod.spec.as_ref()?.node_name.is_some();
        let about =
            if is_scheduled { format!("uid={}", pod.uid()?) } else { format!("name={}", self.name(&start.claim)) };
        let filter =
            ListParams::default().fields(&format!("type=Warning,reason!=FailedScheduling,involvedObject.{about}"));
        Some(one_line(&call(self.api::<Event>().list(&filter)).await.ok()?.items.pop()?.message?, 400))
    }

    /// Nodes may be able to pull images that the agent is not to have, so its record is not taken on trust.
    fn image(&self, start: &StartPod) -> Result<String> {
        let Some(name) = &start.image else { return Ok(self.settings.image.to_string()) };
        let (owner, image) = (&self.config.sandboxes, ImageName::try_from(name.clone()).map_err(Error::invalid)?);
        let mut of_templates = owner.templates.values().filter_map(|template| template.image.as_ref());
        if !owner.images.iter().any(|pattern| pattern.covers(&image)) && !of_templates.any(|other| other.0 == image.0) {
            return Err(Error::invalid(format!("the owner no longer allows its image {image} in sandboxes.images.")));
        }
        Ok(image.to_string())
    }

    async fn connect(&self, start: &StartPod, pod: &Pod) -> Result<(Pipes, PodFacts)> {
        let options = AttachParams::default().container(MAIN).stdin(true).stderr(false);
        let options = options.max_stdin_buf_size(BUFFER).max_stdout_buf_size(BUFFER);
        let (pods, name, claim) = (self.api::<Pod>(), pod.name_any(), self.name(&start.claim));
        let connector = call(pods.exec(&name, manifests::step("connect")?, &options));
        let (mut process, claim) = tokio::try_join!(connector, self.get::<PersistentVolumeClaim>(&claim))?;
        let silent = || Error::unavailable("Its pod runs, but its worker cannot be reached.");
        let (input, mut output) = process.stdin().zip(process.stdout()).ok_or_else(silent)?;
        output.read_u8().await.map_err(|_| silent())?;

        let status = |name| stage::container(pod.status.as_ref()?, name);
        let prepared = status(FIRST).and_then(|first| {
            serde_json::from_str::<Prepared>(first.state.as_ref()?.terminated.as_ref()?.message.as_ref()?).ok()
        });
        let is_pinned = claim.as_ref().is_none_or(|claim| claim.annotations().contains_key(IMAGE));
        let claimed_mb = claim.and_then(|claim| megabytes(claim.status?.capacity?.get("storage")?));
        // A claim that is only a directory shows the size of the whole disk.
        let disk_mb = claimed_mb.filter(|&mb| prepared.is_some_and(|prepared| prepared.disk_bytes >> 20 <= mb));
        // An image that was never in a registry has no digest by which it could be pulled.
        let pinned = status(MAIN).zip(start.image.clone().filter(|_| !is_pinned)).and_then(|(main, name)| {
            let (pulled, asked) =
                (ImageName::try_from(main.image_id.clone()).ok()?.0, ImageName::try_from(name).ok()?.0);
            let is_same = (pulled.registry(), pulled.repository()) == (asked.registry(), asked.repository());
            pulled.digest().filter(|_| is_same && asked.digest().is_none()).map(|digest| format!("{asked}@{digest}"))
        });
        if let Some(pinned) = pinned {
            self.patch_claim(&start.claim, json!({ "metadata": { "annotations": { IMAGE: pinned } } })).await?;
        }
        Ok((Pipes { _process: process, input, output }, PodFacts { disk_mb }))
    }

    /// Also removes the pods of copies that nobody waits for any more.
    pub(super) async fn list_pods(&self) -> Result<Vec<ListedPod>> {
        let mut listed = Vec::new();
        for pod in self.list::<Pod>(None).await?.into_iter().filter(|pod| !is_deleted(pod)) {
            let sandbox = pod.labels().get(SANDBOX).and_then(|id| SandboxId::try_from(id.clone()).ok());
            match sandbox.filter(|sandbox| self.name(sandbox) == pod.name_any()) {
                Some(sandbox) => listed.push(ListedPod { sandbox, uid: pod.uid().unwrap_or_default() }),
                None if lock(&self.copying).contains(&pod.name_any()) => {}
                None => self.delete::<Pod>(&pod.name_any(), pod.uid()).await?,
            }
        }
        Ok(listed)
    }
}

fn speaks_ours(pod: &Pod) -> bool {
    pod.annotations().get(PROTOCOL) == Some(&VERSION.to_string())
}

/// Only its node can say that a pod has ended, and two must never write one claim.
fn ending(pod: &Pod, since: Instant) -> String {
    let node = pod.spec.as_ref().and_then(|spec| spec.node_name.as_ref()).filter(|_| since.elapsed() > PREPARE_TIME);
    let cure = node.map(|node| format!(" on {node}. If that node is lost, the owner must delete it from the cluster"));
    format!("waiting for its last pod to end{}", cure.unwrap_or_default())
}

fn is_deleted(pod: &Pod) -> bool {
    pod.metadata.deletion_timestamp.is_some()
}

/// Whether it has ended, and not for a fault that the next pod would have too.
fn has_run(pod: &Pod, stage: &Stage) -> bool {
    let main = pod.status.as_ref().and_then(|status| stage::container(status, MAIN)?.state.as_ref());
    matches!(stage, Stage::Failed { reason: Some(_), .. }) || main.is_some_and(|state| state.terminated.is_some())
}
