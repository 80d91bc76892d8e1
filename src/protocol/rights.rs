//! The scopes that decide which workspaces a token may use.
//!
//! All jobs of a workspace can read each other's files and tickets. So a workspace needs each right of those who work
//! in it, and a token that lacks one does not see it.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Rights {
    pub host: bool,
    pub git: bool,
}

impl Rights {
    /// The owner's, and the server's own.
    pub const ALL: Self = Self { host: true, git: true };
    pub const GIT: Self = Self { host: false, git: true };

    pub fn covers(self, needed: Self) -> bool {
        self.union(needed) == self
    }

    pub fn union(self, other: Self) -> Self {
        Self { host: self.host || other.host, git: self.git || other.git }
    }

    pub fn intersection(self, other: Self) -> Self {
        Self { host: self.host && other.host, git: self.git && other.git }
    }

    pub fn names(self) -> Vec<&'static str> {
        [("host", self.host), ("git", self.git)].into_iter().filter(|(_, has)| *has).map(|(name, _)| name).collect()
    }
}
