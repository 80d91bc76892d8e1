//! `audit tail` and `audit verify`.

use std::io::{Write, stdout};
use std::time::Duration;

use anyhow::{anyhow, ensure};
use clap::Subcommand;

use crate::audit::chain::{self, Filter, Head};
use crate::config::Config;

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
        state.join(crate::store::FILE).exists(),
        "{} has no audit trail. Pass the server's --config or --state-dir.",
        state.display()
    );
    let store = super::admin::open(config)?;
    match command {
        Audit::Verify { head } => {
            let head = store
                .read(|db| chain::verify(db, head.as_ref()))?
                .map_err(|finding| anyhow!("the audit trail is broken: {finding}"))?;
            Ok(writeln!(stdout(), "The audit trail is intact. Its head is {head}")?)
        }
        Audit::Tail { lines, follow, json, client, event, grep } => {
            let (filter, mut from, mut limit) = (Filter { client, event, text: grep }, 0, i64::from(lines));
            loop {
                let end = store.read(Head::of)?.id + 1;
                for record in store.read(|db| chain::search(db, &filter, from..end, limit))? {
                    writeln!(stdout(), "{}", if json { record.to_json().to_string() } else { record.to_string() })?;
                }
                if !follow {
                    return Ok(());
                }
                (from, limit) = (end, i64::MAX);
                tokio::time::sleep(Duration::from_millis(250)).await;
            }
        }
    }
}
