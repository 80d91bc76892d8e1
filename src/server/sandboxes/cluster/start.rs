//! Starts a sandbox's pod, or finds it again. Each step goes by the pod's status, so any can be cut off and repeated.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use tokio::sync::watch;
use tokio::time::Instant;

use super::api::{Cluster, PROTOCOL, back_off};
use super::manifests::MAIN;
use super::pods::{Pipes, container, is_deleted};
use super::stage::{self, Stage};
use crate::protocol::cluster::{PodFacts, StartPod};
use crate::protocol::error::{Error, Kind, Result};
use crate::protocol::runner::VERSION;
use crate::protocol::worker::Reason;

/// A pod's status can show a container as running for this long after it has ended.
const STATUS_TIME: Duration = Duration::from_secs(10);
/// A wait of up to this is usual. After it, the pod's events are searched for a cause.
const QUIET_TIME: Duration = Duration::from_secs(5);
/// The time from the end of an upload, for the first container to check the network and end.
const PREPARE_TIME: Duration = Duration::from_secs(30);
/// If a pod takes longer than this to end, its node may be lost.
const END_TIME: Duration = Duration::from_secs(30);

pub enum Outcome {
    Connected(Pipes, PodFacts),
    /// The sandbox has no pod, for this reason. After an error, it may have one.
    Failed(String),
}

/// What one start remembers between its polls of the pod.
struct Attempt<'a> {
    cluster: &'a Arc<Cluster>,
    request: &'a StartPod,
    progress: &'a watch::Sender<String>,
    began: Instant,
    has_made_pod: bool,
    /// Why the previous pod ended.
    lost_for: Option<Reason>,
    /// When the upload to the current pod ended, and what tar printed.
    upload: Option<(Instant, String)>,
    /// When a connection to the current pod first failed.
    first_refusal: Option<Instant>,
    /// When the pull of its image first failed, and why. Later failures say only that the kubelet is backing off.
    first_pull_failure: Option<(Instant, String)>,
}

impl Cluster {
    pub(super) async fn start(
        self: &Arc<Self>,
        request: &StartPod,
        progress: &watch::Sender<String>,
    ) -> Result<Outcome> {
        let name = self.name(&request.sandbox);
        let mut attempt = Attempt {
            cluster: self,
            request,
            progress,
            began: Instant::now(),
            has_made_pod: false,
            lost_for: None,
            upload: None,
            first_refusal: None,
            first_pull_failure: None,
        };
        loop {
            let pod = self.get::<Pod>(&name).await?;
            let Some(outcome) = attempt.step(pod.as_ref()).await? else {
                back_off(attempt.began).await;
                continue;
            };
            if let (Outcome::Failed(_), Some(pod)) = (&outcome, pod) {
                self.delete::<Pod>(&name, pod.uid()).await?;
            }
            return Ok(outcome);
        }
    }
}

/// Each step returns `None` if the pod has to be polled again.
impl Attempt<'_> {
    async fn step(&mut self, pod: Option<&Pod>) -> Result<Option<Outcome>> {
        if self.has_made_pod && pod.is_none_or(is_deleted) {
            return Ok(Some(Outcome::Failed("its pod was deleted while it started.".into())));
        }
        let Some(pod) = pod else { return self.make().await };
        let stage = stage::of(pod);
        let is_unusable = is_deleted(pod) || self.request.is_fresh || !has_our_protocol(pod) || has_run(pod, &stage);
        if is_unusable && !self.has_made_pod {
            self.remove_previous(pod, &stage).await?;
            return Ok(None);
        }
        match stage {
            Stage::Waiting(what) => {
                self.report_wait(pod, what).await;
                Ok(None)
            }
            Stage::NotPulled(why) => {
                let (since, why) = self.first_pull_failure.get_or_insert((Instant::now(), why)).clone();
                self.report(format!("waiting for its node to try again, since {why}"));
                Ok((since.elapsed() > stage::PULL_PATIENCE).then_some(Outcome::Failed(why)))
            }
            Stage::Receiving => self.upload(pod).await,
            Stage::Running => self.connect(pod).await,
            Stage::Succeeded(_) => Ok(Some(Outcome::Failed("its worker ended at once.".into()))),
            Stage::Failed { why, .. } => Ok(Some(Outcome::Failed(why))),
        }
    }

    async fn make(&mut self) -> Result<Option<Outcome>> {
        self.has_made_pod = true;
        self.upload = None;
        self.first_refusal = None;
        match self.cluster.make_pod(self.request, self.lost_for).await {
            Ok(()) => Ok(None),
            Err(error) => fail_if_refused(error),
        }
    }

    /// Two pods must never write one claim, and only its node can say that a pod has ended. So this is never forced.
    async fn remove_previous(&mut self, pod: &Pod, stage: &Stage) -> Result<()> {
        if let Stage::Failed { reason: Some(reason), .. } = stage {
            self.lost_for = Some(*reason);
        }
        let mut progress = String::from("waiting for its last pod to end");
        if self.began.elapsed() > END_TIME
            && let Some(node) = pod.spec.as_ref().and_then(|spec| spec.node_name.as_ref())
        {
            progress += &format!(" on {node}. If that node is lost, the owner must delete it from the cluster");
        }
        self.report(progress);
        if !is_deleted(pod) {
            self.cluster.delete::<Pod>(&pod.name_any(), pod.uid()).await?;
        }
        Ok(())
    }

    async fn upload(&mut self, pod: &Pod) -> Result<Option<Outcome>> {
        if let Some((ended, printed)) = &self.upload {
            let is_late = ended.elapsed() > PREPARE_TIME;
            return Ok(is_late.then(|| Outcome::Failed(format!("its worker did not arrive. {printed}"))));
        }
        self.report("getting its worker, and checking its network".into());
        match self.cluster.send_supplies(self.request, pod.uid().unwrap_or_default()).await {
            Ok(printed) => {
                self.upload = Some((Instant::now(), printed));
                Ok(None)
            }
            Err(error) => fail_if_refused(error),
        }
    }

    async fn connect(&mut self, pod: &Pod) -> Result<Option<Outcome>> {
        match self.cluster.connect(self.request, pod).await {
            Ok((pipes, facts)) => Ok(Some(Outcome::Connected(pipes, facts))),
            Err(error) => {
                let first_refusal = self.first_refusal.get_or_insert_with(Instant::now);
                if first_refusal.elapsed() < STATUS_TIME { Ok(None) } else { Err(error) }
            }
        }
    }

    async fn report_wait(&self, pod: &Pod, mut what: String) {
        if self.began.elapsed() > QUIET_TIME
            && let Some(warning) = self.cluster.warning(self.request, pod).await
        {
            what += &format!(" ({warning})");
        }
        self.report(what);
    }

    fn report(&self, progress: String) {
        if *self.progress.borrow() != progress {
            self.progress.send_replace(progress);
        }
    }
}

/// A refusal is final. After any other error, the runner may try again.
fn fail_if_refused(error: Error) -> Result<Option<Outcome>> {
    if error.kind == Kind::Invalid { Ok(Some(Outcome::Failed(error.message))) } else { Err(error) }
}

fn has_our_protocol(pod: &Pod) -> bool {
    pod.annotations().get(PROTOCOL) == Some(&VERSION.to_string())
}

/// Whether it has ended, and not for a fault that the next pod would have too.
fn has_run(pod: &Pod, stage: &Stage) -> bool {
    let main = container(pod, MAIN).and_then(|main| main.state.as_ref());
    matches!(stage, Stage::Failed { reason: Some(_), .. }) || main.is_some_and(|state| state.terminated.is_some())
}
