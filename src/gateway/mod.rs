//! The client of a gate, over one kept SSH connection. Only this module knows the SSH library.
//!
//! Whatever a gate sends is untrusted: it is bounded here, and is only ever shown as text.

pub mod catalogue;
mod keys;
mod ssh;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Map, Value};
use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout, timeout_at};

use crate::common::{lock, one_line};
use crate::config;
use crate::gate::{PROTOCOL, REFUSED};
use crate::store::{self, Store};
use catalogue::Catalogue;
pub use keys::{HostKey, Key};
use ssh::{Connection, Session};

/// The whole of a request, from the queue to the reply.
const DEADLINE: Duration = Duration::from_secs(45);
const CONNECT: Duration = Duration::from_secs(10);
/// A kept connection that cannot open a channel in this time is taken for dead.
const OPEN: Duration = Duration::from_secs(4);
/// A tool list does not wait longer than this for production.
const CATALOGUE_WAIT: Duration = Duration::from_secs(2);

/// The status of a job that waits for the owner.
pub const PENDING: &str = "pending_approval";

pub struct Gateway {
    pub name: String,
    config: config::Gateway,
    key: Key,
    store: Store,
    connection: tokio::sync::Mutex<Option<Arc<Connection>>>,
    /// sshd allows ten sessions, and frees one a moment after it is closed. Waiting for jobs may take half of ours.
    channels: Semaphore,
    waits: Semaphore,
    catalogue: Mutex<Arc<Catalogue>>,
    /// Held during a refresh. Says whether the last one worked.
    refreshing: Arc<tokio::sync::Mutex<bool>>,
}

pub struct Answer {
    pub object: Map<String, Value>,
    /// The gate refused the request, or what it ran failed.
    pub failed: bool,
}

impl Answer {
    pub fn is_pending(&self) -> bool {
        self.text("status") == PENDING
    }

    pub fn text(&self, name: &str) -> &str {
        self.object.get(name).and_then(Value::as_str).unwrap_or_default()
    }
}

impl Gateway {
    pub fn new(name: &str, config: &config::Gateway, key: Key, store: &Store) -> Self {
        let stored = store.read(|db| store::setting(db, &format!("catalogue:{name}"))).ok().flatten();
        let catalogue: Catalogue = stored.and_then(|text| serde_json::from_str(&text).ok()).unwrap_or_default();
        Self {
            name: name.into(),
            config: config.clone(),
            key,
            store: store.clone(),
            connection: Default::default(),
            channels: Semaphore::new(8),
            waits: Semaphore::new(4),
            catalogue: Mutex::new(Arc::new(catalogue)),
            refreshing: Arc::default(),
        }
    }

    /// The error says what is wrong, and whether the request may have been carried out.
    pub async fn request(&self, action: &str, params: &[(String, String)]) -> Result<Answer, String> {
        let encoded =
            params.iter().map(|(name, value)| format!(" {name}={}", utf8_percent_encode(value, NON_ALPHANUMERIC)));
        self.send(&encoded.fold(action.to_owned(), |request, param| request + &param), DEADLINE).await
    }

    /// A job's state, once it has ended or `wait` has passed.
    pub async fn follow(&self, job: &str, wait: Duration) -> Result<Answer, String> {
        let began = Instant::now();
        let place = timeout(wait, self.waits.acquire()).await;
        let seconds = if place.is_ok() { wait.saturating_sub(began.elapsed()).as_secs_f64().round() } else { 0.0 };
        let request = format!("job job={} wait_seconds={seconds}", utf8_percent_encode(job, NON_ALPHANUMERIC));
        self.send(&request, wait.saturating_sub(began.elapsed()) + OPEN * 2).await
    }

    /// The gate's catalogue, and whether it is current. While production is down or slow, it is the last one seen.
    pub async fn catalogue(self: &Arc<Self>) -> (Arc<Catalogue>, bool) {
        if let Ok(mut current) = self.refreshing.clone().try_lock_owned() {
            let gateway = self.clone();
            tokio::spawn(async move { *current = gateway.refresh().await.is_ok() });
        }
        let current = timeout(CATALOGUE_WAIT, self.refreshing.lock()).await.is_ok_and(|current| *current);
        (lock(&self.catalogue).clone(), current)
    }

    pub async fn refresh(&self) -> Result<Arc<Catalogue>, String> {
        let answer = self.send("", CONNECT + OPEN * 2).await?;
        if answer.failed {
            return Err(format!("The gate on {} failed: {}", self.name, one_line(answer.text("error"), 500)));
        }
        let key = format!("catalogue:{}", self.name);
        let text = Value::from(answer.object).to_string();
        let catalogue =
            serde_json::from_str::<Catalogue>(&text).ok().filter(|catalogue| catalogue.protocol == PROTOCOL);
        let catalogue = Arc::new(catalogue.ok_or_else(|| {
            format!("The gate on {} does not speak protocol {PROTOCOL}. Upgrade the older side.", self.name)
        })?);
        *lock(&self.catalogue) = catalogue.clone();
        if self.store.read(|db| store::setting(db, &key)).ok().flatten().as_ref() != Some(&text) {
            let _ = self.store.write(move |db| store::set(db, &key, &text)).await;
        }
        Ok(catalogue)
    }

    /// What the key can do on production beside talking to the gate.
    pub async fn excess_rights(&self) -> anyhow::Result<Vec<&'static str>> {
        let probe = async {
            let connection = Connection::open(&self.config, &self.key).await?;
            let output = connection.session().await?.run("echo $((6 * 7))-doctor", CONNECT).await;
            let shell = output.status != Some(REFUSED.into()) || output.stdout.starts_with(b"42-doctor");
            let forwarding = connection.gets_forwarding(self.config.address.port).await;
            let terminal = connection.gets_terminal().await?;
            let rights = [("a shell", shell), ("a terminal", terminal), ("port forwarding", forwarding)];
            Ok(rights.into_iter().filter_map(|(right, has)| has.then_some(right)).collect())
        };
        timeout(DEADLINE, probe).await?
    }

    async fn send(&self, request: &str, limit: Duration) -> Result<Answer, String> {
        let name = &self.name;
        let deadline = Instant::now() + limit;
        let ready =
            timeout_at(deadline, async { anyhow::Ok((self.channels.acquire().await?, self.session().await?)) }).await;
        let (_place, session) =
            ready.unwrap_or_else(|_| Err(anyhow::anyhow!("it does not answer"))).map_err(|error| {
                format!(
                    "Production host {name} ({}) cannot be reached: {}. Nothing was sent.",
                    self.config.address,
                    one_line(&error.to_string(), 400)
                )
            })?;
        let output = session.run(request, deadline.saturating_duration_since(Instant::now())).await;
        // A login script may print first. The reply is the last line.
        let reply = output.stdout.trim_ascii_end().rsplit(|&byte| byte == b'\n').next().unwrap_or_default();
        match (output.status, crate::json::parse(reply)) {
            (Some(status), Ok(Value::Object(object))) => Ok(Answer { object, failed: status != 0 }),
            (None, _) => Err(format!(
                "No complete reply came from {name}, so the outcome is unknown. \
                 A job that had started runs on: {name}_status lists the recent ones."
            )),
            (Some(status), _) => {
                let printed = one_line(String::from_utf8_lossy(&[output.stderr, output.stdout].concat()).trim(), 400);
                Err(format!(
                    "{name} answered with status {status}, but not as a gate: \"{printed}\". \
                     The owner must make mcp-sandbox-gate the key's forced command."
                ))
            }
        }
    }

    /// Nothing has been sent until there is a session, so a dead connection is safe to replace.
    async fn session(&self) -> anyhow::Result<Session> {
        let kept = self.connection.lock().await.clone();
        if let Some(kept) = &kept
            && let Ok(Ok(session)) = timeout(OPEN, kept.session()).await
        {
            return Ok(session);
        }
        let mut slot = self.connection.lock().await;
        slot.take_if(|current| kept.as_ref().is_some_and(|kept| Arc::ptr_eq(current, kept)));
        let connection = match &*slot {
            Some(connection) => connection.clone(),
            None => {
                let opened = timeout(CONNECT, Connection::open(&self.config, &self.key)).await;
                slot.insert(Arc::new(opened.map_err(|_| anyhow::anyhow!("it does not answer"))??)).clone()
            }
        };
        drop(slot);
        connection.session().await
    }
}
