//! `doctor`'s checks of the listed repositories.

use anyhow::Context;

use super::github::GitHub;
use super::repository::{Repositories, Repository};
use super::settings::Settings;
use crate::base::text::list;
use crate::protocol::gate::Level;
use crate::server::checkup::Report;
use crate::server::redact::Redactor;
use crate::server::workspaces::settings::Setup;

pub async fn examine(settings: &Settings, setup: &Setup, report: &mut Report) -> anyhow::Result<()> {
    for repository in Repositories::open(settings, setup, &Redactor::default())?.iter() {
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
    for api in GitHub::open(settings)?.repositories() {
        let branch = api.default_branch().await.map_err(anyhow::Error::from);
        let seen = branch.map(|branch| format!("the token works; the default branch is {branch}"));
        report.line(&format!("github {}", api.name), seen);
    }
    Ok(())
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
