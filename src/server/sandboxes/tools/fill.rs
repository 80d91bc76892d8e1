//! A new sandbox's first files and packages.

use super::packages;
use super::templates::Template;
use crate::protocol::code::InstallProject;
use crate::protocol::error::{Error, Result};
use crate::protocol::names::JobId;
use crate::protocol::runner::Destination;
use crate::protocol::worker::{JobReport, Run, Status, Work, WriteFile};
use crate::server::call::context::Context;
use crate::server::limits::deadline::Deadline;
use crate::server::sandboxes::state::Sandboxes;
use crate::server::workspaces::tools::files::InlineFile;
use crate::server::workspaces::tools::job_text;

/// Gives a new sandbox its files and packages. Returns the job that installs them, if that is still running.
pub async fn fill(
    context: &Context<Sandboxes>,
    sandbox: Destination,
    template: Option<Template<'_>>,
    given: Vec<InlineFile>,
    until: Deadline,
) -> Result<Option<JobId>> {
    let mut files: Vec<WriteFile> = Vec::new();
    match template {
        Some(Template::Owners(template)) if template.directory.is_some() => {
            let copy = Run::script("cp -R /template/. . && chmod -R u+w .", until.remaining());
            if run(context, &sandbox, &copy).await? == Status::Running {
                return Err(Error::unavailable("The template's files took too long to copy."));
            }
        }
        Some(Template::BuiltIn(starter)) => files.extend(starter.files.iter().map(|(path, content)| WriteFile {
            path: (*path).into(),
            content: (*content).into(),
            is_base64: false,
            append: false,
        })),
        _ => {}
    }
    files.extend(given.into_iter().map(WriteFile::from));
    for file in &files {
        context.work(sandbox.clone(), file).await?;
    }

    let Some(Template::BuiltIn(_)) = template else { return Ok(None) };
    let manifest = files.iter().rfind(|file| file.path == "package.json" && !file.is_base64);
    let packages = packages::npm(&[], manifest.map(|file| file.content.as_str()))?;
    if packages.is_empty() {
        return Ok(None);
    }
    let install = InstallProject { job: JobId::random(), packages, wait_ms: until.remaining().as_millis() as u64 };
    Ok((run(context, &sandbox, &install).await? == Status::Running).then_some(install.job))
}

async fn run(
    context: &Context<Sandboxes>,
    sandbox: &Destination,
    work: &impl Work<Reply = JobReport>,
) -> Result<Status> {
    let report = context.work(sandbox.clone(), work).await?;
    match report.outcome.and_then(|outcome| outcome.failure) {
        Some(failure) => Err(failure),
        None if report.ending.status == Status::Killed => {
            Err(Error::unavailable(format!("The job that set it up {}.", job_text::state(&report.ending))))
        }
        None if report.ending.is_failure() => Err(Error::invalid(report.stderr)),
        None => Ok(report.ending.status),
    }
}
