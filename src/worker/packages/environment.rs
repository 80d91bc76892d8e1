//! A sandbox's two environments, one for each ecosystem. Each is made from its whole list, apart from any project.
//!
//! An environment is links, with names that never change, to a set in the cache and to what was built here.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tokio::sync::Mutex;

use super::interpreter::{Interpreter, files_in, home};
use super::list::List;
use super::request::{CACHED, Install};
use super::tree::{self, cannot_store};
use super::{node, python};
use crate::base::json::to_json;
use crate::base::remove_tree::remove_tree;
use crate::base::text::{clip, list as join};
use crate::protocol::code::Stage;
use crate::protocol::error::{Error, Result};
use crate::protocol::packages::{Ecosystem, LENT_MODULES, NODE_MODULES};
use crate::worker::jobs::Task;
use crate::worker::runner::Runner;

const NOT_INSTALLED: &str = "The packages could not be installed, so nothing ran.";
/// The limit on one install, including the wait for the installer and any build in the sandbox.
const INSTALL_TIME: Duration = Duration::from_secs(3600);

pub struct Environments {
    runner: Runner,
    /// Held while a list changes.
    node: Mutex<()>,
    python: Mutex<()>,
}

/// What a program needs to know to get the listed packages before any others.
#[derive(serde::Serialize)]
pub struct Environment {
    names: Vec<String>,
    /// For Python, the directories for `sys.path`. For Node, the one that has the `node_modules`.
    directories: Vec<PathBuf>,
    /// Changes with what is installed.
    version: String,
}

impl Environments {
    pub fn new(runner: Runner) -> Self {
        Self { runner, node: Mutex::default(), python: Mutex::default() }
    }

    /// Adds packages to the list. If they cannot be installed, the list and its environment stay as they were.
    pub async fn prepare(&self, task: &Task, interpreter: &Interpreter, asked: &[String]) -> Result<Environment> {
        let ecosystem = interpreter.ecosystem;
        let is_ready =
            |list: &List| list.with(ecosystem, asked) == list.packages && list.is_installed_for(&interpreter.id);
        let mut list = List::load(&directory(ecosystem))?;
        if !is_ready(&list) {
            task.update(|outcome| outcome.stage = Stage::Installing);
            let lock = if ecosystem == Ecosystem::Node { &self.node } else { &self.python };
            let _changing = task.unless_ended(lock.lock()).await?;
            list = List::load(&directory(ecosystem))?;
            if !is_ready(&list) {
                match self.replace(task, interpreter, &list, asked).await {
                    Ok(new) => return Ok(Environment::of(ecosystem, &new)),
                    Err(error) if asked.is_empty() && task.signals.borrow().is_none() => {
                        let why = clip(&error.message, 1000);
                        task.note(format!("The sandbox's packages had to be installed again, which failed: {why}"));
                    }
                    Err(error) => return Err(explain(error, ecosystem, &list)),
                }
            }
        }
        if !asked.is_empty() {
            task.update(|outcome| outcome.install_log = CACHED.into());
        }
        Ok(Environment::of(ecosystem, &list))
    }

    /// Gives the project in `root` a `node_modules` of its own, which its npm can change.
    pub async fn install_project(&self, task: &Task, root: &Path, packages: &[String]) -> Result<()> {
        task.update(|outcome| outcome.stage = Stage::Installing);
        let interpreter = Interpreter::find(Ecosystem::Node)?;
        let _changing = self.node.lock().await;
        let install = Install { task, runner: &self.runner, interpreter: &interpreter, in_use: None };
        let installed = in_time(task, node::install_project(&install, root, packages)).await;
        installed.map_err(|error| error.prefix("Its packages could not be installed."))
    }

    /// Removes all that was built here. The list stays, so a later program gets it again.
    pub async fn discard_built(ecosystem: Ecosystem) {
        remove_built(ecosystem, None).await;
    }

    async fn replace(&self, task: &Task, interpreter: &Interpreter, old: &List, asked: &[String]) -> Result<List> {
        let ecosystem = interpreter.ecosystem;
        let packages = old.with(ecosystem, asked);
        let directory = directory(ecosystem);
        ecosystem.check(&packages)?;
        std::fs::create_dir_all(&directory).map_err(cannot_store)?;
        let install = Install { task, runner: &self.runner, interpreter, in_use: old.parts.set.clone() };
        let parts = match ecosystem {
            Ecosystem::Node => in_time(task, node::install(&install, &directory, &packages, old)).await?,
            Ecosystem::Python => in_time(task, python::install(&install, &directory, &packages, &old.parts)).await?,
        };
        let list = List { packages, interpreter: interpreter.id.clone(), parts };
        let linked =
            links(ecosystem, &list).into_iter().try_for_each(|(name, target)| relink(&directory.join(name), target));
        linked.and_then(|()| link_packages_at_root()).and_then(|()| list.save(&directory)).map_err(cannot_store)?;
        // Node goes on loading files from where a link once led.
        if task.is_alone() {
            remove_built(ecosystem, list.parts.built.clone()).await;
        } else if ecosystem == Ecosystem::Node && old.packages.iter().any(|package| !list.packages.contains(package)) {
            task.note("A session or a program that has imported the earlier version would mix two, so stop its job.");
        }
        Ok(list)
    }
}

impl Environment {
    fn of(ecosystem: Ecosystem, list: &List) -> Self {
        let links = links(ecosystem, list).into_iter().filter_map(|(name, target)| Some((name, target?)));
        let directories = links.filter_map(|(name, target)| match ecosystem {
            // A package that has been imported keeps its path, so that must lead to the next set too.
            Ecosystem::Python => Some(directory(ecosystem).join(name)),
            // Node remembers where a link led.
            Ecosystem::Node => target.parent().map(Into::into),
        });
        Self {
            names: list.packages.iter().map(|package| ecosystem.split(package).0.into()).collect(),
            directories: directories.collect(),
            version: to_json(&list.parts),
        }
    }
}

fn directory(ecosystem: Ecosystem) -> PathBuf {
    home().join(ecosystem.name())
}

/// The names that `PROGRAM_DIRECTORIES`, `NODE_MODULES` and `usercustomize.py` go by, and where each leads.
fn links(ecosystem: Ecosystem, list: &List) -> Vec<(&'static str, Option<PathBuf>)> {
    let shared = list.parts.set.as_ref().map(|set| set.directory());
    let built = list.parts.built.clone();
    match ecosystem {
        Ecosystem::Node => vec![("node_modules", built.or(shared).map(|project| project.join("node_modules")))],
        Ecosystem::Python => vec![("built", built), ("shared", shared)],
    }
}

fn relink(link: &Path, target: Option<PathBuf>) -> io::Result<()> {
    let Some(target) = target else { return remove_tree(link) };
    let next = link.with_added_extension("next");
    remove_tree(&next)?;
    std::os::unix::fs::symlink(target, &next)?;
    std::fs::rename(next, link)
}

/// In a pod, `/node_modules` is a directory, which gets a link to each package. The link to a package that has left the
/// list dangles, and so can stay.
fn link_packages_at_root() -> io::Result<()> {
    let lent = Path::new(LENT_MODULES);
    if lent.is_symlink() || !lent.is_dir() {
        return Ok(());
    }
    for package in files_in(&home().join(NODE_MODULES)).unwrap_or_default() {
        relink(&lent.join(package.file_name().unwrap_or_default()), Some(package))?;
    }
    Ok(())
}

/// Removes the environment's builds, other than `kept`. Each directory that is no link is a build, or an unfinished
/// one.
async fn remove_built(ecosystem: Ecosystem, kept: Option<PathBuf>) {
    for path in files_in(&directory(ecosystem)).unwrap_or_default() {
        if path.is_dir() && !path.is_symlink() && Some(&path) != kept.as_ref() {
            // Another task may be removing it already. A leftover goes with the next change of the list.
            let _ = tree::on_disk(move || remove_tree(&path)).await;
        }
    }
}

async fn in_time<T>(task: &Task, install: impl Future<Output = Result<T>>) -> Result<T> {
    let late = |_| Err(Error::unavailable("That took over an hour, and was stopped."));
    tokio::time::timeout(INSTALL_TIME, install).await.inspect_err(|_| task.kill_programs()).unwrap_or_else(late)
}

fn explain(error: Error, ecosystem: Ecosystem, old: &List) -> Error {
    let mut message = format!("{NOT_INSTALLED}\n{}", error.message.trim());
    if !old.packages.is_empty() {
        let listed = clip(&join(&old.packages), 500);
        let directory = directory(ecosystem);
        message += &format!(
            "\nThey are resolved together with what this sandbox asked for before, which it still has: {listed}. \
             To change one's version, name it again. To empty the list, remove {}.",
            directory.display()
        );
    }
    Error { message, ..error }
}
