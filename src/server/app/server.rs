//! Starts the core and every feature.

use std::mem::take;
use std::sync::Arc;

use super::features::AllSettings;
use super::wiring::wire;
use crate::server::audit::{self, More};
use crate::server::call::dispatcher::Dispatcher;
use crate::server::call::toolbox::Toolbox;
use crate::server::console::{self, stops};
use crate::server::parts::Parts;
use crate::server::services::{Services, Transport};
use crate::server::workspaces::state::Workspaces;
use crate::server::{oauth, workspaces};

const CATCH_UP_INTERVAL: std::time::Duration = std::time::Duration::from_secs(1);

pub struct Server {
    pub workspaces: Arc<Workspaces>,
    pub dispatcher: Arc<Dispatcher>,
    /// All that the features have added but their tools, which the dispatcher has.
    pub parts: Parts,
}

impl Server {
    /// Opens the state. It starts no runner, and production need not be up.
    pub async fn open(settings: AllSettings, transport: Transport) -> anyhow::Result<Self> {
        let setup = settings.setup();
        let services = Services::open(settings.config, transport)?;
        let mut parts = Parts::default();
        parts.add_event::<More>();
        parts.events.extend(oauth::events::readers());
        parts.events.extend(console::events::readers());
        parts.add_task(tick(services.clone()));
        parts.add_task(catch_up(services.clone()));

        let workspaces = workspaces::start(&services, setup, &mut parts);
        for feature in settings.features {
            feature.start(&workspaces, &mut parts).await?;
        }
        wire(&workspaces, &parts.states)?;

        let tools = Toolbox::new(take(&mut parts.tools), take(&mut parts.tool_sources));
        Ok(Self { dispatcher: Dispatcher::new(services, tools, workspaces.clone()), workspaces, parts })
    }

    /// Proves the agent's isolation, and only then starts the work in the background.
    pub async fn get_ready(&mut self) -> anyhow::Result<()> {
        self.workspaces.prove_isolation().await?;
        take(&mut self.parts.when_ready).into_iter().for_each(|start| start());
        Ok(())
    }
}

/// Records what is still waiting, and lets go of the runner.
pub async fn finish(workspaces: &Workspaces) {
    let audit = &workspaces.services.audit;
    audit.catch_up().await;
    audit.tick().await;
    workspaces.runner.close().await;
}

async fn tick(services: Arc<Services>) {
    loop {
        tokio::time::sleep(audit::TICK).await;
        services.store.refill_reserves();
        services.audit.tick().await;
    }
}

/// Stores and records what had to wait for room on the disk.
async fn catch_up(services: Arc<Services>) {
    loop {
        services.audit.catch_up().await;
        if let Err(error) = stops::settle(&services.store, &services.audit).await {
            tracing::debug!("the owner's stops wait on: {error:#}");
        }
        tokio::time::sleep(CATCH_UP_INTERVAL).await;
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::server::config::file::ConfigFile;

    #[tokio::test]
    async fn an_argument_that_its_tool_ignores_does_not_change_the_title() {
        let directory = tempfile::tempdir().unwrap();
        let mut settings = AllSettings::read(&mut ConfigFile::default()).unwrap();
        settings.config.state_dir = Some(directory.path().into());
        let server = Server::open(settings, Transport::Stdio).await.unwrap();
        for (tool, arguments, title) in [
            ("write_github_pull_request", json!({ "repo_id": "o/r", "merge": "false" }), "Wrote a pull request of o/r"),
            ("write_github_pull_request", json!({ "repo_id": "o/r", "merge": " " }), "Wrote a pull request of o/r"),
            ("write_github_pull_request", json!({ "repo_id": "o/r", "merge": "true" }), "Merged a pull request of o/r"),
            ("sandbox_create", json!({ "name": "a", "from": " " }), "Created a sandbox"),
            ("sandbox_create", json!({ "name": "a", "from": "b" }), "Forked a sandbox"),
        ] {
            let call = serde_json::from_value(json!({ "tool": tool, "arguments": arguments })).unwrap();
            assert_eq!(server.dispatcher.tools.activity(&call, true).title(), title, "{arguments}");
        }
    }
}
