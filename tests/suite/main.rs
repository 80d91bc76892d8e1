//! The built programs, tested from outside. `scripts/test` installs what these tests need.

#![cfg(test)]
#![allow(clippy::string_slice, reason = "a test may panic")]

mod agent_programs;
mod approval;
mod audit;
mod client_cases;
mod client_features;
mod commands;
mod configuration;
mod deploys;
mod doctor;
mod egress;
mod faults;
mod files;
mod floods;
mod formats;
mod gate_requests;
mod gateway;
mod github;
mod host_setup;
mod isolation;
mod layout;
mod lifecycle;
mod oauth;
mod official_clients;
mod operation;
mod protocol;
mod run_code;
mod sandboxes;
mod share;
mod support;
mod tasks;
