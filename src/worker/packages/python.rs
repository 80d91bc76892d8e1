//! PyPI's packages in a sandbox. The installer takes only wheels, since even to resolve a source distribution is to
//! run its code. A list that needs one is resolved here, with the installer as pip's index.

use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};

use tokio::net::TcpListener;
use tokio::process::Command;

use super::interpreter::{files_in, wheel_parts};
use super::request::Install;
use super::tree::{Scratch, cannot_store};
use crate::base::text::list;
use crate::protocol::error::{Error, Kind, Result};
use crate::protocol::packages::SetId;
use crate::protocol::request::lost;
use crate::protocol::worker::Outbound;
use crate::worker::outbound;

type Parts = (Option<SetId>, Option<PathBuf>);

/// Returns the set with its wheels, and the directory with what had to be built.
pub async fn install(install: &Install<'_>, directory: &Path, packages: &[String]) -> Result<Parts> {
    let without_sources = match install.fetch(packages, false).await {
        Ok(Some(set)) => return Ok((Some(set), None)),
        Ok(None) => None,
        Err(error) if error.kind == Kind::Invalid => Some(error.message),
        Err(error) => return Err(error),
    };
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.map_err(cannot_store)?;
    let index = format!("http://{}/", listener.local_addr().map_err(cannot_store)?);
    let built = tokio::select! {
        built = from_sources(install, directory, packages, &index) => built,
        _ = outbound::serve(listener, Outbound::Index, install.runner.clone()) => Err(lost()),
    };
    // If the registry cannot be reached, only the installer's pip has seen why.
    built.map_err(|error| {
        match without_sources
            .as_deref()
            .and_then(|output| output.lines().find(|line| line.starts_with("WARNING: Retrying")))
        {
            Some(line) => error.suffix(line),
            None => error,
        }
    })
}

async fn from_sources(install: &Install<'_>, directory: &Path, packages: &[String], index: &str) -> Result<Parts> {
    let downloads = Scratch::new(directory, "downloads-")?;
    let pip = |subcommand| -> Command {
        let mut pip = install.interpreter.pip(subcommand, downloads.path());
        pip.args(["--quiet", "--use-pep517", "--prefer-binary", "--no-cache-dir"]);
        pip.env("PIP_INDEX_URL", index).env("PIP_CONFIG_FILE", "/dev/null").env("TMPDIR", downloads.path());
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
        return Ok((set, None));
    }

    let built = Scratch::new(directory, "built-")?;
    let mut build = pip("install");
    build.args(["--no-deps", "--no-warn-script-location", "--target"]).arg(built.path()).args(&files);
    install.task.step(build).await.map_err(|error: Error| error.prefix("Their build failed.\n"))?;
    let names = list(files.iter().filter_map(|file| file.file_name()?.to_str()));
    install.log(&format!("Installed in this sandbox: {names}.\n"));
    Ok((set, Some(built.keep())))
}
