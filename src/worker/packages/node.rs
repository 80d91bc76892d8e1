//! npm's packages in a sandbox. A set that has install scripts is copied, and they run in the copy.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;

use super::interpreter::npm;
use super::list::Parts;
use super::request::Install;
use super::tree::{self, Scratch, cannot_store};
use crate::base::text::list;
use crate::protocol::error::{Error, Kind, Result};
use crate::protocol::packages::SetId;

#[derive(Deserialize)]
struct Lock {
    /// By their paths.
    packages: BTreeMap<String, Locked>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Locked {
    #[serde(default)]
    has_install_script: bool,
    #[serde(default)]
    optional: bool,
}

/// The names of the packages that have something to build.
#[derive(Default)]
struct Scripts {
    required: Vec<String>,
    optional: Vec<String>,
}

pub async fn install(install: &Install<'_>, directory: &Path, packages: &[String]) -> Result<Parts> {
    let (set, scripts) = fetch(install, packages).await?;
    if scripts.required.is_empty() && scripts.optional.is_empty() {
        return Ok(Parts { set: Some(set), built: None });
    }
    let copy = Scratch::new(directory, "built-")?;
    tree::copy(set.directory(), copy.path().into()).await?;
    build(install, copy.path(), &scripts).await?;
    Ok(Parts { set: None, built: Some(copy.keep()) })
}

pub async fn install_project(install: &Install<'_>, root: &Path, packages: &[String]) -> Result<()> {
    let (set, scripts) = fetch(install, packages).await?;
    tree::copy(set.directory().join("node_modules"), root.join("node_modules")).await?;
    build(install, root, &scripts).await
}

async fn fetch(install: &Install<'_>, packages: &[String]) -> Result<(SetId, Scripts)> {
    let set = install.fetch(packages, false).await?.ok_or_else(|| Error::internal("The installer sent nothing."))?;
    let directory = set.directory();
    let lock = std::fs::read(directory.join("node_modules/.package-lock.json")).map_err(cannot_store)?;
    let lock: Lock = serde_json::from_slice(&lock).map_err(|error| cannot_store(error.into()))?;
    let mut scripts = Scripts::default();
    for (path, package) in lock.packages {
        if package.has_install_script || directory.join(&path).join("binding.gyp").exists() {
            let names = if package.optional { &mut scripts.optional } else { &mut scripts.required };
            names.push(path.rsplit("node_modules/").next().unwrap_or_default().into());
        }
    }
    Ok((set, scripts))
}

/// As in `npm install`, an optional package may fail.
async fn build(install: &Install<'_>, project: &Path, scripts: &Scripts) -> Result<()> {
    for (names, is_required) in [(&scripts.optional, false), (&scripts.required, true)] {
        if names.is_empty() {
            continue;
        }
        let mut rebuild = npm("rebuild", project)?;
        // npm 12 runs no script that it is not told to. Any version takes an unknown setting from a variable.
        rebuild
            .args(["--ignore-scripts=false", "--"])
            .args(names)
            .env("npm_config_dangerously_allow_all_scripts", "true");
        // Otherwise node-gyp downloads the headers.
        let prefix = install.interpreter.file.ancestors().nth(2);
        if let Some(prefix) = prefix.filter(|prefix| prefix.join("include/node/node.h").exists()) {
            rebuild.env("npm_config_nodedir", prefix).env("npm_package_config_node_gyp_nodedir", prefix);
        }
        let names = list(names);
        match install.task.step(rebuild).await {
            Ok(_) => install.log(&format!("Ran the install scripts of {names}.\n")),
            Err(error) if error.kind != Kind::Invalid => return Err(error),
            Err(error) if is_required => return Err(error.prefix(&format!("An install script failed, of: {names}.\n"))),
            Err(_) => install.log(&format!("An install script failed, of these optional packages: {names}.\n")),
        }
    }
    Ok(())
}
