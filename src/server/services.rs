//! The core's state, which every feature has.

use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use crate::base::time::now_ms;
use crate::protocol::error::Error;
use crate::protocol::error::Result;
use crate::server::audit::Audit;
use crate::server::audit::jobs::JobTable;
use crate::server::config::Config;
use crate::server::limits::throttle::Throttle;
use crate::server::notify::Notifier;
use crate::server::redact::Redactor;
use crate::server::store::Store;

pub struct Services {
    pub config: Arc<Config>,
    pub store: Store,
    pub audit: Audit,
    pub jobs: JobTable,
    pub notifier: Notifier,
    pub redactor: Redactor,
    /// Cancelled when the server is asked to stop.
    pub stopping: CancellationToken,
    pub transport: Transport,
    /// Each client's calls a minute.
    calls: Throttle,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Transport {
    Http,
    Stdio,
}

impl Services {
    pub fn open(config: Config, transport: Transport) -> anyhow::Result<Arc<Self>> {
        let store = Store::open(&config.state_dir())?;
        store.refill_reserves();
        let redactor = Redactor::default();
        Ok(Arc::new(Self {
            audit: Audit::start(&store, config.audit.keep_records.0)?,
            jobs: JobTable::open(&store)?,
            notifier: Notifier::open(&config, &store, &redactor)?,
            stopping: CancellationToken::new(),
            calls: Throttle::new(config.limits.calls_per_minute, 60),
            config: Arc::new(config),
            store,
            redactor,
            transport,
        }))
    }

    pub fn check_not_paused(&self) -> Result<()> {
        if self.store.is_paused() {
            return Err(Error::unavailable("The owner has paused all agent access. Stop, and tell the user."));
        }
        Ok(())
    }

    /// Takes one of a client's calls a minute.
    pub fn take_call(&self, client: &str) -> Result<()> {
        self.calls.take(client, now_ms()).map_err(|seconds| {
            let limit = self.config.limits.calls_per_minute;
            Error::retry_after(seconds, format!("This client is over its {limit} calls a minute."))
        })
    }
}
