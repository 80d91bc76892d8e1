//! What every request shares.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use serde_json::Value;
use tokio_util::sync::CancellationToken;

use crate::base::time::{now, now_ms};
use crate::protocol::error::Error;
use crate::protocol::runner::Hello;
use crate::server::audit::{self, Audit, Change};
use crate::server::config::{Config, PublicUrl};
use crate::server::deadline::Deadline;
use crate::server::gate_client::Gateway;
use crate::server::git::{Repositories, Tickets};
use crate::server::github::GitHub;
use crate::server::images::Images;
use crate::server::job_table::JobTable;
use crate::server::limits::quota::Quotas;
use crate::server::notify::Notifier;
use crate::server::oauth::client::Client;
use crate::server::redact::Redactor;
use crate::server::runner_client::{AllJobs, Role, Runner, check_isolation, live_jobs};
use crate::server::store::Store;

pub struct Services {
    pub config: Arc<Config>,
    pub store: Store,
    pub audit: Audit,
    pub jobs: JobTable,
    /// Held while a job's new status is stored.
    pub job_change: tokio::sync::Mutex<()>,
    pub notifier: Notifier,
    pub runner: Arc<Runner>,
    pub images: Arc<Images>,
    pub gateways: BTreeMap<String, Arc<Gateway>>,
    pub repositories: Repositories,
    pub tickets: Tickets,
    pub github: GitHub,
    pub redactor: Redactor,
    pub quotas: Quotas,
    pub metrics: crate::server::metrics::Metrics,
    /// Cancelled when the server is asked to stop.
    pub stopping: CancellationToken,
    transport: Transport,
}

#[derive(Clone, Copy)]
pub enum Transport {
    Http,
    Stdio,
}

impl Services {
    /// Opens the state and proves the isolation. Production need not be up.
    pub async fn start(config: Config, transport: Transport) -> anyhow::Result<Arc<Self>> {
        // Keeps the server's memory and environment from other processes of its user.
        rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable)?;
        let config = Arc::new(config);
        let store = Store::open(&config.state_dir())?;
        store.refill_reserves();
        let role = match transport {
            Transport::Http => Role::Owner,
            Transport::Stdio => Role::Guest,
        };
        let mut redactor = Redactor::default();
        let mut gateways = BTreeMap::new();
        for (name, gateway) in &config.gateways {
            let key = config.key(Some(gateway))?;
            redactor.add(&key.text);
            gateways.insert(name.0.clone(), Arc::new(Gateway::new(&name.0, gateway, key, &store)));
        }
        let runner = Arc::new(Runner::new(config.clone(), role));
        #[cfg(feature = "kubernetes")]
        if let Some(cluster) = crate::server::cluster::Cluster::open(&config, &store).await? {
            tokio::spawn(cluster.serve(runner.clone()));
        }
        let services = Arc::new(Self {
            audit: Audit::start(&store, config.audit.keep_records.0)?,
            jobs: JobTable::open(&store)?,
            job_change: Default::default(),
            notifier: Notifier::open(&config, &store, &mut redactor)?,
            images: Images::open(config.clone(), runner.clone(), store.clone(), &mut redactor)?,
            runner,
            repositories: Repositories::open(&config, &mut redactor)?,
            tickets: Tickets::open(&store, config.has_repositories()).await?,
            github: GitHub::open(&config)?,
            quotas: Quotas::new(&config.limits),
            metrics: Default::default(),
            stopping: CancellationToken::new(),
            transport,
            config,
            store,
            gateways,
            redactor,
        });
        if services.config.host_pod().is_some() {
            // None of the agent's code runs here, and the server must start while the cluster is down.
            services.runner.session().await?;
        } else if services.config.isolation {
            check_isolation(&services.runner, &services.config).await?;
        } else {
            tracing::warn!(
                "--no-isolation: the agent can read and change all that its user can. \
                 Unless the server was started as root, that includes the tokens, the password, \
                 the gateway key and the configuration, so scopes and the audit trail bind nobody."
            );
            services.runner.session().await?;
        }
        if role == Role::Owner {
            services.repositories.remove_unlisted();
        }
        let ticking = services.clone();
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(audit::TICK).await;
                ticking.store.refill_reserves();
                ticking.audit.tick().await;
                ticking.charge_running_jobs().await;
            }
        });
        Ok(services)
    }

    pub fn check_not_paused(&self) -> Result<(), Error> {
        if self.store.is_paused() {
            return Err(Error::unavailable("The owner has paused all agent access. Stop, and tell the user."));
        }
        Ok(())
    }

    /// Takes one of a client's calls a minute.
    pub fn take_call(&self, client: &str) -> Result<(), Error> {
        self.quotas.calls.take(client, now_ms()).map_err(|seconds| {
            let limit = self.config.limits.calls_per_minute;
            Error::retry_after(seconds, format!("This client is over its {limit} calls a minute."))
        })
    }

    /// Whether this is `stdio`, and the HTTP server runs too. That is so if the runner has it for its owner.
    pub async fn is_beside_server(&self) -> bool {
        matches!(self.transport, Transport::Stdio)
            && self.runner.ask(&Hello, Deadline::usual()).await.is_ok_and(|runner| runner.has_owner)
    }

    /// Where the HTTP server is, if it runs.
    pub async fn running_public_url(&self) -> Option<PublicUrl> {
        let runs = matches!(self.transport, Transport::Http) || self.is_beside_server().await;
        self.store.public_url().filter(|_| runs)
    }

    pub fn check_run_time(&self, client: &str) -> Result<(), Error> {
        self.quotas.run_time.check(client, now_ms()).map_err(|seconds| {
            let minutes = self.config.limits.run_minutes_per_day;
            Error::retry_after(seconds, format!("This client has used its {minutes} minutes of run time for today."))
        })
    }

    /// Records what a client is about to do. It must not be done if this fails.
    pub async fn record(
        &self,
        client: &str,
        event: &'static str,
        detail: Value,
        more: Option<Change>,
    ) -> Result<i64, Error> {
        let active = client.to_owned();
        let change = Arc::new(move |db: &_| {
            more.iter().try_for_each(|change| change(db))?;
            Client::mark_active(db, &active, now())
        });
        let recorded = self.audit.record_with(client, event, detail, Some(change)).await;
        recorded.map_err(|error| Error::unavailable(format!("Nothing was done, because {error}. Tell the owner.")))
    }

    async fn charge_running_jobs(&self) {
        if !self.quotas.run_time.has_running() {
            return;
        }
        let asked = now_ms();
        match live_jobs(&self.runner, Deadline::usual()).await {
            Ok(AllJobs { jobs, silent, .. }) => {
                let alive = jobs.into_iter().filter(|(_, job)| job.is_alive());
                let alive: HashSet<_> =
                    alive.map(|(name, job)| name.workspace.job(job.first_cell.unwrap_or(name.id))).collect();
                self.quotas.run_time.settle(&alive, &silent, asked);
            }
            Err(error) => tracing::warn!("running jobs are charged next time: {error}"),
        }
    }

    pub async fn finish(&self) {
        self.audit.catch_up().await;
        self.audit.tick().await;
        self.runner.close().await;
    }
}
