//! `read_github_file`, from the mirror.

use schemars::JsonSchema;
use serde::Deserialize;

use super::listed::{find, optional_branch, refresh, view};
use crate::protocol::error::{Error, Kind, Result};
use crate::protocol::worker::{PAGE, with_notices};
use crate::server::audit::activity::Category;
use crate::server::call::context::Context;
use crate::server::call::description::Description;
use crate::server::call::reply::Reply;
use crate::server::call::tool::{Effect, Tool};
use crate::server::git::repository::{Entry, POINTER_START, check_path};
use crate::server::git::state::Git;
use crate::server::oauth::scope::Scope;

/// Read a file or list a directory on GitHub, without cloning. Repositories: {repositories}.
#[derive(Deserialize, JsonSchema)]
pub struct ReadGithubFile {
    repo_id: String,
    /// Empty for the root
    file_path: String,
    #[serde(default)]
    branch: String,
    #[serde(default)]
    byte_offset: usize,
}

impl Tool for ReadGithubFile {
    const NAME: &str = "read_github_file";
    const TITLE: &str = "Read from GitHub";
    const EFFECT: Effect = Effect::Reads;
    const SCOPE: Scope = Scope::Github;
    type Feature = Git;
    type Target = ();

    fn target(&self) -> Result<()> {
        Ok(())
    }

    fn describe(&self) -> Description {
        Description::new(Category::Read, "Read", "read", format!("a file of {}", self.repo_id)).subject(&self.file_path)
    }

    async fn run(self, (): (), context: &Context<Git>) -> Result<Reply> {
        let (_, repository) = find(context, &self.repo_id)?;
        let branch = optional_branch(&self.branch)?;
        let path = match self.file_path.trim_start_matches("./").trim_matches('/') {
            "" | "." => "",
            path => check_path(path).map(|()| path)?,
        };
        let commit = repository.resolve(&refresh(context, repository).await?, branch).await?;
        let entry = repository.read(&commit, path).await;
        let views = match &entry {
            // A later page does not show what has changed on the first.
            Ok(Entry::File { id, .. }) if self.byte_offset == 0 => vec![view(context, path, &commit, Some(id.clone()))],
            Err(error) if error.kind == Kind::NotFound => vec![view(context, path, &commit, None)],
            _ => Vec::new(),
        };
        repository.views.add(views).await;
        let whole = match entry? {
            Entry::File { content, .. } => {
                if content.contains(&0) {
                    format!("[This is a binary file of {} bytes. Use checkout_github_repo.]", content.len())
                } else {
                    String::from_utf8_lossy(&content).into_owned()
                }
            }
            Entry::Directory(listing) => listing,
            Entry::Other => {
                return Err(Error::invalid(
                    "That is a link, a submodule, or a file of over 10 MiB. Use checkout_github_repo.",
                ));
            }
        };
        let start = whole.floor_char_boundary(self.byte_offset);
        let end = whole.floor_char_boundary(start + PAGE);
        let is_pointer = whole.as_bytes().starts_with(POINTER_START);
        let notice = (end < whole.len())
            .then(|| format!("Bytes {start} to {end} of {}. Read on with byte_offset={end}.", whole.len()));
        let notice = notice.or(is_pointer.then(|| "This points to a Git LFS file. A clone has its content.".into()));
        Ok(with_notices(whole.get(start..end).unwrap_or_default().into(), notice.as_slice()).into())
    }
}
