//! The client of a gate, over two kept SSH connections.
//!
//! Whatever a gate sends is untrusted: it is bounded here, and is only ever shown as text.

use std::cmp::Ordering;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Duration;

use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use tokio::time::{Instant, timeout};

use super::lanes::{Lane, MAX_OWN_WAITS, MAX_WAITS};
use super::settings::GatewayTable;
use super::ssh::{Connection, Session};
use crate::base::text::one_line;
use crate::protocol::error::{Error, Kind, Result};
use crate::protocol::gate::{Catalogue, Failure, PROTOCOL, REFUSED, Request, Version, request};
use crate::server::config::ssh_keys::Key;
use crate::server::limits::deadline::Deadline;
use crate::server::limits::semaphores::Semaphores;
use crate::server::store::{self, Store};

const CONNECT_TIME: Duration = Duration::from_secs(10);
/// A kept connection that cannot open a channel in this time is taken for dead.
const CHANNEL_TIME: Duration = Duration::from_secs(4);
/// A tool list does not wait longer than this for production.
const CATALOGUE_WAIT: Duration = Duration::from_secs(2);

type Kept = tokio::sync::Mutex<Option<Arc<Connection>>>;

pub struct Gateway {
    pub name: String,
    pub settings: GatewayTable,
    key: Key,
    store: Store,
    for_reads: Kept,
    for_jobs: Kept,
    channels: Semaphores,
    catalogue: Mutex<Arc<Catalogue>>,
    /// The protocol that the gate last said it speaks.
    protocol: AtomicU32,
    /// Held during a refresh. Says whether the last one worked.
    refreshing: Arc<tokio::sync::Mutex<bool>>,
    /// Rises when one of its jobs is seen to start or change. An earlier status is then out of date.
    pub changes: AtomicU64,
}

pub struct Answer {
    /// All of the reply, as a tool passes it on.
    pub fields: Map<String, Value>,
    /// The gate refused the request, or what it ran failed.
    pub failed: bool,
}

impl Answer {
    /// A failure that is no refusal is a fault of the gate's own, such as a mistake in its configuration, and may be
    /// temporary.
    pub fn failure(&self) -> Option<Kind> {
        self.failed.then(|| self.instead().map_or(Kind::Invalid, |error| error.kind))
    }

    /// The reply as the type that was asked for, or else what the gate said instead. A command that failed has a reply.
    pub fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        if let Some(error) = self.instead() {
            return Err(error);
        }
        T::deserialize(&self.fields).map_err(|error| {
            let cause = one_line(&error.to_string(), 200);
            Error::unavailable(format!(
                "The gate's reply is not understood ({cause}). `mcp-sandbox doctor` says if it needs an upgrade."
            ))
        })
    }

    /// What the gate has said in place of a reply.
    fn instead(&self) -> Option<Error> {
        if !self.failed {
            return None;
        }
        let Failure { error, refused } = serde::Deserialize::deserialize(&self.fields).ok()?;
        let message = one_line(&error, 500);
        Some(if refused { Error::invalid(message) } else { Error::unavailable(message) })
    }
}

impl Gateway {
    pub fn new(name: &str, settings: &GatewayTable, key: Key, store: &Store) -> Self {
        let stored = store.read(|db| store::setting(db, &format!("catalogue:{name}"))).ok().flatten();
        let catalogue: Catalogue = stored.and_then(|text| serde_json::from_str(&text).ok()).unwrap_or_default();
        Self {
            name: name.into(),
            settings: settings.clone(),
            key,
            store: store.clone(),
            for_reads: Kept::default(),
            for_jobs: Kept::default(),
            channels: Semaphores::default(),
            catalogue: Mutex::new(Arc::new(catalogue)),
            protocol: PROTOCOL.into(),
            refreshing: Arc::default(),
            changes: AtomicU64::default(),
        }
    }

    /// A job's state as it is now, for the server itself.
    pub async fn job(&self, job: &str) -> Result<Answer> {
        self.send(
            &Request::Job(request::Job { job: job.into(), wait_seconds: None }),
            Deadline::after(CHANNEL_TIME * 2),
        )
        .await
    }

    /// A job's state, once it has ended or `wait` has passed.
    pub async fn follow(&self, client: &str, job: &str, wait: Duration, deadline: Deadline) -> Result<Answer> {
        let began = Instant::now();
        let shares = [(format!("waits of {client}"), MAX_OWN_WAITS), ("waits".into(), MAX_WAITS)];
        let permit = timeout(wait, self.channels.acquire(&shares)).await;
        // Without a permit, the time to wait has passed, and the job's state is asked for as it is now.
        let left = if permit.is_ok() { wait.saturating_sub(began.elapsed()) } else { Duration::ZERO };
        let request =
            Request::Job(request::Job { job: job.into(), wait_seconds: Some(left.as_secs_f64().round() as u64) });
        self.send_for(client, &request, deadline.within(left + CHANNEL_TIME * 2)).await
    }

    /// The gate's catalogue, and whether it is current. While production is down or slow, it is the last one seen.
    pub async fn catalogue(self: &Arc<Self>) -> (Arc<Catalogue>, bool) {
        if let Ok(mut current) = self.refreshing.clone().try_lock_owned() {
            let gateway = self.clone();
            tokio::spawn(async move { *current = gateway.refresh().await.is_ok() });
        }
        let current = timeout(CATALOGUE_WAIT, self.refreshing.lock()).await.is_ok_and(|current| *current);
        (self.last_catalogue(), current)
    }

    pub fn last_catalogue(&self) -> Arc<Catalogue> {
        self.catalogue.lock().clone()
    }

    /// Says which side to upgrade, if the gate spoke another protocol when it was last asked for its catalogue.
    pub fn check_protocol(&self) -> Result<()> {
        let theirs = self.protocol.load(Relaxed);
        let cure = match theirs.cmp(&PROTOCOL) {
            Ordering::Equal => return Ok(()),
            Ordering::Less => format!("upgrade mcp-sandbox-gate on {}", self.name),
            Ordering::Greater => "upgrade this server".into(),
        };
        Err(Error::unavailable(format!(
            "The gate on {} speaks protocol {theirs}, and this server {PROTOCOL}. The owner must {cure}.",
            self.name
        )))
    }

    pub async fn refresh(&self) -> Result<Arc<Catalogue>> {
        self.keep_catalogue(&self.send(&Request::Catalogue, Deadline::after(CONNECT_TIME + CHANNEL_TIME * 2)).await?)
            .await
    }

    /// Parses a catalogue and stores it, so that the tools can be listed while production is down.
    pub async fn keep_catalogue(&self, answer: &Answer) -> Result<Arc<Catalogue>> {
        let name = &self.name;
        let gate_failed = |error: Error| error.prefix(&format!("The gate on {name} failed:"));
        let Version { protocol } = answer.parse().map_err(gate_failed)?;
        self.protocol.store(protocol, Relaxed);
        self.check_protocol()?;
        let catalogue: Arc<Catalogue> = Arc::new(answer.parse().map_err(gate_failed)?);
        *self.catalogue.lock() = catalogue.clone();
        let key = format!("catalogue:{name}");
        let text = Value::from(answer.fields.clone()).to_string();
        if self.store.read(|db| store::setting(db, &key)).ok().flatten().as_ref() != Some(&text)
            && let Err(error) = self.store.write(move |db| store::set(db, &key, &text)).await
        {
            tracing::warn!("the catalogue of {name} will not outlast a restart: {error:#}");
        }
        Ok(catalogue)
    }

    /// What the key can do on production beside talking to the gate.
    pub async fn excess_rights(&self) -> anyhow::Result<Vec<&'static str>> {
        let probe = async {
            let connection = Connection::open(self.settings.login(), &self.key).await?;
            let output = connection.session().await?.run("echo $((6 * 7))-doctor", CONNECT_TIME).await;
            let shell = output.status != Some(REFUSED.into()) || output.stdout.starts_with(b"42-doctor");
            let forwarding = connection.gets_forwarding(self.settings.address.port).await;
            let terminal = connection.gets_terminal().await?;
            let rights = [("a shell", shell), ("a terminal", terminal), ("port forwarding", forwarding)];
            Ok(rights.into_iter().filter_map(|(right, has)| has.then_some(right)).collect())
        };
        timeout(Deadline::usual().remaining(), probe).await?
    }

    /// Sends a request for the server itself, or for the owner. The error says what is wrong, and its kind whether the
    /// request may have been carried out.
    pub async fn send(&self, request: &Request, deadline: Deadline) -> Result<Answer> {
        self.exchange(None, request, deadline).await
    }

    /// Like [`Self::send`], within a client's share.
    pub async fn send_for(&self, client: &str, request: &Request, deadline: Deadline) -> Result<Answer> {
        self.exchange(Some(client), request, deadline).await
    }

    async fn exchange(&self, client: Option<&str>, request: &Request, deadline: Deadline) -> Result<Answer> {
        let name = &self.name;
        let lane = Lane::of(request, &self.last_catalogue());
        let _permits = deadline.limit(self.channels.acquire(&lane.shares(client))).await.ok_or_else(|| {
            Error::new(Kind::Unsent, format!("Production host {name} is still busy with earlier requests."))
        })?;
        let ready =
            deadline.limit(self.session(if lane == Lane::Reads { &self.for_reads } else { &self.for_jobs })).await;
        let session = ready.unwrap_or_else(|| Err(anyhow::anyhow!("it does not answer"))).map_err(|error| {
            let address = &self.settings.address;
            let cause = one_line(&error.to_string(), 400);
            Error::new(Kind::Unsent, format!("Production host {name} ({address}) cannot be reached: {cause}."))
        })?;
        // Closing the channel takes a moment too.
        let output =
            session.run(&request.to_string(), deadline.remaining().saturating_sub(Duration::from_millis(600))).await;
        // A login script may print first. The reply is the last line.
        let reply = output.stdout.trim_ascii_end().rsplit(|&byte| byte == b'\n').next().unwrap_or_default();
        match (output.status, crate::base::json::parse(reply)) {
            (Some(status), Ok(Value::Object(fields))) => Ok(Answer { fields, failed: status != 0 }),
            (None, _) => {
                Err(Error::outcome_unknown(format!("No complete reply came from {name}, so the outcome is unknown.")))
            }
            (Some(status), _) => {
                let printed = one_line(String::from_utf8_lossy(&[output.stderr, output.stdout].concat()).trim(), 400);
                Err(Error::unavailable(format!(
                    "{name} answered with status {status}, but not as a gate: \"{printed}\". \
                     The owner must make mcp-sandbox-gate the key's forced command."
                )))
            }
        }
    }

    /// Nothing has been sent until there is a session, so a dead connection is safe to replace.
    async fn session(&self, slot: &Kept) -> anyhow::Result<Session> {
        let kept = slot.lock().await.clone();
        if let Some(kept) = &kept
            && let Ok(Ok(session)) = timeout(CHANNEL_TIME, kept.session()).await
        {
            return Ok(session);
        }
        let mut slot = slot.lock().await;
        // Another request may have replaced the dead connection meanwhile. That one stays.
        slot.take_if(|current| kept.as_ref().is_some_and(|kept| Arc::ptr_eq(current, kept)));
        let connection = match &*slot {
            Some(connection) => connection.clone(),
            None => {
                let opened = timeout(CONNECT_TIME, Connection::open(self.settings.login(), &self.key)).await;
                slot.insert(Arc::new(opened.map_err(|_| anyhow::anyhow!("it does not answer"))??)).clone()
            }
        };
        drop(slot);
        connection.session().await
    }
}
