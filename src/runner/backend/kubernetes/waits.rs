//! The slow steps that sandboxes wait for: how far each is, and a way to end it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use tokio_util::sync::CancellationToken;

use crate::base::sync::lock;
use crate::protocol::error::{Error, Result};
use crate::protocol::names::SandboxId;

#[derive(Clone, Default)]
pub struct Waits(Arc<Mutex<HashMap<SandboxId, (String, CancellationToken)>>>);

impl Waits {
    /// Its progress is kept until [`Self::end`].
    pub async fn run<T>(&self, id: &SandboxId, progress: &str, step: impl Future<Output = T>) -> Result<T> {
        let cancel = CancellationToken::new();
        lock(&self.0).insert(id.clone(), (progress.into(), cancel.clone()));
        cancel.run_until_cancelled(step).await.ok_or_else(|| Error::unavailable("The sandbox was stopped meanwhile."))
    }

    pub fn progress(&self, id: &SandboxId) -> Option<String> {
        lock(&self.0).get(id).map(|(progress, _)| progress.clone())
    }

    pub fn advance(&self, id: &SandboxId, progress: String) {
        lock(&self.0).entry(id.clone()).and_modify(|wait| wait.0 = progress);
    }

    pub fn end(&self, id: &SandboxId) {
        lock(&self.0).remove(id).inspect(|(_, cancel)| cancel.cancel());
    }
}
