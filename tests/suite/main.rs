//! The built programs, tested from outside. `scripts/test` installs what these tests need.

#![cfg(test)]
#![allow(clippy::string_slice, reason = "a test may panic")]

mod agent_programs;
mod approval;
mod audit;
mod browser;
mod changes;
mod client_cases;
mod client_features;
mod commands;
mod configuration;
mod copies;
mod deploy_faults;
mod deploys;
mod doctor;
mod egress;
mod faults;
mod files;
mod floods;
mod formats;
mod gate_checks;
mod gate_requests;
mod gateway;
mod git;
mod git_faults;
mod git_rights;
mod git_rules;
mod github;
mod host_setup;
mod isolation;
mod layout;
mod lifecycle;
mod logs;
mod machine;
mod notebook;
mod oauth;
mod official_clients;
mod operation;
mod packages;
mod previews;
mod protocol;
mod pull_requests;
mod releases;
mod repositories;
mod run_code;
mod sandboxes;
mod secrets;
mod share;
mod support;
mod tasks;
mod updates;
