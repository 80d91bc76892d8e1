//! `audit tail` and `audit verify`.

use std::io::{BufWriter, Write, stdout};
use std::ops::Range;
use std::time::Duration;

use anyhow::{anyhow, ensure};
use clap::Subcommand;

use crate::server::audit::chain::{self, Filter, Head};
use crate::server::config::{Config, DATABASE_FILE};
use crate::server::store::Store;

#[derive(Subcommand)]
pub enum Audit {
    /// Print the newest records
    Tail {
        #[arg(short = 'n', long, default_value_t = 50)]
        lines: u32,
        /// Keep printing new records
        #[arg(short, long)]
        follow: bool,
        /// One JSON object on each line
        #[arg(long)]
        json: bool,
        /// Only this client's records
        #[arg(long, value_name = "ID")]
        client: Option<String>,
        /// Only this kind of record, such as call, result or refusal
        #[arg(long)]
        event: Option<String>,
        /// Only records that hold this text
        #[arg(long, value_name = "TEXT")]
        grep: Option<String>,
    },
    /// Check that no record was changed or removed
    Verify {
        /// An "audit head" from the server's log. With it, a cut tail or a rebuilt chain is noticed too
        #[arg(long, value_name = "NUMBER:HASH")]
        head: Option<Head>,
    },
}

pub async fn audit(config: &Config, command: Audit) -> anyhow::Result<()> {
    let state = config.state_dir();
    ensure!(
        state.join(DATABASE_FILE).exists(),
        "{} has no audit trail. Pass the server's --config or --state-dir.",
        state.display()
    );
    let store = super::admin::open_store(config)?;
    match command {
        Audit::Verify { head } => {
            let head = store
                .read(|db| chain::verify(db, head.as_ref()))?
                .map_err(|finding| anyhow!("the audit trail is broken: {finding}"))?;
            Ok(writeln!(stdout(), "The audit trail is intact. Its head is {head}")?)
        }
        Audit::Tail { lines, follow, json, client, event, grep } => {
            let filter = Filter { client, event, text: grep };
            let end = store.read(Head::of)?.id + 1;
            let mut range = store.read(|db| chain::newest(db, &filter, 0..end, lines.into()))?;
            loop {
                print(&store, &filter, range.clone(), json)?;
                if !follow {
                    return Ok(());
                }
                tokio::time::sleep(Duration::from_millis(250)).await;
                range = range.end..store.read(Head::of)?.id + 1;
            }
        }
    }
}

/// A page at a time, so that neither a long trail nor a pager that waits holds memory or the database.
fn print(store: &Store, filter: &Filter, mut range: Range<i64>, json: bool) -> anyhow::Result<()> {
    let mut output = BufWriter::new(stdout());
    loop {
        let page = store.read(|db| chain::search(db, filter, range.clone(), 500))?;
        let Some(last) = page.last() else { return Ok(output.flush()?) };
        range.start = last.id + 1;
        for record in page {
            writeln!(output, "{}", if json { record.to_json().to_string() } else { record.to_string() })?;
        }
    }
}
