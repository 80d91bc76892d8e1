//! What every request shares.

use std::collections::BTreeMap;
use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use crate::audit::{self, Audit};
use crate::config::Config;
use crate::gateway::Gateway;
use crate::github::GitHub;
use crate::quota::Quotas;
use crate::redact::Redactor;
use crate::store::{self, Store};
use crate::tools::Toolbox;
use crate::workspace::Workspaces;

pub struct App {
    pub config: Arc<Config>,
    pub store: Store,
    pub audit: Audit,
    pub workspaces: Workspaces,
    pub gateways: BTreeMap<String, Arc<Gateway>>,
    pub github: GitHub,
    pub tools: Toolbox,
    pub redactor: Redactor,
    pub quotas: Quotas,
    pub metrics: crate::metrics::Metrics,

    /// Cancelled when the server is asked to stop.
    pub stopping: CancellationToken,
}

impl App {
    /// Opens the state and proves the isolation. Production need not be up.
    pub async fn start(config: Config) -> anyhow::Result<Arc<Self>> {
        // Keeps the server's memory and environment from other processes of its user.
        rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable)?;
        let config = Arc::new(config);
        let store = Store::open(&config.state_dir())?;
        store.reserve.refill();
        let mut redactor = Redactor::default();
        let mut gateways = BTreeMap::new();
        for (name, gateway) in &config.gateways {
            let key = crate::gateway::Key::open(&config, Some(gateway))?;
            redactor.add(&key.text);
            gateways.insert(name.0.clone(), Arc::new(Gateway::new(&name.0, gateway, key, &store)));
        }
        let app = Arc::new(Self {
            audit: Audit::start(&store, config.audit.keep_records.0)?,
            workspaces: Workspaces::new(config.clone()),
            github: GitHub::open(&config, &mut redactor)?,
            tools: Toolbox::new(&config),
            quotas: Quotas::new(&config.limits),
            metrics: Default::default(),

            stopping: CancellationToken::new(),
            config,
            store,
            gateways,
            redactor,
        });
        if app.config.isolation {
            app.workspaces.check_isolation().await?;
        } else {
            tracing::warn!(
                "--no-isolation: the agent can read and change all that its user can. \
                 Unless the server was started as root, that includes the tokens, the password, \
                 the gateway key and the configuration, so scopes and the audit trail bind nobody."
            );
            app.workspaces.welcome().await?;
        }
        let ticking = app.clone();
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(audit::TICK).await;
                ticking.store.reserve.refill();
                ticking.audit.tick().await;
                ticking.charge_running_jobs().await;
            }
        });
        Ok(app)
    }

    /// It is in the store, so that it binds `stdio` too, and outlasts a restart. If that cannot be read, assume so.
    pub fn is_paused(&self) -> bool {
        self.store
            .read(|db| store::setting(db, store::PAUSED))
            .map_or(true, |paused| paused.is_some_and(|paused| paused == "yes"))
    }

    async fn charge_running_jobs(&self) {
        if self.quotas.run_time.has_running()
            && let Ok(jobs) = self.workspaces.jobs(true).await
        {
            let alive: Vec<String> = jobs.into_iter().filter(|(_, job)| job.is_alive()).map(|(name, _)| name).collect();
            self.quotas.run_time.settle(&alive, crate::common::now_ms());
        }
    }

    pub async fn finish(&self) {
        self.audit.tick().await;
        self.workspaces.close().await;
    }
}
