//! `run_code`: a program, its packages, and the files that it made.

use std::time::Duration;

use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::packages::{Install, Packages};
use super::{create, delete};
use crate::app::App;
use crate::common::{hex, now, one_line, random};
use crate::json::with;
use crate::links::{self, Link, Target};
use crate::oauth::grant::Caller;
use crate::tools::{Reply, shell, wait_of};
use crate::wire::runner::Network;
use crate::wire::work::{Block, Content, JobReport, ReadFile, Run, Work};
use crate::workspace::Place;

const MAX_FILES: usize = 20;
const MAX_IMAGES: usize = 4;
const LINK_SECONDS: i64 = 86_400;

const RUN: &str = include_str!("run.sh");
const MADE: &str = include_str!("made.sh");

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Arguments {
    code: String,
    language: Option<String>,
    packages: Vec<String>,
    package_json: Option<String>,
    network: Option<Network>,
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

pub async fn act(app: &App, caller: &Caller, place: Place, arguments: Arguments) -> Result<Reply, String> {
    let began = Instant::now();
    if place != Place::Host && (arguments.network.is_some() || !arguments.domains.is_empty()) {
        return Err("A named sandbox has the network that it was created with. \
                    Leave out network and domains, or leave out sandbox."
            .into());
    }
    let program = Program::of(&arguments, began)?;
    if let Place::Sandbox(name) = &place {
        // A wrong name is refused before any package is fetched.
        app.workspaces.work::<usize>(&place, &Work::Ping).await?;
        return program.run(app, caller, name, Vec::new()).await.map(|(reply, _)| reply);
    }

    let throwaway = create::Arguments {
        name: format!("run-{}", hex(&random::<6>())),
        network: arguments.network,
        domains: arguments.domains.clone(),
        ..Default::default()
    };
    let info = create::make(app, caller, &throwaway, true).await?;
    let outcome = program.run(app, caller, &info.name, super::unenforced(&info).into_iter().collect()).await;
    let _ = match &outcome {
        Ok((_, Left::Processes)) => Ok(()),
        Ok((_, Left::Files)) => app.workspaces.stop(&info.name).await,
        Ok((_, Left::Nothing)) | Err(_) => delete(app, &info.name).await,
    };
    outcome.map(|(reply, _)| reply)
}

struct Program<'a> {
    arguments: &'a Arguments,
    interpreter: &'static str,
    packages: Option<Packages>,
    began: Instant,
}

impl<'a> Program<'a> {
    fn of(arguments: &'a Arguments, began: Instant) -> Result<Self, String> {
        let manifest = arguments.package_json.as_deref().filter(|text| !text.trim().is_empty());
        let (interpreter, packages) = match (arguments.language.as_deref(), manifest) {
            (Some("python"), Some(_)) => return Err("package_json is for JavaScript. For Python, use packages.".into()),
            (Some("python"), None) => ("python3", Packages::pip(&arguments.packages)?),
            _ => ("node", Packages::npm(&arguments.packages, manifest)?),
        };
        Ok(Self { arguments, interpreter, packages, began })
    }

    async fn run(
        &self,
        app: &App,
        caller: &Caller,
        sandbox: &str,
        mut notes: Vec<String>,
    ) -> Result<(Reply, Left), String> {
        let place = Place::Sandbox(sandbox.into());
        let deadline = self.began + wait_of(&app.config, Some(40.0));
        let Install { script: adopt, mut env, log } = match &self.packages {
            Some(packages) => packages.install(app, deadline - Instant::now()).await?,
            None => Install::default(),
        };
        env.insert("ID".into(), hex(&random::<6>()));
        env.insert("INTERPRETER".into(), self.interpreter.into());
        let run = Run {
            env: env.clone(),
            label: Some(format!("run_code: {}", one_line(&self.arguments.code, 150))),
            stdin: Some(format!("{}\n", self.arguments.code)),
            timeout_ms: shell::timeout_ms(self.arguments.timeout_seconds),
            ..Run::script(&format!("{adopt}{RUN}"), deadline - Instant::now())
        };
        let job = run.job;
        let report = shell::start(app, caller, &place, run).await?;

        let find = Run { env, unlisted: true, ..Run::script(MADE, Duration::from_secs(3)) };
        let made: JobReport = app.workspaces.work(&place, &Work::Run(find)).await?;
        let (files, images) = deliver(app, caller, &place, &made.stdout, &mut notes).await;
        let left = if report.is_alive() {
            notes.push(format!("Files that it makes from now on are in the sandbox {sandbox}."));
            Left::Processes
        } else if files.is_empty() && report.omitted.is_none() {
            Left::Nothing
        } else {
            Left::Files
        };

        let mut reply = shell::reply(app, &place, job, report, notes).await;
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
    app: &App,
    caller: &Caller,
    place: &Place,
    listing: &str,
    notes: &mut Vec<String>,
) -> (Vec<Value>, Content) {
    let (mut files, mut images) = (Vec::new(), Vec::new());
    if listing.lines().count() > MAX_FILES {
        notes.push(format!("Only the first {MAX_FILES} files are listed."));
    }
    for (size, path) in
        listing.lines().take(MAX_FILES).filter_map(|line| line.split_once(' ')).filter(|(_, path)| path.len() < 200)
    {
        let is_image =
            [".png", ".jpg", ".jpeg", ".gif", ".webp"].iter().any(|ending| path.to_lowercase().ends_with(ending));
        if is_image && images.len() < MAX_IMAGES {
            let read =
                Work::ReadFile(ReadFile { path: format!("./{path}"), offset: None, limit: None, byte_offset: None });
            let content: Content = app.workspaces.work(place, &read).await.unwrap_or_default();
            images.extend(content.into_iter().find(|block| matches!(block, Block::Image { .. })));
        }
        let link =
            Link { client: caller.client.clone(), place: place.clone(), target: Target::Download(format!("./{path}")) };
        let url = links::create(app, link, now() + LINK_SECONDS).await.ok();
        files.push(json!({ "path": path, "bytes": size.parse::<u64>().ok(), "url": url }));
    }
    (files, images)
}
