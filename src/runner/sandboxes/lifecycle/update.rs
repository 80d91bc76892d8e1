//! A change to a sandbox's specification.

use super::{Sandbox, save};
use crate::base::time::Time;
use crate::protocol::error::Result;
use crate::protocol::git::GiveRepositories;
use crate::protocol::runner::{HostSettings, Spec, Update};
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
        // A token that has just lost sight of it may have left a process or a connection there.
        let is_restricted = spec.needs != old.needs;
        let Some(worker) = self.supervisor.worker() else {
            let must_stop = (is_resized || is_restricted) && self.is_cut_off();
            if must_stop {
                self.stop_with(&mut control, Some(Reason::Stopped)).await?;
            }
            return Ok(must_stop);
        };
        if !is_restricted && (can_resize || !is_resized) && apply_while_running(&worker, &old, spec).await {
            return Ok(false);
        }
        let was_running = self.is_running();
        if is_restricted {
            // Those get no time to end, in which they could use the new right.
            control.stop(Some(Reason::Stopped)).await;
        }
        self.stop_or_log(&mut control, Reason::Stopped).await;
        Ok(was_running)
    }

    /// Gives the host workspace what the owner has chosen. It stops if it changes between the machine's network and its
    /// own, or needs another right.
    pub async fn follow_settings(&self) {
        let (Ok(spec), Ok(settings)) = (&self.spec, self.shared.settings.get()) else { return };
        let HostSettings { network, domains, needs, .. } = settings.host.clone();
        let old = spec.borrow().clone();
        spec.send_replace(Spec { network, domains, needs, ..old });
        // A pod's start may wait for the very server that is configuring this.
        if self.has_volume() {
            return;
        }
        let mut control = self.supervisor.control().await;
        let used = self.status.lock().started_with.clone();
        if used.host.shares_network != settings.host.shares_network || !used.host.needs.covers(needs) {
            self.stop_or_log(&mut control, Reason::Owner).await;
        }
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
