//! `doctor`'s checks of a gateway.

use anyhow::bail;

use super::gateway::Gateway;
use crate::base::text::{list, one_line};
use crate::protocol::gate::request::Check;
use crate::protocol::gate::{Checkup, Level, Request};
use crate::server::checkup::Report;
use crate::server::limits::deadline::Deadline;

pub async fn examine(gateway: &Gateway, label: &str, report: &mut Report) {
    if report.line(label, gateway_line(gateway).await) {
        projects(report, label, gateway).await;
    }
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
async fn projects(report: &mut Report, label: &str, gateway: &Gateway) {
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
