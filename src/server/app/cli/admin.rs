//! The owner's commands. They work on the state directory, whether or not the server runs.

use std::io::{IsTerminal, Read, Write, stdin, stdout};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use clap::Subcommand;

use crate::base::text::list;
use crate::base::time::{now, timestamp};
use crate::server::app::features::AllSettings;
use crate::server::audit::event::Event;
use crate::server::audit::{Audit, OWNER};
use crate::server::config::Config;
use crate::server::console::stops;
use crate::server::oauth::client::{Client, MANUAL, TOKEN};
use crate::server::oauth::events::{PasswordChanged, Revoked, TokenCreated};
use crate::server::oauth::scope::{Scope, Scopes};
use crate::server::oauth::{grant, password, redirect};
use crate::server::production;
use crate::server::store::{Stop, Store};
use crate::server::workspaces::runner::isolation::check_read_only;

#[derive(Subcommand)]
pub enum Token {
    /// Print a new bearer token
    Create {
        /// Shown by `clients list`
        #[arg(long)]
        name: String,
        /// host, sandbox, git, github, prod:read or prod:write
        #[arg(long, num_args = 1.., value_delimiter = ',', required_unless_present = "all_scopes")]
        scope: Vec<Scope>,
        #[arg(long, conflicts_with = "scope")]
        all_scopes: bool,
        /// Such as 12h, 90d or 1y
        #[arg(long, default_value = "90d", value_parser = humantime::parse_duration)]
        expires: Duration,
    },
}

#[derive(Subcommand)]
pub enum Clients {
    /// List the clients and tokens that have been let in
    List,
    /// End all access of a client or token
    Revoke { id: String },
    /// Print an id and a secret for a client that cannot register itself
    Add {
        #[arg(long)]
        name: String,
        #[arg(long, required = true, value_name = "URI")]
        redirect_uri: Vec<String>,
    },
}

#[derive(Subcommand)]
pub enum Password {
    /// Read a new password from the terminal or from standard input
    Set,
    /// Print a password that works once, within ten minutes, even while guessing is throttled
    Once,
}

#[derive(Subcommand)]
pub enum Gateway {
    /// Print the public key to install on production
    Key {
        /// Needed only if the gateways have different keys
        gateway: Option<String>,
    },
}

pub async fn token(config: &Config, Token::Create { name, scope, all_scopes, expires }: Token) -> anyhow::Result<()> {
    let scopes = if all_scopes { Scopes::all() } else { scope.into_iter().collect() };
    ensure!((1..=100 * 365 * 86_400).contains(&expires.as_secs()), "--expires must be between 1s and 100y");
    let store = open_store(config)?;
    let client = Client::new(TOKEN, &name, Vec::new());
    let expires = now() + expires.as_secs() as i64;
    let created = TokenCreated { name: client.name.clone(), scopes: scopes.to_string(), expires: timestamp(expires) };
    record(config, &store, &client.id, &created).await?;
    Ok(writeln!(stdout(), "{}", store.write(move |db| grant::personal(db, &client, scopes, expires, now())).await?)?)
}

pub async fn clients(config: &Config, command: Clients) -> anyhow::Result<()> {
    let store = open_store(config)?;
    match command {
        Clients::List => {
            writeln!(stdout(), "{:20}  {:10}  {:20}  {:40}  NAME", "ID", "KIND", "AUTHORIZED", "SCOPES")?;
            for (Client { id, kind, name, authorized, .. }, scopes) in store.read(|db| Client::authorized(db, now()))? {
                let has_none = scopes.is_empty() || store.is_being_revoked(&id);
                let scopes = if has_none { "(no access)".into() } else { scopes.to_string() };
                writeln!(
                    stdout(),
                    "{id:20}  {kind:10}  {}  {scopes:40}  {name}",
                    timestamp(authorized.unwrap_or_default())
                )?;
            }
        }
        Clients::Revoke { id } => {
            ensure!(
                store.read(|db| Client::find(db, &id))?.is_some(),
                "there is no client {id}. `mcp-sandbox clients list` shows the ids."
            );
            stop(config, &store, Stop::client(&id), &id, &Revoked::Owner).await?;
            eprintln!(
                "Revoked. Jobs that it started run on, and its deploys can still be approved. /admin shows both."
            );
        }
        Clients::Add { name, redirect_uri } => {
            if let Some(uri) = redirect_uri.iter().find(|uri| redirect::parse(uri).is_none()) {
                bail!("{uri} cannot be a redirect URI. Use https, or http on loopback, with no fragment.");
            }
            let mut client = Client::new(MANUAL, &name, redirect_uri);
            client.authorized = Some(now());
            let id = client.id.clone();
            let secret = client.issue_secret();
            store.write(move |db| client.save(db, now())).await?;
            writeln!(stdout(), "client_id: {id}\nclient_secret: {secret}")?;
        }
    }
    Ok(())
}

pub async fn password(config: &Config, command: Password) -> anyhow::Result<()> {
    let store = open_store(config)?;
    if matches!(command, Password::Once) {
        return Ok(writeln!(stdout(), "{}", store.write(|db| password::one_time(db, now())).await?)?);
    }
    if let Some(file) = &config.admin_password_file {
        bail!("the password comes from {}. Change it at its source, and restart the server.", file.display());
    }
    let mut new = String::new();
    if stdin().is_terminal() {
        new = rpassword::prompt_password("New admin password: ")?;
        ensure!(new == rpassword::prompt_password("Once more: ")?, "the two differ. The password is unchanged.");
    } else {
        stdin().take(4096).read_to_string(&mut new).context("the password is not UTF-8 text")?;
    }
    password::set(&store, new.trim_start_matches('\u{feff}')).await?;
    // Only a generated password has such a file, and that password no longer works.
    let _ = std::fs::remove_file(config.state_dir().join(password::INITIAL_FILE));
    record(config, &store, OWNER, &PasswordChanged {}).await?;
    eprintln!("The password is changed. Clients that are signed in stay so: see `mcp-sandbox clients list`.");
    Ok(())
}

pub fn gateway(
    config: &Config,
    settings: &production::settings::Settings,
    Gateway::Key { gateway }: Gateway,
) -> anyhow::Result<()> {
    // This creates the state directory, in which the default key is made.
    open_store(config)?;
    let names = || list(settings.gateways.keys().map(|name| &name.0));
    let mut chosen: Vec<_> = settings
        .gateways
        .iter()
        .filter(|(name, _)| gateway.as_ref().is_none_or(|wanted| *wanted == name.0))
        .map(|(_, gateway)| gateway)
        .collect();
    chosen.dedup_by_key(|gateway| production::settings::key_file(config, Some(gateway)));
    ensure!(chosen.len() == 1 || (chosen.is_empty() && gateway.is_none()), "name one of the gateways: {}", names());
    Ok(writeln!(stdout(), "{}", production::settings::key(config, chosen.first().copied())?.public()?)?)
}

pub async fn check_config(settings: &AllSettings, is_static: bool) -> anyhow::Result<()> {
    let config = &settings.config;
    if let Some(warning) = config.public_url_at(config.listen.0)?.warning() {
        eprintln!("Warning: {warning}");
    }
    if !is_static {
        let setup = settings.setup();
        check_read_only(&setup)?;
        config.admin_password_file.as_deref().map(password::read_file).transpose()?;
        config.notify.url_file.as_deref().map(crate::server::notify::read_url).transpose()?;
        for feature in &settings.features {
            feature.check_files(&setup).await?;
        }
    }
    Ok(writeln!(stdout(), "The configuration is valid.")?)
}

pub fn open_store(config: &Config) -> anyhow::Result<Store> {
    Store::open(&config.state_dir())
}

/// Orders a stop, and records it as `event`. If the disk is full, the server records it later.
pub async fn stop(config: &Config, store: &Store, stop: Stop, client: &str, event: &impl Event) -> anyhow::Result<()> {
    if stops::order(store, stop.clone()).await? && record(config, store, client, event).await.is_err() {
        store.waiting.add(&stop).context("that is done, but cannot be recorded")?;
    }
    Ok(())
}

async fn record(config: &Config, store: &Store, client: &str, event: &impl Event) -> anyhow::Result<()> {
    Audit::start(store, config.audit.keep_records.0)?.record(client, event).await.map(drop)
}
