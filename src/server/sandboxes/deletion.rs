//! Deletes a named sandbox: because a call or the owner names it, or because it has passed `sandboxes.max_age_days`.
//!
//! Its age is the time for which it has gone unused while a server ran. So neither downtime, nor a backup that is
//! restored, nor a clock that jumps makes it any older.

use std::sync::Arc;
use std::time::Duration;

use rusqlite::{Connection, OptionalExtension, params};
use serde::{Deserialize, Serialize};

use super::state::Sandboxes;
use crate::base::time::{Time, now};
use crate::protocol::error::Result;
use crate::protocol::names::SandboxName;
use crate::protocol::runner::{Delete, Expire, List, SandboxInfo, SandboxRef, State};
use crate::protocol::worker::Reason;
use crate::server::audit::OWNER;
use crate::server::audit::activity::{Activity, Category};
use crate::server::audit::event::{Event, Stored};
use crate::server::limits::deadline::Deadline;
use crate::server::names::Workspace;
use crate::server::store;
use crate::server::workspaces::job_watch;
use crate::server::workspaces::state::{HasRunner, Workspaces};

const INTERVAL_SECONDS: Time = 300;

/// A sandbox was deleted for its age.
#[derive(Serialize, Deserialize)]
pub struct Expired {
    sandbox: SandboxName,
    days: i64,
}

impl Event for Expired {
    const NAME: &str = "expiry";

    fn activity(self, _: &Stored<'_>) -> store::Result<Option<Activity>> {
        let subject = format!("Unused for max_age_days, which is {}", self.days);
        let activity = Activity::new(Category::Other, "A sandbox was deleted", subject);
        Ok(Some(Activity { workspaces: vec![Workspace::Sandbox(self.sandbox)], ..activity }))
    }
}

/// A deletion needs no write to succeed. `reason` is what the records of the jobs that it ends say.
pub async fn delete(sandboxes: &Sandboxes, sandbox: &SandboxInfo, reason: Reason, deadline: Deadline) -> Result<()> {
    if let Err(error) =
        job_watch::before_deletion(&sandboxes.workspaces, &Workspace::Sandbox(sandbox.name.clone()), reason).await
    {
        tracing::warn!("how the jobs of sandbox {} ended is not known: {error}", sandbox.name);
    }
    forget_links(sandboxes, sandbox).await;
    sandboxes.runner().ask(&Delete(SandboxRef::Id(sandbox.id.clone())), deadline).await
}

/// When the sandbox will be deleted, if it is not used and the server keeps running.
pub fn deletes_at(sandboxes: &Sandboxes, sandbox: &SandboxInfo) -> Option<Time> {
    let max_age = max_age(sandboxes).filter(|_| can_age(sandbox))?;
    let counted = sandboxes.workspaces.services.store.read(|db| counted_from(db, sandbox)).ok().flatten();
    Some(counted.unwrap_or_else(now) + max_age)
}

/// Runs for as long as the server does.
pub async fn watch_ages(sandboxes: Arc<Sandboxes>) {
    let Some(max_age) = max_age(&sandboxes) else { return };
    loop {
        if let Err(error) = delete_unused(&sandboxes, max_age).await {
            tracing::warn!("the sandboxes' ages are counted next time: {error:#}");
        }
        tokio::time::sleep(Duration::from_secs(INTERVAL_SECONDS as u64)).await;
    }
}

async fn delete_unused(sandboxes: &Sandboxes, max_age: Time) -> anyhow::Result<()> {
    let Workspaces { services, runner, .. } = &*sandboxes.workspaces;
    let mut aging = runner.ask(&List, Deadline::usual()).await?;
    aging.retain(can_age);
    let uses: Vec<(String, Time)> = aging.iter().map(|info| (info.id.to_string(), info.last_use)).collect();
    // While the agent is paused, nothing can be used.
    let step = if services.store.is_paused() { 0 } else { INTERVAL_SECONDS };
    let ages = services.store.write(move |db| count(db, &uses, step, now())).await?;
    for (sandbox, _) in aging.iter().zip(ages).filter(|(_, age)| *age >= max_age) {
        let expire = Expire { sandbox: sandbox.id.clone(), last_use: sandbox.last_use };
        if runner.ask(&expire, Deadline::usual()).await? {
            let expired = Expired { sandbox: sandbox.name.clone(), days: sandboxes.settings.sandboxes.max_age_days.0 };
            services.audit.note(OWNER, &expired).await;
            forget_links(sandboxes, sandbox).await;
        }
    }
    Ok(())
}

/// Adds the time since the last count to each sandbox's age, but at most `step`. Returns the ages.
fn count(db: &Connection, uses: &[(String, Time)], step: Time, now: Time) -> store::Result<Vec<Time>> {
    let mut count = db.prepare(
        "INSERT INTO unused VALUES (?1, ?2, 0, ?3) ON CONFLICT DO UPDATE
         SET seconds = iif(last_use = ?2, seconds + max(0, min(?3 - counted, ?4)), 0), last_use = ?2, counted = ?3
         RETURNING seconds",
    )?;
    let ages = uses.iter().map(|(id, last_use)| count.query_row(params![id, last_use, now, step], |row| row.get(0)));
    let ages = ages.collect::<store::Result<_>>()?;
    db.execute("DELETE FROM unused WHERE counted != ?", [now])?;
    Ok(ages)
}

/// The time from which the sandbox would have its age, had a server run all along.
fn counted_from(db: &Connection, sandbox: &SandboxInfo) -> store::Result<Option<Time>> {
    let mut query = db.prepare_cached("SELECT counted - seconds FROM unused WHERE sandbox = ? AND last_use = ?")?;
    query.query_row(params![sandbox.id.to_string(), sandbox.last_use], |row| row.get(0)).optional()
}

fn max_age(sandboxes: &Sandboxes) -> Option<Time> {
    Some(sandboxes.settings.sandboxes.max_age_days.0 * 86_400).filter(|&seconds| seconds > 0)
}

/// Nothing is known of a broken sandbox's use, so it waits for a person. The runner removes throw-away ones.
fn can_age(sandbox: &SandboxInfo) -> bool {
    !sandbox.is_throwaway() && !matches!(sandbox.state, State::Broken { .. })
}

/// Links that stay lead nowhere, and go before another sandbox can get that name.
async fn forget_links(sandboxes: &Sandboxes, sandbox: &SandboxInfo) {
    if let Err(error) = async { sandboxes.others()?.forget_links(&sandbox.name).await }.await {
        tracing::warn!("sandbox {}: {error}", sandbox.name);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_age_grows_only_while_a_server_counts_and_starts_again_with_each_use() {
        let db = store::in_memory();
        let age = |last_use, now| count(&db, &[("a".into(), last_use)], 300, now).unwrap()[0];
        assert_eq!([age(0, 9000), age(0, 9300), age(0, 9400)], [0, 300, 400]);
        // A long downtime, a clock that is set back, and a use.
        assert_eq!([age(0, 999_999), age(0, 5000), age(1, 5300)], [700, 700, 0]);
    }
}
