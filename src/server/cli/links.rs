//! `links list` and `links revoke`.

use std::io::{Write, stdout};

use anyhow::Context;
use clap::Subcommand;
use serde_json::json;

use super::admin::{audit_event, open_store};
use crate::base::time::{now, timestamp};
use crate::server::config::Config;
use crate::server::links::{self, Listed};
use crate::server::oauth::client::Client;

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
            for Listed { id, link, expires } in store.read(|db| links::list(db, now()))? {
                let client = store.read(|db| Client::find(db, &link.client))?.map_or(link.client, |client| client.name);
                let ((kind, target), expires) = (link.target.describe(), timestamp(expires));
                writeln!(stdout(), "{id}  {kind:8}  {expires}  {client:20}  {target} in {}", link.workspace)?;
            }
        }
        Links::Revoke { id } => {
            let said = store.write(move |db| links::revoke(db, id.trim())).await?;
            let said = said.context("there is no such link. `mcp-sandbox links list` shows the ids.")?;
            audit_event(config, &store, "owner", "console", json!({ "action": "end-link", "said": said })).await?;
            eprintln!("{said}");
        }
    }
    Ok(())
}
