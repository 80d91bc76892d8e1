//! The command line of `mcp-sandbox`.

pub mod admin;
mod audit;
pub mod links;
mod serve;

use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};

use crate::base::logging;
use crate::base::privilege::become_owner_of;
use crate::server::app::doctor;
use crate::server::app::features::AllSettings;
use crate::server::config::file::ConfigFile;
use crate::server::config::values::{Listen, PublicUrl};
use crate::server::feature::Feature;

/// An MCP server that gives an AI agent a shell and files on this host, and a narrow way to deploy on another.
#[derive(Parser)]
#[command(name = "mcp-sandbox", version)]
struct Cli {
    /// The TOML configuration [default: /etc/mcp-sandbox/config.toml, if it exists]
    #[arg(long, global = true, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Where tokens, keys and the audit trail are kept
    #[arg(long, global = true, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Serve MCP over HTTP, with OAuth
    Serve {
        /// [default: 127.0.0.1:8750]
        #[arg(long, value_name = "ADDR")]
        listen: Option<Listen>,
        /// The URL at which clients reach the server
        #[arg(long, value_name = "URL")]
        public_url: Option<PublicUrl>,
        /// A file with the admin password, or its Argon2 hash
        #[arg(long, value_name = "FILE")]
        admin_password_file: Option<PathBuf>,
        /// Fail unless systemd passes a TCP socket, instead of binding one
        #[arg(long)]
        socket_activated: bool,
        #[command(flatten)]
        agent: AgentOptions,
    },
    /// Serve the same tools on standard input and output, without OAuth
    Stdio(AgentOptions),
    /// Make bearer tokens for scripts
    #[command(subcommand)]
    Token(admin::Token),
    /// List, add and revoke clients
    #[command(subcommand)]
    Clients(admin::Clients),
    /// List and revoke the links that the agent has shared
    #[command(subcommand)]
    Links(links::Links),
    /// Change the admin password
    #[command(subcommand)]
    Password(admin::Password),
    /// Show what production needs to let this server in
    #[command(subcommand)]
    Gateway(admin::Gateway),
    /// Read and verify the audit trail
    #[command(subcommand)]
    Audit(audit::Audit),
    /// Check the configuration and the files that it names
    CheckConfig {
        /// Open no secret and no state, as in a Nix build
        #[arg(long = "static")]
        is_static: bool,
    },
    /// Connect as a client would, check isolation and gateways, and say what to fix
    Doctor,
}

#[derive(Args)]
struct AgentOptions {
    /// The directory in which the agent works
    #[arg(long, value_name = "DIR")]
    workspace: Option<PathBuf>,
    /// Run without bubblewrap. The agent can then reach all that its user can
    #[arg(long)]
    no_isolation: bool,
}

pub fn main() -> anyhow::Result<()> {
    let cli = Cli::parse();
    let command = cli.command;
    logging::init();
    let mut file = ConfigFile::open(cli.config.as_deref())?;
    let mut settings = AllSettings::read(&mut file)?;
    let config = &mut settings.config;
    let set = |setting: &mut Option<PathBuf>, flag: &Option<PathBuf>| {
        if let Some(path) = flag {
            *setting = Some(std::path::absolute(path)?);
        }
        std::io::Result::Ok(())
    };
    set(&mut config.state_dir, &cli.state_dir)?;
    if let Command::Serve { listen, public_url, admin_password_file, .. } = &command {
        config.listen = listen.unwrap_or(config.listen);
        config.public_url = public_url.clone().or(config.public_url.take());
        set(&mut config.admin_password_file, admin_password_file)?;
    }
    if let Command::Serve { agent, .. } | Command::Stdio(agent) = &command {
        settings.workspaces.no_isolation = agent.no_isolation;
        set(&mut settings.workspaces.workspace, &agent.workspace)?;
    }
    if !matches!(command, Command::CheckConfig { .. }) {
        become_owner_of(&config.state_dir())?;
    }

    let runtime = tokio::runtime::Builder::new_multi_thread().max_blocking_threads(16).enable_all().build()?;
    let result = runtime.block_on(async {
        match command {
            Command::Serve { socket_activated, .. } => serve::http(settings, socket_activated).await,
            Command::Stdio(_) => serve::stdio(settings).await,
            Command::Token(command) => admin::token(&settings.config, command).await,
            Command::Clients(command) => admin::clients(&settings.config, command).await,
            Command::Links(command) => links::links(&settings.config, command).await,
            Command::Password(command) => admin::password(&settings.config, command).await,
            Command::Gateway(command) => admin::gateway(&settings.config, &file.read(Feature::paths)?, command),
            Command::Audit(command) => audit::audit(&settings.config, command).await,
            Command::CheckConfig { is_static } => admin::check_config(&settings, is_static).await,
            Command::Doctor => doctor::run(settings).await,
        }
    });
    // A read of standard input cannot be cancelled, and must not hold up the exit.
    runtime.shutdown_background();
    result
}
