//! `git_repositories`. There are no other tools for them, since the agent uses git itself.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;

use crate::base::json::with;
use crate::protocol::error::Result;
use crate::server::audit::activity::Category;
use crate::server::call::context::Context;
use crate::server::call::description::Description;
use crate::server::call::paging::{Page, bad_cursor};
use crate::server::call::reply::Reply;
use crate::server::call::tool::{Effect, Tool};
use crate::server::git::state::Git;
use crate::server::oauth::scope::Scope;

const NOTE: &str = "Use plain git in run_command, with these URLs: it needs no credential. \
                    git shows them as 127.0.0.1, since it goes through this server. \
                    A sandbox has only those that sandbox_create or sandbox_update gave it in repositories. \
                    Force-pushes, deletions and tags are refused.";

/// List the repositories that git in run_command can clone and push to without a credential.
#[derive(Deserialize, JsonSchema)]
pub struct GitRepositories {
    /// From an earlier reply
    #[serde(default)]
    cursor: String,
}

impl Tool for GitRepositories {
    const NAME: &str = "git_repositories";
    const TITLE: &str = "List repositories";
    const EFFECT: Effect = Effect::Reads;
    const SCOPE: Scope = Scope::Git;
    type Feature = Git;
    type Target = ();

    fn target(&self) -> Result<()> {
        Ok(())
    }

    fn describe(&self) -> Description {
        Description::new(Category::Read, "Listed", "list", "the repositories")
    }

    async fn run(self, (): (), context: &Context<Git>) -> Result<Reply> {
        // The cursor is the first name of a page.
        let all = context.feature.repositories.iter();
        let rest: Vec<_> =
            all.skip_while(|repository| !self.cursor.is_empty() && repository.name != self.cursor).collect();
        if rest.is_empty() && !self.cursor.is_empty() {
            return Err(bad_cursor());
        }
        let repositories = rest.iter().map(|repository| {
            json!({
                "name": repository.name,
                "url": repository.url.text,
                "write_branches": repository.rules.write_branches,
                "max_push_mb": repository.rules.max_push_bytes >> 20,
            })
        });
        let Page { items, mut lines } = Page::fill(repositories);
        let cursor = rest.get(items.len()).map(|next| &next.name);
        let note = match cursor {
            Some(cursor) => format!("{NOTE} More repositories follow. List them with cursor={cursor}."),
            None => NOTE.into(),
        };
        let facts = with(json!({ "repositories": items, "note": note }), json!({ "cursor": cursor }));
        lines.push(note);
        Ok(Reply::both(lines.join("\n"), facts))
    }
}
