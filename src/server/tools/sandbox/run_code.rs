//! `run_code`: a program, its packages, and the files that it made.

use std::time::{Duration, Instant};

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use super::manage::unenforced;
use super::packages::{Install, Packages};
use super::spec::{self, Size};
use crate::base::crypto::random;
use crate::base::encoding::hex;
use crate::base::json::with;
use crate::base::text::one_line;
use crate::base::time::now;
use crate::protocol::error::{Error, Result};
use crate::protocol::names::{JobId, SandboxName};
use crate::protocol::runner::{Delete, Describe, Network, Spec, Stop};
use crate::protocol::worker::{Block, Content, ReadFile, Reason, Run};
use crate::server::deadline::Deadline;
use crate::server::git_service;
use crate::server::links::{self, Link, Target};
use crate::server::oauth::scope::Scope;
use crate::server::tools::context::Context;
use crate::server::tools::reply::Reply;
use crate::server::tools::shell;
use crate::server::tools::tool::{Effect, Tool};
use crate::server::workspace::Workspace;

/// What is left of the call after this is for the files that the code made.
const WAIT_SECONDS: f64 = 40.0;
const MAX_FILES: usize = 20;
const MAX_IMAGES: usize = 4;
const LINK_SECONDS: i64 = 86_400;

const RUN: &str = include_str!("run.sh");
const MADE: &str = include_str!("made.sh");

/// Run JavaScript (import and require both work) or Python in a sandbox. Packages are installed on the fly, even
/// without network. Returns the output and the files that it wrote to its working directory: images inline, and all as
/// links. Code that keeps running becomes a job.
#[derive(Deserialize, JsonSchema)]
pub struct RunCode {
    code: String,
    /// Default: javascript
    #[serde(default)]
    language: Language,
    /// From npm or PyPI, such as lodash@4 or numpy==2.1.0
    #[serde(default)]
    #[schemars(length(max = 200))]
    packages: Vec<String>,
    /// A package.json whose dependencies to install
    package_json: Option<String>,
    /// Default: a throw-away one
    #[serde(default)]
    sandbox: String,
    /// Default: none. Traffic goes through an HTTP proxy
    #[schemars(with = "Option<String>", extend("enum" = ["none", "public", "domains"]))]
    network: Option<Network>,
    /// For network=domains, such as example.com or *.example.com
    #[serde(default)]
    #[schemars(length(max = 100))]
    domains: Vec<String>,
    /// Kill it after this long. Default: never
    timeout_seconds: Option<f64>,
}

#[derive(Clone, Copy, Default, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Language {
    #[default]
    JavaScript,
    Python,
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
    /// Without one, it makes a throw-away sandbox.
    type Target = Option<SandboxName>;

    fn target(&self) -> Result<Option<SandboxName>> {
        if self.sandbox.is_empty() { Ok(None) } else { SandboxName::parse(&self.sandbox).map(Some) }
    }

    async fn run(self, sandbox: Option<SandboxName>, context: &Context) -> Result<Reply> {
        let program = Program::of(&self, context)?;
        let Some(name) = sandbox else { return self.in_a_throwaway(&program, context).await };
        // A wrong name is refused before any package is fetched.
        let info = context.ask_runner(&Describe(name.clone())).await?;
        if info.spec.is_some_and(|spec| self.asks_for_other_network_than(&spec)) {
            return Err(Error::invalid(
                "A named sandbox has the network that it was created with. Leave out network and domains, or leave out sandbox.",
            ));
        }
        Ok(program.run(context, &name, Vec::new()).await?.0)
    }
}

impl RunCode {
    fn asks_for_other_network_than(&self, spec: &Spec) -> bool {
        self.network.is_some_and(|network| network != spec.network)
            || !(self.domains.is_empty() || self.domains == spec.domains)
    }

    async fn in_a_throwaway(&self, program: &Program<'_>, context: &Context) -> Result<Reply> {
        let name = SandboxName::parse(&format!("run-{}", hex(&random::<6>())))?;
        let spec = Spec {
            throwaway: true,
            ..spec::spec(&context.services.config, Size::Medium, self.network, &self.domains)?
        };
        let new = spec::begin(context, name.clone(), spec).await?;
        let sandbox = new.reference();
        let info = new.commit(context.deadline).await?;
        let outcome = program.run(context, &name, unenforced(&info).into_iter().collect()).await;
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

struct Program<'a> {
    arguments: &'a RunCode,
    interpreter: &'static str,
    packages: Option<Packages>,
    began: Instant,
    /// When it becomes a job.
    until: Deadline,
}

impl<'a> Program<'a> {
    fn of(arguments: &'a RunCode, context: &Context) -> Result<Self> {
        let manifest = arguments.package_json.as_deref().filter(|text| !text.trim().is_empty());
        let (interpreter, packages) = match (arguments.language, manifest) {
            (Language::Python, Some(_)) => {
                return Err(Error::invalid("package_json is for JavaScript. For Python, use packages."));
            }
            (Language::Python, None) => ("python3", Packages::pip(&arguments.packages)?),
            (Language::JavaScript, _) => ("node", Packages::npm(&arguments.packages, manifest)?),
        };
        let until = Deadline::after(context.wait(Some(WAIT_SECONDS)));
        Ok(Self { arguments, interpreter, packages, began: Instant::now(), until })
    }

    async fn run(&self, context: &Context, sandbox: &SandboxName, mut notes: Vec<String>) -> Result<(Reply, Left)> {
        let workspace = Workspace::Sandbox(sandbox.clone());
        let Install { script: adopt, mut env, log } = match &self.packages {
            Some(packages) => packages.install(context, self.until.remaining()).await?,
            None => Install::default(),
        };
        env.insert("ID".into(), hex(&random::<6>()));
        env.insert("INTERPRETER".into(), self.interpreter.into());
        let job = workspace.job(JobId::random());
        let run = Run {
            job: job.id,
            git: git_service::route(&context.services, &context.caller, &job, None),
            env: env.clone(),
            label: Some(format!("run_code: {}", one_line(&self.arguments.code, 150))),
            stdin: Some(format!("{}\n", self.arguments.code)),
            timeout_ms: shell::timeout_ms(self.arguments.timeout_seconds),
            ..Run::script(&format!("{adopt}{RUN}"), self.until.remaining())
        };
        let report = shell::start(context, &job, &run).await?;

        let find = Run { env, unlisted: true, ..Run::script(MADE, Duration::from_secs(3)) };
        let made = context.work(&workspace, &find).await?;
        let (files, images) = deliver(context, &workspace, &made.stdout, &mut notes).await;
        let left = if report.is_alive() {
            notes.push(format!("Files that it makes from now on are in the sandbox {sandbox}."));
            Left::Processes
        } else if files.is_empty() && report.omitted.is_none() {
            Left::Nothing
        } else {
            Left::Files
        };

        let mut reply = shell::reply(context, &job, report, notes).await;
        let installed = (!log.is_empty()).then(|| format!("[install log]\n{}", log.trim_end()));
        let lines: Vec<String> = installed.into_iter().chain(files.iter().map(|file| format!("Made {file}"))).collect();
        reply.content.extend((!lines.is_empty()).then(|| Block::Text(lines.join("\n"))));
        reply.content.extend(images);
        let elapsed_ms = self.began.elapsed().as_millis() as u64;
        let more = json!({ "sandbox": sandbox, "install_log": log, "files": files, "elapsed_ms": elapsed_ms });
        reply.structured = reply.structured.map(|facts| with(facts, more));
        Ok((reply, left))
    }
}

/// A link for each file in `listing`, and the first images themselves.
async fn deliver(
    context: &Context,
    workspace: &Workspace,
    listing: &str,
    notes: &mut Vec<String>,
) -> (Vec<Value>, Content) {
    let (mut files, mut images) = (Vec::new(), Vec::new());
    if listing.lines().count() > MAX_FILES {
        notes.push(format!("Only the first {MAX_FILES} files are listed."));
    }
    let listed = listing.lines().take(MAX_FILES).filter_map(|line| line.split_once(' '));
    for (size, path) in listed.filter(|(_, path)| path.len() < 200) {
        let local = format!("./{path}");
        let is_image =
            [".png", ".jpg", ".jpeg", ".gif", ".webp"].iter().any(|ending| path.to_lowercase().ends_with(ending));
        if is_image && images.len() < MAX_IMAGES {
            let read = ReadFile { path: local.clone(), offset: None, limit: None, byte_offset: None };
            // One that cannot be shown still gets its link.
            let content = context.work(workspace, &read).await.unwrap_or_default();
            images.extend(content.into_iter().find(|block| matches!(block, Block::Image { .. })));
        }
        let link = Link {
            client: context.caller.client.clone(),
            workspace: workspace.clone(),
            target: Target::Download(local),
        };
        // Over `stdio` there may be no HTTP server to link to.
        let url = links::create(&context.services, link, now() + LINK_SECONDS).await.ok();
        files.push(json!({ "path": path, "bytes": size.parse::<u64>().ok(), "url": url }));
    }
    (files, images)
}
