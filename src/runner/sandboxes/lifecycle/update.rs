//! A change to a sandbox's specification.

use super::{Sandbox, save};
use crate::base::time::Time;
use crate::protocol::error::Result;
use crate::protocol::git::GiveRepositories;
use crate::protocol::runner::{Spec, Update};
use crate::protocol::worker::Reason;
use crate::runner::sandboxes::record;
use crate::runner::supervisor::Worker;

impl Sandbox {
    /// Saves the change, and gives it to the running worker. Returns whether that had to be stopped for it.
    pub async fn update(&self, update: &Update, now: Time) -> Result<bool> {
        let current = self.spec_unless_broken()?;
        let mut control = self.control_unless_deleted().await?;
        let spec = update.apply(&current.borrow());
        // A hard limit on disk is set only at a start.
        let has_hard_limit = self.volume_info().is_ok_and(|volume| volume.hard_limit_mb.is_some());
        let can_resize = self.capabilities().can_resize && !has_hard_limit;
        self.backend.check(&spec)?;
        let directory = self.directory();
        let id = self.id.clone();
        let saved = spec.clone();
        save(move || record::replace(&directory, &id, &saved)).await?;
        let old = current.send_replace(spec.clone());
        self.status.lock().last_use = now;
        tracing::info!("updated sandbox {}", self.name());

        let is_resized = spec.size != old.size;
        let Some(worker) = self.supervisor.worker() else {
            let must_stop = is_resized && self.is_cut_off();
            if must_stop {
                self.stop_with(&mut control, Some(Reason::Stopped)).await?;
            }
            return Ok(must_stop);
        };
        if (can_resize || !is_resized) && apply_while_running(&worker, &old, spec).await {
            return Ok(false);
        }
        let was_running = self.is_running();
        self.stop_or_log(&mut control, Reason::Stopped).await;
        Ok(was_running)
    }
}

/// Returns whether the worker now has the new limits and repositories. If not, it gets them at its next start.
async fn apply_while_running(worker: &Worker, old: &Spec, new: Spec) -> bool {
    // Under less memory, the kernel would choose which jobs to kill, and /dev/shm could hold more than the limit.
    if new.limits.memory_mb < old.limits.memory_mb {
        return false;
    }
    if new.limits != old.limits && worker.instance.grow(new.limits).is_err() {
        return false;
    }
    new.repositories == old.repositories || worker.ask(&GiveRepositories(new.repositories)).await.is_ok()
}
