//! Answers one request.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use crate::protocol::browser::Browse;
use crate::protocol::code::{InstallProject, RunCode};
use crate::protocol::error::{Error, Result};
use crate::protocol::git::{GitRoute, GiveRepositories};
use crate::protocol::packages::TidyCache;
use crate::protocol::request::Request;
use crate::protocol::stream::Stream;
use crate::protocol::worker::{
    ControlJob, CountTasks, Endings, IsAlone, IsRunning, JobReport, KillAll, LatestOutput, ListJobs, MeasureActivity,
    MeasureDeleted, PeekJob, Ping, Pong, ReadJob, Run, TaskCount, TerminateAll, WorkerRequest,
};
use crate::worker::browser::Browser;
use crate::worker::code::Code;
use crate::worker::git::Git;
use crate::worker::jobs::Jobs;
use crate::worker::packages::Installer;
use crate::worker::runner::Runner;
use crate::worker::transfers::{self, Transfers};
use crate::worker::{archive, files, processes};

pub struct Handler {
    /// Where relative paths start.
    root: Arc<Path>,
    pub jobs: Arc<Jobs>,
    transfers: Transfers,
    git: Git,
    code: Arc<Code>,
    browser: Browser,
    /// Only the installer's worker is ever asked for this.
    installer: Installer,
    max_tasks: Option<u64>,
}

impl Handler {
    pub fn new(root: Arc<Path>, jobs: Arc<Jobs>, runner: Runner, max_tasks: Option<u64>) -> Self {
        Self {
            transfers: Transfers::default(),
            git: Git::new(runner.clone()),
            code: Arc::new(Code::new(root.clone(), jobs.clone(), runner)),
            browser: Browser::default(),
            installer: Installer::new(jobs.clone()),
            root,
            jobs,
            max_tasks,
        }
    }

    pub async fn handle(self: Arc<Self>, mut stream: Stream) {
        let stops_before = self.jobs.stop_count();
        let request = match stream.request().await {
            Ok(request) => request,
            Err(error) => return stream.refuse(error),
        };
        // A large request can still be arriving when the stop that was sent after it is carried out.
        let starts_a_job =
            matches!(request, WorkerRequest::Run(_) | WorkerRequest::RunCode(_) | WorkerRequest::InstallProject(_));
        if starts_a_job && self.jobs.stop_count() != stops_before {
            return stream.refuse(Error::unavailable("All jobs were being stopped, so this one was not started."));
        }
        let Self { root, jobs, transfers, git, code, browser, installer, max_tasks } = &*self;
        match request {
            WorkerRequest::Ping(Ping) => stream.answer::<Ping>(Ok(Pong { running_jobs: jobs.running() })),
            WorkerRequest::MeasureActivity(MeasureActivity) => stream.answer::<MeasureActivity>(Ok(jobs.activity())),
            WorkerRequest::MeasureDeleted(measure) => {
                self.on_files(stream, measure, |_, MeasureDeleted| Ok(processes::deleted_bytes())).await;
            }
            WorkerRequest::CountTasks(CountTasks) => {
                stream.answer::<CountTasks>(Ok(TaskCount { count: processes::task_count(), limit: *max_tasks }));
            }
            WorkerRequest::IsAlone(IsAlone) => stream.answer::<IsAlone>(Ok(processes::is_alone())),
            WorkerRequest::TerminateAll(TerminateAll(reason)) => {
                jobs.terminate_all(reason).await;
                stream.answer::<TerminateAll>(Ok(()));
            }
            WorkerRequest::KillAll(KillAll { reason, is_final }) => {
                transfers.end_all();
                jobs.stop_all(reason, is_final).await;
                stream.answer::<KillAll>(Ok(()));
            }
            WorkerRequest::Probe(probe) => self.on_files(stream, probe, |_, probe| Ok(files::probe(probe))).await,
            WorkerRequest::GiveRepositories(GiveRepositories(names)) => {
                git.give(names);
                stream.answer::<GiveRepositories>(Ok(()));
            }

            WorkerRequest::Run(run) => stream.answer::<Run>(self.run(run).await),
            WorkerRequest::ReadJob(read) => stream.answer::<ReadJob>(jobs.read(read).await),
            WorkerRequest::ControlJob(control) => stream.answer::<ControlJob>(jobs.control(control).await),
            WorkerRequest::LatestOutput(LatestOutput) => stream.answer::<LatestOutput>(jobs.latest_output().await),
            WorkerRequest::IsRunning(IsRunning(job)) => stream.answer::<IsRunning>(Ok(jobs.is_running(job))),
            WorkerRequest::ListJobs(list) => stream.answer::<ListJobs>(Ok(jobs.list(list.max_finished))),
            WorkerRequest::Endings(Endings(ids)) => {
                stream.answer::<Endings>(Ok(ids.into_iter().map(|id| jobs.ending(id)).collect()));
            }
            WorkerRequest::PeekJob(peek) => stream.answer::<PeekJob>(jobs.peek(peek).await),

            WorkerRequest::RunCode(run) => stream.answer::<RunCode>(Box::pin(self.run_code(run)).await),
            WorkerRequest::InstallProject(install) => {
                stream.answer::<InstallProject>(Box::pin(code.install_project(install)).await);
            }
            WorkerRequest::Fetch(fetch) => Box::pin(installer.fetch(fetch, stream)).await,
            WorkerRequest::ServeIndex(_) => {
                Box::pin(transfers.run(stream, |stream| installer.serve_index(stream))).await
            }
            WorkerRequest::TidyCache(tidy) => stream.answer::<TidyCache>(Box::pin(installer.tidy(tidy)).await),

            WorkerRequest::ReadFile(read) => self.on_files(stream, read, files::read).await,
            WorkerRequest::WriteFile(write) => self.on_files(stream, write, files::write).await,
            WorkerRequest::EditFile(edit) => self.on_files(stream, edit, files::edit).await,
            WorkerRequest::ListDirectory(list) => self.on_files(stream, list, files::list).await,
            WorkerRequest::Exists(exists) => self.on_files(stream, exists, files::exists).await,
            WorkerRequest::CheckWritable(check) => self.on_files(stream, check, files::check_writable).await,
            WorkerRequest::IsDirectory(path) => self.on_files(stream, path, files::is_directory).await,
            WorkerRequest::Browse(browse) => stream.answer::<Browse>(Box::pin(browser.browse(root, &browse)).await),

            WorkerRequest::Download(download) => {
                Box::pin(transfers.run(stream, |stream| transfers::download(root, download, stream))).await;
            }
            WorkerRequest::Upload(upload) => {
                Box::pin(transfers.run(stream, |stream| transfers::upload(root, upload, stream))).await;
            }
            WorkerRequest::Pack(pack) => {
                Box::pin(transfers.run(stream, |stream| archive::pack(root, pack, stream))).await
            }
            WorkerRequest::Unpack(unpack) => Box::pin(archive::unpack(root, jobs, unpack, stream)).await,
            WorkerRequest::Connect(connect) => {
                Box::pin(transfers.connect(connect, stream)).await;
            }
        }
    }

    async fn run(&self, mut run: Run) -> Result<JobReport> {
        let warning = self.route_git(run.git.take(), &mut run.env).await;
        let report = self.jobs.run(run).await?;
        Ok(JobReport { stderr: report.stderr + &warning, ..report })
    }

    async fn run_code(&self, mut run: RunCode) -> Result<JobReport> {
        let mut env = BTreeMap::new();
        let warning = self.route_git(run.git.take(), &mut env).await;
        let report = self.code.run(run, env).await?;
        Ok(JobReport { stderr: report.stderr + &warning, ..report })
    }

    /// Returns a warning in place of an error: a full disk must not stop the command that would clean it up.
    async fn route_git(&self, route: Option<GitRoute>, env: &mut BTreeMap<String, String>) -> String {
        let Some(route) = route else { return String::new() };
        let failure = self.git.route(route, env).await.err();
        failure
            .map(|error| format!("[In this job, git cannot reach the listed repositories: {error}]\n"))
            .unwrap_or_default()
    }

    async fn on_files<R>(&self, stream: Stream, request: R, operation: fn(&Path, &R) -> Result<R::Reply>)
    where
        R: Request<Reply: Send> + Send + 'static,
    {
        let root = self.root.clone();
        stream.answer::<R>(files::blocking(move || operation(&root, &request)).await);
    }
}
