//! `mcp-sandbox doctor`: each line passes, or names the cause and how to fix it.

use std::sync::Arc;

use anyhow::{Context, anyhow, ensure};
use serde::de::IgnoredAny;
use serde_json::json;

use super::features::AllSettings;
use crate::base::time::now;
use crate::protocol::gate::Level;
use crate::server::checkup::client::TestClient;
use crate::server::checkup::{Report, print_line};
use crate::server::config::DATABASE_FILE;
use crate::server::feature::{Feature, Installation};
use crate::server::notify::{Message, Notifier};
use crate::server::oauth::client::Client;
use crate::server::oauth::password;
use crate::server::redact::Redactor;
use crate::server::store::Store;
use crate::server::workspaces;
use crate::server::workspaces::runner::client::Runner;
use crate::server::workspaces::runner::session::Role;
use crate::server::workspaces::settings::Setup;

pub async fn run(settings: AllSettings) -> anyhow::Result<()> {
    let setup = Arc::new(settings.setup());
    let AllSettings { config, features, .. } = settings;
    let mut report = Report::default();
    let state = config.state_dir();
    ensure!(
        state.join(DATABASE_FILE).exists(),
        "no server has run with the state directory {}. Start it, or pass its --config or --state-dir.",
        state.display()
    );
    let store = Store::open(&state)?;
    let public = config.public_url.clone().or_else(|| store.public_url());
    let public =
        public.context("the server has not yet served HTTP. Run `mcp-sandbox serve`, and wait until it listens.")?;

    let reach = if public.is_local() { "reachable from this machine only, so not by claude.ai" } else { "on port 443" };
    report.line(
        "public URL",
        public.warning().map_or_else(|| Ok(format!("{} is {reach}", public.origin)), |warning| Err(anyhow!(warning))),
    );

    let once = store.write(|db| password::one_time(db, now())).await.with_context(|| {
        format!(
            "no check can run. If the disk of {} is full, delete a sandbox in the console, or free space",
            state.display()
        )
    })?;
    let mut client = TestClient::new(public)?;
    let outcome = tokio::select! {
        outcome = as_a_client(&mut report, &mut client, &setup, &features, &once) => Some(outcome),
        _ = tokio::signal::ctrl_c() => None,
    };
    let registered = client.client_id.unwrap_or_default();
    store.write(move |db| password::withdraw(db, &once).and_then(|()| Client::delete(db, &registered))).await?;
    let is_running = outcome.context("interrupted")?.is_some();
    if !is_running {
        print_line("skip  the checks that depend on that one");
    }

    if setup.settings.runner_socket.is_some() {
        report.line("runner", workspaces::doctor::runner(&setup).await);
    }
    let runner = is_running.then(|| Runner::new(setup.clone(), Role::Observer));
    if let Some(runner) = &runner
        && let Err(error) = workspaces::doctor::network(&setup, runner, &mut report).await
    {
        report.print(Level::Fail, "network", &format!("{error:#}"));
    }
    let installation = Installation { config, setup, store, runner };
    for feature in features {
        feature.examine(&installation, &mut report).await?;
    }
    let Installation { config, store, .. } = installation;
    if config.notify.url_file.is_some() {
        let test = Message { title: "A test", text: "mcp-sandbox doctor sent this.".into(), path: "/admin".into() };
        let sent = async { Notifier::open(&config, &store, &Redactor::default())?.post(&test).await };
        report
            .line("notify", sent.await.map(|()| "a test message was taken. See that it has reached your phone".into()));
    }
    if config.file.is_none() {
        let text = "no configuration file was read, so no gateway or repository was checked. \
                    If the server has one, pass the same --config";
        print_line(&format!("skip  {text}"));
    }
    ensure!(report.failures == 0, "{} check(s) failed", report.failures);
    Ok(())
}

/// Returns `None` at the first failed check that the later ones depend on.
async fn as_a_client(
    report: &mut Report,
    client: &mut TestClient,
    setup: &Setup,
    features: &[Arc<dyn Feature>],
    password: &str,
) -> Option<()> {
    let mut step = |check, result| report.line(check, result).then_some(());
    step("connection", client.connect().await)?;
    step("401 challenge", client.challenge().await)?;
    step("discovery documents", client.discover().await)?;
    step("registration", client.register().await)?;
    step("token", client.sign_in(password).await)?;
    step(
        "tool call",
        client.call::<IgnoredAny>("list_directory", json!({})).await.map(|_| "list_directory answered".into()),
    )?;
    if let Err(error) = client.send_large_request().await {
        report.print(Level::Warn, "large request", &format!("{error:#}"));
    }
    report.line("isolation", workspaces::doctor::isolation(client, setup).await);
    for feature in features {
        feature.try_out(client, report).await;
    }
    Some(())
}
