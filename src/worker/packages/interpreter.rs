//! The workspace's Node and Python, and their package managers.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value, json};
use tokio::process::Command;

use crate::protocol::error::{Error, Result};
use crate::protocol::packages::{ENVIRONMENTS, Ecosystem};

pub struct Interpreter {
    pub ecosystem: Ecosystem,
    pub program: PathBuf,
    /// `program` with all links resolved.
    pub file: PathBuf,
    /// Changes when another is installed in its place, for which packages have to be built again.
    pub id: String,
}

impl Interpreter {
    pub fn find(ecosystem: Ecosystem) -> Result<Self> {
        let name = if ecosystem == Ecosystem::Python { "python3" } else { "node" };
        let program = find_program(name)?;
        let described = program.canonicalize().and_then(|file| Ok((file.metadata()?, file)));
        let (metadata, file) = described.map_err(|error| Error::invalid(format!("Cannot start {name}: {error}")))?;
        let id = format!("{} {} {}", file.display(), metadata.len(), metadata.mtime());
        Ok(Self { ecosystem, program, file, id })
    }

    pub fn pip(&self, subcommand: &str, directory: &Path) -> Command {
        self.pip_by(["-m", "pip"], subcommand, directory)
    }

    /// Builds a pip command, with `start` as the arguments that make Python run pip.
    pub fn pip_by(&self, start: [&str; 2], subcommand: &str, directory: &Path) -> Command {
        let mut command = Command::new(&self.program);
        command.arg("-I").args(start).args([subcommand, "--retries=1", "--progress-bar=off"]).current_dir(directory);
        command
    }
}

pub fn npm(subcommand: &str, directory: &Path) -> Result<Command> {
    let mut command = Command::new(find_program("npm")?);
    command.args([subcommand, "--no-audit", "--no-fund"]).current_dir(directory);
    Ok(command)
}

/// A `package.json` that asks for these.
pub fn manifest(packages: &[String]) -> String {
    let parts = packages.iter().map(|package| Ecosystem::Node.split(package));
    let dependencies: Map<String, Value> =
        parts.map(|(name, version)| (name.into(), version.strip_prefix('@').unwrap_or("latest").into())).collect();
    json!({ "private": true, "dependencies": dependencies }).to_string()
}

/// Where the sandbox keeps its lists, and what belongs to them.
pub fn home() -> PathBuf {
    Path::new(&std::env::var_os("HOME").unwrap_or_default()).join(ENVIRONMENTS)
}

/// The name and version in a wheel's file name. `None` for any other file.
pub fn wheel_parts(file: &Path) -> Option<(&str, &str)> {
    let mut parts = file.file_name()?.to_str()?.strip_suffix(".whl")?.split('-');
    parts.next().zip(parts.next())
}

/// The paths of a directory's entries, sorted.
pub fn files_in(directory: &Path) -> io::Result<Vec<PathBuf>> {
    let mut files = directory.read_dir()?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    files.sort();
    Ok(files)
}

/// Searches `PATH`, but skips the programs of listed packages, since those were installed for the system's interpreter.
fn find_program(name: &str) -> Result<PathBuf> {
    let environments = home();
    let found = which::which_all(name).ok().and_then(|mut all| all.find(|program| !program.starts_with(&environments)));
    found.ok_or_else(|| {
        Error::not_found(format!(
            "{name} is not installed here. In an image, install it, or use another image. \
             Otherwise the owner can add it to the host."
        ))
    })
}
