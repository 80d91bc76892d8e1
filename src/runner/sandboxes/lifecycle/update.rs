//! A change to a sandbox's specification.

use super::{Phase, Sandbox, save};
use crate::base::sync::lock;
use crate::base::time::Time;
use crate::protocol::error::Result;
use crate::protocol::git::GiveRepositories;
use crate::protocol::runner::{Limits, Update};
use crate::protocol::worker::Reason;
use crate::runner::sandboxes::record;

impl Sandbox {
    /// Saves the change, and gives it to the running worker. Says whether that had to be stopped for it.
    pub async fn update(&self, update: &Update, now: Time) -> Result<bool> {
        let current = self.sound_spec()?;
        let mut control = self.supervisor.control().await;
        if self.is_deleted() {
            return Err(self.deleted());
        }
        let (spec, has_hard_limit) = (update.apply(&current.borrow()), self.disk().is_hard);
        self.backend().check(&spec)?;
        let (directory, id, saved) = (self.directory(), self.id.clone(), spec.clone());
        save(move || record::replace(&directory, &id, &saved)).await?;
        let old = current.send_replace(spec.clone());
        lock(&self.status).last_use = now;
        tracing::info!("updated sandbox {}", self.name);

        let Some(worker) = self.supervisor.worker() else {
            let is_outdated = self.is_cut_off() && spec.size != old.size;
            return if is_outdated {
                self.stop_with(&mut control, Some(Reason::Stopped)).await.map(|()| true)
            } else {
                Ok(false)
            };
        };
        // Under less memory, the kernel would choose which jobs to kill, and /dev/shm could hold more than the limit.
        let grow = |limits: Limits| limits.memory_mb >= old.limits.memory_mb && worker.instance.grow(limits).is_ok();
        // A hard limit on disk is set at a start.
        if (spec.size == old.size || !(has_hard_limit || self.is_pod))
            && (spec.limits == old.limits || grow(spec.limits))
            && (spec.repositories == old.repositories || worker.ask(&GiveRepositories(spec.repositories)).await.is_ok())
        {
            return Ok(false);
        }
        let was_running = matches!(self.phase(), Phase::Running { .. });
        self.stop_for(&mut control, Reason::Stopped).await;
        Ok(was_running)
    }
}
