//! Saves, restores and forks a sandbox's files. They are at rest only while it is stopped, so each of these stops it.

use super::{Outcome, Sandbox};
use crate::base::text::{clip, list, one_line};
use crate::base::time::Time;
use crate::protocol::error::{Error, Hint, Result};
use crate::protocol::names::SnapshotName;
use crate::protocol::runner::{Ended, SnapshotAction};
use crate::protocol::worker::{ListJobs, Reason};
use crate::runner::backend::Duplication;
use crate::runner::sandboxes::sets::Sets;
use crate::runner::supervisor::Control;

const MAX_SNAPSHOTS: usize = 100;
/// The most jobs that a reply names as ended. No more than this can run in a worker.
const MAX_ENDED: usize = 256;

impl Sandbox {
    pub async fn snapshot(&self, name: &SnapshotName, action: SnapshotAction, now: Time) -> Result<Outcome> {
        let mut control = self.control_for_change(now).await?;
        let volume = self.volume();
        let directory = self.directory();
        let current = Sets::of(&directory, None);
        let saved = Sets::of(&directory, Some(name));
        Ok(match action {
            SnapshotAction::Save => {
                self.check_is_new(name)?;
                current.copy_to(&saved)?;
                let ended = self.stop_for_change(&mut control).await;
                outcome(self.disk_use.while_moving(volume.save_snapshot(name, now)).await, ended)?
            }
            SnapshotAction::Restore => {
                self.check_exists(name)?;
                let ended = self.stop_for_change(&mut control).await;
                let outcome = outcome(self.disk_use.while_moving(volume.restore_snapshot(name)).await, ended)?;
                saved.copy_to(&current)?;
                self.measure_afresh(self.fits(self.disk_limit())).await;
                outcome
            }
            SnapshotAction::Delete => {
                self.check_exists(name)?;
                self.disk_use.while_moving(volume.delete_snapshot(name)).await?;
                saved.remove();
                Outcome::default()
            }
        })
    }

    /// Gives a new sandbox this one's files, or those of its snapshot.
    pub async fn fork(&self, snapshot: Option<&SnapshotName>, new: &Self, now: Time) -> Result<Outcome> {
        let mut control = self.control_for_change(now).await?;
        // Without this, the new one could be deleted while its files are being made.
        let _new = new.control_for_change(now).await?;
        if let Some(name) = snapshot {
            self.check_exists(name)?;
        }
        Sets::of(&self.directory(), snapshot).copy_to(&Sets::of(&new.directory(), None))?;
        let mut ended = Ended::new();
        if snapshot.is_none() {
            ended = self.stop_for_change(&mut control).await;
        } else if self.capabilities().has_independent_snapshots {
            // The copy can be slow, and this sandbox may be used or stopped meanwhile.
            drop(control);
        }
        let volume = self.volume();
        let directory = new.directory();
        let fork = volume.fork(snapshot, &new.id, &directory);
        // A fork of a snapshot moves nothing, and this sandbox's jobs run on and must be measured.
        let forked = if snapshot.is_some() { fork.await } else { self.disk_use.while_moving(fork).await };
        let outcome = outcome(forked, ended)?;
        new.measure_afresh(self.fits(new.disk_limit())).await;
        Ok(outcome)
    }

    async fn control_for_change(&self, now: Time) -> Result<Control<'_>> {
        self.spec_unless_broken()?;
        let control = self.control_unless_deleted().await?;
        self.status.lock().last_use = now;
        Ok(control)
    }

    /// Returns the jobs that this has ended.
    async fn stop_for_change(&self, control: &mut Control<'_>) -> Ended {
        let jobs = match self.supervisor.worker() {
            Some(worker) => worker.ask(&ListJobs::default()).await.unwrap_or_default(),
            None => Vec::new(),
        };
        self.stop_or_log(control, Reason::Stopped).await;
        let alive = jobs.into_iter().filter(|job| job.is_alive()).take(MAX_ENDED);
        alive.map(|job| (job.job, one_line(&job.command, 60))).collect()
    }

    fn check_is_new(&self, name: &SnapshotName) -> Result<()> {
        let all = self.volume_info()?.snapshots;
        if all.iter().any(|snapshot| snapshot.name == *name) {
            let reason = format!("The sandbox {} has a snapshot {name} already. Choose another name.", self.name());
            return Err(Error::invalid(reason).hint(Hint::DeleteSnapshot));
        }
        if all.len() >= MAX_SNAPSHOTS {
            let reason = format!("The sandbox {} has {MAX_SNAPSHOTS} snapshots, which is the limit.", self.name());
            return Err(Error::limit(reason).hint(Hint::DeleteSnapshot));
        }
        Ok(())
    }

    fn check_exists(&self, name: &SnapshotName) -> Result<()> {
        let all = self.volume_info()?.snapshots;
        if all.iter().any(|snapshot| snapshot.name == *name) {
            return Ok(());
        }
        let names = clip(&list(all.iter().rev().map(|snapshot| snapshot.name.to_string())), 1000);
        Err(Error::not_found(format!(
            "The sandbox {} has no snapshot {name}. Its snapshots are: {names}.",
            self.name()
        )))
    }
}

/// A failure also says that jobs were ended for nothing.
fn outcome(result: Result<Duplication>, ended: Ended) -> Result<Outcome> {
    match result {
        Ok(duplication) => Ok(Outcome { ended, was_copied: duplication == Duplication::Copied }),
        Err(error) if ended.is_empty() => Err(error),
        Err(error) => {
            Err(error
                .suffix(&format!("The sandbox had been stopped for that, which ended {} of its jobs.", ended.len())))
        }
    }
}
