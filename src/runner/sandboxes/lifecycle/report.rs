//! What a sandbox tells of itself. None of this starts a worker.

use std::ops::RangeInclusive;

use super::{Phase, Sandbox};
use crate::base::time::Time;
use crate::protocol::error::Hint;
use crate::protocol::names::SandboxName;
use crate::protocol::runner::{Notice, SandboxInfo, State};
use crate::protocol::worker::{CountTasks, Ping, TaskCount};
use crate::runner::egress::{Policy, Refusal};
use crate::runner::machine::{Exit, on_host_system};

impl Sandbox {
    pub fn state(&self, now: Time) -> State {
        let progress = |usual: &str| State::Starting { progress: self.progress().unwrap_or(usual.into()) };
        match (&self.spec, self.phase()) {
            (Err(problem), _) => State::Broken { problem: problem.clone() },
            (_, Phase::Starting) => progress("starting its worker"),
            _ if self.is_pending() || (self.is_cut_off() && self.is_waiting()) => progress("getting its first files"),
            (_, Phase::Running { since }) => State::Running {
                uptime_seconds: now - since,
                usage: self.supervisor.worker().map(|worker| worker.instance.usage()).unwrap_or_default(),
            },
            (_, Phase::Stopped | Phase::Borrowed | Phase::Deleted) => State::Stopped,
        }
    }

    pub fn info(&self, name: SandboxName, running_jobs: usize, now: Time) -> SandboxInfo {
        let state = match self.state(now) {
            State::Stopped => self.volume().problem().map_or(State::Stopped, |problem| State::Broken { problem }),
            state => state,
        };
        // The state, or else the next start, says why a volume cannot be read.
        let volume = self.volume_info().unwrap_or_default();
        let mut unenforced = self.backend.unenforced_limits();
        if !self.capabilities().is_local && volume.hard_limit_mb.is_none() {
            unenforced.push("disk".into());
        }
        SandboxInfo {
            id: self.id.clone(),
            name,
            spec: self.spec(),
            state,
            running_jobs,
            last_use: self.last_use(),
            unenforced,
            is_proxy_only: self.exit() == Some(Exit::Proxy),
            disk: self.disk(volume.hard_limit_mb),
            snapshots: volume.snapshots,
        }
    }

    pub async fn running_jobs(&self) -> usize {
        let (Phase::Running { .. }, Some(worker)) = (self.phase(), self.supervisor.worker()) else { return 0 };
        worker.ask(&Ping).await.map_or(0, |pong| pong.running_jobs)
    }

    /// What the sandbox has run into between these times.
    pub fn notices(&self, times_ms: RangeInclusive<i64>, has_lost_packets: bool) -> Vec<Notice> {
        let mut notices: Vec<Notice> = self.disk_notice(&times_ms).into_iter().collect();
        notices.extend(self.traffic.notices(times_ms));
        if let (Ok(spec), Ok(settings)) = (&self.spec, self.shared.settings.get())
            && has_lost_packets
            && notices.is_empty()
        {
            let is_direct = self.exit().map_or(self.capabilities().is_local, |exit| exit == Exit::Direct);
            let Refusal { why, hint } = Policy::of(&self.role, &spec.borrow(), &settings).lost_packets(is_direct);
            notices.push(Notice {
                refused: None,
                text: format!("A program tried to reach the network, but {why}."),
                hint,
            });
        }
        if let (Ok(spec), Some(worker)) = (&self.spec, self.supervisor.worker()) {
            let hits = worker.instance.usage().task_limit_hits;
            if hits > std::mem::replace(&mut self.status.lock().reported_task_limit_hits, hits) {
                let tasks = spec.borrow().limits.tasks;
                let text = format!("The sandbox reached its limit of {tasks} processes and threads.");
                notices.insert(0, Notice { refused: None, text, hint: Some(Hint::LargerSize) });
            }
        }
        notices
    }

    /// Whether a worker that was started now would see something else than the running one does.
    pub fn is_outdated(&self) -> bool {
        let (Some(exit), Ok(spec), Ok(current)) = (self.exit(), &self.spec, self.shared.settings.get()) else {
            return false;
        };
        let used = self.status.lock().started_with.clone();
        let variables = |settings| on_host_system(settings, &spec.borrow(), &self.role, &self.shared.host.path, exit);
        variables(&used) != variables(&current) || used.read_only != current.read_only
    }

    pub(super) fn exit(&self) -> Option<Exit> {
        Some(self.supervisor.worker()?.instance.exit())
    }

    pub async fn tasks(&self) -> Option<TaskCount> {
        self.supervisor.worker()?.ask(&CountTasks).await.ok()
    }
}
