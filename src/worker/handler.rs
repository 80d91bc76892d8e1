//! Answers one request.

use std::path::Path;
use std::sync::Arc;

use super::git::Git;
use super::jobs::Jobs;
use super::transfers::{self, Transfers};
use super::{browser, files};
use crate::protocol::error::Result;
use crate::protocol::request::Request;
use crate::protocol::stream::Stream;
use crate::protocol::worker::{
    Browse, ControlJob, IsRunning, JobReport, KillAll, LatestOutput, ListJobs, MeasureActivity, Ping, Pong, ReadJob,
    Run, WorkerRequest,
};

pub struct Handler {
    /// Where relative paths start.
    pub root: Arc<Path>,
    pub jobs: Arc<Jobs>,
    pub transfers: Transfers,
    pub git: Git,
}

impl Handler {
    pub async fn handle(self: Arc<Self>, mut stream: Stream) {
        let request = match stream.request().await {
            Ok(request) => request,
            Err(error) => return stream.refuse(error),
        };
        let Self { root, jobs, transfers, .. } = &*self;
        match request {
            WorkerRequest::Ping(Ping) => stream.answer::<Ping>(Ok(Pong { running_jobs: jobs.running() })),
            WorkerRequest::MeasureActivity(MeasureActivity) => stream.answer::<MeasureActivity>(Ok(jobs.activity())),
            WorkerRequest::KillAll(KillAll { reason, is_final }) => {
                transfers.end_all();
                jobs.stop_all(reason, is_final).await;
                stream.answer::<KillAll>(Ok(()));
            }
            WorkerRequest::Probe(probe) => self.on_files(stream, probe, |_, probe| Ok(files::probe(probe))).await,

            WorkerRequest::Run(run) => stream.answer::<Run>(self.run(run).await),
            WorkerRequest::ReadJob(read) => stream.answer::<ReadJob>(jobs.read(read).await),
            WorkerRequest::ControlJob(control) => stream.answer::<ControlJob>(jobs.control(control).await),
            WorkerRequest::LatestOutput(LatestOutput) => stream.answer::<LatestOutput>(jobs.latest_output().await),
            WorkerRequest::IsRunning(IsRunning(job)) => stream.answer::<IsRunning>(Ok(jobs.is_running(job))),
            WorkerRequest::ListJobs(ListJobs) => stream.answer::<ListJobs>(Ok(jobs.list())),

            WorkerRequest::ReadFile(read) => self.on_files(stream, read, files::read).await,
            WorkerRequest::WriteFile(write) => self.on_files(stream, write, files::write).await,
            WorkerRequest::EditFile(edit) => self.on_files(stream, edit, files::edit).await,
            WorkerRequest::ListDirectory(list) => self.on_files(stream, list, files::list).await,
            WorkerRequest::Exists(exists) => self.on_files(stream, exists, files::exists).await,
            WorkerRequest::CheckWritable(check) => self.on_files(stream, check, files::check_writable).await,
            WorkerRequest::Browse(browse) => stream.answer::<Browse>(Box::pin(browser::browse(browse)).await),

            WorkerRequest::Download(download) => {
                Box::pin(transfers.run(stream, |stream| transfers::download(root, download, stream))).await;
            }
            WorkerRequest::Upload(upload) => {
                Box::pin(transfers.run(stream, |stream| transfers::upload(root, upload, stream))).await;
            }
            WorkerRequest::Connect(connect) => {
                Box::pin(transfers.run(stream, |stream| transfers::connect(connect, stream))).await;
            }
        }
    }

    async fn run(&self, mut run: Run) -> Result<JobReport> {
        let routed = match run.git.take() {
            Some(route) => self.git.route(route, &mut run.env).await,
            None => Ok(()),
        };
        // A full disk must not stop the command that would clean it up.
        let mut report = self.jobs.run(run).await?;
        if let Err(error) = routed {
            report.stderr += &format!("[In this job, git cannot reach the listed repositories: {error}]\n");
        }
        Ok(report)
    }

    async fn on_files<R>(&self, stream: Stream, request: R, operation: fn(&Path, &R) -> Result<R::Reply>)
    where
        R: Request<Reply: Send> + Send + 'static,
    {
        let root = self.root.clone();
        stream.answer::<R>(files::blocking(move || operation(&root, &request)).await);
    }
}
