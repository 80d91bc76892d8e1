//! What `check --live` asks of a helper: could it, as its user, run the commands that it is for?

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use rustix::fs::{Access, access};

use crate::gate::command;
use crate::gate::config::{Config, Project};
use crate::gate::secrets::env_file;
use crate::gate::step::Step;
use crate::gate::template::script_of;
use crate::protocol::gate::{Finding, Level};

pub fn probe(config: &Config, target: &str, directory: &Path) -> Vec<Finding> {
    let user = user();
    let steps = [
        ("status", Step::Status),
        ("logs", Step::Logs { lines: 1 }),
        ("restart", Step::Restart),
        ("deploy", Step::Deploy { revision: "revision".into() }),
        ("health", Step::Health { seconds: 1 }),
    ];
    let plans = steps.iter().filter_map(|(key, step)| Some((*key, step.plan(config, target, "{source}".as_ref())?)));
    let mut commands: Vec<_> = plans.map(|(key, plan)| (key, plan.argv, plan.env)).collect();
    commands.extend(config.action(target).map(|action| ("argv", action.argv.argv().into(), &action.env)));
    let has_source = config.has_repository(target);

    let mut faults = Vec::new();
    for (key, argv, env) in commands {
        let program = argv.first().map(String::as_str).unwrap_or_default();
        // The gate looks for such a file in the commit.
        let is_committed = |path: &str| key == "deploy" && has_source && !path.starts_with('/');
        let search = env.get("PATH").cloned().or_else(|| std::env::var("PATH").ok()).unwrap_or_default();
        let of_program = || {
            let is_in_commit = is_committed(program) && program.contains('/');
            if is_in_commit { None } else { program_fault(program, &search, directory) }
        };
        let of_script = || {
            let script = script_of(&argv).filter(|script| !is_committed(script) && !script.contains('{'))?;
            let error = File::open(directory.join(script)).err()?;
            Some(format!("{user} cannot read {script}: {error}. Install it there, or correct the path."))
        };
        faults.extend(of_program().or_else(of_script).map(|fault| format!("`{key}`: {fault}")));
    }
    if access(directory, Access::WRITE_OK).is_err() {
        faults.push(format!("{user} cannot write to {}. Make that user its owner.", directory.display()));
    }
    faults.extend(config.project(target).map(project_faults).unwrap_or_default());

    let finding = |level, message| Finding { level, target: target.into(), message };
    let mut findings: Vec<Finding> = faults.into_iter().map(|fault| finding(Level::Fail, fault)).collect();
    if findings.is_empty() {
        findings.push(finding(Level::Ok, format!("Its commands run as {user}, who can start each of their programs.")));
    }
    if let Some(Project { unit: Some(_), env_file: Some(file), .. }) = config.project(target)
        && env_file::has_exports(file)
    {
        let message =
            "Its env_file has a line with `export`, which systemd ignores. If the unit reads it too, remove that word.";
        findings.push(finding(Level::Warn, message.into()));
    }
    findings
}

pub fn user() -> String {
    let uid = nix::unistd::geteuid();
    nix::unistd::User::from_uid(uid).ok().flatten().map_or(uid.to_string(), |user| user.name)
}

fn project_faults(project: &Project) -> Vec<String> {
    let mut faults = Vec::new();
    if let Some(Err(fault)) = project.env_file.as_deref().map(env_file::read) {
        faults.push(format!("{fault}. None of its commands runs until that is fixed."));
    }
    if let Some(readable) = &project.readable
        && let Err(error) = readable.read_dir()
    {
        let user = user();
        let readable = readable.display();
        faults
            .push(format!("`readable`: {user} cannot list {readable}: {error}. Create it, and let that user read it."));
    }
    if let Some(unit) = project.unit.as_ref().filter(|unit| is_unknown(unit)) {
        faults.push(format!("`unit`: systemd has no {unit}. Install that unit, or correct the name."));
    }
    faults
}

fn is_unknown(unit: &str) -> bool {
    let mut show = Command::new("systemctl");
    show.args(["show", "--property=LoadState", "--value", unit]);
    let (_, printed) = command::capture(show, Duration::from_secs(5), 100);
    printed.trim() == "not-found"
}

fn program_fault(program: &str, search: &str, directory: &Path) -> Option<String> {
    let is_program = |path: &PathBuf| path.is_file() && access(path, Access::EXEC_OK).is_ok();
    if !program.contains('/') {
        let is_found = std::env::split_paths(search).any(|place| is_program(&place.join(program)));
        return (!is_found).then(|| format!("there is no {program} in {search}. Install it, or give its full path."));
    }
    let path = directory.join(program);
    match path.metadata() {
        Err(error) => {
            Some(format!("{} cannot start {program}: {error}. Install it there, or correct the path.", user()))
        }
        Ok(_) if !is_program(&path) => {
            Some(format!("{} may not run {program}. Allow that, as with chmod 755.", user()))
        }
        Ok(_) => interpreter_fault(&path).map(|fault| format!("{program} {fault}")),
    }
}

/// Finds the faults in a script's `#!` line, for which the kernel's own error is misleading.
fn interpreter_fault(script: &Path) -> Option<String> {
    let mut start = [0; 256];
    let count = std::io::Read::read(&mut File::open(script).ok()?, &mut start).ok()?;
    let start = String::from_utf8_lossy(start.get(..count)?);
    if !start.starts_with("#!") && !start.contains('\0') {
        return Some(
            "does not start with a line such as #!/bin/sh. Add one, with no byte order mark before it.".into(),
        );
    }
    let line = start.strip_prefix("#!")?.split('\n').next()?;
    if line.ends_with('\r') {
        return Some("has Windows line endings. Save it with LF.".into());
    }
    let interpreter = line.split_whitespace().next()?;
    (!Path::new(interpreter).exists()).then(|| format!("needs {interpreter}, which is missing. Install that."))
}
