//! Git without a credential: mirrors of the listed repositories, a service for the jobs' git, and GitHub's tools.

mod doctor;
mod events;
pub mod github;
pub mod repository;
pub mod service;
pub mod settings;
pub mod state;
mod tools;
pub mod url;

use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;

use crate::base::text::list;
use crate::server::call::tool::Entry;
use crate::server::checkup::Report;
use crate::server::config::Config;
use crate::server::feature::{Feature, Installation};
use crate::server::oauth::scope::Scope;
use crate::server::parts::Parts;
use crate::server::redact::Redactor;
use crate::server::services::Transport;
use crate::server::workspaces;
use crate::server::workspaces::settings::Setup;
use crate::server::workspaces::state::Workspaces;
use github::GitHub;
use repository::{Repositories, Tickets};
use settings::Settings;
use state::Git;
use tools::checkout::CheckoutGithubRepo;
use tools::commit::CommitAndPushToGithub;
use tools::read_file::ReadGithubFile;
use tools::read_pull_request::ReadGithubPullRequest;
use tools::repositories::GitRepositories;
use tools::write_pull_request::WriteGithubPullRequest;

const INSTRUCTIONS: &str =
    "Plain git there can clone and push to the repositories in git_repositories, without a credential.";

#[async_trait(?Send)]
impl Feature for Settings {
    async fn start(self: Arc<Self>, workspaces: &Arc<Workspaces>, parts: &mut Parts) -> anyhow::Result<()> {
        let services = &workspaces.services;
        let git = Arc::new(Git {
            services: services.clone(),
            workspaces: workspaces.clone(),
            repositories: Repositories::open(&self, &workspaces.setup, &services.redactor)?,
            tickets: Tickets::open(&services.store, self.has_repositories()).await?,
            github: GitHub::open(&self)?,
        });

        let has_github = !self.github.repos.is_empty();
        let placeholders = &[("repositories", list(self.github.repos.keys().take(20).map(|name| &name.0)))];
        parts.tools.extend([
            Entry::of::<GitRepositories>(&git, placeholders).offered_if(self.has_repositories()),
            Entry::of::<ReadGithubFile>(&git, placeholders).offered_if(has_github),
            Entry::of::<CheckoutGithubRepo>(&git, placeholders).offered_if(has_github),
            Entry::of::<CommitAndPushToGithub>(&git, placeholders).offered_if(has_github),
            Entry::of::<ReadGithubPullRequest>(&git, placeholders).offered_if(has_github),
            Entry::of::<WriteGithubPullRequest>(&git, placeholders).offered_if(has_github),
        ]);
        if self.has_repositories() {
            parts.scopes.push(Scope::Git);
            parts.extras.instructions.push(INSTRUCTIONS.into());
        }
        parts.scopes.extend(has_github.then_some(Scope::Github));
        parts.add_event::<events::GitOperation>();
        parts.add_event::<events::GitRefused>();
        // A `stdio` beside a server may have been given another configuration, and must not remove by that.
        if services.transport == Transport::Http {
            let git = git.clone();
            parts.when_ready.push(Box::new(move || git.repositories.remove_unlisted()));
        }
        parts.add_task(service::serve(git.clone()));
        parts.states.insert(git);
        Ok(())
    }

    fn paths(&mut self) -> Vec<&mut PathBuf> {
        let credentials = self.git.repos.values_mut().flat_map(|listed| [&mut listed.token_file, &mut listed.key_file]);
        credentials.flatten().chain(self.github.repos.values_mut().map(|listed| &mut listed.token_file)).collect()
    }

    fn check(&self, workspaces: &workspaces::settings::Settings) -> anyhow::Result<()> {
        let listed = self.repositories()?;
        if let Some(unknown) = workspaces.agent.repositories.iter().flatten().find(|name| !listed.contains_key(*name)) {
            anyhow::bail!(
                "agent.repositories names `{unknown}`, but the listed repositories are: {}.",
                list(listed.keys())
            );
        }
        Ok(())
    }

    fn set_up(&self, _: &Config, setup: &mut Setup) {
        let credentials = self.git.repos.values().flat_map(|listed| listed.token_file.iter().chain(&listed.key_file));
        setup.secrets.extend(credentials.chain(self.github.repos.values().map(|listed| &listed.token_file)).cloned());
        setup.serves_git = self.has_repositories();
    }

    async fn check_files(&self, setup: &Setup) -> anyhow::Result<()> {
        Repositories::open(self, setup, &Redactor::default()).map(drop)
    }

    async fn examine(self: Arc<Self>, installation: &Installation, report: &mut Report) -> anyhow::Result<()> {
        doctor::examine(&self, &installation.setup, report).await
    }
}
