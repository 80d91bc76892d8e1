//! `run_code`: a program, its packages, and the files that it made.

use std::time::Instant;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;

use super::{made, packages, spec};
use crate::base::crypto::random;
use crate::base::encoding::hex;
use crate::base::json::{unquoted, with};
use crate::base::text::one_line;
use crate::protocol::code::{self, Language, Outcome, Stage};
use crate::protocol::error::{Error, Result};
use crate::protocol::names::{JobId, SandboxName};
use crate::protocol::runner::{Create, Delete, Describe, Network, Spec, State, Stop};
use crate::protocol::worker::{Block, Reason, Status};
use crate::server::audit::activity::Category;
use crate::server::call::context::Context;
use crate::server::call::description::{Description, list_or_nothing};
use crate::server::call::reply::Reply;
use crate::server::call::tool::{Effect, Tool};
use crate::server::limits::deadline::Deadline;
use crate::server::names::Workspace;
use crate::server::oauth::grant::Caller;
use crate::server::oauth::scope::Scope;
use crate::server::sandboxes::described::unenforced;
use crate::server::sandboxes::images::Wanted;
use crate::server::sandboxes::settings::image_name::ImageName;
use crate::server::sandboxes::settings::size::Size;
use crate::server::sandboxes::state::Sandboxes;
use crate::server::workspaces::tools::{job_text, shell};

/// How long the call waits for the code. The rest of its time is for delivering the files that the code made.
const WAIT_SECONDS: f64 = 40.0;
const LANGUAGE_HINT: &str = "It was taken as JavaScript, the default. For Python, give language=python.";

/// Run a snippet in a sandbox, installing packages even without network. Returns its output, last value, charts and
/// links to new files. For a project, use run_command.
#[derive(Deserialize, JsonSchema)]
pub struct RunCode {
    code: String,
    /// Default: javascript
    language: Option<Language>,
    /// From npm or PyPI, such as lodash@4 or numpy==2.1.0
    #[serde(default)]
    #[schemars(length(max = 200))]
    packages: Vec<String>,
    package_json: Option<String>,
    /// Default: a throw-away one
    #[serde(default)]
    sandbox: String,
    /// For the throw-away one
    #[serde(default)]
    image: String,
    /// Keep variables between calls. Without sandbox, in the host workspace
    #[serde(default)]
    session: bool,
    /// Default: none
    #[schemars(with = "Option<String>", extend("enum" = ["none", "public", "domains"]))]
    network: Option<Network>,
    #[serde(default)]
    #[schemars(length(max = 100))]
    domains: Vec<String>,
    timeout_seconds: Option<f64>,
}

/// What is left in the sandbox once the reply is made.
enum Left {
    Nothing,
    /// Links or omitted output lead there.
    Files,
    Processes,
}

impl Tool for RunCode {
    const NAME: &str = "run_code";
    const TITLE: &str = "Run code";
    const EFFECT: Effect = Effect::Runs;
    const SCOPE: Scope = Scope::Sandbox;
    const INPUTS: &[&str] = &["code", "package_json"];
    type Feature = Sandboxes;
    /// A call that names no sandbox makes a throw-away one, unless its session has to last.
    type Target = Option<Workspace>;

    fn target(&self) -> Result<Option<Workspace>> {
        (self.session || !self.sandbox.is_empty()).then(|| Workspace::sandbox_or_host(&self.sandbox)).transpose()
    }

    fn describe(&self) -> Description {
        let language = match self.language {
            Some(Language::Python) => "Python",
            Some(Language::TypeScript) => "TypeScript",
            Some(Language::JavaScript) | None => "JavaScript",
        };
        Description::new(Category::Command, "Ran", "run", language)
            .subject(&self.code)
            .input("Image", &self.image)
            .input("Packages", &list_or_nothing(&self.packages))
            .input("package.json", self.package_json.as_deref().unwrap_or_default())
            .input("Network", &self.network.map(unquoted).unwrap_or_default())
            .input("Domains", &list_or_nothing(&self.domains))
    }

    async fn run(self, workspace: Option<Workspace>, context: &Context<Sandboxes>) -> Result<Reply> {
        let program = Program::of(&self, context)?;
        let Some(workspace) = workspace else { return self.in_a_throwaway(program, context).await };
        if self.network.is_some() || !self.domains.is_empty() || !self.image.is_empty() {
            let name = workspace.sandbox().ok_or_else(|| {
                Error::invalid(
                    "Without sandbox, a session is in the host workspace, whose network and system are the owner's choice. \
                     Leave out network, domains and image, or name a sandbox from sandbox_create.",
                )
            })?;
            let spec = context.ask_runner(&Describe(name.clone())).await?.spec;
            if let Some(spec) = spec {
                self.check_fits(&spec)?;
            }
        }
        Ok(program.run(context, &workspace, Vec::new()).await?.0)
    }
}

impl RunCode {
    /// A named sandbox has its own network and image. A call may repeat them, but not ask for others.
    fn check_fits(&self, spec: &Spec) -> Result<()> {
        if self.network.is_some_and(|network| network != spec.network)
            || !(self.domains.is_empty() || self.domains == spec.domains)
        {
            return Err(Error::invalid(
                "A named sandbox has a network of its own. Change that with sandbox_update, and leave out network and domains here.",
            ));
        }
        let asked = ImageName::try_from(self.image.clone()).ok().map(|name| name.to_string());
        if !self.image.is_empty() && (asked.is_none() || asked.as_ref() != spec.image_name()) {
            return Err(Error::invalid(
                "A named sandbox keeps the system that it was made with. Leave out image, or leave out sandbox.",
            ));
        }
        Ok(())
    }

    /// Suggests `language=python` if `output` has one of `words`, which Node or npm print when they are given Python.
    fn language_hint(&self, output: &str, words: &[&str]) -> Option<&'static str> {
        let may_be_python = self.language.is_none() && self.package_json.as_deref().is_none_or(str::is_empty);
        (may_be_python && words.iter().any(|word| output.contains(word))).then_some(LANGUAGE_HINT)
    }

    fn with_language_hint(&self, error: Error) -> Error {
        match self.language_hint(&error.message, &["==", "E404"]) {
            Some(hint) => error.suffix(hint),
            None => error,
        }
    }

    async fn in_a_throwaway(&self, program: Program<'_>, context: &Context<Sandboxes>) -> Result<Reply> {
        let name = SandboxName::parse(&format!("run-{}", hex(&random::<6>())))?;
        let spec = spec::spec(&context.feature.settings, Size::Medium, self.network, &self.domains)?;
        let Caller { client, scopes, .. } = &context.caller;
        let mut spec = Spec { throwaway: true, created_by: Some(client.clone()), needs: scopes.rights(), ..spec };
        let image = Some(self.image.trim()).filter(|image| !image.is_empty());
        let image = image.map(|image| context.feature.images.allowed(image)).transpose()?;
        let mut wanted = spec::give_image(context, &mut spec, image).await?;
        let mut notes: Vec<String> = wanted.as_mut().and_then(|wanted| wanted.note.take()).into_iter().collect();
        let new = spec::begin(context, &Create { name: name.clone(), spec, from: None }).await?;
        if let Some(wanted) = wanted
            && let Err(error) = pull(context, &name, wanted, program.until).await
        {
            new.discard(context.deadline).await;
            return Err(error);
        }
        let sandbox = new.reference();
        notes.extend(unenforced(&new.commit(context.deadline).await?));
        let outcome = program.run(context, &Workspace::Sandbox(name.clone()), notes).await;
        let cleared = match &outcome {
            Ok((_, Left::Processes)) => Ok(()),
            Ok((_, Left::Files)) => context.ask_runner(&Stop { sandbox, reason: Reason::Stopped }).await,
            Ok((_, Left::Nothing)) | Err(_) => context.ask_runner(&Delete(sandbox)).await,
        };
        if let Err(error) = cleared {
            tracing::warn!("the throw-away sandbox {name} is left to its idle time and age limit: {error}");
        }
        Ok(outcome?.0)
    }
}

/// A pull that takes too long goes on, for the next call.
async fn pull(context: &Context<Sandboxes>, sandbox: &SandboxName, wanted: Wanted, until: Deadline) -> Result<()> {
    if let Some(pulled) = until.limit(context.feature.images.pull(wanted)).await {
        return pulled;
    }
    let progress = match context.ask_runner(&Describe(sandbox.clone())).await?.state {
        State::Starting { progress } => progress,
        _ => "pulling its image".into(),
    };
    Err(Error::unavailable(format!(
        "Nothing ran, since the sandbox is still {progress}. That goes on: call this again."
    )))
}

struct Program<'a> {
    arguments: &'a RunCode,
    language: Language,
    packages: Vec<String>,
    began: Instant,
    /// When it becomes a job.
    until: Deadline,
}

impl<'a> Program<'a> {
    fn of(arguments: &'a RunCode, context: &Context<Sandboxes>) -> Result<Self> {
        let language = arguments.language.unwrap_or(Language::JavaScript);
        let manifest = arguments.package_json.as_deref().filter(|text| !text.trim().is_empty());
        let packages = match (language, manifest) {
            (Language::Python, Some(_)) => {
                Err(Error::invalid("package_json is for JavaScript. For Python, use packages."))
            }
            (Language::Python, None) => packages::pip(&arguments.packages),
            _ => packages::npm(&arguments.packages, manifest).map_err(|error| arguments.with_language_hint(error)),
        }?;
        let until = Deadline::after(context.wait(Some(WAIT_SECONDS)));
        Ok(Self { arguments, language, packages, began: Instant::now(), until })
    }

    async fn run(
        self,
        context: &Context<Sandboxes>,
        workspace: &Workspace,
        mut notes: Vec<String>,
    ) -> Result<(Reply, Left)> {
        let Self { arguments, language, packages, began, until } = self;
        let job = workspace.job(JobId::random());
        let run = code::RunCode {
            job: job.id,
            label: format!("run_code: {}", one_line(&arguments.code, 150)),
            language,
            code: format!("{}\n", arguments.code.trim_start_matches('\u{feff}')),
            packages,
            session: arguments.session,
            is_last: arguments.sandbox.is_empty() && !arguments.session,
            timeout_ms: shell::timeout_ms(arguments.timeout_seconds),
            wait_ms: until.remaining().as_millis() as u64,
            git: context.feature.workspaces.git_route(&context.caller, &job),
        };
        let in_workspace = context.with(context.feature.workspaces.clone());
        let mut report = shell::start(&in_workspace, &job, &run).await?;
        let outcome = report.outcome.get_or_insert_default();
        match **outcome {
            Outcome { failure: Some(ref failure), .. } => return Err(arguments.with_language_hint(failure.clone())),
            Outcome { stage: Stage::Installing, .. } if report.ending.status == Status::Killed => {
                let how = job_text::state(&report.ending);
                return Err(job_text::failure(
                    &report.ending,
                    format!("The job that fetched the packages {how}, so nothing ran."),
                ));
            }
            _ => {}
        }
        let made = std::mem::take(&mut outcome.made);
        let log = std::mem::take(&mut outcome.install_log);

        let hint = arguments.language_hint(&report.stderr, &["SyntaxError", "print is not defined"]);
        if report.ending.is_failure() {
            notes.extend(hint.map(String::from));
        }
        if made.has_more {
            notes.push(format!("Not all of its files are listed. The rest are in {workspace}."));
        }
        let left = if report.is_alive() {
            notes.push(format!("Files that it makes from now on are in {workspace}."));
            Left::Processes
        } else if made.files.is_empty() && made.charts.is_empty() && !made.has_more && report.omitted.is_none() {
            Left::Nothing
        } else {
            Left::Files
        };
        let made::Delivered { files, charts, images } = made::deliver(context, &job.workspace, made, &mut notes).await;

        let mut reply = shell::reply(&in_workspace, &job, report, notes).await;
        let installed = (!log.is_empty()).then(|| format!("[install log]\n{}", log.trim_end()));
        let listed =
            files.iter().map(|file| format!("Made {file}")).chain(charts.iter().map(|chart| format!("Showed {chart}")));
        let lines: Vec<String> = installed.into_iter().chain(listed).collect();
        reply.content.extend((!lines.is_empty()).then(|| Block::Text(lines.join("\n"))));
        reply.content.extend(images);
        let charts = (!charts.is_empty()).then_some(charts);
        let elapsed_ms = began.elapsed().as_millis() as u64;
        let more = json!({ "sandbox": workspace.sandbox(), "install_log": log, "files": files, "charts": charts, "elapsed_ms": elapsed_ms });
        reply.structured = reply.structured.map(|facts| with(facts, more));
        Ok((reply, left))
    }
}
