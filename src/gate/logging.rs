//! Production's own record of requests: the journal, or without one, a file in the state directory.

use std::os::unix::fs::OpenOptionsExt;

use anyhow::Context;
use tracing_subscriber::prelude::*;

use super::config::Config;
use super::disk;

const MAX_FILE: u64 = 8 << 20;

pub fn init(config: Option<&Config>) -> anyhow::Result<()> {
    if let Ok(journal) = tracing_journald::layer() {
        tracing_subscriber::registry().with(journal.with_syslog_identifier("mcp-sandbox-gate".into())).init();
    } else if let Some(config) = config {
        let path = config.ensure_state_dir()?.join("requests.log");
        if path.metadata().is_ok_and(|file| file.len() > MAX_FILE) {
            // If this fails, the file grows on, and the next request tries again.
            let _ = std::fs::rename(&path, path.with_extension("log.1"));
        }
        let file = match std::fs::File::options().create(true).append(true).mode(0o600).open(&path) {
            // A rollback must work on a full disk.
            Err(error) if disk::is_lack_of_space(&error) => return Ok(()),
            opened => opened.context("the gate cannot write its record")?,
        };
        tracing_subscriber::fmt().with_target(false).log_internal_errors(false).with_writer(file).init();
    }
    Ok(())
}
