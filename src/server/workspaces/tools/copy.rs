//! `copy_files`: streams a file or a tree from one workspace to another. The server only passes the bytes on.

use std::time::Duration;

use futures_util::StreamExt;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;

use super::job_text;
use crate::base::json::with;
use crate::base::text::one_line;
use crate::protocol::error::{Error, Result};
use crate::protocol::names::JobId;
use crate::protocol::worker::{Pack, Packed, ReadJob, Status, Unpack, Wait};
use crate::server::audit::activity::Category;
use crate::server::audit::job_facts::Facts;
use crate::server::call::context::Context;
use crate::server::call::description::Description;
use crate::server::call::reply::Reply;
use crate::server::call::tool::{Effect, Tool};
use crate::server::names::Workspace;
use crate::server::oauth::scope::Scope;
use crate::server::workspaces::state::Workspaces;

/// Ends a stalled copy, so that a frozen workspace cannot hold the other's stream for ever.
const MAX_TIME: Duration = Duration::from_secs(3600);

/// Copy a file or merge a directory between the host (the default) and sandboxes. For the user, use share.
#[derive(Deserialize, JsonSchema)]
pub struct CopyFiles {
    from: String,
    to: String,
    #[serde(default)]
    from_sandbox: String,
    #[serde(default)]
    to_sandbox: String,
}

impl Tool for CopyFiles {
    const NAME: &str = "copy_files";
    const TITLE: &str = "Copy files";
    const EFFECT: Effect = Effect::Changes;
    const SCOPE: Scope = Scope::Sandbox;
    type Feature = Workspaces;
    type Target = [Workspace; 2];

    fn target(&self) -> Result<Self::Target> {
        Ok([Workspace::sandbox_or_host(&self.from_sandbox)?, Workspace::sandbox_or_host(&self.to_sandbox)?])
    }

    fn describe(&self) -> Description {
        Description::new(Category::Files, "Copied", "copy", "files").subject(format!("{} → {}", self.from, self.to))
    }

    async fn run(self, [source, destination]: Self::Target, context: &Context<Workspaces>) -> Result<Reply> {
        if self.from.is_empty() || self.to.is_empty() {
            return Err(Error::invalid("from and to are paths. For the workspace itself, give a dot."));
        }
        let runner = context.runner();
        let job = destination.job(JobId::random());
        let label = format!("the copy of {} from {source}", one_line(&self.from, 120));
        let (packed, archive) =
            runner.open(&source, &Pack { path: self.from, is_download: false }, context.deadline).await?;
        let Packed { files, directories, links, bytes, skipped, .. } = packed;
        let unpack = Unpack { job: job.id, label, path: self.to, packed };
        let (path, mut stream) = runner.open(&destination, &unpack, context.deadline).await?;
        // The transfer may outlast the call. Its errors need no handling here: the job sees a reset, and reports that.
        tokio::spawn(tokio::time::timeout(MAX_TIME, async move {
            if stream.writer.send_all(archive.reader).await.is_ok() {
                while let Some(Ok(_)) = stream.reader.next().await {}
            }
            drop(archive.writer);
        }));

        let wait = Wait { ms: context.wait(None).as_millis() as u64, pattern: None };
        let report = context.work(&destination, &ReadJob { job: job.id, cursor: None, wait }).await?;
        if report.ending.is_failure() {
            if let Some(failure) = report.outcome.and_then(|outcome| outcome.failure) {
                return Err(failure);
            }
            let state = job_text::state(&report.ending);
            let message = format!("The copy into {destination} {state}. Check what has arrived.");
            return Err(job_text::failure(&report.ending, message));
        }
        let unfinished = (report.ending.status == Status::Running).then(|| job.to_string());
        if unfinished.is_some() {
            context.starts_job(&job);
        }
        let what = format!(
            "{files} file(s) of {bytes} bytes and {links} symbolic link(s) to {} in {destination}",
            one_line(&path.to_string_lossy(), 500)
        );
        let mut note = match &unfinished {
            Some(job) => format!("Still copying {what}. Wait for that with read_job and job={job}."),
            None => format!("Copied {what}."),
        };
        if skipped > 0 {
            note += &format!(" {skipped} socket(s), pipe(s) or device(s) were left out.");
        }
        let facts = json!({ "path": path, "files": files, "directories": directories, "links": links, "bytes": bytes, "note": note });
        Ok(Reply::both(note, with(facts, json!({ "job": unfinished }))).with_facts(Facts::of_job(unfinished)))
    }
}
