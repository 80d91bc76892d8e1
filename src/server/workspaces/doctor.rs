//! `doctor`'s checks of the runner, and of the agent's isolation.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{bail, ensure};
use serde::Deserialize;
use serde_json::json;

use super::runner::client::Runner;
use super::runner::session::Role;
use super::settings::Setup;
use crate::base::text::list;
use crate::server::checkup::client::TestClient;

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
