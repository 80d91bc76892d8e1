//! The slow steps that sandboxes wait for: how far each is, and a way to end it.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::protocol::error::{Error, Result};
use crate::protocol::names::SandboxId;

#[derive(Clone, Default)]
pub struct Waits(Arc<Mutex<HashMap<SandboxId, Wait>>>);

struct Wait {
    progress: String,
    cancel: CancellationToken,
}

impl Waits {
    /// Runs the step, unless [`Self::end`] cancels it. Its progress stays visible until that is called.
    pub async fn run<T>(&self, id: &SandboxId, progress: &str, step: impl Future<Output = T>) -> Result<T> {
        let cancel = CancellationToken::new();
        self.0.lock().insert(id.clone(), Wait { progress: progress.into(), cancel: cancel.clone() });
        cancel.run_until_cancelled(step).await.ok_or_else(|| Error::unavailable("The sandbox was stopped meanwhile."))
    }

    pub fn progress(&self, id: &SandboxId) -> Option<String> {
        self.0.lock().get(id).map(|wait| wait.progress.clone())
    }

    pub fn advance(&self, id: &SandboxId, progress: String) {
        if let Some(wait) = self.0.lock().get_mut(id) {
            wait.progress = progress;
        }
    }

    pub fn end(&self, id: &SandboxId) {
        if let Some(wait) = self.0.lock().remove(id) {
            wait.cancel.cancel();
        }
    }
}
