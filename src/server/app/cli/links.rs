//! `links list` and `links revoke`.

use std::io::{Write, stdout};

use anyhow::Context;
use clap::Subcommand;

use super::admin::{open_store, stop};
use crate::base::time::{now, timestamp};
use crate::server::audit::OWNER;
use crate::server::config::Config;
use crate::server::console::events::{Action, ActionReport, OwnerAction};
use crate::server::links::table::{self, Listed};
use crate::server::oauth::client::Client;
use crate::server::store::Stop;

#[derive(Subcommand)]
pub enum Links {
    /// List the links that still work, newest first
    List,
    /// End one, by its id or its URL
    Revoke { id: String },
}

pub async fn links(config: &Config, command: Links) -> anyhow::Result<()> {
    let store = open_store(config)?;
    match command {
        Links::List => {
            writeln!(stdout(), "{:12}  {:8}  {:20}  {:20}  TARGET", "ID", "KIND", "EXPIRES", "CLIENT")?;
            for Listed { id, link, expires } in store.read(|db| table::list(&store, db, now()))? {
                let client = store.read(|db| Client::find(db, &link.client))?.map_or(link.client, |client| client.name);
                let kind = link.target.kind();
                let target = link.target.subject();
                let expires = timestamp(expires);
                writeln!(stdout(), "{id}  {kind:8}  {expires}  {client:20}  {target} in {}", link.workspace)?;
            }
        }
        Links::Revoke { id } => {
            let listed = store.read(|db| table::find_by_name(db, id.trim(), now()))?;
            let listed = listed.context("there is no such link. `mcp-sandbox links list` shows the ids.")?;
            let said = listed.revoked();
            let report = ActionReport { said: Some(said.clone()), error: None };
            let event = OwnerAction { action: Action::EndLink, id: Some(listed.id.clone()), scopes: None, report };
            stop(config, &store, Stop::Link(listed.id), OWNER, &event).await?;
            eprintln!("{said}");
        }
    }
    Ok(())
}
