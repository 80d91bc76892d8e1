//! npm's packages in a sandbox. A set that has install scripts is copied, and they run in the copy. Where there is
//! no cache, as in an image, the sandbox's own npm installs them, with the installer as its registry.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;

use super::interpreter::{manifest, npm};
use super::list::{List, Parts};
use super::request::Install;
use super::tree::{self, Scratch, cannot_store};
use crate::base::remove_tree::remove_tree;
use crate::base::text::list;
use crate::protocol::error::{Kind, Result};
use crate::protocol::packages::NPM_INDEX;

#[derive(Deserialize)]
struct Lock {
    /// The locked packages, by their paths.
    packages: BTreeMap<String, Locked>,
}

#[derive(PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Locked {
    version: Option<String>,
    #[serde(default)]
    has_install_script: bool,
    #[serde(default)]
    optional: bool,
}

impl Lock {
    fn of(project: &Path) -> Result<Self> {
        let lock = std::fs::read(project.join("node_modules/.package-lock.json")).map_err(cannot_store)?;
        serde_json::from_slice(&lock).map_err(|error| cannot_store(error.into()))
    }

    fn with_scripts(&self, project: &Path) -> impl Iterator<Item = (&String, &Locked)> {
        self.packages.iter().filter(move |(path, package)| package.has_install_script || is_native(project, path))
    }

    /// The paths of the native packages that `other` has too, with the same packages below them.
    fn native_as_in(&self, other: &Self, project: &Path) -> Vec<String> {
        let is_same = |path: &&String| self.below(path).eq(other.below(path));
        self.packages.keys().filter(|path| is_native(project, path)).filter(is_same).cloned().collect()
    }

    fn below(&self, path: &str) -> impl Iterator<Item = (&String, &Locked)> {
        self.packages.iter().filter(move |(other, _)| Path::new(other).starts_with(path))
    }
}

fn is_native(project: &Path, path: &str) -> bool {
    project.join(path).join("binding.gyp").exists()
}

pub async fn install(install: &Install<'_>, directory: &Path, packages: &[String], old: &List) -> Result<Parts> {
    let Some(set) = install.fetch(packages, false).await? else {
        let built = Scratch::new(directory, "built-")?;
        std::fs::write(built.path().join("package.json"), manifest(packages)).map_err(cannot_store)?;
        without_cache(install, built.path()).await?;
        return Ok(Parts { set: None, built: Some(built.keep()) });
    };
    let source = set.directory();
    let mut lock = Lock::of(&set.directory())?;
    if lock.with_scripts(&source).next().is_none() {
        return Ok(Parts { set: Some(set), built: None });
    }
    let copy = Scratch::new(directory, "built-")?;
    // Native code takes minutes to build, and stays within its package.
    if let Some(built) = old.parts.built.as_ref().filter(|_| old.interpreter == install.interpreter.id) {
        for path in Lock::of(built).map(|old| lock.native_as_in(&old, &source)).unwrap_or_default() {
            tree::copy(built.join(&path), copy.path().join(&path)).await?;
            lock.packages.retain(|other, _| !Path::new(other).starts_with(&path));
        }
    }
    tree::copy(source, copy.path().into()).await?;
    build(install, copy.path(), &lock).await?;
    Ok(Parts { set: None, built: Some(copy.keep()) })
}

pub async fn install_project(install: &Install<'_>, root: &Path, packages: &[String]) -> Result<()> {
    let Some(set) = install.fetch(packages, false).await? else { return without_cache(install, root).await };
    let source = set.directory();
    tree::copy(source.join("node_modules"), root.join("node_modules")).await?;
    build(install, root, &Lock::of(&source)?).await
}

/// No lock file is written, since it would name the loopback port.
async fn without_cache(install: &Install<'_>, project: &Path) -> Result<()> {
    let download = |index: String| async move {
        let mut download = npm("install", project)?;
        download.args(["--ignore-scripts", "--no-package-lock", "--include=dev", "--fetch-retries=1"]);
        download.arg(format!("--registry={index}{NPM_INDEX}/")).arg("--cache").arg(project.join(".npm-cache"));
        install.task.step(download).await
    };
    let log = install.with_index(download).await;
    let cache = project.join(".npm-cache");
    tree::on_disk(move || remove_tree(&cache)).await?;
    install.log(&log?);
    build(install, project, &Lock::of(project)?).await
}

/// As in `npm install`, an optional package may fail.
async fn build(install: &Install<'_>, project: &Path, lock: &Lock) -> Result<()> {
    for is_required in [false, true] {
        let packages = lock.with_scripts(project).filter(|(_, package)| package.optional != is_required);
        let names: Vec<&str> = packages.filter_map(|(path, _)| path.rsplit("node_modules/").next()).collect();
        if names.is_empty() {
            continue;
        }
        let mut rebuild = npm("rebuild", project)?;
        // npm 12 runs no script that it is not told to. Any version takes an unknown setting from a variable.
        rebuild
            .args(["--ignore-scripts=false", "--"])
            .args(&names)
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
