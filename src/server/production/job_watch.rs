//! Follows production's jobs, and tells the owner of those that need approval or have failed.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::future::{join, join_all};

use super::gateway::Gateway;
use super::state::Production;
use crate::base::text::is_name;
use crate::protocol::error::Kind;
use crate::protocol::gate::{JobReport, Status};
use crate::server::audit::job_facts::Facts;
use crate::server::audit::jobs::Job;
use crate::server::call::job_changes::{Sighting, note_sighting};
use crate::server::notify::Message;
use crate::server::services::Services;
use crate::server::workspaces::job_watch::follow;
use crate::server::workspaces::state::Workspaces;

/// Runs for as long as the server does. Each gateway is asked by itself, so that a slow one holds up no other.
pub async fn watch(production: Arc<Production>, workspaces: Arc<Workspaces>) {
    let Production { services, gateways, .. } = &*production;
    let watched = gateways.values().map(|gateway| {
        follow(&workspaces, |job| job.gateway.as_ref() == Some(&gateway.name), |jobs| ask(services, gateway, jobs))
    });
    let has_no_gateway = |job: &Job| job.gateway.as_ref().is_some_and(|name| !gateways.contains_key(name));
    join(join_all(watched), follow(&workspaces, has_no_gateway, |jobs| give_up(services, jobs))).await;
}

/// Stores a new job at once, so that it is followed whatever becomes of its call. A repeat stays with the first call.
pub async fn started(services: &Services, gateway: &Gateway, job: Job, report: &JobReport) {
    let _alone = services.jobs.changing.lock().await;
    if services.jobs.find_stored(&job.name).is_ok_and(|known| known.is_some()) {
        return;
    }
    let job = Job { gateway: Some(gateway.name.clone()), status: report.status.into(), ..job };
    if let Err(error) = services.store.write(move |db| job.save(db, None)).await {
        tracing::warn!("the job {} is not stored, and will not be followed: {error:#}", report.job);
    }
    announce(services, gateway, report);
}

/// Takes note of what a gateway has reported, to whoever has asked.
pub async fn seen(services: &Services, gateway: &Gateway, report: &JobReport) {
    let sighting = Sighting { facts: Facts::of_gate_job(report), elapsed_ms: None, output: None };
    if note_sighting(services, Some(&gateway.name), sighting).await.is_some() {
        announce(services, gateway, report);
    }
}

/// Returns the names of the jobs that need not be asked about soon. Production logs each request.
async fn ask(services: &Services, gateway: &Gateway, jobs: Vec<Job>) -> Vec<String> {
    let mut slow = Vec::new();
    for Job { name, .. } in jobs {
        match gateway.job(&name).await.and_then(|answer| answer.parse::<JobReport>()) {
            Ok(report) => {
                let is_running = report.status == Status::Running;
                // A deploy can turn out to repeat another, under whose name it is then reported.
                seen(services, gateway, &JobReport { job: name.clone(), ..report }).await;
                slow.extend((!is_running).then_some(name));
            }
            Err(error) if error.kind == Kind::Invalid => {
                note_sighting(services, Some(&gateway.name), Sighting::lost(&name)).await;
                gateway.changes.fetch_add(1, Relaxed);
            }
            Err(_) => slow.push(name),
        }
    }
    slow
}

/// Marks as lost the jobs of a gateway that is no longer configured.
async fn give_up(services: &Services, jobs: Vec<Job>) -> Vec<String> {
    for job in jobs {
        note_sighting(services, job.gateway.as_deref(), Sighting::lost(&job.name)).await;
    }
    Vec::new()
}

fn announce(services: &Services, gateway: &Gateway, report: &JobReport) {
    gateway.changes.fetch_add(1, Relaxed);
    let (title, happened) = match report.status {
        Status::PendingApproval => ("Waiting for your approval", "waits for your approval"),
        Status::Failed | Status::Interrupted => ("Failed on production", "has failed"),
        Status::RolledBack => ("Rolled back on production", "has failed, and was rolled back"),
        Status::RollbackFailed => ("Production may be down", "has failed, and so has going back"),
        _ => return,
    };
    // A phone makes a link of whatever looks like one.
    let action = Some(report.action.to_string()).filter(|name| is_name(name, 64));
    let project = report.project.as_ref().filter(|name| is_name(name, 64));
    let what = match (action, project) {
        (Some(action), Some(project)) => format!("The {action} of {project}"),
        (Some(action), None) => format!("The action {action}"),
        (None, _) => "A job".into(),
    };
    services.notifier.send(Message {
        title,
        text: format!("{what} on {} {happened}.", gateway.name),
        path: format!("/admin/approve/{}/{}", gateway.name, report.job),
    });
}
