//! Pause and revocation. They need no write to the database: on a full disk they bind at once, and are stored later.

use anyhow::Context;
use rusqlite::Connection;

use super::events::{Action, StoredLate};
use crate::base::time::now;
use crate::server::audit::{Audit, OWNER};
use crate::server::links::table;
use crate::server::oauth::client::Client;
use crate::server::store::{self, Stop, Store};

/// Once this returns, the stop binds every process that uses the state directory. Returns whether it is in the database.
pub async fn order(store: &Store, stop: Stop) -> anyhow::Result<bool> {
    let stored = stop.clone();
    let Err(error) = store.write(move |db| apply(db, &stored)).await else { return Ok(true) };
    store.waiting.add(&stop).with_context(|| format!("{error:#}, nor beside it"))?;
    tracing::warn!("the owner's stop is in force, and will be stored when that is possible: {error:#}");
    Ok(false)
}

/// Stores the stops that wait, and records each.
pub async fn settle(store: &Store, audit: &Audit) -> anyhow::Result<()> {
    for stop in store.waiting.all() {
        let stored = stop.clone();
        let subject = store.write(move |db| apply(db, &stored)).await?;
        if store.waiting.remove(&stop)? {
            let action = match stop {
                Stop::Pause => Action::Pause,
                Stop::Client(_) => Action::Revoke,
                Stop::Link(_) => Action::EndLink,
            };
            audit.note(OWNER, &StoredLate { action, id: subject }).await;
        }
    }
    Ok(())
}

/// Returns the id of the client or the link.
fn apply(db: &Connection, stop: &Stop) -> store::Result<Option<String>> {
    match stop {
        Stop::Pause => store::set(db, store::PAUSED, "yes").map(|()| None),
        Stop::Link(id) => table::revoke(db, id).map(|()| Some(id.clone())),
        Stop::Client(_) => {
            let mut ids = Client::authorized(db, now())?.into_iter().map(|(client, _)| client.id);
            ids.find(|id| Stop::client(id) == *stop).map(|id| Client::revoke(db, &id).map(|()| id)).transpose()
        }
    }
}
