//! Expiring, unguessable links to a file or a port in a workspace.

mod events;
pub mod settings;
pub mod site;
pub mod state;
pub mod table;
mod tool;

use std::sync::Arc;

use async_trait::async_trait;

use crate::server::call::tool::Entry;
use crate::server::feature::Feature;
use crate::server::parts::Parts;
use crate::server::workspaces::state::Workspaces;
use settings::Settings;
use state::Links;
use tool::Share;

const INSTRUCTIONS: &str = "The user cannot open that machine's paths or localhost. Give them a link from share.";

#[async_trait(?Send)]
impl Feature for Settings {
    async fn start(self: Arc<Self>, workspaces: &Arc<Workspaces>, parts: &mut Parts) -> anyhow::Result<()> {
        let links = Arc::new(Links { workspaces: workspaces.clone(), settings: self });
        parts.tools.push(Entry::of::<Share>(&links, &[]));
        parts.extras.instructions.push(INSTRUCTIONS.into());
        parts.add_event::<events::Downloaded>();
        parts.add_event::<events::DownloadCut>();
        parts.add_event::<events::Uploaded>();
        parts.states.insert(links.clone());
        parts.layers.push(Box::new(|endpoint, router| site::add_to(router, links, &endpoint.authority.public)));
        Ok(())
    }
}
