//! The places in which the agent works, by way of the runner: jobs, and the shell and file tools. Every feature may use it.

pub mod advice;
pub mod doctor;
pub mod job_watch;
pub mod jobs;
mod run_time;
pub mod runner;
pub mod settings;
pub mod state;
pub mod tools;

use std::sync::{Arc, OnceLock};

use crate::server::call::tool::Entry;
use crate::server::oauth::scope::Scope;
use crate::server::parts::Parts;
use crate::server::services::{Services, Transport};
use run_time::RunTime;
use runner::client::Runner;
use runner::session::Role;
use settings::Setup;
use state::Workspaces;
use tools::copy::CopyFiles;
use tools::files::{EditFile, ListDirectory, ReadFile, WriteFile};
use tools::shell::{ControlJob, ReadJob, RunCommand};

const INSTRUCTIONS: &str = "\
A shell, files and sandboxes on another machine, a Linux host: its files and processes are not your local ones.
Work there with run_command, read_file, write_file and edit_file. Files and jobs outlast this conversation.";

/// The runner is not started until it is needed.
pub fn start(services: &Arc<Services>, setup: Setup, parts: &mut Parts) -> Arc<Workspaces> {
    let setup = Arc::new(setup);
    let role = if services.transport == Transport::Http { Role::Owner } else { Role::Guest };
    let workspaces = Arc::new(Workspaces {
        services: services.clone(),
        runner: Arc::new(Runner::new(setup.clone(), role)),
        setup,
        run_time: RunTime::new(services.config.limits.run_minutes_per_day),
        git: OnceLock::new(),
    });

    let placeholders = &[("max_wait_seconds", services.config.limits.max_wait_seconds.0.to_string())];
    parts.tools.extend([
        Entry::of::<RunCommand>(&workspaces, placeholders),
        Entry::of::<ReadJob>(&workspaces, placeholders),
        Entry::of::<ControlJob>(&workspaces, placeholders),
        Entry::of::<ReadFile>(&workspaces, placeholders),
        Entry::of::<WriteFile>(&workspaces, placeholders),
        Entry::of::<EditFile>(&workspaces, placeholders),
        Entry::of::<ListDirectory>(&workspaces, placeholders),
        Entry::of::<CopyFiles>(&workspaces, placeholders),
    ]);
    parts.scopes.extend([Scope::Host, Scope::Sandbox]);
    parts.extras.instructions.push(INSTRUCTIONS.into());
    parts.extras.job_finders.push(Box::new(tools::job_text::find_handle));
    parts.add_task(job_watch::watch(workspaces.clone()));
    parts.add_task(run_time::charge_running_jobs(workspaces.runner.clone(), workspaces.run_time.clone()));
    workspaces
}
