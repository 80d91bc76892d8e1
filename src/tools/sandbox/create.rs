//! `sandbox_create`: a sandbox with its first files, or nothing at all.

use std::time::Duration;

use serde::Deserialize;
use serde_json::json;
use tokio::time::Instant;

use super::packages::Packages;
use super::templates::STARTERS;
use super::{delete, describe};
use crate::app::App;
use crate::common::{is_name, list, now_ms, one_line, wildcard};
use crate::json::with;
use crate::oauth::grant::Caller;
use crate::tools::Reply;
use crate::wire::runner::{Network, Request, SandboxInfo, Spec};
use crate::wire::work::{Content, JobReport, Run, Status, Work, WriteFile};
use crate::workspace::Place;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Arguments {
    pub name: String,
    pub template: Option<String>,
    pub size: Option<String>,
    pub network: Option<Network>,
    pub domains: Vec<String>,
    pub files: Vec<WriteFile>,
    pub auto_stop_minutes: Option<i64>,
}

pub async fn act(app: &App, caller: &Caller, mut arguments: Arguments) -> Result<Reply, String> {
    let deadline = Instant::now() + Duration::from_secs(40);
    let owners = &app.config.sandboxes.templates;
    arguments.template.take_if(|name| name.is_empty());
    let owners_template = arguments.template.as_ref().and_then(|name| owners.get(name));
    let starter = STARTERS
        .iter()
        .find(|starter| arguments.template.as_deref() == Some(starter.name) && owners_template.is_none());
    if let Some(name) = arguments.template.as_ref().filter(|_| starter.is_none() && owners_template.is_none()) {
        return Err(format!(
            "There is no template `{}`. The templates are: {}.",
            one_line(name, 64),
            super::template_names(&app.config)
        ));
    }
    let info = make(app, caller, &arguments, false).await?;
    let name = &info.name;
    let place = Place::Sandbox(info.name.clone());

    let mut notes = vec![format!("Pass sandbox={name} to the shell and file tools. Its files are in /workspace.")];
    let furnished = async {
        if owners_template.is_some_and(|template| template.directory.is_some()) {
            run(app, &place, Run::script("cp -R /template/. . && chmod -R u+w .", deadline - Instant::now())).await?;
        }
        let file = |(path, content): &(&str, &str)| WriteFile {
            path: (*path).into(),
            content: (*content).into(),
            encoding: None,
            append: false,
        };
        let files: Vec<WriteFile> =
            starter.iter().flat_map(|starter| starter.files).map(file).chain(arguments.files).collect();
        let manifest = files.iter().rfind(|file| {
            starter.is_some() && file.path == "package.json" && file.encoding.as_deref() != Some("base64")
        });
        let packages = Packages::npm(&[], manifest.map(|file| file.content.as_str()))?;
        for file in files {
            app.workspaces.work::<Content>(&place, &Work::WriteFile(file)).await?;
        }
        if let Some(packages) = packages {
            let install = packages.install(app, deadline - Instant::now()).await?;
            let adopt = Run { env: install.env, ..Run::script(install.script, deadline - Instant::now()) };
            let job = place.job_name(adopt.job);
            if run(app, &place, adopt).await? == Status::Running {
                notes.push(format!(
                    "Its packages are still being installed: first wait for that with read_job and job={job}."
                ));
            }
        }
        Ok::<_, String>(())
    };
    if let Err(reason) = furnished.await {
        let _ = delete(app, name).await;
        return Err(format!("The sandbox was not created. {reason}"));
    }
    notes.extend(owners_template.map(|template| template.instructions.clone()));
    notes.extend(starter.map(|starter| {
        let (command, ready, port) = (starter.command, starter.ready, starter.port);
        format!(
            "Start it with run_command: command=\"{command}\", wait_for=\"{ready}\". \
             See it with sandbox_browse: url=http://localhost:{port}. Show it to the user with share: port={port}."
        )
    }));
    notes.extend(super::unenforced(&info));
    let note = notes.join(" ");
    let text = format!("Created the sandbox {name} ({}, network {}). {note}", info.spec.size, json!(info.spec.network));
    Ok(Reply::both(text, with(describe(&info), json!({ "note": note }))))
}

/// Applies the owner's settings, and has the runner start an empty sandbox.
pub async fn make(app: &App, caller: &Caller, arguments: &Arguments, throwaway: bool) -> Result<SandboxInfo, String> {
    let (owner, name) = (&app.config.sandboxes, &arguments.name);
    if !is_name(name, 40) {
        return Err(format!(
            "`{}` cannot be a sandbox's name. Use up to 40 letters, digits, - and _.",
            one_line(name, 64)
        ));
    }
    let network =
        arguments.network.unwrap_or(if arguments.domains.is_empty() { Network::None } else { Network::Domains });
    let domains: Vec<String> = arguments.domains.iter().map(|domain| domain.trim().to_lowercase()).collect();
    if (network == Network::Domains) == domains.is_empty() {
        return Err("network=domains and domains go together.".into());
    }
    let is_domain = |domain: &&String| {
        domain.len() < 254 && domain.strip_prefix("*.").unwrap_or(domain).split('.').all(|label| is_name(label, 63))
    };
    if let Some(odd) = domains.iter().find(|domain| !is_domain(domain)) {
        return Err(format!(
            "`{}` is not a domain. Write it like example.com or *.example.com, with no scheme or port.",
            one_line(odd, 100)
        ));
    }
    let within = |domain: &String| {
        owner.network != Network::Domains || owner.domains.iter().any(|allowed| wildcard(allowed, domain))
    };
    if network > owner.network || !domains.iter().all(within) {
        let allowed = if owner.network == Network::None {
            "no network".into()
        } else {
            format!("only network=domains, with these: {}", list(&owner.domains))
        };
        return Err(format!("The owner allows sandboxes {allowed}. The setting is sandboxes.network."));
    }
    app.quotas.sandboxes.take(&caller.client, now_ms()).map_err(|seconds| {
        format!(
            "This client is over its {} new sandboxes an hour. Try again in {seconds} s.",
            app.config.limits.sandboxes_per_hour
        )
    })?;

    let size = arguments.size.as_deref().unwrap_or("medium");
    let template = arguments.template.as_ref().and_then(|name| owner.templates.get(name));
    let spec = Spec {
        size: size.into(),
        limits: match size {
            "small" => owner.sizes.small,
            "large" => owner.sizes.large,
            _ => owner.sizes.medium,
        },
        network,
        domains,
        template: arguments.template.clone(),
        template_dir: template.and_then(|template| template.directory.clone()),
        path: template.map(|template| template.path.clone()).unwrap_or_default(),
        idle_seconds: 60 * arguments.auto_stop_minutes.unwrap_or(owner.auto_stop_minutes.0),
        throwaway,
    };
    let info = app.workspaces.ask(&Request::Create { name: name.clone(), spec }, false).await?;
    crate::links::forget(app, name).await.map(|()| info)
}

async fn run(app: &App, place: &Place, run: Run) -> Result<Status, String> {
    let report: JobReport = app.workspaces.work(place, &Work::Run(run)).await?;
    if report.ending.is_failure() { Err(report.stderr) } else { Ok(report.ending.status) }
}
