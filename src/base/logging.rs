//! Logs go to journald when systemd runs the program, and otherwise to standard error.

use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

pub fn init() {
    // rmcp logs every request, with its payload at the lower levels.
    let filter = Targets::new().with_target("mcp_sandbox", Level::INFO);
    let journal = to_journal().then(|| tracing_journald::layer().ok()).flatten();
    let terminal =
        journal.is_none().then(|| tracing_subscriber::fmt::layer().with_target(false).with_writer(std::io::stderr));
    tracing_subscriber::registry().with(journal).with(terminal).with(filter).init();
}

/// Does nothing unless systemd runs the program.
pub fn notify_systemd(state: sd_notify::NotifyState<'_>) {
    if let Err(error) = sd_notify::notify(&[state]) {
        tracing::warn!("cannot notify systemd: {error}");
    }
}

/// The variable alone proves nothing: a desktop's terminal inherits it too.
pub fn to_journal() -> bool {
    let stream = rustix::fs::fstat(std::io::stderr()).map(|stderr| format!("{}:{}", stderr.st_dev, stderr.st_ino));
    stream.is_ok_and(|stream| std::env::var("JOURNAL_STREAM") == Ok(stream))
}
