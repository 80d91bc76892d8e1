//! Production hosts, each behind a gate. The server only carries requests there: the gate decides.

mod doctor;
pub mod events;
pub mod gateway;
pub mod job_watch;
mod lanes;
pub mod settings;
pub mod ssh;
pub mod state;
mod status_cache;
mod tools;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;

use crate::base::text::list;
use crate::protocol::gate::Level;
use crate::server::checkup::Report;
use crate::server::config::Config;
use crate::server::config::ssh_keys::Key;
use crate::server::feature::{Feature, Installation};
use crate::server::oauth::scope::Scope;
use crate::server::parts::Parts;
use crate::server::workspaces::settings::Setup;
use crate::server::workspaces::state::Workspaces;
use gateway::Gateway;
use settings::{GatewayName, Settings};
use state::Production;
use status_cache::StatusCache;
use tools::actions::ActionTools;

#[async_trait(?Send)]
impl Feature for Settings {
    async fn start(self: Arc<Self>, workspaces: &Arc<Workspaces>, parts: &mut Parts) -> anyhow::Result<()> {
        let services = &workspaces.services;
        let mut gateways = BTreeMap::new();
        for (GatewayName(name), table) in &self.gateways {
            let key = settings::key(&services.config, Some(table))?;
            services.redactor.add(&key.text);
            let gateway = Arc::new(Gateway::new(name, table, key, &services.store));
            parts.tools.extend(tools::standard::entries(&gateway));
            gateways.insert(name.clone(), gateway);
        }
        let production =
            Arc::new(Production { services: services.clone(), gateways, statuses: StatusCache::default() });

        if !self.gateways.is_empty() {
            parts.scopes.extend([Scope::ProdRead, Scope::ProdWrite]);
            let tools = list(production.gateways.keys().map(|name| format!("{name}_status")));
            parts.extras.instructions.push(format!(
                "Production is a third machine, with no shell. To inspect it or deploy there, start with {tools}."
            ));
        }
        parts.tool_sources.push(Arc::new(ActionTools::new(production.clone())));
        let finder = production.clone();
        parts.extras.job_finders.push(Box::new(move |id| tools::carry::find_handle(&finder, id)));
        parts.add_event::<events::Decided>();
        parts.add_event::<events::DecisionRefused>();
        parts.add_task(job_watch::watch(production.clone(), workspaces.clone()));
        parts.states.insert(production);
        Ok(())
    }

    fn paths(&mut self) -> Vec<&mut PathBuf> {
        self.gateways.values_mut().filter_map(|gateway| gateway.key_file.as_mut()).collect()
    }

    fn set_up(&self, config: &Config, setup: &mut Setup) {
        setup.secrets.extend(self.gateways.values().map(|gateway| settings::key_file(config, Some(gateway))));
    }

    async fn check_files(&self, _: &Setup) -> anyhow::Result<()> {
        self.gateways
            .values()
            .filter_map(|gateway| gateway.key_file.as_deref())
            .try_for_each(|file| Key::read(file).map(drop))
    }

    async fn examine(self: Arc<Self>, installation: &Installation, report: &mut Report) -> anyhow::Result<()> {
        for (GatewayName(name), table) in &self.gateways {
            let label = format!("gateway {name}");
            match settings::key(&installation.config, Some(table)) {
                Ok(key) => doctor::examine(&Gateway::new(name, table, key, &installation.store), &label, report).await,
                Err(error) => report.print(Level::Fail, &label, &format!("{error:#}")),
            }
        }
        Ok(())
    }
}
