//! Stores what becomes of a job that has outlasted its call.

use std::sync::Arc;

use crate::server::audit::event::Draft;
use crate::server::audit::job_facts::{Facts, JobEnded, JobStatus};
use crate::server::audit::jobs::Job;
use crate::server::services::Services;

/// A job as it has just been seen.
pub struct Sighting {
    pub facts: Facts,
    pub elapsed_ms: Option<i64>,
    /// The end of its output, if the server is to keep that.
    pub output: Option<String>,
}

impl Sighting {
    /// The change for a job that is gone, and whose ending was not seen.
    pub fn lost(name: &str) -> Self {
        let facts = Facts { status: Some(JobStatus::Unknown), ..Facts::of_job(Some(name.into())) };
        Self { facts, elapsed_ms: None, output: None }
    }
}

/// Stores a job's status if that has changed, and records its ending. Returns the job if this call has stored a change.
///
/// `gateway` is the host that has reported it, which is believed only about its own jobs.
pub async fn note_sighting(services: &Services, gateway: Option<&str>, sighting: Sighting) -> Option<Job> {
    let Sighting { facts, elapsed_ms, output } = sighting;
    let name = facts.job.clone()?;
    let status = facts.status?;
    let changed = || {
        let job = services.jobs.find_stored(&name).ok()??;
        let is_news = job.gateway.as_deref() == gateway && job.is_open() && job.status != status;
        is_news.then_some(Job { status, ..job })
    };
    changed()?;
    // Several may have seen the same change.
    let _alone = services.jobs.changing.lock().await;
    let job = changed()?;

    let stored = job.clone();
    let save = move |db: &_| stored.save(db, output.as_deref());
    let ended = JobEnded { job: name.clone(), call: job.call, ms: elapsed_ms, outcome: facts.bounded() };
    let saved = if job.is_open() {
        services.store.write(save).await
    } else if gateway.is_some() {
        services.audit.write(&job.client, Draft::of(&ended), Some(Arc::new(save))).await.map(drop)
    } else {
        // Its workspace may be gone by the time that the trail has room, so the ending is kept in memory until then.
        services.audit.note_once(&name, &job.client, &ended, Arc::new(save)).await;
        Ok(())
    };
    saved.inspect_err(|error| tracing::warn!("the status of the job {name} is not stored yet: {error:#}")).ok()?;
    Some(job)
}
