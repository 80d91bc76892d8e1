//! What a sandbox has asked for, and what that was last installed as.

use std::io::{self, Read};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::base::fs::replace_file;
use crate::protocol::error::{Error, Result};
use crate::protocol::packages::{Ecosystem, SetId};
use crate::worker::files;

const FILE: &str = "list.json";

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct List {
    /// Sorted.
    pub packages: Vec<String>,
    pub interpreter: String,
    pub parts: Parts,
}

/// Where a list's packages are.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Parts {
    /// The list's set in the cache.
    pub set: Option<SetId>,
    /// Built in this sandbox.
    pub built: Option<PathBuf>,
}

impl Parts {
    pub fn directories(&self) -> impl Iterator<Item = PathBuf> {
        self.set.iter().map(SetId::directory).chain(self.built.clone())
    }
}

impl List {
    pub fn load(directory: &Path) -> Result<Self> {
        let path = directory.join(FILE);
        if !path.exists() {
            return Ok(Self::default());
        }
        let file = io::BufReader::new(files::open(&path)?.0.take(1 << 20));
        serde_json::from_reader(file).map_err(|error| {
            let reason = format!("{} is damaged: {error}. Remove it, and ask for the packages again.", path.display());
            Error::invalid(reason)
        })
    }

    pub fn save(&self, directory: &Path) -> io::Result<()> {
        replace_file(&directory.join(FILE), &serde_json::to_vec_pretty(self)?)
    }

    /// Whether its environment is still there, and fits this interpreter.
    pub fn is_installed_for(&self, interpreter: &str) -> bool {
        self.packages.is_empty()
            || (self.interpreter == interpreter && self.parts.directories().all(|part| part.is_dir()))
    }

    /// The list with `asked` added. A package that is named again gets its new version, and keeps its extras. A name
    /// without a version leaves the listed version as it is.
    pub fn with(&self, ecosystem: Ecosystem, asked: &[String]) -> Vec<String> {
        let name = |package: &str| ecosystem.normal_name(package);
        let is_in = |package: &String, others: &[&String]| others.iter().any(|other| name(other) == name(package));
        let (bare, exact): (Vec<_>, Vec<_>) = asked.iter().partition(|package| ecosystem.split(package).1.is_empty());
        let (replaced, mut all): (Vec<_>, Vec<_>) = self.packages.iter().partition(|package| is_in(package, &exact));
        let dropped = replaced.iter().filter(|package| !asked.contains(package));
        let extras: Vec<String> =
            dropped.filter_map(|package| Some(package.split_once(']')?.0.to_owned() + "]")).collect();
        all.extend(exact.into_iter().chain(&extras));
        for package in bare {
            if !is_in(package, &all) {
                all.push(package);
            }
        }
        all.sort();
        all.dedup();
        all.into_iter().cloned().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_listed_once_however_it_is_spelt() {
        let words = |text: &str| text.split(' ').map(String::from).collect::<Vec<_>>();
        for (ecosystem, before, asked, after) in [
            (Ecosystem::Python, "Zope.Event==5 six", "zope_event>=6 zope-event<7", "six zope-event<7 zope_event>=6"),
            (Ecosystem::Python, "numpy==1.26.4", "NumPy six six", "numpy==1.26.4 six"),
            (Ecosystem::Python, "uvicorn", "uvicorn[standard]", "uvicorn[standard]"),
            (Ecosystem::Python, "requests[socks]==2.30", "requests==2.31", "requests==2.31 requests[socks]"),
            (Ecosystem::Node, "@a/b@1 a.b c@2", "@a/b@2 a-b c", "@a/b@2 a-b a.b c@2"),
        ] {
            let list = List { packages: words(before), ..List::default() };
            assert_eq!(list.with(ecosystem, &words(asked)), words(after));
        }
    }
}
