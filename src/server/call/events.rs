//! What the trail has of a call.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::base::time::now;
use crate::protocol::error::Error;
use crate::protocol::error::Result;
use crate::server::audit::event::{Completion, Draft, Event};
use crate::server::audit::job_facts::Facts;
use crate::server::audit::{Change, REFUSAL};
use crate::server::oauth::client::Client;
use crate::server::services::Services;

/// A client has called a tool.
#[derive(Serialize, Deserialize)]
pub struct Call {
    pub tool: String,
    /// The arguments, as `summary` has shortened them.
    #[serde(default)]
    pub arguments: Map<String, Value>,
    /// The hash of the text that has in full what the call gave a job to run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub input: Option<String>,
}

impl Event for Call {
    const NAME: &str = "call";
}

#[derive(Serialize, Deserialize)]
pub struct CallResult {
    pub call: i64,
    pub tool: String,
    pub ms: i64,
    pub outcome: CallOutcome,
}

#[derive(Serialize, Deserialize)]
pub struct CallOutcome {
    #[serde(flatten)]
    pub facts: Facts,
    pub ok: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

impl Event for CallResult {
    const NAME: &str = "result";
}

impl Completion for CallResult {
    const REFERS_BY: &str = "call";
}

/// A call was turned away before it acted.
#[derive(Serialize, Deserialize)]
pub struct CallRefused {
    pub call: Call,
    pub reason: String,
}

impl Event for CallRefused {
    const NAME: &str = REFUSAL;
}

/// Records what a client is about to do, and that the client is active. It must not be done if this fails.
pub async fn record_intent(services: &Services, client: &str, event: &impl Event, more: Option<Change>) -> Result<i64> {
    let active = client.to_owned();
    let change = Arc::new(move |db: &_| {
        more.iter().try_for_each(|change| change(db))?;
        Client::mark_active(db, &active, now())
    });
    let recorded = services.audit.write(client, Draft::of(event), Some(change)).await;
    recorded.map_err(|error| Error::unavailable(format!("Nothing was done, because {error}. Tell the owner.")))
}
