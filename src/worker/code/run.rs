//! The steps of a job that runs code: wait for the session, install packages, run the code, and find the files it
//! wrote.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use super::driver::Cell;
use super::made::{Baseline, charts_prefix};
use super::program;
use super::session::Session;
use crate::protocol::code::{InstallProject, RunCode, Stage};
use crate::protocol::error::Result;
use crate::protocol::names::JobId;
use crate::protocol::packages::Ecosystem;
use crate::protocol::worker::{JobReport, Status};
use crate::worker::jobs::{Jobs, Task, exited};
use crate::worker::packages::{Environments, Interpreter};
use crate::worker::processes;
use crate::worker::runner::Runner;

/// The exit code with which a shell reports a missing program.
const NOT_FOUND: u8 = 127;

pub struct Code {
    root: Arc<Path>,
    jobs: Arc<Jobs>,
    environments: Environments,
    node: Session,
    python: Session,
}

impl Code {
    pub fn new(root: Arc<Path>, jobs: Arc<Jobs>, runner: Runner) -> Self {
        Self {
            root,
            jobs,
            environments: Environments::new(runner),
            node: Session::default(),
            python: Session::default(),
        }
    }

    /// `env` has the variables that the code gets beside the worker's.
    pub async fn run(self: &Arc<Self>, request: RunCode, env: BTreeMap<String, String>) -> Result<JobReport> {
        let job = request.job;
        let wait_ms = request.wait_ms;
        if let Some(task) = Task::begin(&self.jobs, job, &request.label)? {
            let this = self.clone();
            let task = Arc::new(task);
            tokio::spawn(async move {
                if let Err(error) = Box::pin(this.carry_out(&task, &request, env)).await {
                    task.fail(error);
                }
            });
        }
        self.report(job, wait_ms).await
    }

    pub async fn install_project(
        self: &Arc<Self>,
        InstallProject { job, packages, wait_ms }: InstallProject,
    ) -> Result<JobReport> {
        if let Some(task) = Task::begin(&self.jobs, job, "the install of the template's packages")? {
            let this = self.clone();
            tokio::spawn(async move {
                match Box::pin(this.environments.install_project(&task, &this.root, &packages)).await {
                    Ok(()) => task.end(exited(0)),
                    Err(error) => task.fail(error),
                }
            });
        }
        self.report(job, wait_ms).await
    }

    /// Waits for the job. If the code still runs, the report lists the files that it has written so far.
    async fn report(&self, job: JobId, wait_ms: u64) -> Result<JobReport> {
        let mut report = self.jobs.wait(job, wait_ms).await?;
        if let (Status::Running, Some(outcome)) = (report.ending.status, &mut report.outcome)
            && let Stage::Running { since } = outcome.stage
        {
            outcome.made = Baseline::at(since).made(&self.root, job).await;
        }
        Ok(report)
    }

    async fn carry_out(&self, task: &Arc<Task>, request: &RunCode, env: BTreeMap<String, String>) -> Result<()> {
        let ecosystem = request.language.ecosystem();
        let id = task.id();
        let interpreter = match Interpreter::find(ecosystem) {
            Err(error) if request.packages.is_empty() => {
                task.print(true, &format!("{error}\n"));
                task.end(exited(NOT_FOUND));
                return Ok(());
            }
            found => found?,
        };
        let session = if ecosystem == Ecosystem::Node { &self.node } else { &self.python };
        let mut session = if request.session { Some(session.lock(task).await?) } else { None };
        let packages = self.environments.prepare(task, &interpreter, &request.packages).await?;

        let file = self.root.join(format!(".run-{id}"));
        let charts = charts_prefix(id);
        let cell =
            Cell { id: id.to_string(), language: request.language, code: &request.code, file, charts, packages, env };
        let baseline = Baseline::take(&self.root).await;
        task.update(|outcome| outcome.stage = Stage::Running { since: baseline.since });
        if let Some(ms) = request.timeout_ms {
            task.limit(Duration::from_millis(ms));
        }
        let (process, status) = match &mut session {
            Some(session) => (None, session.run(&self.jobs, task, &interpreter, &self.root, &cell).await?),
            None => program::run(task, &interpreter, &self.root, &cell)
                .await
                .map(|(process, status)| (Some(process), status))?,
        };

        let made = baseline.made(&self.root, id).await;
        task.update(|outcome| outcome.made = made);
        if request.is_last && !request.packages.is_empty() && processes::of(id).is_empty() {
            Environments::discard_built(ecosystem).await;
        }
        match process {
            Some(process) => task.end_with(process, status).await,
            None => task.end(status),
        }
        Ok(())
    }
}
