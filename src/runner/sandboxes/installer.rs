//! Passes sandboxes' requests for packages on to the installer, and remembers which sets each sandbox uses.

use std::io::{self, Read};
use std::path::PathBuf;

use super::lifecycle::Sandbox;
use super::record;
use super::registry::Registry;
use crate::base::fs::replace_file;
use crate::base::time::now;
use crate::protocol::error::{Error, Kind, Result};
use crate::protocol::packages::{Ecosystem, Fetch, Fetched, ServeIndex, SetId, TidyCache};
use crate::protocol::request::{Request, lost};
use crate::protocol::runner::{SandboxRef, State};
use crate::protocol::stream::Stream;
use crate::protocol::worker::{Access, Outbound};
use crate::runner::outbound::ForInstaller;

pub async fn serve(registry: &Registry, ForInstaller { from, kind, mut stream, _open }: ForInstaller) {
    let Ok(sandbox) = registry.get(&SandboxRef::Id(from)) else { return };
    // A sandbox that waits for packages is not idle.
    let Ok(_lease) = sandbox.lease(Access::WATCH, now()).await else { return };
    if matches!(kind, Outbound::Index) {
        // pip sees the reset, and names the index as the cause.
        let _ = relay_index(registry, stream).await;
        return;
    }
    let fetched = fetch(registry, &sandbox, &mut stream).await;
    let is_new = matches!(fetched, Ok(Some(Fetched { log: Some(_), .. })));
    stream.answer::<Fetch>(fetched);
    if is_new && let Err(error) = ask(registry, &TidyCache(sets_in_use(registry)), Access::WATCH).await {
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
        let sets = serde_json::to_vec(&[Some(set), request.in_use.as_ref()]).map_err(io::Error::from);
        sets.and_then(|sets| replace_file(&sets_file(sandbox, request.ecosystem), &sets))
            .map_err(record::cannot_save)?;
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
    let mut sets = Vec::new();
    for (_, sandbox) in registry.all() {
        if !sandbox.is_throwaway() || sandbox.state(now()) != State::Stopped {
            let files = Ecosystem::ALL.into_iter().filter_map(|kind| record::open(&sets_file(&sandbox, kind)).ok());
            let lists = files.filter_map(|file| serde_json::from_reader::<_, [Option<SetId>; 2]>(file.take(1024)).ok());
            sets.extend(lists.flatten().flatten());
        }
    }
    sets
}

fn sets_file(sandbox: &Sandbox, ecosystem: Ecosystem) -> PathBuf {
    sandbox.directory().join(format!("{}-sets.json", ecosystem.name()))
}
