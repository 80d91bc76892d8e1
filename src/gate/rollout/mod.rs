//! Carries out a job, in a process of its own: fetch, deploy, check health, and go back if either fails.

mod health;
mod log;
mod run;
mod switch;

pub use run::run;
