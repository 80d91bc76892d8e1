//! A repository's branches and tags, and a change to one.

use std::collections::BTreeMap;

use serde::Serialize;

use super::names::is_id;
use crate::protocol::error::{Error, Result};

/// Stands for a ref that does not exist.
pub const NO_ID: &str = "0000000000000000000000000000000000000000";

#[derive(Default)]
pub struct Refs {
    /// The default branch, in full.
    pub head: Option<String>,
    /// The refs' object ids, by their full names.
    pub ids: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Serialize, serde::Deserialize)]
pub struct Update {
    #[serde(rename = "ref")]
    pub name: String,
    pub old: String,
    pub new: String,
}

impl Refs {
    /// Reads the output of `ls-remote --symref`.
    pub fn parse(listing: &[u8]) -> Result<Self> {
        let mut refs = Self::default();
        for (value, name) in String::from_utf8_lossy(listing).lines().filter_map(|line| line.split_once('\t')) {
            let is_mirrored = name.starts_with("refs/heads/") || name.starts_with("refs/tags/");
            match value.strip_prefix("ref: ") {
                Some(target) if name == "HEAD" && target.starts_with("refs/heads/") => refs.head = Some(target.into()),
                Some(_) => {}
                None if !is_id(value) => return Err(Error::invalid("Only repositories that use SHA-1 are supported.")),
                None if is_mirrored && !name.ends_with("^{}") => {
                    refs.ids.insert(name.into(), value.into());
                }
                None => {}
            }
        }
        Ok(refs)
    }

    pub fn branch(&self, name: &str) -> Option<&str> {
        self.ids.get(&format!("refs/heads/{name}")).map(String::as_str)
    }

    pub fn default_branch(&self) -> Option<&str> {
        self.head.as_deref()?.strip_prefix("refs/heads/")
    }

    /// A mirror always names a default branch, even if upstream does not.
    pub fn is_copy_of(&self, upstream: &Self) -> bool {
        self.ids == upstream.ids && (upstream.head.is_none() || self.head == upstream.head)
    }
}
