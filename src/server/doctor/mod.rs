//! `mcp-sandbox doctor`: each line passes, or names the cause and how to fix it.

mod client;

use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use serde_json::{Value, json};

use crate::base::crypto::random;
use crate::base::encoding::hex;
use crate::base::json::text;
use crate::base::text::{list, one_line};
use crate::base::time::now;
use crate::protocol::gate::request::Check;
use crate::protocol::gate::{Checkup, Level};
use crate::protocol::runner::{List, Orphans, State};
use crate::server::config::{Config, DATABASE_FILE};
use crate::server::deadline::Deadline;
use crate::server::gate_client::{Gateway, Request};
use crate::server::git::{Repositories, Repository};
use crate::server::github::GitHub;
use crate::server::notify::{Message, Notifier};
use crate::server::oauth::client::Client;
use crate::server::oauth::password;
use crate::server::runner_client::{Role, Runner};
use crate::server::store::Store;
use client::TestClient;

/// For a new sandbox, beyond the wait of `sandbox_create`. A node may have to pull an image first.
const START_TIME: Duration = Duration::from_secs(120);

#[derive(Default)]
struct Report {
    failures: usize,
}

impl Report {
    /// Prints one line, and returns whether the check passed.
    fn line(&mut self, check: &str, result: anyhow::Result<String>) -> bool {
        match &result {
            Ok(seen) => self.print(Level::Ok, check, seen),
            Err(error) => self.print(Level::Fail, check, &format!("{error:#}")),
        }
        result.is_ok()
    }

    fn print(&mut self, level: Level, check: &str, text: &str) {
        print_line(&format!("{:4}  {check}: {}", level.label(), one_line(text, 1500)));
        self.failures += usize::from(level == Level::Fail);
    }
}

fn print_line(line: &str) {
    // Whoever reads the output, such as `head`, may have gone. The checks must still end, and remove their client.
    if let Err(error) = writeln!(std::io::stdout(), "{line}")
        && error.kind() != std::io::ErrorKind::BrokenPipe
    {
        tracing::warn!("cannot print the report: {error}");
    }
}

pub async fn run(config: Config) -> anyhow::Result<()> {
    let config = Arc::new(config);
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

    #[cfg(feature = "kubernetes")]
    if let Some(cluster) = crate::server::cluster::Cluster::open(&config, &store).await? {
        cluster_lines(&mut report, &cluster).await;
    }

    let once = store.write(|db| password::one_time(db, now())).await.with_context(|| {
        format!(
            "no check can run. If the disk of {} is full, delete a sandbox in the console, or free space",
            state.display()
        )
    })?;
    let mut client = TestClient::new(public)?;
    let outcome = tokio::select! {
        outcome = as_a_client(&mut report, &mut client, &config, &once) => Some(outcome),
        _ = tokio::signal::ctrl_c() => None,
    };
    let registered = client.client_id.unwrap_or_default();
    store.write(move |db| password::withdraw(db, &once).and_then(|()| Client::delete(db, &registered))).await?;
    let is_running = outcome.context("interrupted")?.is_some();
    if !is_running {
        print_line("skip  the checks that depend on that one");
    }

    if is_running && let Err(error) = leftovers(&mut report, &config).await {
        report.print(Level::Fail, "sandboxes", &format!("{error:#}"));
    }
    if config.runner_socket.is_some() {
        report.line("runner", runner(&config).await);
    }
    for (name, gateway) in &config.gateways {
        let label = format!("gateway {}", name.0);
        match config.key(Some(gateway)) {
            Ok(key) => {
                let gateway = Gateway::new(&name.0, gateway, key, &store);
                if report.line(&label, gateway_line(&gateway).await) {
                    production(&mut report, &label, &gateway).await;
                }
            }
            Err(error) => report.print(Level::Fail, &label, &format!("{error:#}")),
        }
    }
    for repository in Repositories::open(&config, &mut Default::default())?.iter() {
        let label = format!("git {}", repository.name);
        report.line(&label, git_line(repository).await);
        match repository.remove_mirror_if_damaged().await {
            Ok(false) => {}
            Ok(true) => {
                report.print(Level::Warn, &label, "its mirror was damaged, and will be fetched again. Check the disk")
            }
            Err(error) => report.print(Level::Fail, &label, &error.message),
        }
    }
    for api in GitHub::open(&config)?.repositories() {
        let branch = api.default_branch().await.map_err(anyhow::Error::from);
        let seen = branch.map(|branch| format!("the token works; the default branch is {branch}"));
        report.line(&format!("github {}", api.name), seen);
    }
    if config.notify.url_file.is_some() {
        let test = Message { title: "A test", text: "mcp-sandbox doctor sent this.".into(), path: "/admin".into() };
        let sent = async { Notifier::open(&config, &store, &mut Default::default())?.post(&test).await };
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
async fn as_a_client(report: &mut Report, client: &mut TestClient, config: &Config, password: &str) -> Option<()> {
    let mut step = |check, result| report.line(check, result).then_some(());
    step("connection", client.connect().await)?;
    step("401 challenge", client.challenge().await)?;
    step("discovery documents", client.discover().await)?;
    step("registration", client.register().await)?;
    step("token", client.sign_in(password).await)?;
    step("tool call", client.call("list_directory", json!({})).await.map(|_| "list_directory answered".into()))?;
    if let Err(error) = client.send_large_request().await {
        report.print(Level::Warn, "large request", &format!("{error:#}"));
    }
    report.line("isolation", isolation(client, config).await);
    if config.sandboxes.max.0 > 0 {
        match try_sandbox(client, if config.sandboxes.kubernetes.is_some() { "small" } else { "medium" }).await {
            Ok(facts) if facts.get("pod").is_some() => {
                report.print(Level::Ok, "sandboxes", "a new pod started, and could not reach past the network policy");
                report.print(Level::Ok, "storage", &storage(&facts));
            }
            Ok(facts) => {
                report.print(Level::Ok, "sandboxes", &limits(&facts));
                report.line("disk", disk(&facts));
            }
            Err(error) => report.print(Level::Fail, "sandboxes", &format!("{error:#}")),
        }
    }
    Some(())
}

/// Names what is kept although no sandbox can use it.
async fn leftovers(report: &mut Report, config: &Arc<Config>) -> anyhow::Result<()> {
    let runner = Runner::new(config.clone(), Role::Observer);
    for path in runner.ask(&Orphans, Deadline::usual()).await? {
        let cause = if path.parent().is_some_and(|parent| parent.ends_with(".layers")) {
            "A sandbox whose directory was moved away needs it"
        } else {
            "A sandbox's name has only letters, digits, - and _"
        };
        let path = path.display();
        let text = format!(
            "{path}, in the runner's directory, belongs to no sandbox. {cause}. It is kept until you delete it"
        );
        report.print(Level::Warn, "orphan", &text);
    }
    let sandboxes = runner.ask(&List, Deadline::usual()).await?;
    for info in &sandboxes {
        if let State::Broken { problem } = &info.state {
            report.print(Level::Warn, &format!("sandbox {}", info.name), &format!("it is broken: {problem}"));
        }
    }
    let pods: Vec<&str> = sandboxes.iter().filter(|info| info.is_pod()).map(|info| info.name.as_str()).collect();
    if config.sandboxes.kubernetes.is_none() && !pods.is_empty() {
        let advice = "Their pods may still run. To delete them, put sandboxes.kubernetes back";
        report.print(Level::Warn, "cluster", &format!("it is not configured, but has {}. {advice}", list(pods)));
    }
    Ok(())
}

/// Tries the server's files as the agent would, through the running server. Nothing is read or changed.
async fn isolation(client: &TestClient, config: &Config) -> anyhow::Result<String> {
    let lines = |paths: Vec<std::path::PathBuf>| {
        paths
            .iter()
            .filter_map(|path| Some(path.canonicalize().ok()?.to_str()?.to_owned()))
            .collect::<Vec<_>>()
            .join("\n")
    };
    if config.host_pod().is_some() {
        return Ok("the host workspace is a pod, so none of the agent's code runs beside the server".into());
    }
    let env = json!({ "SECRET": lines(config.secrets()), "TRUSTED": lines(config.trusted_files()) });
    let result = client.call("run_command", json!({ "command": include_str!("probe.sh"), "env": env })).await?;
    let reached = result
        .pointer("/structuredContent/stdout")
        .and_then(|stdout| stdout.as_str())
        .context("the probe gave no output")?;
    ensure!(
        reached.is_empty(),
        "the agent can {}. Start the server without --no-isolation, and keep these files private to its user.",
        list(reached.lines())
    );
    Ok("the agent can neither read the server's secrets nor change its configuration".into())
}

/// Makes a sandbox, takes a snapshot of it and deletes it. Returns what the snapshot's reply says of it.
async fn try_sandbox(client: &TestClient, size: &str) -> anyhow::Result<Value> {
    let name = format!("doctor-{}", hex(&random::<4>()));
    let created = client.call("sandbox_create", json!({ "name": name, "size": size })).await?;
    let saved = async {
        wait_for_start(client, &name, created).await?;
        client.call("sandbox_snapshot", json!({ "sandbox": name, "name": "doctor" })).await
    };
    let saved = saved.await;
    let deleted = client.call("sandbox_stop", json!({ "sandbox": name, "delete": true })).await;
    // A sandbox that has failed may be gone, so the first failure is the one to report.
    let saved = saved?;
    deleted?;
    saved.get("structuredContent").cloned().context("the snapshot's reply has no facts")
}

/// Follows a creation that has outlasted its call. `created` is that call's reply.
async fn wait_for_start(client: &TestClient, name: &str, created: Value) -> anyhow::Result<()> {
    let deadline = Deadline::after(START_TIME);
    let mut progress = text(&created, "/structuredContent/progress").to_owned();
    while !progress.is_empty() {
        ensure!(!deadline.remaining().is_zero(), "a new one is still {progress}");
        tokio::time::sleep(Duration::from_secs(2)).await;
        let listed = client.call("sandbox_list", json!({ "sandbox": name })).await?;
        let entry_in = |list| listed.pointer(list)?.as_array()?.iter().find(|entry| text(entry, "/name") == name);
        if let Some(failed) = entry_in("/structuredContent/not_created") {
            bail!("{}", text(failed, "/reason"));
        }
        // One that has failed is in neither list until its files have been removed.
        let sandbox = entry_in("/structuredContent/sandboxes");
        progress = sandbox.map_or("missing from sandbox_list", |sandbox| text(sandbox, "/progress")).to_owned();
    }
    Ok(())
}

fn limits(sandbox: &Value) -> String {
    match sandbox.get("unenforced_limits").and_then(Value::as_array) {
        Some(limits) => format!(
            "they start, but the limits on {} are NOT enforced. That needs cgroups: use the NixOS module, \
             or start the server as root",
            list(limits.iter().filter_map(Value::as_str))
        ),
        None => "they start, with limits on memory, CPU and tasks".into(),
    }
}

fn disk(sandbox: &Value) -> anyhow::Result<String> {
    ensure!(
        sandbox.get("host_disk_full").is_none(),
        "less is free than sandboxes.min_free_mb, so any sandbox that writes is stopped. Free space, or lower that"
    );
    let limits = match text(sandbox, "/disk_limit") {
        "hard" => "sandboxes' limits are hard",
        "soft" => "sandboxes' limits are soft: one is stopped soon after it passes its limit",
        _ => "a medium sandbox has no limit",
    };
    let layers = match sandbox.get("copied") {
        Some(_) => "images and snapshots are COPIED. Overlays need bubblewrap 0.11, and a disk such as ext4 or XFS",
        None => "images and snapshots are overlays",
    };
    Ok(format!("{limits}; {layers}"))
}

fn storage(sandbox: &Value) -> String {
    let limit = if sandbox.get("disk_mb").is_some() {
        "a claim's size is a hard limit"
    } else {
        "a claim's size is NOT enforced"
    };
    format!("{limit}; snapshots and forks are {}", if sandbox.get("copied").is_some() { "COPIED" } else { "cloned" })
}

#[cfg(feature = "kubernetes")]
async fn cluster_lines(report: &mut Report, cluster: &crate::server::cluster::Cluster) {
    match cluster.check_rights().await {
        Ok(None) => report.print(Level::Ok, "cluster", "it answers, and the credential has the rights that it needs"),
        Ok(Some(excess)) => {
            report.print(Level::Warn, "cluster", &format!("the credential may even {excess}. A Role is enough"))
        }
        Err(error) => return report.print(Level::Fail, "cluster", &format!("{error:#}")),
    }
    let runner = Runner::new(cluster.config.clone(), Role::Observer);
    if let Ok(sandboxes) = runner.ask(&List, Deadline::usual()).await
        && let Ok(stray) = cluster.stray_claims(&sandboxes).await
        && !stray.is_empty()
    {
        let text = format!("these belong to no sandbox, and are kept until you delete them: {}", list(stray));
        report.print(Level::Warn, "claims", &text);
    }
}

async fn runner(config: &Arc<Config>) -> anyhow::Result<String> {
    let welcome = Runner::new(config.clone(), Role::Observer).session().await?.welcome.clone();
    if welcome.outdated || welcome.program != std::env::current_exe()? {
        bail!(
            "it still runs an earlier build or environment, which keeps its jobs alive. \
             When they are done: systemctl restart mcp-sandbox-runner"
        );
    }
    Ok("up to date".into())
}

async fn git_line(repository: &Repository) -> anyhow::Result<String> {
    let branches = repository.list_upstream().await?.ids.keys().filter(|name| name.starts_with("refs/heads/")).count();
    let writable = &repository.rules.write_branches;
    if writable.is_empty() {
        return Ok(format!("it can be read, and has {branches} branch(es); it is listed as read-only"));
    }
    repository.check_writable().await.context("it can be read, but not written")?;
    Ok(format!("it can be read and written, and has {branches} branch(es); the agent may push to {}", list(writable)))
}

async fn gateway_line(gateway: &Gateway) -> anyhow::Result<String> {
    let catalogue = gateway.refresh().await;
    let rights = gateway.excess_rights().await;
    if let Some(rights) = rights.as_ref().ok().filter(|rights| !rights.is_empty()) {
        bail!(
            "the key gets {} on production. Start its line in authorized_keys with \
             restrict,command=\"…/mcp-sandbox-gate --config …\".",
            list(rights)
        );
    }
    let catalogue = catalogue?;
    rights?;
    Ok(format!(
        "{} project(s), {} action(s); the key is refused a shell, a terminal and forwarding",
        catalogue.projects.len(),
        catalogue.actions.len()
    ))
}

/// What `mcp-sandbox-gate check --live` finds there.
async fn production(report: &mut Report, label: &str, gateway: &Gateway) {
    match gateway.send(&Request::Check(Check {}), Deadline::usual()).await.and_then(|answer| answer.parse::<Checkup>())
    {
        Ok(Checkup { findings }) => {
            for finding in findings {
                report.print(finding.level, &format!("{label}, {}", one_line(&finding.target, 40)), &finding.message);
            }
        }
        Err(error) => report.print(Level::Fail, label, &error.message),
    }
}
