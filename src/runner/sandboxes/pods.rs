//! Keeps the cluster in step with the records: connects to the pods that are to run, and removes all others.

use std::time::{Duration, Instant};

use tokio::time::timeout;

use super::registry::Registry;
use crate::base::time::now;
use crate::protocol::cluster::{ListPods, RemovePod};
use crate::protocol::error::Result;
use crate::protocol::worker::Access;
use crate::runner::backend::Backend;
use crate::runner::backend::kubernetes::Pods;

const INTERVAL: Duration = Duration::from_secs(1);
/// While nothing is known to be amiss.
const SLOW_INTERVAL: Duration = Duration::from_secs(60);

pub async fn watch(registry: &Registry) {
    let (mut last, mut has_failed) = (None::<Instant>, false);
    loop {
        tokio::time::sleep(INTERVAL).await;
        if !registry.pods().cluster.settings.get().is_ok_and(|settings| settings.sandboxes.has_cluster) {
            continue;
        }
        let pods = registry.with_own().into_iter().filter(|sandbox| sandbox.is_pod).collect::<Vec<_>>();
        let is_amiss = pods.iter().any(|sandbox| sandbox.is_cut_off() || Pods::is_ending(&sandbox.directory()));
        if is_amiss || last.is_none_or(|last| last.elapsed() > SLOW_INTERVAL) {
            let done = reconcile(registry).await;
            if let (Err(error), false) = (&done, has_failed) {
                tracing::warn!("the pods cannot be looked after for now: {error}");
            }
            (last, has_failed) = (done.is_ok().then(Instant::now), done.is_err());
        }
    }
}

async fn reconcile(registry: &Registry) -> Result<()> {
    let pods = registry.pods();
    let listed = pods.cluster.ask(&ListPods).await?;
    // A pod is to run from before it is made, so this must come second.
    let mut all = registry.with_own();
    all.retain(|sandbox| sandbox.is_pod);
    for sandbox in all.iter().filter(|sandbox| sandbox.is_cut_off()) {
        let sandbox = sandbox.clone();
        // A failure is logged, and tried again.
        tokio::spawn(async move { sandbox.lease(Access::POLL, now()).await.map(drop) });
    }
    for pod in listed {
        if !all.iter().any(|sandbox| sandbox.id == pod.sandbox && pods.is_left_running(&sandbox.directory())) {
            tracing::info!("removing the pod {}, which is no running sandbox's", pod.sandbox);
            pods.cluster.ask(&RemovePod { sandbox: pod.sandbox, uid: Some(pod.uid) }).await?;
        }
    }
    for sandbox in all.into_iter().filter(|sandbox| Pods::is_ending(&sandbox.directory())) {
        // One that is busy, or that fails, gets its turn next time.
        tokio::spawn(timeout(INTERVAL, async move { sandbox.finish_stop().await }));
    }
    Ok(())
}
