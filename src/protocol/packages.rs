//! Packages for a sandbox that may have no network: what can be asked for, and where they then are.
//!
//! The installer fetches them into a cache that only it can write. It is given names and versions, never a URL or a
//! path, and runs no package's code.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use regex::Regex;
use serde::{Deserialize, Serialize};

use crate::base::crypto::sha256;
use crate::base::encoding::hex;
use crate::base::text::one_line;
use crate::protocol::error::{Error, Result};

/// Where the installer has the cache.
pub const CACHE: &str = "/packages";
/// The cache's directory of installed sets, which is the only part that other sandboxes see.
pub const SETS: &str = "shared";
/// Where a sandbox has its lists and their environments, below its home directory.
pub const ENVIRONMENTS: &str = ".local/share/mcp-sandbox";
/// The Node environment's packages, relative to [`ENVIRONMENTS`].
pub const NODE_MODULES: &str = "node/node_modules";
/// Where Node looks last. It is a link to [`NODE_MODULES`]. In a pod, whose root is read-only, it is a directory with a
/// link to each package.
pub const LENT_MODULES: &str = "/node_modules";
/// The directories of the packages' programs, relative to [`ENVIRONMENTS`].
pub const PROGRAM_DIRECTORIES: [&str; 4] =
    ["python/built/bin", "python/shared/bin", "python/unlisted/bin", "node/node_modules/.bin"];
/// The path under which the installer's index serves npm's registry. No PyPI project can have this name.
pub const NPM_INDEX: &str = "-npm";

/// The limit on the packages in a list, and in what it was resolved to.
const MAX_PACKAGES: usize = 1000;
const MAX_BYTES: usize = 60_000;
/// npm and pip take a name with one of these endings for a local file.
const ARCHIVES: [&str; 12] =
    [".tgz", ".tar", ".tar.gz", ".zip", ".whl", ".tar.bz2", ".tbz", ".tar.xz", ".txz", ".tlz", ".tar.lz", ".tar.lzma"];

static PATTERNS: LazyLock<Option<[Regex; 2]>> = LazyLock::new(|| {
    let npm = r"^(@[a-z0-9][a-z0-9._-]*/)?[A-Za-z0-9][A-Za-z0-9._-]*(@[A-Za-z0-9^~<>=*][A-Za-z0-9.^~<>=*| +-]*)?$";
    let pip = r"^[A-Za-z0-9][A-Za-z0-9._-]*(\[[A-Za-z0-9,._ -]+\])?( *[=<>!~]=? *[A-Za-z0-9.*+!]+ *,?)*$";
    Some([Regex::new(npm).ok()?, Regex::new(pip).ok()?])
});

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ecosystem {
    Node,
    Python,
}

/// Names one set of packages in the cache.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, derive_more::Display)]
#[serde(try_from = "String")]
pub struct SetId(String);

/// Has the installer put these packages and their dependencies into a set. For Python, those are wheels alone, and the
/// reply is `None` if the installer's interpreter is not the sandbox's.
#[derive(Serialize, Deserialize)]
pub struct Fetch {
    pub ecosystem: Ecosystem,
    pub packages: Vec<String>,
    /// `packages` includes all dependencies already, so no others are fetched.
    pub is_resolved: bool,
    /// Tells one build of an interpreter from another. A sandbox that does not see the cache names none. Its reply is
    /// `None`, once the registry has answered.
    pub interpreter: Option<String>,
    /// The set that the sandbox has now. It stays in the cache, as the new one does, while the sandbox exists.
    pub in_use: Option<SetId>,
}

#[derive(Serialize, Deserialize)]
pub struct Fetched {
    pub set: SetId,
    /// `None` if it was there already.
    pub log: Option<String>,
}

/// After the reply, the installer serves the registries' pages and files on the stream, by HTTP, and nothing else.
#[derive(Serialize, Deserialize)]
pub struct ServeIndex;

/// Has the installer remove old sets, other than these.
#[derive(Serialize, Deserialize)]
pub struct TidyCache(pub Vec<SetId>);

impl Ecosystem {
    pub const ALL: [Self; 2] = [Self::Node, Self::Python];

    pub fn name(self) -> &'static str {
        match self {
            Self::Node => "node",
            Self::Python => "python",
        }
    }

    /// Refuses anything but names from the registry, with their versions.
    pub fn check(self, packages: &[String]) -> Result<()> {
        let [npm, pip] = PATTERNS.as_ref().ok_or_else(|| Error::internal("Packages cannot be checked."))?;
        let is_archive = |text: &str| ARCHIVES.iter().any(|ending| text.trim_end().to_lowercase().ends_with(ending));
        let is_invalid = |text: &&String| match self {
            Self::Node => !npm.is_match(text) || is_archive(text),
            Self::Python => !pip.is_match(text) || is_archive(text) || is_archive(self.split(text).0),
        };
        if let Some(invalid) = packages.iter().find(is_invalid) {
            let example = if self == Self::Node { "lodash or lodash@4" } else { "numpy or numpy==2.1.0" };
            return Err(Error::invalid(format!(
                "`{}` is not a package from the registry. Write it like {example}. \
                 For a URL, a path or an alias, run the installer yourself, in a sandbox with network.",
                one_line(invalid, 100)
            )));
        }
        if packages.len() > MAX_PACKAGES || packages.iter().map(String::len).sum::<usize>() > MAX_BYTES {
            return Err(Error::invalid(format!("That is too many packages: {MAX_PACKAGES} at most.")));
        }
        Ok(())
    }

    /// A form of a package's name that all its spellings share.
    pub fn normal_name(self, package: &str) -> String {
        let name = self.split(package).0;
        if self == Self::Python { name.to_lowercase().replace(['_', '.'], "-") } else { name.into() }
    }

    /// A package's name, and all that follows it.
    pub fn split(self, package: &str) -> (&str, &str) {
        let ends_name = |&(index, character): &(usize, char)| match self {
            Self::Node => index > 0 && character == '@',
            Self::Python => !character.is_ascii_alphanumeric() && !"._-".contains(character),
        };
        package.split_at(package.char_indices().find(ends_name).map_or(package.len(), |(index, _)| index))
    }
}

impl SetId {
    pub fn of(description: &str) -> Self {
        Self(hex(&sha256(description)))
    }

    pub fn directory(&self) -> PathBuf {
        Path::new(CACHE).join(SETS).join(&self.0)
    }
}

impl TryFrom<String> for SetId {
    type Error = &'static str;

    fn try_from(text: String) -> std::result::Result<Self, Self::Error> {
        let is_hash = text.len() == 64 && text.bytes().all(|byte| byte.is_ascii_hexdigit());
        if is_hash { Ok(Self(text)) } else { Err("that is not the id of a set of packages") }
    }
}
