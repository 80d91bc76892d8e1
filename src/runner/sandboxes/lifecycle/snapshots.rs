//! Saves, restores and forks a sandbox's files. They are at rest only while it is stopped, so each of these stops it.

use super::Sandbox;
use crate::base::sync::lock;
use crate::base::text::{clip, list, one_line};
use crate::base::time::Time;
use crate::protocol::error::{Error, Hint, Result};
use crate::protocol::names::SnapshotName;
use crate::protocol::runner::{Ended, SnapshotAction, SnapshotInfo};
use crate::protocol::worker::{ListJobs, Reason};
use crate::runner::sandboxes::sets::Sets;
use crate::runner::supervisor::Control;

const MAX_SNAPSHOTS: usize = 100;
/// As many as can run.
const MAX_ENDED: usize = 256;

impl Sandbox {
    /// Those of a broken sandbox are not known.
    pub fn snapshots(&self) -> Vec<SnapshotInfo> {
        self.volume().snapshots().unwrap_or_default()
    }

    pub async fn snapshot(&self, name: &SnapshotName, action: SnapshotAction, now: Time) -> Result<Ended> {
        let mut control = self.control_for_change(now).await?;
        let (volume, directory) = (self.volume(), self.directory());
        let (current, saved) = (Sets::of(&directory, None), Sets::of(&directory, Some(name)));
        let mut ended = Vec::new();
        match action {
            SnapshotAction::Save => {
                self.check_is_new(name)?;
                current.copy_to(&saved)?;
                ended = self.stop_for_change(&mut control).await;
                volume.save_snapshot(name, now).await.map_err(|error| with_ended(error, &ended))?;
            }
            SnapshotAction::Restore => {
                self.check_exists(name)?;
                ended = self.stop_for_change(&mut control).await;
                volume.restore_snapshot(name).await.map_err(|error| with_ended(error, &ended))?;
                saved.copy_to(&current)?;
                self.measure_afresh(self.fits(self.disk_limit())).await;
            }
            SnapshotAction::Delete => {
                self.check_exists(name)?;
                volume.delete_snapshot(name).await?;
                saved.remove();
            }
        }
        lock(&self.status).layout += 1;
        Ok(ended)
    }

    /// Gives a new sandbox this one's files, or those of its snapshot.
    pub async fn fork(&self, snapshot: Option<&SnapshotName>, new: &Self, now: Time) -> Result<Ended> {
        let mut control = self.control_for_change(now).await?;
        // Without this, the new one could be deleted while its files are being made.
        let _new = new.control_for_change(now).await?;
        snapshot.map_or(Ok(()), |name| self.check_exists(name))?;
        Sets::of(&self.directory(), snapshot).copy_to(&Sets::of(&new.directory(), None))?;
        let ended = if snapshot.is_none() { self.stop_for_change(&mut control).await } else { Vec::new() };
        // A snapshot's claim is its own, and the copy can be slow. So the sandbox stays free to be used, and stopped.
        let _control = Some(control).filter(|_| !self.is_pod || snapshot.is_none());
        self.volume().fork(snapshot, &new.id, &new.directory()).await.map_err(|error| with_ended(error, &ended))?;
        lock(&self.status).layout += 1;
        new.measure_afresh(self.fits(new.disk_limit())).await;
        Ok(ended)
    }

    async fn control_for_change(&self, now: Time) -> Result<Control<'_>> {
        self.sound_spec()?;
        let control = self.supervisor.control().await;
        if self.is_deleted() {
            return Err(self.deleted());
        }
        lock(&self.status).last_use = now;
        Ok(control)
    }

    async fn stop_for_change(&self, control: &mut Control<'_>) -> Ended {
        let jobs = match self.supervisor.worker() {
            Some(worker) => worker.ask(&ListJobs).await.unwrap_or_default(),
            None => Vec::new(),
        };
        self.stop_for(control, Reason::Stopped).await;
        let alive = jobs.into_iter().filter(|job| job.is_alive()).take(MAX_ENDED);
        alive.map(|job| (job.job, one_line(&job.command, 60))).collect()
    }

    fn check_is_new(&self, name: &SnapshotName) -> Result<()> {
        let all = self.volume().snapshots()?;
        if all.iter().any(|snapshot| snapshot.name == *name) {
            let reason = format!("The sandbox {} has a snapshot {name} already. Choose another name.", self.name);
            return Err(Error::invalid(reason).hint(Hint::DeleteSnapshot));
        }
        if all.len() >= MAX_SNAPSHOTS {
            let reason = format!("The sandbox {} has {MAX_SNAPSHOTS} snapshots, which is the limit.", self.name);
            return Err(Error::limit(reason).hint(Hint::DeleteSnapshot));
        }
        Ok(())
    }

    fn check_exists(&self, name: &SnapshotName) -> Result<()> {
        let all = self.volume().snapshots()?;
        if all.iter().any(|snapshot| snapshot.name == *name) {
            return Ok(());
        }
        let names = clip(&list(all.iter().rev().map(|snapshot| snapshot.name.to_string())), 1000);
        Err(Error::not_found(format!("The sandbox {} has no snapshot {name}. Its snapshots are: {names}.", self.name)))
    }
}

fn with_ended(error: Error, ended: &Ended) -> Error {
    match ended.len() {
        0 => error,
        count => error.suffix(&format!("The sandbox had been stopped for that, which ended {count} of its jobs.")),
    }
}
