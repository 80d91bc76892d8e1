//! Makes a set of npm's packages, without their install scripts.

use serde_json::Value;

use super::cache;
use crate::base::fs::replace_file;
use crate::base::json::text;
use crate::protocol::error::{Error, Result};
use crate::protocol::packages::SetId;
use crate::worker::jobs::Task;
use crate::worker::packages::interpreter::{manifest, npm};
use crate::worker::packages::tree::cannot_store;
use crate::worker::scratch;

/// Makes the set, and returns the text for the install log.
pub async fn make(task: &Task, packages: &[String], set: &SetId) -> Result<String> {
    let project = cache::scratch()?;
    std::fs::write(project.path().join("package.json"), manifest(packages)).map_err(cannot_store)?;

    let preload = scratch::path("no_subprocesses.cjs").map_err(cannot_store)?;
    replace_file(&preload, include_bytes!("no_subprocesses.cjs")).map_err(cannot_store)?;
    let command = |subcommand| {
        let mut command = npm(subcommand, project.path())?;
        command
            .args(["--ignore-scripts", "--fetch-retries=1"])
            .env("NODE_OPTIONS", format!("--require={}", preload.display()));
        Result::Ok(command)
    };

    let mut resolve = command("install")?;
    resolve.args(["--package-lock-only", "--prefer-online"]);
    task.step(resolve).await.map_err(without_log_file)?;
    let lock = std::fs::read(project.path().join("package-lock.json")).map_err(cannot_store)?;
    refuse_other_sources(&serde_json::from_slice(&lock).map_err(|error| cannot_store(error.into()))?)?;

    let output = task.step(command("ci")?).await.map_err(without_log_file)?;
    cache::publish(set, project.path(), Vec::new()).await?;
    Ok(output)
}

/// Refuses dependencies on a path, which would be one in the installer, or on a repository, which may need a build.
fn refuse_other_sources(lock: &Value) -> Result<()> {
    let is_other = |package: &Value| {
        package.get("link").is_some() || ["git", "file"].iter().any(|kind| text(package, "/resolved").starts_with(kind))
    };
    match lock.get("packages").and_then(Value::as_object).into_iter().flatten().find(|(_, package)| is_other(package)) {
        Some((path, _)) => Err(Error::invalid(format!(
            "The dependency {path} is not from the registry. Run npm yourself, in a sandbox with network."
        ))),
        None => Ok(()),
    }
}

/// Drops the lines that point to npm's log file. That is in the installer's home, where the agent cannot read it.
fn without_log_file(error: Error) -> Error {
    let lines: Vec<&str> = error.message.lines().filter(|line| !line.contains("/_logs/")).collect();
    Error::new(error.kind, lines.join("\n"))
}
