//! Reads the packages that a call names.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::base::json::parse;
use crate::protocol::error::{Error, Result};
use crate::protocol::packages::Ecosystem;

/// The packages in `named` and in `manifest`, which is a `package.json`. For one that is in both, `named` wins.
pub fn npm(named: &[String], manifest: Option<&str>) -> Result<Vec<String>> {
    let manifest = manifest.map(|text| parse(text.trim_start_matches('\u{feff}'))).transpose();
    let manifest: Value =
        manifest.map_err(|error| Error::invalid(format!("package_json is not JSON: {error}")))?.unwrap_or_default();
    let listed =
        ["devDependencies", "dependencies"].into_iter().filter_map(|key| manifest.get(key)?.as_object()).flatten();
    let listed = listed.map(|(name, version)| format!("{name}@{}", version.as_str().unwrap_or_default()));
    let all = listed.chain(named.iter().map(|package| package.trim().to_owned()));
    let by_name: BTreeMap<String, String> =
        all.map(|package| (Ecosystem::Node.split(&package).0.into(), package)).collect();
    checked(Ecosystem::Node, by_name.into_values().collect())
}

pub fn pip(named: &[String]) -> Result<Vec<String>> {
    // Models write npm's `name@1` here too.
    let usual = |package: &String| match package.trim().split_once('@') {
        Some((name, version)) if version.starts_with(|first: char| first.is_ascii_digit()) => {
            format!("{name}=={version}.*")
        }
        Some((name, "latest")) => name.to_owned(),
        _ => package.trim().to_owned(),
    };
    checked(Ecosystem::Python, named.iter().map(usual).collect())
}

fn checked(ecosystem: Ecosystem, packages: Vec<String>) -> Result<Vec<String>> {
    ecosystem.check(&packages).map(|()| packages)
}
