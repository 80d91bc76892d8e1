//! `sandbox_create`: a sandbox with its first files, or nothing at all.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;

use super::manage::{describe, unenforced};
use super::packages;
use super::spec::{self, Size};
use super::templates::{self, Template};
use crate::base::json::with;
use crate::base::text::{is_name, one_line};
use crate::protocol::code::InstallProject;
use crate::protocol::error::{Error, Kind, Result};
use crate::protocol::names::{JobId, SandboxName};
use crate::protocol::runner::{Destination, Network};
use crate::protocol::worker::{JobReport, Run, Status, Work, WriteFile};
use crate::server::deadline::Deadline;
use crate::server::oauth::scope::Scope;
use crate::server::tools::context::Context;
use crate::server::tools::files::InlineFile;
use crate::server::tools::job_text;
use crate::server::tools::reply::Reply;
use crate::server::tools::tool::{Effect, Tool};
use crate::server::workspace::Workspace;

/// How long a template's files and packages are waited for.
const SETUP_TIME: std::time::Duration = std::time::Duration::from_secs(40);

/// Create an isolated place for untrusted code or an experiment. Then pass its name as sandbox to the shell and file
/// tools. It has the host's programs, but none of its files.
#[derive(Deserialize, JsonSchema)]
pub struct SandboxCreate {
    name: String,
    /// A starter that runs: {templates}
    #[serde(default)]
    template: String,
    /// Default: medium
    #[serde(default)]
    size: Size,
    /// Default: none
    #[schemars(with = "Option<String>", extend("enum" = ["none", "public", "domains"]))]
    network: Option<Network>,
    /// Such as example.com or *.example.com
    #[serde(default)]
    #[schemars(length(max = 100))]
    domains: Vec<String>,
    /// From git_repositories, for its git
    #[serde(default)]
    #[schemars(length(max = 100))]
    repositories: Vec<String>,
    #[serde(default)]
    #[schemars(length(max = 500))]
    files: Vec<InlineFile>,
    /// Idle time. Default: {auto_stop_minutes}
    #[schemars(range(min = 1, max = 1440))]
    auto_stop_minutes: Option<i64>,
}

impl Tool for SandboxCreate {
    const NAME: &str = "sandbox_create";
    const TITLE: &str = "Create a sandbox";
    const EFFECT: Effect = Effect::Adds;
    const SCOPE: Scope = Scope::Sandbox;
    type Target = SandboxName;

    fn target(&self) -> Result<SandboxName> {
        if !is_name(&self.name, 40) {
            let name = one_line(&self.name, 64);
            return Err(Error::invalid(format!(
                "`{name}` cannot be a sandbox's name. Use up to 40 letters, digits, - and _, starting with a letter or digit."
            )));
        }
        SandboxName::parse(&self.name)
    }

    async fn run(self, name: SandboxName, context: &Context) -> Result<Reply> {
        let config = &context.services.config;
        let until = context.deadline.within(SETUP_TIME);
        let template = templates::find(config, &self.template)?;
        let mut spec = spec::spec(config, self.size, self.network, &self.domains)?;
        if let Some(minutes) = self.auto_stop_minutes {
            spec.idle_seconds = 60 * minutes;
        }
        spec.repositories = spec::repositories(context, &self.repositories)?;
        spec.template = template.as_ref().map(|_| self.template.clone());
        if let Some(Template::Owners(template)) = template {
            spec.template_dir = template.directory.clone();
            spec.path = template.path.clone();
        }
        let summary = format!("Created the sandbox {name} ({}, network {}).", spec.size, json!(spec.network));

        let new = spec::begin(context, name.clone(), spec).await?;
        let installing = match fill(context, Destination::Sandbox(new.reference()), template, self.files, until).await {
            Ok(installing) => installing,
            Err(error) => {
                new.discard(context.deadline).await;
                return Err(error.prefix("The sandbox was not created."));
            }
        };
        let info = new.commit(context.deadline).await.map_err(|error| match error.kind {
            Kind::OutcomeUnknown => error.suffix("sandbox_list shows whether it was created."),
            _ => error.prefix("The sandbox was not created."),
        })?;

        let mut notes = vec![format!("Pass sandbox={name} to the shell and file tools. Its files are in /workspace.")];
        if let Some(job) = installing {
            let job = Workspace::Sandbox(name).job(job);
            notes.push(format!(
                "Its packages are still being installed: first wait for that with read_job and job={job}."
            ));
        }
        notes.extend(template.map(Template::instructions));
        notes.extend(unenforced(&info));
        let note = notes.join(" ");
        Ok(Reply::both(format!("{summary} {note}"), with(describe(&info), json!({ "note": note }))))
    }
}

/// Gives a new sandbox its files and packages. Returns the job that installs them, if that is still running.
async fn fill(
    context: &Context,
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

async fn run(context: &Context, sandbox: &Destination, work: &impl Work<Reply = JobReport>) -> Result<Status> {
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
