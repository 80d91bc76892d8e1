//! One commit on a branch, and its pull request.
//!
//! Nothing shows until the last step moves the branch, and that never forces.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use reqwest::Method;
use serde_json::{Value, json};

use super::names::{check_branch, check_path, touches_workflows};
use super::repository::{ApiError, Repository, encoded};
use crate::base::json::text;
use crate::base::text::{list, wildcard};
use crate::protocol::error::Error;

pub struct Change {
    pub path: String,
    /// `None` deletes the file.
    pub content: Option<Vec<u8>>,
    /// `None` keeps what the repository has.
    pub executable: Option<bool>,
}

pub struct Commit {
    pub id: String,
    /// False if the branch had these contents already.
    pub is_new: bool,
}

impl Repository {
    pub fn check_writable<'a>(&self, branch: &str, mut paths: impl Iterator<Item = &'a str>) -> Result<(), Error> {
        check_branch(branch)?;
        if !self.rules.write_branches.iter().any(|pattern| wildcard(pattern, branch)) {
            return Err(Error::invalid(format!(
                "The owner lets only these branches of {} be written: {}.",
                self.name,
                list(&self.rules.write_branches)
            )));
        }
        paths.try_for_each(|path| match check_path(path) {
            Ok(()) if touches_workflows(path) && !self.rules.allow_workflows => Err(Error::invalid(format!(
                "{path} would change a workflow. The owner can allow that with allow_workflows."
            ))),
            checked => checked,
        })
    }

    /// A new branch starts from the default one.
    pub async fn commit(&self, branch: &str, message: &str, changes: &[Change]) -> Result<Commit, Error> {
        let tip = match self.head(branch).await {
            Err(ApiError(409, _)) => return self.first_commit(branch, message, changes).await,
            tip => tip?,
        };
        let parent = match &tip {
            Some(tip) => tip.clone(),
            None => self
                .head(&self.default_branch().await?)
                .await?
                .ok_or_else(|| Error::invalid("The repository's default branch has no commit to start from."))?,
        };
        let base = text(&self.get(&format!("/git/commits/{}", encoded(&parent))).await?, "/tree/sha").to_owned();
        let existing = self.get(&format!("/git/trees/{}?recursive=1", encoded(&base))).await?;
        let mut entries = Vec::new();
        for change in changes {
            entries.push(self.entry(change, &existing).await?);
        }
        let tree = self.post("/git/trees", json!({ "base_tree": base, "tree": entries })).await?;
        if text(&tree, "/sha") == base {
            return tip.map(|id| Commit { id, is_new: false }).ok_or_else(|| {
                Error::invalid("These files are the same as on the default branch, so there is nothing to commit.")
            });
        }
        let commit = self
            .post("/git/commits", json!({ "message": message, "tree": text(&tree, "/sha"), "parents": [parent] }))
            .await?;
        let id = text(&commit, "/sha").to_owned();
        let moved = match tip {
            Some(_) => {
                self.ask(
                    Method::PATCH,
                    &format!("/git/refs/heads/{}", encoded(branch)),
                    Some(json!({ "sha": id, "force": false })),
                )
                .await
            }
            None => self.post("/git/refs", json!({ "ref": format!("refs/heads/{branch}"), "sha": id })).await,
        };
        match moved {
            Ok(_) => Ok(Commit { id, is_new: true }),
            Err(ApiError(409 | 422, reason)) => Err(Error::invalid(format!(
                "The branch has moved meanwhile, or is protected, and is left as it was. \
                 Look at what changed, then commit again. {reason}"
            ))),
            Err(ApiError(0 | 500.., reason)) => Err(Error::outcome_unknown(format!(
                "It is unknown whether {id} landed. The same call again is safe. {reason}"
            ))),
            Err(error) => Err(error.into()),
        }
    }

    /// Returns the one that is open already, if there is one.
    pub async fn pull_request(&self, branch: &str, title: &str, body: &str) -> Result<Value, Error> {
        let owner = self.name.split('/').next().unwrap_or_default();
        let open = self.get(&format!("/pulls?state=open&head={owner}:{}", encoded(branch))).await?;
        let request = match open.get(0) {
            Some(request) => request.clone(),
            None => {
                self.post(
                    "/pulls",
                    json!({ "title": title, "body": body, "head": branch, "base": self.default_branch().await? }),
                )
                .await?
            }
        };
        let already_open = open.get(0).is_some();
        Ok(json!({ "number": request.get("number"), "url": request.get("html_url"), "already_open": already_open }))
    }

    async fn entry(&self, Change { path, content, executable }: &Change, existing: &Value) -> Result<Value, Error> {
        let mut tree = existing.get("tree").and_then(Value::as_array).into_iter().flatten();
        let old = tree.find(|entry| text(entry, "/path") == path);
        let is_cut = existing.get("truncated") == Some(&true.into());
        if old.is_some_and(|old| text(old, "/type") != "blob") {
            return Err(Error::invalid(format!(
                "{path} is a directory or a submodule in the repository. Name the files."
            )));
        }
        let mode = if executable.unwrap_or(old.is_some_and(|old| text(old, "/mode") == "100755")) {
            "100755"
        } else {
            "100644"
        };
        // Text goes inline, since each blob would count against GitHub's limit on writes.
        let (key, value) = match content.as_ref().map(|bytes| (bytes, std::str::from_utf8(bytes))) {
            None if old.is_none() && !is_cut => {
                return Err(Error::invalid(format!(
                    "{path} is neither in the workspace nor in the repository. Check paths and cwd."
                )));
            }
            None => ("sha", Value::Null),
            Some((bytes, Ok(text))) if (1..100_000).contains(&bytes.len()) && !text.contains('\0') => {
                ("content", text.into())
            }
            Some((bytes, _)) => {
                let blob = json!({ "content": STANDARD.encode(bytes), "encoding": "base64" });
                ("sha", text(&self.post("/git/blobs", blob).await?, "/sha").into())
            }
        };
        Ok(json!({ "path": path, "mode": mode, "type": "blob", key: value }))
    }

    /// In an empty repository, GitHub offers only this call, which takes one plain file.
    async fn first_commit(&self, branch: &str, message: &str, changes: &[Change]) -> Result<Commit, Error> {
        let [Change { path, content: Some(content), executable: None | Some(false) }] = changes else {
            return Err(Error::invalid(
                "The repository is empty, and GitHub takes only one plain file as its first commit. \
                        Commit a README first, then the rest.",
            ));
        };
        let body = json!({ "message": message, "branch": branch, "content": STANDARD.encode(content) });
        let created = self.ask(Method::PUT, &format!("/contents/{}", encoded(path)), Some(body)).await?;
        Ok(Commit { id: text(&created, "/commit/sha").into(), is_new: true })
    }

    async fn post(&self, path: &str, body: Value) -> Result<Value, ApiError> {
        self.ask(Method::POST, path, Some(body)).await
    }
}
