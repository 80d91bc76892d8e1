//! Sends requests to the runner and its workers, and again when a reply was lost and that is safe.

use std::io::ErrorKind;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::sync::{Mutex, Semaphore, mpsc};

use super::session::{Role, Session};
use crate::protocol::error::{Error, Hint, Kind, Result};
use crate::protocol::request::{MAX_REPLY, Request, broken, lost};
use crate::protocol::rights::Rights;
use crate::protocol::runner::{
    Changed, Commit, Create, Destination, Forward, GitOrigin, Hello, OnBehalf, Opening, SandboxInfo, SandboxRef,
};
use crate::protocol::stream::{Message, Stream};
use crate::protocol::worker::{RESENT, Work};
use crate::server::limits::deadline::Deadline;
use crate::server::oauth::scope::Scopes;
use crate::server::workspaces::settings::Setup;

/// A runner that is dying may take one more attempt down with it.
const ATTEMPTS: usize = 3;
/// A runner that has lasted this long is taken to be sound.
const SOUND_AGE: Duration = Duration::from_secs(30);
/// Runners in a row that did not, before that counts as a fault.
const MAX_EARLY_DEATHS: u32 = 3;
/// Streams of the runner's that no service has taken yet.
const MAX_WAITING: usize = 1024;

/// Its requests have the rights of one token, or at first those of the owner.
pub struct Runner {
    shared: Arc<Shared>,
    rights: Rights,
}

struct Shared {
    setup: Arc<Setup>,
    role: Role,
    session: Mutex<Option<Arc<Session>>>,
    early_deaths: Arc<AtomicU32>,
    /// The streams that a runner has opened, whichever runner that was.
    git: Opened<(GitOrigin, Stream)>,
    cluster: Opened<Stream>,
}

pub struct Opened<T>(mpsc::Sender<T>, Mutex<mpsc::Receiver<T>>);

impl<T> Opened<T> {
    fn new() -> Self {
        let (sender, receiver) = mpsc::channel(1);
        Self(sender, receiver.into())
    }

    /// This starts no runner.
    pub async fn accept(&self) -> Option<T> {
        self.1.lock().await.recv().await
    }
}

/// A sandbox that only its creator can use, and that is deleted again if this is dropped.
pub struct NewSandbox {
    pub created: Changed,
    stream: Stream,
}

impl Runner {
    pub fn new(setup: Arc<Setup>, role: Role) -> Self {
        let git = Opened::new();
        let cluster = Opened::new();
        let shared = Shared { setup, role, session: Mutex::default(), early_deaths: Arc::default(), git, cluster };
        Self { shared: Arc::new(shared), rights: Rights::ALL }
    }

    /// The same runner, as a token with these scopes sees it.
    pub fn on_behalf(&self, scopes: Scopes) -> Self {
        Self { shared: self.shared.clone(), rights: scopes.rights() }
    }

    pub fn git(&self) -> &Opened<(GitOrigin, Stream)> {
        &self.shared.git
    }

    #[cfg(feature = "kubernetes")]
    pub fn cluster(&self) -> &Opened<Stream> {
        &self.shared.cluster
    }

    /// Asks the runner itself.
    pub async fn ask<R: Request>(&self, request: &R, deadline: Deadline) -> Result<R::Reply> {
        Ok(self.exchange(None, request, false, deadline).await?.0)
    }

    /// Has a worker do one thing.
    pub async fn work<W: Work>(&self, to: impl Into<Destination>, work: &W, deadline: Deadline) -> Result<W::Reply> {
        Ok(self.open(to, work, deadline).await?.0)
    }

    /// Sends a request to a worker, and returns the reply with the stream, on which raw bytes follow. The deadline is
    /// for the reply alone.
    pub async fn open<W: Work>(
        &self,
        to: impl Into<Destination>,
        work: &W,
        deadline: Deadline,
    ) -> Result<(W::Reply, Stream)> {
        let access = work.access();
        let forward = Forward { to: to.into(), access, began: deadline.began }.encode()?;
        self.exchange(Some(forward), work, access.is_stream, deadline).await
    }

    pub async fn create(&self, create: &Create, deadline: Deadline) -> Result<NewSandbox> {
        let (created, stream) = self.begin(create, deadline).await?;
        Ok(NewSandbox { created, stream })
    }

    /// Asks the runner itself, and returns the stream too, on which more follows.
    pub async fn begin<R: Request>(&self, request: &R, deadline: Deadline) -> Result<(R::Reply, Stream)> {
        self.exchange(None, request, true, deadline).await
    }

    /// Whether images on the runner's host have only root.
    pub async fn has_one_user(&self) -> bool {
        self.session().await.is_ok_and(|session| session.welcome.one_user.is_some())
    }

    /// Whether one runner after another has died soon after its start, and the present one is still young.
    pub async fn keeps_dying(&self) -> bool {
        let is_sound =
            self.shared.session.lock().await.as_ref().is_some_and(|session| session.began.elapsed() >= SOUND_AGE);
        !is_sound && self.shared.early_deaths.load(Relaxed) >= MAX_EARLY_DEATHS
    }

    /// Lets go of the runner. One that this process started gets a moment to end its jobs.
    pub async fn close(&self) {
        let session = self.shared.session.lock().await.take();
        if let Some(session) = session {
            session.close().await;
        }
    }

    /// Connects, or starts a runner, if there is no connection.
    pub async fn session(&self) -> anyhow::Result<Arc<Session>> {
        let mut slot = self.shared.session.lock().await;
        if let Some(session) = slot.take_if(|session| session.connection.is_closed()) {
            tracing::warn!(
                "the runner has gone, {} s after the server connected to it",
                session.began.elapsed().as_secs()
            );
        }
        if let Some(session) = &*slot {
            return Ok(session.clone());
        }
        // The first try may reach a runner that is on its way out.
        let session = match Box::pin(Session::open(&self.shared.setup, self.shared.role)).await {
            Ok(session) => session,
            Err(_) => Box::pin(Session::open(&self.shared.setup, self.shared.role)).await?,
        };
        let closed = session.connection.closed();
        let began = session.began;
        let early_deaths = self.shared.early_deaths.clone();
        tokio::spawn(async move {
            closed.await;
            if began.elapsed() < SOUND_AGE {
                early_deaths.fetch_add(1, Relaxed);
            } else {
                early_deaths.store(0, Relaxed);
            }
        });
        let session = Arc::new(session);
        if self.shared.role != Role::Observer {
            tokio::spawn(sort_streams(session.clone(), self.shared.git.0.clone(), self.shared.cluster.0.clone()));
        }
        Ok(slot.insert(session).clone())
    }

    async fn exchange<R: Request>(
        &self,
        forward: Option<Message>,
        request: &R,
        stays_open: bool,
        deadline: Deadline,
    ) -> Result<(R::Reply, Stream)> {
        let message = request.encode()?;
        let attempts = async {
            let mut attempt = 1;
            loop {
                let sent = self.send(forward.clone(), message.clone(), stays_open).await;
                match sent.and_then(|(reply, stream)| Ok((reply.reply_to::<R>()?, stream))) {
                    Err(error)
                        if error.kind == Kind::OutcomeUnknown && request.is_repeatable() && attempt < ATTEMPTS =>
                    {
                        attempt += 1;
                    }
                    // No other worker has had this request.
                    Err(error) if error.hint == Some(Hint::JustStarted) && attempt == 1 => {
                        tokio::time::sleep(RESENT).await;
                        attempt += 1;
                    }
                    result => return result,
                }
            }
        };
        deadline.limit(attempts).await.unwrap_or_else(|| Err(late()))
    }

    async fn send(&self, forward: Option<Message>, request: Message, stays_open: bool) -> Result<(Message, Stream)> {
        let session = self.session().await;
        let session =
            session.map_err(|error| Error::unavailable(format!("The runner cannot be reached: {error:#}")))?;
        let on_behalf = (self.rights != Rights::ALL).then(|| OnBehalf(self.rights).encode()).transpose()?;
        let exchange = async {
            let mut stream = session.connection.open().await?;
            for message in on_behalf.into_iter().chain(forward) {
                stream.writer.send(message)?;
            }
            if stays_open {
                stream.writer.send(request)?;
            } else {
                stream.writer.send_last(request)?;
            }
            std::io::Result::Ok((stream.reader.receive(MAX_REPLY).await?, stream))
        };
        tokio::select! {
            biased;
            result = exchange => result.map_err(|error| {
                if error.kind() != ErrorKind::ConnectionReset {
                    session.connection.close();
                }
                broken(error)
            }),
            () = session.connection.unresponsive(&Hello, || {}) => {
                session.abandon().await;
                Err(lost())
            }
        }
    }
}

impl NewSandbox {
    /// This very sandbox, whatever has its name later.
    pub fn reference(&self) -> SandboxRef {
        SandboxRef::Id(self.created.info.id.clone())
    }

    /// Makes it permanent, and lets others use it.
    pub async fn commit(mut self, deadline: Deadline) -> Result<SandboxInfo> {
        self.stream.writer.send_last(Commit.encode()?).map_err(broken)?;
        deadline.limit(self.stream.reply_to::<Commit>()).await.ok_or_else(late)?
    }

    /// Deletes the sandbox as dropping it does, but returns only when its name is free again.
    pub async fn discard(mut self, deadline: Deadline) {
        if self.stream.writer.finish().is_ok() {
            deadline.limit(self.stream.reply_to::<Commit>()).await;
        }
    }
}

/// Hands each stream that the runner opens to its service.
async fn sort_streams(session: Arc<Session>, git: mpsc::Sender<(GitOrigin, Stream)>, cluster: mpsc::Sender<Stream>) {
    let waiting = Arc::new(Semaphore::new(MAX_WAITING));
    while let Ok(permit) = waiting.clone().acquire_owned().await
        && let Ok(mut stream) = session.connection.accept().await
    {
        let git = git.clone();
        let cluster = cluster.clone();
        tokio::spawn(async move {
            let _permit = permit;
            match Deadline::usual().limit(stream.reader.receive(1 << 20)).await?.ok()?.decode().ok()? {
                Opening::Git(origin) => git.send((origin, stream)).await.ok(),
                Opening::Cluster => cluster.send(stream).await.ok(),
            }
        });
    }
}

pub fn late() -> Error {
    Error::outcome_unknown(
        "The workspace did not answer in time, so the outcome is unknown. Check before you repeat this call.",
    )
}
