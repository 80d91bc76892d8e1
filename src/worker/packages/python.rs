//! PyPI's packages in a sandbox. The installer takes only wheels, since even to resolve a source distribution is to
//! run its code. A list that needs one is resolved here, with the installer as pip's index.

use std::path::{Path, PathBuf};

use super::interpreter::{files_in, wheel_parts};
use super::list::Parts;
use super::request::Install;
use super::tree::{Scratch, cannot_store};
use crate::base::text::{clip, list};
use crate::protocol::error::{Kind, Result};
use crate::protocol::packages::Ecosystem;

/// A Python that is running loads further modules from the new environment. So while one may be, the packages that are
/// there keep their versions, if the new list allows that.
pub async fn install(install: &Install<'_>, directory: &Path, packages: &[String], old: &Parts) -> Result<Parts> {
    let before = if install.task.is_alone() { Vec::new() } else { versions(old) };
    if before.is_empty() {
        return resolve(install, directory, packages).await;
    }
    let parts = match resolve(install, directory, &[packages, &before].concat()).await {
        Err(error) if error.kind == Kind::Invalid => resolve(install, directory, packages).await?,
        parts => parts?,
    };
    let after = versions(&parts);
    let changed: Vec<_> = before.iter().filter(|version| !after.contains(version)).collect();
    if !changed.is_empty() {
        install.task.note(format!(
            "These have been replaced: {}. A session or a program that has imported one would mix two versions, so stop its job.",
            clip(&list(changed), 500)
        ));
    }
    Ok(parts)
}

/// Each as `name==version`.
fn versions(parts: &Parts) -> Vec<String> {
    let version = |entry: PathBuf| {
        let (name, version) = entry.file_name()?.to_str()?.strip_suffix(".dist-info")?.rsplit_once('-')?;
        Some(format!("{}=={version}", Ecosystem::Python.normal_name(name)))
    };
    parts.directories().flat_map(|directory| files_in(&directory).unwrap_or_default()).filter_map(version).collect()
}

async fn resolve(install: &Install<'_>, directory: &Path, packages: &[String]) -> Result<Parts> {
    match install.fetch(packages, false).await {
        Ok(Some(set)) => return Ok(Parts { set: Some(set), built: None }),
        Err(error) if error.kind != Kind::Invalid => return Err(error),
        // If the list itself is at fault, pip says so again below.
        Ok(None) | Err(_) => {}
    }
    install.with_index(|index| from_sources(install, directory, packages, index)).await
}

async fn from_sources(install: &Install<'_>, directory: &Path, packages: &[String], index: String) -> Result<Parts> {
    let downloads = Scratch::new(directory, "downloads-")?;
    let pip = |subcommand| {
        let mut pip = install.interpreter.pip(subcommand, downloads.path());
        pip.args(["--quiet", "--use-pep517", "--prefer-binary", "--no-cache-dir"]);
        pip.env("PIP_INDEX_URL", &index).env("PIP_CONFIG_FILE", "/dev/null").env("TMPDIR", downloads.path());
        pip
    };
    let mut download = pip("download");
    download.args(["--dest", "files", "--"]).args(packages);
    install.task.step(download).await?;

    let mut files = files_in(&downloads.path().join("files")).map_err(cannot_store)?;
    let pin = |(name, version)| format!("{name}=={version}");
    let wheels: Vec<String> = files.iter().filter_map(|file| wheel_parts(file)).map(pin).collect();
    let set = if wheels.is_empty() { None } else { install.fetch(&wheels, true).await? };
    if set.is_some() {
        files.retain(|file| wheel_parts(file).is_none());
    }
    if files.is_empty() {
        return Ok(Parts { set, built: None });
    }

    let built = Scratch::new(directory, "built-")?;
    let mut build = pip("install");
    build.args(["--no-deps", "--no-warn-script-location", "--target"]).arg(built.path()).args(&files);
    install.task.step(build).await.map_err(|error| error.prefix("Their build failed.\n"))?;
    let names = list(files.iter().filter_map(|file| file.file_name()?.to_str()));
    install.log(&format!("Installed in this sandbox: {names}.\n"));
    Ok(Parts { set, built: Some(built.keep()) })
}
