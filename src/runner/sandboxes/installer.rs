//! Passes sandboxes' requests for packages on to the installer, and remembers which sets each sandbox uses.

use std::collections::HashSet;

use super::lifecycle::Sandbox;
use super::registry::Registry;
use super::sets::Sets;
use crate::base::time::now;
use crate::protocol::error::{Error, Kind, Result};
use crate::protocol::packages::{Fetch, Fetched, ServeIndex, SetId, TidyCache};
use crate::protocol::request::{Request, lost};
use crate::protocol::runner::State;
use crate::protocol::stream::Stream;
use crate::protocol::worker::{Access, Outbound};
use crate::runner::outbound::ForInstaller;

pub async fn serve(registry: &Registry, ForInstaller { from, kind, mut stream, _open }: ForInstaller) {
    let Some(sandbox) = registry.with_id(&from) else { return };
    // A sandbox that waits for packages is not idle.
    let Ok(_lease) = sandbox.lease(Access::IF_RUNNING, now()).await else { return };
    if matches!(kind, Outbound::Index) {
        // pip sees the reset, and names the index as the cause.
        let _ = relay_index(registry, stream).await;
        return;
    }
    let fetched = fetch(registry, &sandbox, &mut stream).await;
    let is_new = matches!(fetched, Ok(Some(Fetched { log: Some(_), .. })));
    stream.answer::<Fetch>(fetched);
    if is_new && let Err(error) = ask(registry, &TidyCache(sets_in_use(registry)), Access::IF_RUNNING).await {
        tracing::warn!("the cache of packages cannot be tidied: {error}");
    }
}

async fn fetch(registry: &Registry, sandbox: &Sandbox, stream: &mut Stream) -> Result<Option<Fetched>> {
    let request: Fetch = stream.request().await?;
    let fetched = tokio::select! {
        fetched = ask(registry, &request, Access::USE) => fetched?,
        () = stream.writer.abandoned() => return Err(lost()),
    };
    if let Some(Fetched { set, .. }) = &fetched {
        Sets::of(&sandbox.directory(), None).save(request.ecosystem, &[Some(set.clone()), request.in_use.clone()])?;
    }
    Ok(fetched)
}

async fn ask<R: Request>(registry: &Registry, request: &R, access: Access) -> Result<R::Reply> {
    let lease = registry.installer().lease(access, now()).await?;
    match lease.worker.exchange(request.encode()?, false).await {
        Ok((reply, _)) => reply.reply_to::<R>(),
        Err(error) if error.kind == Kind::OutcomeUnknown => {
            Err(Error::unavailable("The installer died while it fetched the packages. Try again."))
        }
        Err(error) => Err(error),
    }
}

async fn relay_index(registry: &Registry, stream: Stream) -> Result<()> {
    let lease = registry.installer().lease(Access::USE, now()).await?;
    let (reply, index) = lease.worker.exchange(ServeIndex.encode()?, true).await?;
    reply.reply_to::<ServeIndex>()?;
    stream.relay(index).await;
    Ok(())
}

/// A throw-away sandbox that has stopped is kept only for its files.
fn sets_in_use(registry: &Registry) -> Vec<SetId> {
    let mut all = registry.with_own();
    all.retain(|sandbox| !sandbox.is_throwaway() || sandbox.state(now()) != State::Stopped);
    let sets: HashSet<SetId> = all.iter().flat_map(|sandbox| Sets::all_of(&sandbox.directory())).collect();
    sets.into_iter().collect()
}
