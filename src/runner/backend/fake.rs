//! A backend whose workers are tasks, for the tests of the lifecycle.

use std::collections::BTreeSet;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::{Mutex, MutexGuard};

use super::{Backend, Capabilities, Duplication, Instance, Launch, Started, Volume, VolumeInfo};
use crate::base::time::Time;
use crate::protocol::connection::Connection;
use crate::protocol::error::{Error, Result};
use crate::protocol::names::{SandboxId, SnapshotName};
use crate::protocol::runner::{Spec, Usage};
use crate::protocol::worker::{Activity, KillAll, MeasureActivity, Ping, Pong, Reason, WorkerRequest};
use crate::runner::helper::Measured;

#[derive(Clone, Default)]
pub struct Fake(Arc<Mutex<World>>);

#[derive(Default)]
pub struct World {
    /// The ids of the volumes that exist.
    pub volumes: BTreeSet<String>,
    pub starts: usize,
    pub stops: usize,
    /// The reasons that workers were told before they were stopped.
    pub reasons: Vec<Reason>,
    /// What every worker reports.
    pub activity: Activity,
    pub fails_to_start: bool,
    pub fails_to_delete: bool,
    /// Instances outlive their runner.
    pub is_left_running: bool,
    /// What every volume takes. A walk finds none of it while files move.
    pub bytes: u64,
    /// How long files move at a start or a snapshot.
    pub move_time: Option<Duration>,
    pub is_moving: bool,
}

struct FakeVolume(Fake, String);

impl Fake {
    pub fn world(&self) -> MutexGuard<'_, World> {
        self.0.lock()
    }

    fn instance(&self) -> Started {
        let (near, far) = tokio::io::duplex(4096);
        let ((reader, writer), (far_reader, far_writer)) = (tokio::io::split(near), tokio::io::split(far));
        tokio::spawn(self.clone().work(Connection::server(far_reader, far_writer)));
        Started { instance: Arc::new(self.clone()), reader: Box::new(reader), writer: Box::new(writer) }
    }

    async fn move_files(&self) {
        let Some(time) = self.world().move_time else { return };
        self.world().is_moving = true;
        tokio::time::sleep(time).await;
        self.world().is_moving = false;
    }

    /// Answers as a worker.
    pub async fn work(self, connection: Connection) {
        while let Ok(mut stream) = connection.accept().await {
            match stream.request().await.unwrap() {
                WorkerRequest::Ping(_) => stream.answer::<Ping>(Ok(Pong { running_jobs: 1 })),
                WorkerRequest::MeasureActivity(_) => stream.answer::<MeasureActivity>(Ok(self.world().activity)),
                WorkerRequest::KillAll(kill) => {
                    self.world().reasons.push(kill.reason);
                    stream.answer::<KillAll>(Ok(()));
                }
                _ => stream.refuse(Error::invalid("This worker runs nothing.")),
            }
        }
    }
}

#[async_trait]
impl Backend for Fake {
    fn capabilities(&self) -> Capabilities {
        Capabilities::LOCAL
    }

    fn check(&self, spec: &Spec) -> Result<()> {
        if spec.size == "unsupported" { Err(Error::invalid("That size is not supported.")) } else { Ok(()) }
    }

    fn unenforced_limits(&self) -> Vec<String> {
        Vec::new()
    }

    fn volume(&self, id: &SandboxId, _: &Path) -> Box<dyn Volume> {
        Box::new(FakeVolume(self.clone(), id.to_string()))
    }

    async fn start(&self, launch: Launch<'_>) -> io::Result<Started> {
        assert!(self.world().volumes.contains(&launch.id.to_string()));
        if self.world().fails_to_start {
            return Err(io::Error::other("there is no room"));
        }
        self.world().starts += 1;
        Ok(self.instance())
    }

    fn is_left_running(&self, _: &Path) -> bool {
        self.world().is_left_running
    }
}

#[async_trait]
impl Volume for FakeVolume {
    async fn prepare(&self, _: &Spec, _: bool) -> Result<()> {
        self.0.world().volumes.insert(self.1.clone());
        self.0.move_files().await;
        Ok(())
    }

    async fn delete(&self) -> io::Result<()> {
        if self.0.world().fails_to_delete {
            return Err(io::Error::other("it is busy"));
        }
        self.0.world().volumes.remove(&self.1);
        Ok(())
    }

    fn describe(&self, _: Option<u64>) -> Result<VolumeInfo> {
        Ok(VolumeInfo::default())
    }

    async fn save_snapshot(&self, _: &SnapshotName, _: Time) -> Result<Duplication> {
        self.0.move_files().await;
        Err(no_files())
    }

    async fn restore_snapshot(&self, _: &SnapshotName) -> Result<Duplication> {
        Err(no_files())
    }

    async fn delete_snapshot(&self, _: &SnapshotName) -> Result<()> {
        Err(no_files())
    }

    async fn fork(&self, _: Option<&SnapshotName>, _: &SandboxId, _: &Path) -> Result<Duplication> {
        Err(no_files())
    }

    async fn measure(&self) -> Result<Measured> {
        let world = self.0.world();
        Ok(Measured { bytes: if world.is_moving { 0 } else { world.bytes }, ..Measured::default() })
    }

    async fn reclaim(&self) -> Result<()> {
        Err(no_files())
    }
}

#[async_trait]
impl Instance for Fake {
    fn usage(&self) -> Usage {
        Usage::default()
    }

    async fn stop(&self) -> String {
        self.world().stops += 1;
        String::new()
    }
}

fn no_files() -> Error {
    Error::invalid("This volume has no files.")
}
