//! Git LFS for a job. It is told to transfer each object here, so it sees none of upstream's links or headers.

use std::io;

use axum::body::{Body, to_bytes};
use futures_util::TryStreamExt;
use serde::Deserialize;
use serde_json::{Value, json};

use super::access::Access;
use crate::base::json::with;
use crate::base::text::one_line;
use crate::protocol::error::{Error, Result};
use crate::server::git::events;
use crate::server::git::repository::{LfsObject, Operation, Plan};

const MAX_REQUEST: usize = 1 << 20;
/// git-lfs sends 100 at a time.
const MAX_OBJECTS: usize = 1000;

#[derive(Deserialize)]
struct Batch {
    operation: Operation,
    objects: Vec<LfsObject>,
    #[serde(rename = "ref")]
    reference: Option<Reference>,
}

#[derive(Deserialize)]
struct Reference {
    name: String,
}

/// `base` is the URL, as the job sees it, below which the objects are.
pub async fn batch(access: &Access, base: &str, body: Body) -> Result<Body> {
    let batch = to_bytes(body, MAX_REQUEST).await.ok().and_then(|body| serde_json::from_slice::<Batch>(&body).ok());
    let Batch { operation, objects, reference } = batch
        .filter(|batch| batch.objects.len() <= MAX_OBJECTS)
        .ok_or_else(|| Error::invalid(format!("This is not a Git LFS batch of up to {MAX_OBJECTS} objects.")))?;
    let reference = reference.map(|reference| reference.name).filter(|name| name.starts_with("refs/"));
    let outcomes = ask(access, operation, &objects, reference.as_deref()).await?;
    let answer = |(object, outcome): (&LfsObject, Result<bool>)| {
        let action = json!({ operation.name(): { "href": format!("{base}{}/{}", object.oid, object.size) } });
        let more = match outcome {
            Ok(is_needed) => json!({ "authenticated": true, "actions": is_needed.then_some(action) }),
            Err(error) => json!({ "error": { "code": 404, "message": error.message } }),
        };
        with(json!(object), more)
    };
    let objects: Value = objects.iter().zip(outcomes).map(answer).collect();
    Ok(json!({ "transfer": "basic", "objects": objects }).to_string().into())
}

/// `name` is the object's id and size, as [`batch`] has put them into its URL.
pub async fn download(access: &Access, name: &str) -> Result<Body> {
    let object = object(name)?;
    let plan = plan(access, Operation::Download, &object).await?;
    let content = access.repository.lfs.download(&plan).await;
    Ok(Body::from_stream(audit_failure(access, Operation::Download, &object, content).await?))
}

pub async fn upload(access: &Access, name: &str, body: Body) -> Result<Body> {
    let object = object(name)?;
    check(access, Operation::Upload, std::slice::from_ref(&object), None)?;
    let plan = plan(access, Operation::Upload, &object).await?;
    let stored = access.repository.lfs.upload(&plan, &object, body.into_data_stream().map_err(io::Error::other)).await;
    audit_failure(access, Operation::Upload, &object, stored).await.map(|()| Body::empty())
}

/// The trail has the batch already. A transfer costs no quota, so a flood of failures is only counted.
async fn audit_failure<T>(access: &Access, operation: Operation, object: &LfsObject, result: Result<T>) -> Result<T> {
    if let Err(error) = &result {
        let event = access.event(recorded_as(operation)).objects(std::slice::from_ref(&object.oid)).error(Some(error));
        access.git.services.audit.note_limited(&access.ticket.client, &event).await;
    }
    result
}

async fn plan(access: &Access, operation: Operation, object: &LfsObject) -> Result<Plan> {
    let lfs = &access.repository.lfs;
    if let Some(plan) = lfs.take_plan(operation, object) {
        return Ok(plan);
    }
    ask(access, operation, std::slice::from_ref(object), None)
        .await?
        .into_iter()
        .try_for_each(|outcome| outcome.map(drop))?;
    lfs.take_plan(operation, object).ok_or_else(|| Error::retry_after(1, "Too many Git LFS objects are under way."))
}

async fn ask(
    access: &Access,
    operation: Operation,
    objects: &[LfsObject],
    reference: Option<&str>,
) -> Result<Vec<Result<bool>>> {
    access.take_quota(recorded_as(operation)).await?;
    let ids: Vec<String> = objects.iter().map(|object| one_line(&object.oid, 64)).collect();
    let event = access.event(recorded_as(operation)).objects(&ids);
    if let Err(error) = check(access, operation, objects, reference) {
        access.record(event.refused(&error)).await?;
        return Err(error);
    }
    // Asking changes nothing upstream, so the record can have the answer.
    let outcomes = access.repository.lfs.batch(operation, objects, reference).await;
    let error =
        outcomes.as_ref().map_or_else(Some, |outcomes| outcomes.iter().find_map(|outcome| outcome.as_ref().err()));
    access.record(event.error(error)).await?;
    outcomes
}

fn check(access: &Access, operation: Operation, objects: &[LfsObject], reference: Option<&str>) -> Result<()> {
    let is_oid = |oid: &str| oid.len() == 64 && oid.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
    if !objects.iter().all(|object| is_oid(&object.oid)) {
        return Err(Error::invalid("A Git LFS object's id is its SHA-256, in 64 hexadecimal digits."));
    }
    if operation == Operation::Download {
        return Ok(());
    }
    let rules = &access.repository.rules;
    access.check_may_write()?;
    // git-lfs uploads before git pushes. Without this, a refused push would leave its objects upstream.
    reference.map(|name| rules.check_ref(name)).transpose()?;
    if let Some(large) = objects.iter().find(|object| object.size > rules.max_push_bytes) {
        return Err(
            rules.file_too_large(&format!("The Git LFS file {}, which `git lfs ls-files --long` names,", large.oid))
        );
    }
    Ok(())
}

fn object(name: &str) -> Result<LfsObject> {
    let parsed =
        name.split_once('/').and_then(|(oid, size)| Some(LfsObject { oid: oid.into(), size: size.parse().ok()? }));
    parsed.ok_or_else(|| Error::not_found("There is no such Git LFS object."))
}

fn recorded_as(operation: Operation) -> events::Operation {
    match operation {
        Operation::Download => events::Operation::LfsDownload,
        Operation::Upload => events::Operation::LfsUpload,
    }
}
