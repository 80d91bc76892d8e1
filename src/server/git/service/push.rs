//! A push: received into quarantine, checked, recorded, and only then sent upstream.
//!
//! The server answers as `git receive-pack` would. That program needs a hook to apply the rules, and would write to the
//! mirror.

use std::io;
use std::sync::Arc;

use axum::body::Body;
use bytes::Bytes;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};

use super::access::Access;
use super::fetch::refresh;
use super::packets::{Commands, FLUSH, malformed, packet, side_band};
use crate::protocol::error::{Error, Kind, Result};
use crate::server::call::events::record_intent;
use crate::server::git::events::{GitOperation, Operation, PushResult};
use crate::server::git::repository::{Checked, NO_ID, Quarantine, Update};
use crate::server::services::Services;

/// Without `delete-refs`, git would refuse a deletion itself, and give no advice.
const CAPABILITIES: &str = "report-status delete-refs side-band-64k quiet atomic ofs-delta object-format=sha1";
const MAX_COMMANDS: usize = 1 << 20;

pub async fn advertise(access: &Access) -> Result<Body> {
    if let Err(error) = access.check_may_write() {
        access.take_quota(Operation::Push).await?;
        access.record(access.event(Operation::Push).refused(&error)).await?;
        return Err(error);
    }
    let refs = refresh(access).await?;
    let mut lines = refs.ids.iter().map(|(name, id)| format!("{id} {name}"));
    let first = lines.next().unwrap_or(format!("{NO_ID} capabilities^{{}}"));
    let mut reply =
        [&packet("# service=git-receive-pack\n"), FLUSH, &packet(format!("{first}\0{CAPABILITIES}\n"))].concat();
    reply.extend(lines.flat_map(|line| packet(line + "\n")));
    reply.extend(FLUSH);
    Ok(reply.into())
}

pub async fn receive_pack(access: &Access, body: Body) -> Result<Body> {
    let mut body = body.into_data_stream().map_err(io::Error::other);
    let mut start = Vec::new();
    let mut commands = Commands::default();
    while !commands.parse_more(&start)? {
        if start.len() > MAX_COMMANDS {
            return Err(Error::limit("The push has too many refs. Push only the branches that you have changed."));
        }
        start.extend(body.try_next().await.ok().flatten().ok_or_else(malformed)?);
    }
    // Before a large push, git sends an empty one to see whether it is let in.
    if commands.updates.is_empty() {
        return Ok(Body::empty());
    }
    let mut pack = stream::iter([Ok(start.split_off(commands.length).into())]).chain(body);
    let outcome = push(access, &commands.updates, &mut pack).await;
    // git reads no answer until it has sent everything.
    while let Some(Ok(_)) = pack.next().await {}
    Ok(report(&commands, outcome).into())
}

async fn push(
    access: &Access,
    updates: &[Update],
    pack: &mut (impl Stream<Item = io::Result<Bytes>> + Unpin),
) -> Result<Vec<String>> {
    let Access { git, repository, ticket, .. } = access;
    access.take_quota(Operation::Push).await?;
    let checked = async {
        access.check_may_write()?;
        repository.rules.check_updates(updates)?;
        let refs = repository.refresh().await?;
        let quarantine = Quarantine::new(repository)?;
        quarantine.receive(pack).await?;
        let checked = quarantine.check(&refs, updates.to_vec()).await?;
        access.check().await.map(|()| checked)
    };
    match checked.await {
        Ok(checked) => forward(&git.services, &ticket.client, Some(&ticket.job), checked).await,
        Err(error) => {
            access.record(access.event(Operation::Push).updates(updates).refused(&error)).await?;
            Err(error)
        }
    }
}

/// Records a push, sends it upstream, and records the outcome. Returns what upstream said.
pub async fn forward(services: &Arc<Services>, client: &str, job: Option<&str>, push: Checked) -> Result<Vec<String>> {
    let services = services.clone();
    let client = client.to_owned();
    let repository = push.repository().name.clone();
    let event = GitOperation::new(Operation::Push, &repository, job).updates(&push.updates).commits(&push.commits);
    // Once it has begun, it is not broken off for a client that leaves, so that the trail has its outcome.
    let sent = tokio::spawn(async move {
        let number = record_intent(&services, &client, &event, None).await?;
        let sent = push.send().await;
        let error = sent.as_ref().err().map(|error| error.message.clone());
        services.audit.note(&client, &PushResult { repository, push: number, ok: sent.is_ok(), error }).await;
        sent
    });
    sent.await.unwrap_or_else(|_| Err(Error::outcome_unknown("The server failed in mid-push. Push again.")))
}

fn report(commands: &Commands, outcome: Result<Vec<String>>) -> Vec<u8> {
    let mut status = packet("unpack ok\n");
    for Update { name, .. } in &commands.updates {
        status.extend(packet(match &outcome {
            Ok(_) => format!("ok {name}\n"),
            Err(error) if !commands.has_side_band => format!("ng {name} {}\n", error.message),
            Err(error) if error.kind == Kind::OutcomeUnknown => format!("ng {name} the outcome is unknown\n"),
            Err(_) => format!("ng {name} nothing was pushed, for the reason above\n"),
        }));
    }
    status.extend(FLUSH);
    if !commands.has_side_band {
        return status;
    }
    let lines: String =
        outcome.unwrap_or_else(|error| vec![error.message]).iter().flat_map(|line| [line, "\n"]).collect();
    [&side_band(2, lines.as_bytes()), &side_band(1, &status), FLUSH].concat()
}
