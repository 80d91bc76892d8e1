//! `serve` and `stdio`.

use anyhow::Context;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};

use crate::app::App;
use crate::common::write_private;
use crate::config::Config;
use crate::http::listen::{self, Listener};
use crate::oauth::grant::Caller;
use crate::oauth::password::{INITIAL_FILE, Password};
use crate::oauth::scope::Scopes;
use crate::{logging, mcp, store};

/// Room for every connection, and in a worker, for every job.
const DESCRIPTORS: u64 = 8192;

pub async fn http(config: Config) -> anyhow::Result<()> {
    let stop = stop_signal()?;
    let mut listeners = Listener::inherited()?;
    let mut address = config.listen.0;
    if listeners.is_empty() {
        let listener = tokio::net::TcpListener::bind(address).await;
        let listener = listener.with_context(|| {
            format!("cannot listen on {address}. Stop what is there, or choose another address with --listen")
        })?;
        address = listener.local_addr()?;
        listeners.push(Listener::Tcp(listener));
    }
    let public = config.public_url_at(address)?;
    if let Some(warning) = public.warning() {
        tracing::warn!("{warning}");
    }

    let app = start(config).await?;
    let password = Password::new(&app.config, &app.store)?;
    password.ensure(|password| show_password(&app.config, password)).await?;
    if app.store.read(|db| store::setting(db, store::PUBLIC_URL))?.as_ref() != Some(&public.origin) {
        let origin = public.origin.clone();
        app.store.write(move |db| store::set(db, store::PUBLIC_URL, &origin)).await?;
    }
    let url = public.resource();
    let workspace = app.workspaces.welcome().await?.workspace;
    tracing::info!("listening on {address}, as {url}");
    if !logging::to_journal() {
        let claude_ai = if public.is_local() {
            "needs a public https URL: put a proxy in front, and pass --public-url"
        } else {
            "Settings, Connectors, Add custom connector, and paste the URL"
        };
        eprintln!(
            "\nMCP URL:      {url}\nWorkspace:    {}\nClaude Code:  claude mcp add --transport http sandbox {url}",
            workspace.display()
        );
        eprintln!(
            "claude.ai:    {claude_ai}\n\nAny other client needs only the URL. \
             It opens a page that asks for the admin password."
        );
    }
    let _ = sd_notify::notify(&[sd_notify::NotifyState::Ready]);

    let stopping = app.stopping.clone();
    tokio::spawn(async move {
        stop.await;
        stopping.cancel();
    });
    listen::serve(listeners, crate::http::router(app.clone(), public, password), app.stopping.clone()).await;
    app.finish().await;
    tracing::info!("stopped");
    Ok(())
}

/// Whoever can start this can read the state directory anyway, so the caller has every scope.
pub async fn stdio(config: Config) -> anyhow::Result<()> {
    let stop = stop_signal()?;
    let app = start(config).await?;
    let served = tokio::select! {
        served = mcp::serve_stdio(app.clone(), Caller { client: "stdio".into(), scopes: Scopes::all() }) => served,
        () = stop => Ok(()),
    };
    app.finish().await;
    served
}

async fn start(config: Config) -> anyhow::Result<std::sync::Arc<App>> {
    let limit = getrlimit(Resource::Nofile);
    let wanted = limit.maximum.unwrap_or(u64::MAX).min(DESCRIPTORS);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.current.map(|current| current.max(wanted)), ..limit });
    App::start(config).await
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
