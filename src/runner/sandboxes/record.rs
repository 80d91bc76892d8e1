//! `sandbox.json`: a sandbox's specification and id. The file's time of modification is that of the last use.
//!
//! It is written and synced under another name, and renamed once the sandbox is complete. So a directory with only
//! that other file was never given to anyone, and it is the one kind that may be removed unasked.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::Context;
use serde_json::{Map, Value};

use crate::base::fs::write_private;
use crate::base::time::Time;
use crate::protocol::error::Error;
use crate::protocol::names::SandboxId;
use crate::protocol::runner::Spec;
use crate::runner::backend::state_file::{RECORD as FILE, open};

const PENDING: &str = "sandbox.json.new";
const MAX_BYTES: u64 = 1 << 20;

pub struct Record {
    /// Records of format 1 have none.
    pub id: Option<SandboxId>,
    pub spec: Spec,
    pub last_use: Time,
}

/// Returns the file, which has yet to be synced.
pub fn write_pending(directory: &Path, id: &SandboxId, spec: &Spec) -> io::Result<File> {
    let mut file = File::create_new(directory.join(PENDING))?;
    file.write_all(&encode(id, spec)?)?;
    Ok(file)
}

/// Blocks until the change would survive a power cut.
pub fn replace(directory: &Path, id: &SandboxId, spec: &Spec) -> io::Result<()> {
    write_private(&directory.join(FILE), &encode(id, spec)?)
}

/// Blocks until the sandbox would survive a power cut.
pub fn commit(directory: &Path) -> io::Result<()> {
    std::fs::rename(directory.join(PENDING), directory.join(FILE))?;
    File::open(directory)?.sync_all()?;
    File::open(directory.join(".."))?.sync_all()
}

pub fn is_pending(directory: &Path) -> bool {
    directory.join(PENDING).exists() && matches!(directory.join(FILE).try_exists(), Ok(false))
}

pub fn read(directory: &Path) -> anyhow::Result<Record> {
    read_file(&directory.join(FILE))
}

/// The id of a sandbox that was never committed, if its record got that far.
pub fn pending_id(directory: &Path) -> Option<SandboxId> {
    read_file(&directory.join(PENDING)).ok()?.id
}

pub fn save_last_use(directory: &Path, time: Time) -> io::Result<()> {
    open(&directory.join(FILE))?.set_modified(UNIX_EPOCH + Duration::from_secs(time.max(0) as u64))
}

pub fn cannot_save(error: io::Error) -> Error {
    Error::internal(format!("The sandbox cannot be saved: {error}"))
}

fn encode(id: &SandboxId, spec: &Spec) -> serde_json::Result<Vec<u8>> {
    let mut fields: Map<String, Value> = serde_json::from_value(serde_json::to_value(spec)?)?;
    fields.insert("id".into(), id.to_string().into());
    serde_json::to_vec(&fields)
}

fn read_file(path: &Path) -> anyhow::Result<Record> {
    let mut bytes = Vec::new();
    let read = open(path).and_then(|file| (&file).take(MAX_BYTES).read_to_end(&mut bytes).and(file.metadata()));
    let metadata = read.with_context(|| format!("its {FILE} cannot be read"))?;
    let mut fields: Map<String, Value> =
        serde_json::from_slice(&bytes).with_context(|| format!("its {FILE} is damaged"))?;
    // Some records of format 1 have this field, which nothing uses any more.
    fields.remove("created");
    let unfit = || format!("its {FILE} is damaged, or from a newer release");
    let id = fields.remove("id").map(serde_json::from_value).transpose().with_context(unfit)?;
    let mut spec: Spec = serde_json::from_value(fields.into()).with_context(unfit)?;
    // Up to format 2, a record does not say what its sandbox needs.
    spec.needs.git |= !spec.repositories.is_empty();
    Ok(Record { id, spec, last_use: metadata.mtime() })
}
