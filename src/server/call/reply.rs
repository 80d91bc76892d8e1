//! What a tool returns.

use serde_json::Value;

use super::events::CallOutcome;
use super::extras::JobHandle;
use crate::base::text::clip;
use crate::protocol::error::{Error, Kind};
use crate::protocol::worker::{Block, Content};
use crate::server::audit::job_facts::Facts;

pub struct Reply {
    pub content: Content,
    pub structured: Option<Value>,
    /// Set if the call failed.
    pub failure: Option<Kind>,
    /// Set if the reply is about a job that has not ended.
    pub unfinished: Option<Box<Unfinished>>,
    /// What the trail keeps of it, beside whether it has failed.
    pub facts: Box<Facts>,
    /// The end of its job's output, if the server is to keep that.
    pub kept_output: Option<String>,
}

pub struct Unfinished {
    pub job: JobHandle,
    /// The call started it and wanted its result, so a client that can should go on waiting.
    pub is_awaited: bool,
    pub approval_url: Option<String>,
}

impl Reply {
    pub fn plain(text: String) -> Self {
        vec![Block::Text(text)].into()
    }

    /// Some clients show the model only the text, and some only the structure. Each has the whole result.
    pub fn both(text: String, structured: Value) -> Self {
        Self { structured: Some(structured), ..Self::plain(text) }
    }

    /// The text of the first block.
    pub fn text(&self) -> &str {
        if let Some(Block::Text(text)) = self.content.first() { text } else { "" }
    }

    pub fn with_facts(self, facts: Facts) -> Self {
        Self { facts: Box::new(facts), ..self }
    }

    /// What the audit trail keeps of a reply.
    pub fn outcome(&self) -> CallOutcome {
        // Of an error, that is only its first line: the rest may quote a file.
        let error = self.failure.map(|_| clip(self.text().lines().next().unwrap_or_default(), 300));
        CallOutcome { facts: Facts::clone(&self.facts).bounded(), ok: self.failure.is_none(), error }
    }
}

impl From<Content> for Reply {
    fn from(content: Content) -> Self {
        Self { content, structured: None, failure: None, unfinished: None, facts: Box::default(), kept_output: None }
    }
}

impl From<Error> for Reply {
    fn from(error: Error) -> Self {
        Self { failure: Some(error.kind), ..Self::plain(error.message) }
    }
}
