//! `sandbox_create`: makes a sandbox with its first files. If any step fails, nothing is left behind.

use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;
use tokio::sync::oneshot;

use super::fill::fill;
use super::snapshots::consequences;
use super::spec;
use super::templates::{self, Template};
use crate::base::json::{to_json, with};
use crate::base::text::{is_name, list, one_line};
use crate::protocol::error::{Error, Kind, Result};
use crate::protocol::image::Start;
use crate::protocol::names::{PEER_DOMAIN, SandboxName, SnapshotName};
use crate::protocol::runner::{Create, Describe, Destination, Network, NotCreated, Source, Spec};
use crate::protocol::worker::Exists;
use crate::server::audit::activity::Category;
use crate::server::call::context::Context;
use crate::server::call::description::Description;
use crate::server::call::reply::Reply;
use crate::server::call::tool::{Effect, Tool};
use crate::server::limits::deadline::Deadline;
use crate::server::names::Workspace;
use crate::server::oauth::scope::Scope;
use crate::server::sandboxes::described::{Described, proxy_only, unenforced};
use crate::server::sandboxes::images::Wanted;
use crate::server::sandboxes::settings::Settings;
use crate::server::sandboxes::settings::size::Size;
use crate::server::sandboxes::state::Sandboxes;
use crate::server::workspaces::tools::files::InlineFile;

/// How long a template's files and packages are waited for.
const SETUP_TIME: Duration = Duration::from_secs(40);
/// The steps that fill a new sandbox get at least this long, even after a slow pull.
const MIN_SETUP_TIME: Duration = Duration::from_secs(20);
/// The time limit for a creation that outlasts its call. It is longer than a pull may take.
const BACKGROUND_TIME: Duration = Duration::from_secs(5400);
const NOT_CREATED: &str = "The sandbox was not created.";
const ONE_USER: &str = "There is only one user on this host, so su fails, and chown changes nothing.";
const IN_A_POD: &str = "It is a pod, in which you are not root, and can write only there, in ~ and in /tmp.";

/// Create a lasting, isolated place for untrusted code, then pass its name as sandbox to other tools. For one snippet,
/// use run_code.
#[derive(Deserialize, JsonSchema)]
pub struct SandboxCreate {
    name: String,
    /// {image_use}, such as python:3.12-slim. Default: the system's programs
    #[serde(default)]
    image: String,
    /// Fork SANDBOX, ending its jobs, or SANDBOX@SNAPSHOT
    #[serde(default)]
    from: String,
    /// A starter: {templates}
    #[serde(default)]
    template: String,
    /// Default: medium
    size: Option<Size>,
    /// Default: none
    #[schemars(with = "Option<String>", extend("enum" = ["none", "public", "domains"]))]
    network: Option<Network>,
    /// Such as example.com or *.example.com
    #[serde(default)]
    #[schemars(length(max = 100))]
    domains: Vec<String>,
    /// Sandboxes whose ports it reaches as NAME.sandbox, with any network
    #[serde(default)]
    #[schemars(length(max = 100))]
    peers: Vec<String>,
    /// From git_repositories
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
    type Feature = Sandboxes;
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

    fn describe(&self) -> Description {
        let source = self.from.trim().split('@').next().unwrap_or_default();
        if self.from.trim().is_empty() {
            Description::new(Category::Other, "Created", "create", "a sandbox").listing_arguments_except(&["name"])
        } else {
            Description::new(Category::Other, "Forked", "fork", "a sandbox").subject(&self.from).sandbox(source)
        }
    }

    async fn run(self, name: SandboxName, context: &Context<Sandboxes>) -> Result<Reply> {
        let until = context.deadline.within(SETUP_TIME);
        let creation = self.plan(name.clone(), context).await?;
        if creation.image.is_none() && creation.request.from.is_none() && creation.request.spec.pod.is_none() {
            return creation.carry_out(context, until).await;
        }
        // A pull, a copy or a pod can take longer than a client waits.
        let (sender, mut receiver) = oneshot::channel();
        let background =
            Context { deadline: Deadline::after(BACKGROUND_TIME), ..context.with(context.feature.clone()) };
        tokio::spawn(async move {
            let name = creation.request.name.clone();
            let needs = Some(creation.request.spec.needs);
            let outcome = creation.carry_out(&background, until).await;
            // If the call has returned already, the runner keeps the reason for a failure, and sandbox_list shows it.
            if let Err(Err(error)) = sender.send(outcome)
                && let Err(error) = background.ask_runner(&NotCreated { name, reason: error.message, needs }).await
            {
                tracing::warn!("the reason for which a sandbox was not created is lost: {error}");
            }
        });
        if let Some(Ok(outcome)) = Deadline::after(context.wait(None)).limit(&mut receiver).await {
            return outcome;
        }
        let info = context.ask_runner(&Describe(name.clone())).await;
        receiver.close();
        if let Ok(outcome) = receiver.try_recv() {
            return outcome;
        }
        let described = Described::of(&context.feature, &info?);
        let progress = described.progress.as_deref().unwrap_or("nearly ready");
        let note = format!(
            "The sandbox {name} is still being created, and is {progress}. \
             That goes on. sandbox_list shows when it is running, or why it has failed."
        );
        Ok(Reply::both(note.clone(), with(json!(described), json!({ "note": note }))))
    }
}

/// A request that has been checked, and has yet to be carried out.
struct Creation {
    request: Create,
    image: Option<Wanted>,
    /// The sandbox that it is a fork of.
    source: Option<SandboxName>,
    template: String,
    files: Vec<InlineFile>,
    peers_note: Option<String>,
}

impl SandboxCreate {
    async fn plan(self, name: SandboxName, context: &Context<Sandboxes>) -> Result<Creation> {
        let settings = &context.feature.settings;
        let images = &context.feature.images;
        let template = templates::find(settings, &self.template)?;
        let (mut spec, from, source) = match self.from.trim() {
            "" => (spec::spec(settings, Size::default(), None, &[])?, None, None),
            _ if !self.image.is_empty() || template.is_some() => {
                return Err(Error::invalid("A fork has its source's files and image. Leave out image and template."));
            }
            from => source(context, from).await.map(|(spec, from, name)| (spec, Some(from), Some(name)))?,
        };
        self.apply_settings(&mut spec, settings)?;
        if !self.repositories.is_empty() {
            spec.repositories = spec::repositories(context, &self.repositories)?;
        }
        let peers = spec::peers(context, &self.peers).await?;
        if !peers.names.is_empty() {
            spec.peers = peers.names;
        }
        spec.needs = spec.needs.union(context.caller.scopes.rights());
        let mut image = if self.image.trim().is_empty() { None } else { Some(images.allowed(&self.image)?) };
        if template.is_some() {
            spec.template = Some(self.template.clone());
        }
        if let Some(Template::Owners(template)) = template {
            spec.template_dir.clone_from(&template.directory);
            spec.path.clone_from(&template.path);
            image = image.or(template.image.clone());
        }
        let image = spec::give_image(context, &mut spec, image).await?;
        let request = Create { name, spec, from };
        Ok(Creation { request, image, source, template: self.template, files: self.files, peers_note: peers.note })
    }

    fn apply_settings(&self, spec: &mut Spec, settings: &Settings) -> Result<()> {
        if self.network.is_some() || !self.domains.is_empty() {
            (spec.network, spec.domains) = spec::network(settings, self.network, &self.domains)?;
        }
        if let Some(size) = self.size {
            (spec.size, spec.limits) = spec::size(settings, size);
        }
        if let Some(minutes) = self.auto_stop_minutes {
            spec.idle_seconds = 60 * minutes;
        }
        Ok(())
    }
}

/// Finds the sandbox or snapshot that `from` names, and the settings with which its fork starts.
async fn source(context: &Context<Sandboxes>, from: &str) -> Result<(Spec, Source, SandboxName)> {
    let (sandbox, snapshot) = from.split_once('@').map_or((from, None), |(sandbox, name)| (sandbox, Some(name)));
    if !is_name(sandbox, 64) || snapshot == Some("") {
        return Err(Error::invalid("from is SANDBOX, or SANDBOX@SNAPSHOT. sandbox_list shows both kinds of name."));
    }
    let snapshot = snapshot.map(|name| SnapshotName::try_from(name.to_owned())).transpose()?;
    let info = context.ask_runner(&Describe(SandboxName::parse(sandbox)?)).await?;
    // A broken sandbox has no spec. The runner refuses to fork it, and says why.
    let spec = match info.spec {
        Some(spec) => Spec { throwaway: false, ..spec },
        None => spec::spec(&context.feature.settings, Size::default(), None, &[])?,
    };
    Ok((spec, Source { sandbox: info.id, snapshot }, info.name))
}

impl Creation {
    async fn carry_out(self, context: &Context<Sandboxes>, until: Deadline) -> Result<Reply> {
        let Self { request, mut image, source, template, files, peers_note } = self;
        let Create { name, spec, .. } = &request;
        let template = templates::find(&context.feature.settings, &template)?;
        let mut notes = vec![format!("Pass sandbox={name} to the shell and file tools. Its files are in /workspace.")];
        notes.extend(image.as_mut().and_then(|wanted| wanted.note.take()));

        let new = spec::begin(context, &request).await?;
        let sandbox = Destination::Sandbox(new.reference());
        let complete = async {
            if let Some(wanted) = image {
                context.feature.images.pull(wanted).await?;
                context.services.check_not_paused()?;
                let has_bash = context.work(sandbox.clone(), &Exists("/bin/bash".into())).await?;
                notes.push(format!("You are root in it{}.", if has_bash { "" } else { ", and commands run in sh" }));
                notes.extend(context.runner().has_one_user().await.then(|| ONE_USER.into()));
            }
            if spec.pod.is_some() {
                notes.push(IN_A_POD.into());
            }
            let until = Deadline::after(until.remaining().max(MIN_SETUP_TIME));
            fill(context, sandbox, template, files, until).await
        };
        let installing = match complete.await {
            Ok(installing) => installing,
            Err(error) => {
                new.discard(context.deadline).await;
                return Err(error.prefix(NOT_CREATED));
            }
        };
        let (facts, consequences) = consequences(source.as_ref().unwrap_or(name), &new.created);
        let info = new.commit(context.deadline).await.map_err(|error| match error.kind {
            Kind::OutcomeUnknown => error.suffix("sandbox_list shows whether it was created."),
            _ => error.prefix(NOT_CREATED),
        })?;

        notes.extend(source.as_ref().map(|source| format!("It has the files of {source}, and none of its processes.")));
        notes.extend(consequences);
        if let Some(job) = installing {
            let job = Workspace::Sandbox(name.clone()).job(job);
            notes.push(format!(
                "Its packages are still being installed: first wait for that with read_job and job={job}."
            ));
        }
        notes.extend(template.map(Template::instructions));
        let start = spec.image.as_ref().and_then(|image| image.start.as_ref());
        notes.extend(start.and_then(|start| how_to_start(name, start)));
        notes.extend(peers_note);
        notes.extend(unenforced(&info));
        notes.extend(proxy_only(&info));
        let note = notes.join(" ");
        let image = spec.image.as_ref().map(|image| format!(", image {} at {}", image.name, image.digest));
        let image = image.or(spec.image_name().map(|name| format!(", image {name}")));
        let summary = format!("{}, network {}{}", spec.size, to_json(&spec.network), image.unwrap_or_default());
        let more = with(with(json!({ "note": note }), json!(facts)), json!(start));
        Ok(Reply::both(
            format!("Created the sandbox {name} ({summary}). {note}"),
            with(json!(Described::of(&context.feature, &info)), more),
        ))
    }
}

/// Nothing is said of an image whose command only opens a shell or an interpreter.
fn how_to_start(name: &SandboxName, Start { command, user, ports }: &Start) -> Option<String> {
    let command = command.as_ref().filter(|command| !ports.is_empty() || command.contains(' '))?;
    let user = user.as_ref().map(|user| format!(" user={user},")).unwrap_or_default();
    let addresses = list(ports.iter().map(|port| format!("{name}{PEER_DOMAIN}:{port}")));
    let ports =
        (!ports.is_empty()).then(|| format!(" A sandbox that has this one in peers then reaches it at {addresses}."));
    Some(format!(
        "Nothing runs yet. To start the image's own program, give run_command{user} any env that it needs, and the command \
         `{command}`.{}",
        ports.unwrap_or_default()
    ))
}
