//! `git_repositories`. There are no other tools for them, since the agent uses git itself.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use super::context::Context;
use super::reply::Reply;
use super::tool::{Effect, Tool};
use crate::protocol::error::Result;
use crate::server::oauth::scope::Scope;

const NOTE: &str = "Use plain git in run_command, with these URLs: it needs no credential. \
                    git shows them as 127.0.0.1, since it goes through this server. \
                    A sandbox has only those that sandbox_create or sandbox_update gave it in repositories. \
                    Force-pushes, deletions and tags are refused.";

/// List the repositories that git in run_command can clone and push to without a credential.
#[derive(Deserialize, JsonSchema)]
pub struct GitRepositories {}

impl Tool for GitRepositories {
    const NAME: &str = "git_repositories";
    const TITLE: &str = "List repositories";
    const EFFECT: Effect = Effect::Reads;
    const SCOPE: Scope = Scope::Git;
    type Target = ();

    fn target(&self) -> Result<()> {
        Ok(())
    }

    async fn run(self, (): (), context: &Context) -> Result<Reply> {
        let repositories = context.services.repositories.iter().map(|repository| {
            json!({
                "name": repository.name,
                "url": repository.url.text,
                "write_branches": repository.rules.write_branches,
                "max_push_mb": repository.rules.max_push_bytes >> 20,
            })
        });
        let repositories: Vec<Value> = repositories.collect();
        let lines: String = repositories.iter().map(|repository| format!("{repository}\n")).collect();
        Ok(Reply::both(lines + NOTE, json!({ "repositories": repositories, "note": NOTE })))
    }
}
