//! `doctor`'s checks of the runner, and of the agent's isolation and network.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{bail, ensure};
use serde::Deserialize;
use serde_json::json;

use super::runner::client::Runner;
use super::runner::session::Role;
use super::settings::Setup;
use crate::base::text::list;
use crate::protocol::gate::Level;
use crate::protocol::runner::{Hello, HostSettings, Network};
use crate::server::checkup::Report;
use crate::server::checkup::client::TestClient;
use crate::server::limits::deadline::Deadline;

#[derive(Deserialize)]
struct Printed {
    stdout: String,
}

/// Tries the server's files as the agent would, through the running server. Nothing is read or changed.
pub async fn isolation(client: &TestClient, setup: &Setup) -> anyhow::Result<String> {
    let lines = |paths: &[PathBuf]| {
        paths
            .iter()
            .filter_map(|path| Some(path.canonicalize().ok()?.to_str()?.to_owned()))
            .collect::<Vec<_>>()
            .join("\n")
    };
    if setup.host_pod.is_some() {
        return Ok("the host workspace is a pod, so none of the agent's code runs beside the server".into());
    }
    let env = json!({ "SECRET": lines(&setup.secrets), "TRUSTED": lines(&setup.trusted_files) });
    let Printed { stdout: reached } =
        client.call("run_command", json!({ "command": include_str!("probe.sh"), "env": env })).await?;
    ensure!(
        reached.is_empty(),
        "the agent can {}. Start the server without --no-isolation, and keep these files private to its user.",
        list(reached.lines())
    );
    Ok("the agent can neither read the server's secrets nor change its configuration".into())
}

/// Says what the host workspace can reach, and whether any program can.
pub async fn network(setup: &Setup, runner: &Runner, report: &mut Report) -> anyhow::Result<()> {
    let HostSettings { shares_network, network, domains, .. } = setup.host_workspace();
    let agent = &setup.settings.agent;
    let reach = match network {
        Network::None => "nothing".into(),
        Network::Domains => list(&domains),
        Network::Public => "public addresses".into(),
    };
    let has_proxy = agent.env.keys().any(|name| ["http_proxy", "https_proxy"].contains(&name.to_lowercase().as_str()));
    let welcome = runner.ask(&Hello, Deadline::usual()).await?;
    if shares_network || !(welcome.isolated || welcome.has_host_pod) {
        let setting = if shares_network { "agent.network = \"host\"" } else { "--no-isolation" };
        let text =
            format!("with {setting}, the agent reaches this machine's loopback, its LAN and any metadata service");
        report.print(Level::Warn, "network", &text);
    } else if has_proxy {
        let text = "agent.env names a proxy, which the host workspace reaches only at a public address. For one on your \
                    network, list it in sandboxes.private_hosts, or set agent.network = \"host\"";
        report.print(Level::Warn, "network", text);
    } else {
        let private = &setup.sandboxes.private_hosts;
        let more = if private.is_empty() || network == Network::None {
            String::new()
        } else {
            format!(", and {}", list(private))
        };
        report.print(Level::Ok, "network", &format!("the host workspace reaches {reach}{more}"));
    }
    match welcome.proxy_only {
        Some(why) => {
            let text = format!("only programs that use an HTTP proxy can connect from a workspace, since {why}");
            report.print(Level::Warn, "connections", &text);
        }
        None if welcome.has_host_pod => {}
        None => report.print(Level::Ok, "connections", "any program in a workspace on this host can use TCP"),
    }
    Ok(())
}

/// Checks a runner that systemd starts.
pub async fn runner(setup: &Arc<Setup>) -> anyhow::Result<String> {
    let welcome = Runner::new(setup.clone(), Role::Observer).session().await?.welcome.clone();
    if welcome.outdated || welcome.program != std::env::current_exe()? {
        bail!(
            "it still runs an earlier build or environment, which keeps its jobs alive. \
             When they are done: systemctl restart mcp-sandbox-runner"
        );
    }
    Ok("up to date".into())
}
