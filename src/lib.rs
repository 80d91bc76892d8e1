//! The two programs of mcp-sandbox. `docs/architecture.md` has the map.
//!
//! This library exists for the binaries, the tests and the fuzz targets. It is not a stable API.

pub mod cli;
#[cfg(any(test, feature = "fuzz"))]
#[path = "../fuzz/mod.rs"]
pub mod fuzz;
pub mod gate;

mod app;
mod audit;
mod call;
mod common;
mod config;
mod doctor;
mod gateway;
mod github;
mod http;
mod json;
mod links;
mod logging;
mod mcp;
mod metrics;
mod net;
mod oauth;
mod places;
mod privilege;
mod prompts;
mod quota;
mod redact;
mod runner;
mod settings_file;
mod store;
mod throttle;
mod tools;
mod wire;
mod worker;
mod workspace;
