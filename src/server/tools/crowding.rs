//! Says which workspace is at fault when a process cannot be started. All of them draw on one limit of the host's.

use std::time::Duration;

use crate::protocol::error::{Error, Hint};
use crate::protocol::runner::{Busiest, Tasks};
use crate::server::deadline::Deadline;
use crate::server::oauth::grant::Caller;
use crate::server::oauth::scope::Scope;
use crate::server::services::Services;

/// A workspace with fewer processes and threads than this is not the cause.
const MANY: u64 = 20;

/// Other errors are returned as they are.
pub async fn explain_error(services: &Services, caller: &Caller, error: Error) -> Error {
    if error.hint != Some(Hint::FewerTasks) {
        return error;
    }
    match busiest(services, caller).await {
        Some(sentence) => error.suffix(&sentence),
        None => error,
    }
}

/// A sentence that names the workspace with the most processes and threads.
pub async fn busiest(services: &Services, caller: &Caller) -> Option<String> {
    let busiest = services.runner.ask(&Busiest, Deadline::after(Duration::from_secs(3))).await.ok()?;
    let Tasks { sandbox, used } = busiest.filter(|tasks| tasks.used.count >= MANY)?;
    let workspace = match sandbox {
        Some(name) => format!("The sandbox {name}"),
        None if caller.scopes.allows(Scope::Host) => "The host workspace".into(),
        None => "The host workspace, which this token cannot use,".into(),
    };
    let limit = used.limit.map(|limit| format!(", and may have {limit}")).unwrap_or_default();
    Some(format!("{workspace} has the most processes and threads on this host: it has {}{limit}.", used.count))
}
