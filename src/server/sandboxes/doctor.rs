//! `doctor`'s checks of sandboxes.

use std::time::Duration;

use anyhow::{bail, ensure};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::json;

use super::described::{Consequences, Described, DiskLimit, Listing};
use super::settings::Settings;
use super::settings::size::Size;
use crate::base::crypto::random;
use crate::base::encoding::hex;
use crate::base::text::list;
use crate::protocol::gate::Level;
use crate::protocol::runner::{Hello, List, Orphans, State};
use crate::server::checkup::Report;
use crate::server::checkup::client::TestClient;
use crate::server::limits::deadline::Deadline;
use crate::server::workspaces::runner::client::Runner;

/// How long a new sandbox may take, beyond the wait of `sandbox_create`. A node may have to pull an image first.
const START_TIME: Duration = Duration::from_secs(120);

/// The reply to a snapshot.
#[derive(Deserialize)]
struct Saved {
    #[serde(flatten)]
    sandbox: Described,
    #[serde(flatten)]
    consequences: Consequences,
}

/// Makes a sandbox as a client would, and says what holds for it.
pub async fn try_out(settings: &Settings, client: &TestClient, report: &mut Report) {
    if settings.sandboxes.max.0 == 0 {
        return;
    }
    match try_sandbox(client, if settings.sandboxes.kubernetes.is_some() { Size::Small } else { Size::Medium }).await {
        Ok(saved) if saved.sandbox.pod => {
            report.print(Level::Ok, "sandboxes", "a new pod started, and could not reach past the network policy");
            report.print(Level::Ok, "pods", "only programs that use an HTTP proxy can connect from one");
            report.print(Level::Ok, "storage", &storage(&saved));
        }
        Ok(saved) => {
            report.print(Level::Ok, "sandboxes", &limits(&saved.sandbox));
            report.line("disk", disk(&saved));
        }
        Err(error) => report.print(Level::Fail, "sandboxes", &format!("{error:#}")),
    }
}

pub async fn examine(settings: &Settings, runner: &Runner, report: &mut Report) -> anyhow::Result<()> {
    let owner = &settings.sandboxes;
    let has_images = !owner.images.is_empty() || owner.templates.values().any(|template| template.image.is_some());
    if has_images && owner.kubernetes.is_none() {
        match runner.ask(&Hello, Deadline::usual()).await?.one_user {
            Some(why) => {
                let text =
                    format!("an image has only root, so PostgreSQL and su fail in it: {why}. Then restart the server");
                report.print(Level::Warn, "users", &text);
            }
            None => report.print(Level::Ok, "users", "an image has its own users"),
        }
    }
    leftovers(settings, runner, report).await
}

/// Names what is kept although no sandbox can use it.
async fn leftovers(settings: &Settings, runner: &Runner, report: &mut Report) -> anyhow::Result<()> {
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
    if settings.sandboxes.kubernetes.is_none() && !pods.is_empty() {
        let advice = "Their pods may still run. To delete them, put sandboxes.kubernetes back";
        report.print(Level::Warn, "cluster", &format!("it is not configured, but has {}. {advice}", list(pods)));
    }
    Ok(())
}

#[cfg(feature = "kubernetes")]
pub async fn cluster(cluster: &super::cluster::Cluster, runner: Option<&Runner>, report: &mut Report) {
    match cluster.check_rights().await {
        Ok(None) => report.print(Level::Ok, "cluster", "it answers, and the credential has the rights that it needs"),
        Ok(Some(excess)) => {
            report.print(Level::Warn, "cluster", &format!("the credential may even {excess}. A Role is enough"))
        }
        Err(error) => return report.print(Level::Fail, "cluster", &format!("{error:#}")),
    }
    if let Some(runner) = runner
        && let Ok(sandboxes) = runner.ask(&List, Deadline::usual()).await
        && let Ok(stray) = cluster.stray_claims(&sandboxes).await
        && !stray.is_empty()
    {
        let text = format!("these belong to no sandbox, and are kept until you delete them: {}", list(stray));
        report.print(Level::Warn, "claims", &text);
    }
}

/// Makes a sandbox, takes a snapshot of it and deletes it.
async fn try_sandbox(client: &TestClient, size: Size) -> anyhow::Result<Saved> {
    let name = format!("doctor-{}", hex(&random::<4>()));
    let created: Described = client.call("sandbox_create", json!({ "name": name, "size": size })).await?;
    let saved = async {
        wait_for_start(client, created).await?;
        client.call("sandbox_snapshot", json!({ "sandbox": name, "name": "doctor" })).await
    };
    let saved = saved.await;
    let deleted = client.call::<IgnoredAny>("sandbox_stop", json!({ "sandbox": name, "delete": true })).await;
    // A sandbox that has failed may be gone, so the first failure is the one to report.
    saved.and_then(|saved| deleted.map(|_| saved))
}

/// Follows a creation that has outlasted its call.
async fn wait_for_start(client: &TestClient, Described { name, mut progress, .. }: Described) -> anyhow::Result<()> {
    let deadline = Deadline::after(START_TIME);
    while let Some(stage) = progress {
        ensure!(!deadline.remaining().is_zero(), "a new one is still {stage}");
        tokio::time::sleep(Duration::from_secs(2)).await;
        let listed: Listing = client.call("sandbox_list", json!({ "sandbox": name })).await?;
        if let Some(failed) = listed.not_created.first() {
            bail!("{}", failed.reason);
        }
        // One that has failed is in neither list until its files have been removed.
        progress = listed
            .sandboxes
            .into_iter()
            .next()
            .map_or(Some("missing from sandbox_list".into()), |sandbox| sandbox.progress);
    }
    Ok(())
}

fn limits(sandbox: &Described) -> String {
    if sandbox.unenforced_limits.is_empty() {
        return "they start, with limits on memory, CPU and tasks".into();
    }
    format!(
        "they start, but the limits on {} are NOT enforced. That needs cgroups: use the NixOS module, \
         or start the server as root",
        list(&sandbox.unenforced_limits)
    )
}

fn disk(Saved { sandbox, consequences }: &Saved) -> anyhow::Result<String> {
    ensure!(
        !sandbox.host_disk_full,
        "less is free than sandboxes.min_free_mb, so any sandbox that writes is stopped. Free space, or lower that"
    );
    let limits = match sandbox.disk_limit {
        Some(DiskLimit::Hard) => "sandboxes' limits are hard",
        Some(DiskLimit::Soft) => "sandboxes' limits are soft: one is stopped soon after it passes its limit",
        None => "a medium sandbox has no limit",
    };
    let layers = if consequences.copied {
        "images and snapshots are COPIED. Overlays need bubblewrap 0.11, and a disk such as ext4 or XFS"
    } else {
        "images and snapshots are overlays"
    };
    Ok(format!("{limits}; {layers}"))
}

fn storage(Saved { sandbox, consequences }: &Saved) -> String {
    let limit = if sandbox.disk_mb.is_some() { "a hard limit" } else { "NOT enforced" };
    let snapshots = if consequences.copied { "COPIED" } else { "cloned" };
    format!("a claim's size is {limit}; snapshots and forks are {snapshots}")
}
