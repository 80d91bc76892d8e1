//! Keeps one worker available: starts it on demand, and replaces it when it dies, hangs or talks nonsense.

use std::io;
use std::pin::pin;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use parking_lot::Mutex;
use serde::de::IgnoredAny;
use tokio::select;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::backend::{Instance, Started};
use crate::protocol::connection::Connection;
use crate::protocol::error::{Error, Hint, NO_MORE_TASKS, Result};
use crate::protocol::request::{ANSWER_TIMEOUT, MAX_REPLY, Request, broken, lost};
use crate::protocol::stream::{Message, Stream};
use crate::protocol::worker::{Connect, KillAll, Ping, Reason, TERMINATE_TIME, TerminateAll};
use crate::runner::users::User;

/// How long the runner waits for an answer to a question of its own.
const QUESTION_TIME: Duration = Duration::from_secs(2);
const HURRY_INTERVAL: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct Supervisor {
    /// Held while a worker starts or stops. It has the last failure to start, and its time.
    control: tokio::sync::Mutex<Option<(Instant, Error)>>,
    worker: Mutex<Option<Arc<Worker>>>,
    /// Ends the time that the jobs have to save their data.
    hurry: Notify,
}

/// The right to start and stop a supervisor's worker.
pub struct Control<'a> {
    supervisor: &'a Supervisor,
    failure: tokio::sync::MutexGuard<'a, Option<(Instant, Error)>>,
    requested: Instant,
}

pub struct Worker {
    /// What the log calls it, such as "sandbox app".
    label: String,
    pub connection: Connection,
    pub instance: Arc<dyn Instance>,
    /// Completes once the instance has gone, with what it printed.
    ended: Shared<BoxFuture<'static, String>>,
    stopped_for: OnceLock<Option<Reason>>,
}

/// A worker for one request.
pub struct Lease {
    pub worker: Arc<Worker>,
    /// While this guard lives, a sandbox counts the request as under way.
    pub _user: Option<User>,
}

impl Supervisor {
    /// The worker, if one is running. This never waits for a start or a stop.
    pub fn worker(&self) -> Option<Arc<Worker>> {
        self.worker.lock().clone().filter(|worker| !worker.connection.is_closed())
    }

    pub async fn control(&self) -> Control<'_> {
        let requested = Instant::now();
        Control { supervisor: self, failure: self.control.lock().await, requested }
    }

    /// For a stop that must not wait for a gentler one, whether that is under way or in the queue.
    pub async fn urgent_control(&self) -> Control<'_> {
        let mut control = pin!(self.control());
        loop {
            self.hurry.notify_waiters();
            select! {
                control = &mut control => return control,
                () = sleep(HURRY_INTERVAL) => {}
            }
        }
    }
}

impl Control<'_> {
    /// Starts a worker, once the one before it has gone.
    pub async fn start(
        &mut self,
        label: &str,
        launch: impl Future<Output = io::Result<Started>>,
    ) -> Result<Arc<Worker>> {
        // Calls that queued behind a start share its failure, or each would wait as long again.
        if let Some((when, error)) = &*self.failure
            && *when > self.requested
        {
            return Err(error.clone());
        }
        let lost = self.supervisor.worker.lock().take();
        if let Some(lost) = lost {
            let printed = lost.close().await;
            tracing::warn!("{label} has lost its worker, and gets a new one. {printed}");
        }
        match Worker::start(label, launch).await {
            Ok(worker) => Ok(self.supervisor.worker.lock().insert(Arc::new(worker)).clone()),
            Err(cause) => {
                tracing::warn!("{label} could not be started: {cause}");
                let mut error = Error::unavailable(format!("The workspace could not be started: {cause}"));
                // The cause may be what bubblewrap or the worker printed.
                if cause.to_string().contains(NO_MORE_TASKS) {
                    error = error.hint(Hint::FewerTasks);
                }
                *self.failure = Some((Instant::now(), error.clone()));
                Err(error)
            }
        }
    }

    /// Lets the jobs save their data. Call [`Self::stop`] next, which deals with whatever this leaves.
    pub async fn terminate_jobs(&mut self, reason: Reason) {
        let Some(worker) = self.supervisor.worker() else { return };
        // A worker that hangs would use up all of that time.
        if worker.ask(&Ping).await.is_ok() {
            let request = TerminateAll(reason);
            select! {
                _ = timeout(TERMINATE_TIME + QUESTION_TIME, worker.connection.call(&request)) => {}
                () = self.supervisor.hurry.notified() => {}
            }
        }
    }

    /// Ends the worker and all its processes. Without a reason, its jobs end as having lost their worker.
    pub async fn stop(&mut self, reason: Option<Reason>) {
        let Some(worker) = self.supervisor.worker.lock().take() else { return };
        worker.stopped_for.get_or_init(|| reason);
        if let Some(reason) = reason
            && !worker.connection.is_closed()
            && let Err(error) = worker.ask(&KillAll { reason, is_final: true }).await
        {
            tracing::warn!("the jobs of {} end without their reason: {error}", worker.label);
        }
        worker.close().await;
    }
}

impl Worker {
    async fn start(label: &str, launch: impl Future<Output = io::Result<Started>>) -> io::Result<Self> {
        let Started { instance, reader, writer } = launch.await?;
        let Ok(connection) = Connection::client(reader, writer).await else {
            return Err(io::Error::other(instance.stop().await));
        };
        let closed = connection.closed();
        let reaped = instance.clone();
        let ended = tokio::spawn(async move {
            closed.await;
            reaped.stop().await
        });
        let ended = ended.map(|printed| printed.unwrap_or_default()).boxed().shared();
        let worker = Self { label: label.into(), connection, instance, ended, stopped_for: OnceLock::new() };
        if matches!(timeout(ANSWER_TIMEOUT, worker.connection.call(&Ping)).await, Ok(Ok(_))) {
            return Ok(worker);
        }
        let printed = worker.close().await;
        Err(io::Error::other(if printed.is_empty() { "its worker gave no answer".into() } else { printed }))
    }

    /// A question of the runner's own. A worker that is slow to answer it is left alone.
    pub async fn ask<R: Request>(&self, request: &R) -> Result<R::Reply> {
        let answer = timeout(QUESTION_TIME, self.connection.call(request)).await;
        answer.unwrap_or_else(|_| Err(Error::outcome_unknown("The worker does not answer.")))
    }

    /// Connects to a port on the worker's loopback.
    pub async fn connect(&self, port: u16) -> Result<Stream> {
        let (reply, stream) = self.exchange(Connect(port).encode()?, true).await?;
        reply.reply_to::<Connect>().map(|()| stream)
    }

    /// Sends a server's request. Returns the reply, and the stream on which more follows if it `is_stream`.
    pub async fn exchange(&self, request: Message, is_stream: bool) -> Result<(Message, Stream)> {
        let exchange = async {
            let mut stream = self.connection.open().await?;
            if is_stream {
                stream.writer.send(request)?;
            } else {
                stream.writer.send_last(request)?;
            }
            let reply = stream.reader.receive(MAX_REPLY).await?;
            // Only the server knows what a reply should hold, but it cannot replace a worker.
            reply.decode::<Result<IgnoredAny>>().map(drop).map_err(io::Error::other)?;
            io::Result::Ok((reply, stream))
        };
        let cause = tokio::select! {
            biased;
            result = exchange => match result {
                Ok(exchanged) => return Ok(exchanged),
                Err(error) if error.kind() == io::ErrorKind::ConnectionReset => return Err(broken(error)),
                Err(error) => error.to_string(),
            },
            () = self.connection.unresponsive(&Ping, || self.instance.resume()) => "it does not answer".into(),
        };
        // The server repeats a request that was lost, which would start the sandbox again.
        match self.stopped_for.get() {
            Some(Some(Reason::Disk)) => {
                let text = format!("The {} was stopped for taking too much disk. Check how far this got.", self.label);
                return Err(Error::unavailable(text).hint(Hint::FreeDisk));
            }
            Some(_) => {
                return Err(Error::unavailable(format!("The {} was stopped, which ended its jobs.", self.label)));
            }
            None => {}
        }
        tracing::warn!("giving up on the worker of {}: {cause}", self.label);
        self.connection.close();
        Err(lost())
    }

    /// Returns what the instance printed.
    async fn close(&self) -> String {
        self.connection.close();
        self.ended.clone().await
    }
}
