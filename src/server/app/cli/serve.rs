//! `serve` and `stdio`.

use anyhow::Context;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};

use crate::base::fs::write_private;
use crate::base::logging;
use crate::server::app::features::AllSettings;
use crate::server::app::router::router;
use crate::server::app::server::{Server, finish};
use crate::server::config::Config;
use crate::server::http::listen::{self, Listener};
use crate::server::oauth::grant::Caller;
use crate::server::oauth::password::{INITIAL_FILE, Password};
use crate::server::oauth::scope::Scopes;
use crate::server::services::Transport;
use crate::server::{mcp, store};

/// Room for every connection, and in a worker, for every job.
const DESCRIPTORS: u64 = 8192;

pub async fn http(settings: AllSettings, socket_activated: bool) -> anyhow::Result<()> {
    let stop = stop_signal()?;
    let mut listeners = Listener::inherited()?;
    let mut address = settings.config.listen.0;
    if socket_activated && !listeners.iter().any(|listener| matches!(listener, Listener::Tcp(_))) {
        anyhow::bail!(
            "systemd passed no TCP socket, so it does not hold {address}. \
             After a change of address, run: systemctl restart mcp-sandbox.socket"
        );
    }
    if listeners.is_empty() {
        let listener = tokio::net::TcpListener::bind(address).await;
        let listener = listener.with_context(|| {
            format!("cannot listen on {address}. Stop what is there, or choose another address with --listen")
        })?;
        address = listener.local_addr()?;
        listeners.push(Listener::Tcp(listener));
    }
    let public = settings.config.public_url_at(address)?;
    if let Some(warning) = public.warning() {
        tracing::warn!("{warning}");
    }

    let server = start(settings, Transport::Http).await?;
    let workspaces = server.workspaces.clone();
    let services = &workspaces.services;
    let password = Password::new(&services.config, &services.store)?;
    password.ensure(|password| show_password(&services.config, password)).await?;
    if services.store.read(|db| store::setting(db, store::PUBLIC_URL))?.as_ref() != Some(&public.origin) {
        let origin = public.origin.clone();
        services.store.write(move |db| store::set(db, store::PUBLIC_URL, &origin)).await?;
    }
    let url = public.resource();
    let welcome = workspaces.runner.session().await?.welcome.clone();
    let workspace = if welcome.has_host_pod { "/workspace, in a pod".into() } else { welcome.workspace };
    tracing::info!("listening on {address}, as {url}");
    if !logging::to_journal() {
        let claude_ai = if public.is_local() {
            "needs a public https URL: put a proxy in front, and pass --public-url"
        } else {
            "Customize, Connectors, Add custom connector, and paste the URL"
        };
        eprintln!(
            "\nMCP URL:      {url}\nWorkspace:    {}\nClaude Code:  claude mcp add --scope user --transport http sandbox {url}",
            workspace.display()
        );
        eprintln!(
            "claude.ai:    {claude_ai}\n\nAny other client needs only the URL. \
             It opens a page that asks for the admin password."
        );
    }
    logging::notify_systemd(sd_notify::NotifyState::Ready);

    let stopping = services.stopping.clone();
    tokio::spawn(async move {
        stop.await;
        stopping.cancel();
    });
    let router = router(server, public, password)?;
    listen::serve(listeners, router, listen::SEND_TIME, services.stopping.clone()).await;
    finish(&workspaces).await;
    tracing::info!("stopped");
    Ok(())
}

/// Whoever can start this can read the state directory anyway, so the caller has every scope.
pub async fn stdio(settings: AllSettings) -> anyhow::Result<()> {
    let stop = stop_signal()?;
    let Server { workspaces, dispatcher, parts } = start(settings, Transport::Stdio).await?;
    let caller = Caller { client: "stdio".into(), scopes: Scopes::all(), grant: None };
    let served = tokio::select! {
        served = mcp::serve_stdio(dispatcher, parts.extras, caller) => served,
        () = stop => Ok(()),
    };
    finish(&workspaces).await;
    served
}

async fn start(settings: AllSettings, transport: Transport) -> anyhow::Result<Server> {
    let limit = getrlimit(Resource::Nofile);
    let wanted = limit.maximum.unwrap_or(u64::MAX).min(DESCRIPTORS);
    setrlimit(Resource::Nofile, Rlimit { current: limit.current.map(|current| current.max(wanted)), ..limit })
        .context("cannot raise the limit on open files")?;
    // Keeps the server's memory and environment from other processes of its user.
    rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable)?;
    let mut server = Server::open(settings, transport).await?;
    server.get_ready().await?;
    Ok(server)
}

/// A password in the journal would be there for good, so under systemd it goes to a file.
fn show_password(config: &Config, password: &str) -> anyhow::Result<()> {
    if logging::to_journal() {
        let file = config.state_dir().join(INITIAL_FILE);
        write_private(&file, format!("{password}\n").as_bytes())?;
        tracing::info!("made an admin password, which root can read in {}", file.display());
    } else {
        eprintln!("\nAdmin password: {password}\nIt is shown only now. `mcp-sandbox password set` changes it.\n");
    }
    Ok(())
}

fn stop_signal() -> std::io::Result<impl Future<Output = ()>> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}
