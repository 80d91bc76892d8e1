//! Finds what would make a request fail, and says how to fix it.
//!
//! The gateway key can ask for this too. So a finding has no command's output, no secret and no repository's URL.

use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use super::config::{Config, Project};
use super::git::{self, Fetcher, Repository};
use super::ledger::Ledger;
use super::logs::{self, Query};
use super::step::Step;
use super::template::{Template, script_of};
use super::{disk, helper};
use crate::base::text::{list, one_line, wildcard};
use crate::protocol::gate::{Finding, Level, RequestKind};

type Found = Vec<(Level, String)>;

const COMMAND_SECONDS: u64 = 5;

/// What the file alone shows. It is the same on any host.
pub fn of_file(config: &Config) -> Vec<Finding> {
    config.targets().flat_map(|target| label(target, in_file(config, target))).collect()
}

/// The projects and actions whose commands are refused until `setup` has run.
pub fn without_helpers(config: &Config) -> Vec<Finding> {
    config.targets().flat_map(|target| label(target, missing_helper(config, target))).collect()
}

/// Runs the checks that also fetch, and try each helper. `fetch_limit` is for each project, and they are tried in
/// parallel.
pub fn live(config: &Config, fetch_limit: Duration) -> Vec<Finding> {
    std::thread::scope(|threads| {
        let mut started = Vec::new();
        for target in config.targets() {
            started.push((target, threads.spawn(move || [in_file(config, target), on_host(config, target)].concat())));
            started.push((target, threads.spawn(move || fetch(config, target, fetch_limit))));
        }
        let panicked = |_| vec![(Level::Fail, "The check itself broke off.".into())];
        started.into_iter().flat_map(|(target, thread)| label(target, thread.join().unwrap_or_else(panicked))).collect()
    })
}

fn label(target: &str, found: Found) -> impl Iterator<Item = Finding> {
    found.into_iter().map(|(level, message)| Finding { level, target: target.into(), message })
}

fn in_file(config: &Config, target: &str) -> Found {
    let mut found = Found::new();
    let project = config.project(target);
    if Step::Probe.helper(config, target).socket.is_none() {
        let message = "Under `allow_gate_account`, its commands run as the gate's account. Code that they run can \
                       approve any job, and read every project's secrets. Give it a `user`, and run `mcp-sandbox-gate setup`.";
        found.push((Level::Warn, message.into()));
    }
    let logs = project.and_then(|project| project.logs.as_ref()).filter(|logs| !logs.uses("lines"));
    if logs.is_some_and(|logs| logs.argv().iter().any(|word| word.ends_with("tail") || word.starts_with("--tail="))) {
        let message =
            "`logs` prints a fixed number of lines, so a search finds nothing older. Use {lines} for that number.";
        found.push((Level::Warn, message.into()));
    }
    found
}

fn missing_helper(config: &Config, target: &str) -> Found {
    config.lacks_helper(target).map(|cure| (Level::Fail, format!("{cure}."))).into_iter().collect()
}

fn on_host(config: &Config, target: &str) -> Found {
    if config.lacks_helper(target).is_some() {
        return missing_helper(config, target);
    }
    let live = match Ledger::read(config, target) {
        Ok(ledger) => ledger.live,
        Err(error) => return vec![(Level::Fail, format!("{error:#}."))],
    };
    let mut found = probe(config, target);
    if disk::is_full(&config.state_dir) {
        found.push((Level::Fail, "The disk that holds the gate's state is full. Free some of it.".into()));
    }
    let Some(project) = config.project(target) else { return found };
    found.extend(exposed_secrets(project));
    if found.iter().any(|(level, _)| *level == Level::Fail) {
        return found;
    }
    if project.offers().contains(&RequestKind::Logs)
        && let Some(error) = logs::search(config, target, &Query::last(1), Duration::from_secs(COMMAND_SECONDS)).error
    {
        found.push(if project.reads_journal() {
            (Level::Fail, format!("`logs`: {error} The journal needs its helper: run `mcp-sandbox-gate setup`."))
        } else {
            (Level::Warn, format!("`logs`: {error} A `logs` request shows what it prints."))
        });
    }
    let health = Step::Health { seconds: COMMAND_SECONDS };
    if live.is_some()
        && project.health.is_some()
        && let Some(how) = helper::run(config, target, &health, &mut |_| ()).failure()
    {
        found.push((Level::Warn, format!("`health` {how}. The project is unwell, or the check is wrong.")));
    }
    found
}

fn probe(config: &Config, target: &str) -> Found {
    let (ending, printed) = helper::capture(config, target, &Step::Probe, 16 << 10);
    match (ending.failure(), serde_json::from_str::<Vec<Finding>>(&printed)) {
        (None, Ok(findings)) => {
            findings.into_iter().map(|found| (found.level, one_line(&found.message, 600))).collect()
        }
        (Some(how), _) if how.contains("chmod") => vec![(Level::Fail, format!("Its helper {}.", one_line(how, 600)))],
        (how, _) => {
            let how = one_line(how.unwrap_or("gave no answer"), 600);
            vec![(Level::Fail, format!("Its helper {how}. Run `mcp-sandbox-gate setup`, or start its socket unit."))]
        }
    }
}

fn exposed_secrets(project: &Project) -> Option<(Level, String)> {
    let file = project.env_file.as_ref()?;
    let is_open = file.metadata().is_ok_and(|file| file.permissions().mode() & 0o004 != 0);
    is_open.then(|| (Level::Warn, format!("Every user can read {}. Run chmod 600 on it.", file.display())))
}

fn fetch(config: &Config, target: &str, limit: Duration) -> Found {
    let Ok(repository) = Repository::open(config, target, limit) else { return Found::new() };
    try_fetch(&repository).unwrap_or_else(|reason| {
        let advice = if disk::is_full(&config.state_dir) {
            "Free some of the disk."
        } else {
            "The gate's account fetches: check `repository`, and its `token_file`, or that `git_env` gives \
             it a key and the host's key."
        };
        vec![(Level::Fail, format!("{}. {advice}", reason.trim_end_matches('.')))]
    })
}

fn try_fetch(repository: &Repository) -> Result<Found, String> {
    let project = repository.project;
    let fetcher = Fetcher::new(repository)?;
    let offered = fetcher.offered(&project.refs)?;
    let first = project.refs.iter().find_map(|pattern| offered.iter().rfind(|name| wildcard(pattern, name)));
    let Some(name) = first else {
        return Ok(vec![(
            Level::Warn,
            format!("The repository has none of: {}. Correct `refs`, or push one.", list(&project.refs)),
        )]);
    };
    let fetched = fetcher.fetch(std::slice::from_ref(name))?;
    let name = one_line(name, 200);
    let mut found = vec![(Level::Ok, format!("It has fetched {name}, at {:.12}.", fetched.commit))];
    found.extend(fetched.notes.into_iter().map(|note| (Level::Warn, note)));

    // A relative path in `deploy` names a file of the commit.
    let argv = project.deploy.as_ref().map(Template::argv).unwrap_or_default();
    let program = argv.first().map(String::as_str).filter(|program| program.contains('/'));
    for path in program.into_iter().chain(script_of(argv)).filter(|path| !path.starts_with('/')) {
        let must_run = Some(path) == program;
        let path = path.trim_start_matches("{source}/").trim_start_matches("./");
        let fault = match git::mode_of(repository, &fetched.commit, path).map_err(|error| format!("{error:#}"))? {
            None => format!("{name} has no {path}. Commit it, or correct the path."),
            Some(0o100644) if must_run => {
                format!("{path} is not executable in {name}. Run `git update-index --chmod=+x {path}`, and commit.")
            }
            Some(_) => continue,
        };
        found.push((Level::Fail, format!("`deploy`: {fault}")));
    }
    Ok(found)
}
