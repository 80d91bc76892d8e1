//! Isolated workspaces for untrusted code: their images, the cluster, templates, code, the browser and the REST routes.

#[cfg(feature = "kubernetes")]
mod cluster;
pub mod deletion;
mod described;
mod doctor;
mod images;
mod prompts;
mod rest;
pub mod settings;
mod shared_task;
pub mod state;
pub mod tools;

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use async_trait::async_trait;

use crate::protocol::gate::Level;
use crate::server::call::extras::Resource;
use crate::server::call::tool::{Entry, Tool};
use crate::server::checkup::Report;
use crate::server::checkup::client::TestClient;
use crate::server::config::Config;
use crate::server::feature::{Feature, Installation};
use crate::server::limits::throttle::Throttle;
use crate::server::oauth::scope::Scope;
use crate::server::parts::Parts;
use crate::server::redact::Redactor;
use crate::server::services::Transport;
use crate::server::workspaces;
use crate::server::workspaces::settings::Setup;
use crate::server::workspaces::state::Workspaces;
use images::Images;
use settings::Settings;
use state::Sandboxes;
use tools::browse::SandboxBrowse;
use tools::create::SandboxCreate;
use tools::manage::{SandboxList, SandboxStatus, SandboxStop};
use tools::run_code::RunCode;
use tools::snapshots::{SandboxRestore, SandboxSnapshot};
use tools::update::SandboxUpdate;

const INSTRUCTIONS: &str = "\
Run untrusted code in a sandbox: run_code makes a throw-away one, and sandbox_create one that lasts, from any container image too.";

const RESOURCES: [Resource; 2] = [
    Resource {
        uri: "sandbox://list",
        name: "sandboxes",
        description: "All sandboxes",
        scope: Scope::Sandbox,
        tool: SandboxList::NAME,
        argument: None,
    },
    Resource {
        uri: "sandbox://{name}/status",
        name: "sandbox-status",
        description: "One sandbox, with its latest output",
        scope: Scope::Sandbox,
        tool: SandboxStatus::NAME,
        argument: Some("sandbox"),
    },
];

#[async_trait(?Send)]
impl Feature for Settings {
    async fn start(self: Arc<Self>, workspaces: &Arc<Workspaces>, parts: &mut Parts) -> anyhow::Result<()> {
        let Workspaces { services, runner, .. } = &**workspaces;
        // The runner may need the cluster in order to start, so this cannot wait until the server is ready.
        #[cfg(feature = "kubernetes")]
        if let Some(cluster) = cluster::Cluster::open(&self, &services.store).await? {
            tokio::spawn(cluster.serve(runner.clone()));
        }
        let sandboxes = Arc::new(Sandboxes {
            workspaces: workspaces.clone(),
            settings: self.clone(),
            images: Images::open(self.clone(), runner.clone(), services.store.clone(), &services.redactor)?,
            creations: Throttle::new(services.config.limits.sandboxes_per_hour, 3600),
            others: OnceLock::new(),
        });

        let placeholders = &[
            ("auto_stop_minutes", self.sandboxes.auto_stop_minutes.0.to_string()),
            ("image_use", if self.sandboxes.kubernetes.is_some() { "To work in" } else { "To be root in" }.into()),
            ("templates", tools::templates::names(&self)),
        ];
        parts.tools.extend([
            Entry::of::<SandboxCreate>(&sandboxes, placeholders),
            Entry::of::<SandboxUpdate>(&sandboxes, placeholders),
            Entry::of::<SandboxList>(&sandboxes, placeholders),
            // It serves a resource and a route.
            Entry::of::<SandboxStatus>(&sandboxes, placeholders).unlisted(),
            Entry::of::<SandboxStop>(&sandboxes, placeholders),
            Entry::of::<SandboxSnapshot>(&sandboxes, placeholders),
            Entry::of::<SandboxRestore>(&sandboxes, placeholders),
            Entry::of::<SandboxBrowse>(&sandboxes, placeholders),
            Entry::of::<RunCode>(&sandboxes, placeholders),
        ]);
        parts.extras.instructions.push(INSTRUCTIONS.into());
        parts.extras.prompts.extend(prompts::PROMPTS);
        parts.extras.resources.extend(RESOURCES);
        parts.routes.push(Box::new(rest::routes));
        parts.add_event::<deletion::Expired>();
        // A `stdio` beside a server may have been given another configuration, and must not delete by that.
        if services.transport == Transport::Http || services.store.public_url().is_none() {
            parts.add_task(deletion::watch_ages(sandboxes.clone()));
        }
        parts.states.insert(sandboxes);
        Ok(())
    }

    fn paths(&mut self) -> Vec<&mut PathBuf> {
        let table = &mut self.sandboxes;
        let templates = table.templates.values_mut().map(|template| &mut template.directory);
        let passwords = table.registries.values_mut().map(|registry| &mut registry.auth_file);
        let kubeconfig = table.kubernetes.iter_mut().map(|cluster| &mut cluster.kubeconfig_file);
        templates.chain(passwords).chain(kubeconfig).flatten().collect()
    }

    fn check(&self, workspaces: &workspaces::settings::Settings) -> anyhow::Result<()> {
        self.check_cluster(workspaces)
    }

    fn set_up(&self, _: &Config, setup: &mut Setup) {
        setup.secrets.extend(self.sandboxes.kubernetes.iter().flat_map(|cluster| cluster.secrets()));
        setup.secrets.extend(self.sandboxes.registries.values().filter_map(|registry| registry.auth_file.clone()));
        self.add_to(setup);
    }

    async fn check_files(&self, _: &Setup) -> anyhow::Result<()> {
        #[cfg(feature = "kubernetes")]
        if let Some(settings) = &self.sandboxes.kubernetes {
            cluster::client(settings).await?;
        }
        images::read_passwords(self, &Redactor::default()).map(drop)
    }

    async fn try_out(&self, client: &TestClient, report: &mut Report) {
        doctor::try_out(self, client, report).await;
    }

    async fn examine(self: Arc<Self>, installation: &Installation, report: &mut Report) -> anyhow::Result<()> {
        #[cfg(feature = "kubernetes")]
        if let Some(cluster) = cluster::Cluster::open(&self, &installation.store).await? {
            doctor::cluster(&cluster, installation.runner.as_ref(), report).await;
        }
        if let Some(runner) = &installation.runner
            && let Err(error) = doctor::examine(&self, runner, report).await
        {
            report.print(Level::Fail, "sandboxes", &format!("{error:#}"));
        }
        Ok(())
    }
}
