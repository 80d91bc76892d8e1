//! The settings that a server has sent, and which server may replace them.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;

use crate::protocol::error::{Error, Result};
use crate::protocol::runner::Settings;

/// How long a new server waits for the connection of the one before it to end.
const HANDOVER: Duration = Duration::from_secs(1);

#[derive(Clone, Default)]
pub struct SharedSettings {
    current: Arc<Mutex<Option<Arc<Settings>>>>,
    owner: Arc<tokio::sync::Mutex<()>>,
}

/// While one connection holds this, no other can replace the settings.
pub struct Ownership {
    _guard: OwnedMutexGuard<()>,
}

impl SharedSettings {
    pub fn get(&self) -> Result<Arc<Settings>> {
        self.current.lock().clone().ok_or_else(|| Error::unavailable("No server has configured the runner yet."))
    }

    pub async fn set_as_owner(&self, settings: Settings) -> Option<Ownership> {
        let guard = tokio::time::timeout(HANDOVER, self.owner.clone().lock_owned()).await.ok()?;
        *self.current.lock() = Some(Arc::new(settings));
        Some(Ownership { _guard: guard })
    }

    pub fn has_owner(&self) -> bool {
        self.owner.try_lock().is_err()
    }

    /// Returns whether they were set.
    pub fn set_if_unset(&self, settings: Settings) -> bool {
        let mut current = self.current.lock();
        let is_unset = current.is_none();
        if is_unset {
            *current = Some(Arc::new(settings));
        }
        is_unset
    }
}
