//! Keeps the cluster in step with the records: connects to the pods that are to run, and removes all others.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::lifecycle::Sandbox;
use super::registry::Registry;
use crate::base::time::now;
use crate::protocol::cluster::{ListPods, RemovePod};
use crate::protocol::error::Result;
use crate::protocol::worker::Access;
use crate::runner::backend::Backend;
use crate::runner::backend::kubernetes::Pods;

/// While a pod has to be connected to or ended.
const INTERVAL: Duration = Duration::from_secs(1);
/// The interval for the times when only an orphaned pod could be found.
const SLOW_INTERVAL: Duration = Duration::from_secs(60);

pub async fn watch(registry: &Registry) {
    let mut last_success: Option<Instant> = None;
    let mut is_failing = false;
    loop {
        tokio::time::sleep(INTERVAL).await;
        if !registry.pods().cluster.settings.get().is_ok_and(|settings| settings.sandboxes.has_cluster) {
            continue;
        }
        let needs_work = |sandbox: &Arc<Sandbox>| sandbox.is_cut_off() || Pods::is_ending(&sandbox.directory());
        let is_due = is_failing || last_success.is_none_or(|time| time.elapsed() > SLOW_INTERVAL);
        if !is_due && !in_pods(registry).iter().any(needs_work) {
            continue;
        }
        let reconciled = reconcile(registry).await;
        match &reconciled {
            Ok(()) => last_success = Some(Instant::now()),
            Err(error) if !is_failing => tracing::warn!("the pods cannot be looked after for now: {error}"),
            Err(_) => {}
        }
        is_failing = reconciled.is_err();
    }
}

async fn reconcile(registry: &Registry) -> Result<()> {
    let pods = registry.pods();
    let listed = pods.cluster.ask(&ListPods).await?;
    // A sandbox is recorded before its pod is made. So in this order, a new pod is never taken for an orphan.
    let all = in_pods(registry);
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
        // One that is busy, or that fails, is tried again in the next round.
        tokio::spawn(async move { sandbox.finish_stop().await });
    }
    Ok(())
}

fn in_pods(registry: &Registry) -> Vec<Arc<Sandbox>> {
    registry.with_own().into_iter().filter(|sandbox| !sandbox.capabilities().is_local).collect()
}
