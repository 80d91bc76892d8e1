//! Answers one server's requests.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::net::UnixStream;

use crate::base::time::{Monotonic, now};
use crate::protocol::connection::Connection;
use crate::protocol::error::{Error, Result};
use crate::protocol::image::FindImage;
use crate::protocol::request::{MAX_REQUEST, broken, lost};
use crate::protocol::runner::{
    Busiest, Commit, Configure, Configured, Create, Delete, Describe, Destination, Expire, Forward, Hello, List,
    NotCreated, Notices, Orphans, RunnerRequest, SandboxRef, Snapshot, Stop, StopAll, Survey, Tasks, Update, VERSION,
    Welcome,
};
use crate::protocol::stream::{Message, Stream};
use crate::protocol::worker::{Access, WhenStopped};
use crate::runner::backend::Backend;
use crate::runner::git::GitServers;
use crate::runner::host::Host;
use crate::runner::sandboxes::{Cause, Registry};
use crate::runner::settings::{Ownership, SharedSettings};
use crate::runner::supervisor::Lease;

/// Longer than any call, so only a server that hangs runs into it.
const COMMIT_TIME: Duration = Duration::from_secs(120);
/// The time to commit a sandbox whose image may have to be pulled first.
const IMAGE_COMMIT_TIME: Duration = Duration::from_secs(2 * 3600);

pub struct Runner {
    pub host: Host,
    pub sandboxes: Registry,
    /// The backend that keeps images and layers.
    pub local: Arc<dyn Backend>,
    pub settings: SharedSettings,
    pub git: GitServers,
    /// When the owner last paused.
    pub stopped_all: Mutex<Monotonic>,
}

/// One connected server.
struct Server {
    connection: Arc<Connection>,
    ownership: Mutex<Option<Ownership>>,
}

/// Returns when the server has gone. What its requests have begun runs on.
pub async fn serve(runner: Arc<Runner>, socket: UnixStream) {
    let (reader, writer) = socket.into_split();
    let server = Arc::new(Server { connection: Connection::server(reader, writer).into(), ownership: None.into() });
    while let Ok(stream) = server.connection.accept().await {
        tokio::spawn(runner.clone().handle(stream, server.clone()));
    }
    *server.ownership.lock() = None;
}

impl Runner {
    async fn handle(self: Arc<Self>, mut stream: Stream, server: Arc<Server>) {
        let request = match stream.request().await {
            Ok(request) => request,
            Err(error) => return stream.refuse(error),
        };
        let sandboxes = &self.sandboxes;
        match request {
            RunnerRequest::Hello(Hello) => stream.answer::<Hello>(Ok(self.welcome())),
            RunnerRequest::Configure(configure) => {
                stream.answer::<Configure>(Ok(self.configure(configure, &server).await))
            }
            RunnerRequest::Forward(forward) => self.forward(forward, stream).await,
            RunnerRequest::Create(create) => Box::pin(self.create(create, stream)).await,
            RunnerRequest::Commit(Commit) => stream.refuse(Error::invalid("Nothing is being created on this stream.")),
            RunnerRequest::NotCreated(failed) => {
                sandboxes.remember(failed);
                stream.answer::<NotCreated>(Ok(()));
            }
            RunnerRequest::Describe(Describe(name)) => stream.answer::<Describe>(sandboxes.describe(name, now()).await),
            RunnerRequest::List(List) => stream.answer::<List>(Ok(sandboxes.list(now()).await)),
            RunnerRequest::Survey(Survey) => stream.answer::<Survey>(Ok(Box::pin(sandboxes.survey(now())).await)),
            RunnerRequest::Snapshot(snapshot) => {
                stream.answer::<Snapshot>(Box::pin(sandboxes.snapshot(&snapshot, now())).await);
            }
            RunnerRequest::Update(update) => stream.answer::<Update>(Box::pin(sandboxes.update(&update, now())).await),
            RunnerRequest::Notices(Notices { sandbox, from_ms, to_ms }) => {
                stream.answer::<Notices>(sandboxes.get(&sandbox).map(|sandbox| sandbox.notices(from_ms..=to_ms)));
            }
            RunnerRequest::Stop(Stop { sandbox, reason }) => {
                stream.answer::<Stop>(Box::pin(sandboxes.stop(&sandbox, reason)).await)
            }
            RunnerRequest::StopAll(StopAll) => {
                *self.stopped_all.lock() = Monotonic::now();
                self.local.cancel_imports();
                let on_host = async { if sandboxes.host.is_none() { self.host.kill_jobs().await } else { Ok(()) } };
                let (on_host, others) = Box::pin(async { tokio::join!(on_host, sandboxes.stop_all()) }).await;
                stream.answer::<StopAll>(on_host.and(others));
            }
            RunnerRequest::Delete(Delete(sandbox)) => {
                stream.answer::<Delete>(Box::pin(sandboxes.delete(&sandbox, Cause::Requested)).await);
            }
            RunnerRequest::Expire(expire) => stream.answer::<Expire>(Box::pin(sandboxes.expire(expire)).await),
            RunnerRequest::Orphans(Orphans) => stream.answer::<Orphans>(self.local.orphans().await),
            RunnerRequest::Busiest(Busiest) => stream.answer::<Busiest>(Ok(Box::pin(self.busiest()).await)),
            RunnerRequest::FindImage(FindImage(name)) => {
                stream.answer::<FindImage>(Ok(self.local.find_image(&name, now())))
            }
            RunnerRequest::ImportImage(import) => match self.settings.get() {
                Ok(settings) => self.local.import_image(import, &settings.sandboxes, stream).await,
                Err(error) => stream.refuse(error),
            },
        }
    }

    async fn busiest(&self) -> Option<Tasks> {
        let (on_host, others) = tokio::join!(self.host.tasks(), self.sandboxes.tasks());
        let on_host = on_host.map(|used| Tasks { sandbox: None, used });
        others.into_iter().chain(on_host).max_by_key(|tasks| tasks.used.count)
    }

    fn welcome(&self) -> Welcome {
        Welcome {
            version: VERSION,
            workspace: self.host.workspace.clone(),
            isolated: self.host.is_isolated(),
            has_host_pod: self.sandboxes.host.is_some(),
            program: std::env::current_exe().unwrap_or_default(),
            outdated: self.host.is_outdated(),
            has_owner: self.settings.has_owner(),
        }
    }

    async fn configure(&self, Configure { settings, as_owner, serves_git }: Configure, server: &Server) -> Configured {
        let mut unreachable = settings.read_only.clone();
        unreachable.retain(|path| path.metadata().is_err_and(|error| error.kind() == ErrorKind::PermissionDenied));
        let has_cluster = settings.sandboxes.has_cluster;
        let applied = if as_owner {
            let claimed = self.settings.set_as_owner(settings).await;
            let applied = claimed.is_some();
            *server.ownership.lock() = claimed;
            applied
        } else {
            self.settings.set_if_unset(settings)
        };
        if serves_git {
            self.git.0.add(&server.connection, as_owner && applied);
        }
        if has_cluster {
            self.sandboxes.pods().cluster.servers.add(&server.connection, as_owner && applied);
        }
        Configured { applied, unreachable }
    }

    async fn forward(&self, forward: Forward, mut stream: Stream) {
        match self.ask_worker(&forward, &mut stream).await {
            Err(error) => stream.refuse(error),
            Ok((_lease, reply, inner)) if forward.access.is_stream => {
                if stream.writer.send(reply).is_ok() {
                    Box::pin(stream.relay(inner)).await;
                }
            }
            Ok((_, reply, _)) => {
                // The server has gone, or has given up on this call.
                let _ = stream.writer.send_last(reply);
            }
        }
    }

    async fn ask_worker(
        &self,
        Forward { to, access, began }: &Forward,
        stream: &mut Stream,
    ) -> Result<(Lease, Message, Stream)> {
        let request = stream.reader.receive(MAX_REQUEST).await.map_err(broken)?;
        // Nothing is awaited between this and the queue for a workspace's control. So a request either fails here, or is ahead
        // of the stop, which then ends what it has started.
        if access.when_stopped == WhenStopped::Start && *began < *self.stopped_all.lock() {
            return Err(Error::unavailable("The owner has paused all agent access. Stop, and tell the user."));
        }
        let lease = match (to, &self.sandboxes.host) {
            // The host workspace never counts as stopped, so any request gets a worker, as a pod too.
            (Destination::Host, Some(pod)) => pod.lease(Access::USE, now()).await?,
            (Destination::Host, None) => self.host.lease().await?,
            (Destination::Sandbox(sandbox), _) => self.sandboxes.ready(sandbox)?.lease(*access, now()).await?,
        };
        // A worker that never answers must not make requests pile up here.
        let (reply, inner) = tokio::select! {
            biased;
            exchanged = lease.worker.exchange(request, access.is_stream) => exchanged?,
            () = stream.writer.abandoned() => return Err(lost()),
        };
        Ok((lease, reply, inner))
    }

    async fn create(&self, create: Create, mut stream: Stream) {
        let max_wait = if create.spec.image.is_some() { IMAGE_COMMIT_TIME } else { COMMIT_TIME };
        let created = match self.sandboxes.create(create, now()).await {
            Ok(created) => created,
            Err(error) => return stream.refuse(error),
        };
        let sandbox = SandboxRef::Id(created.info.id.clone());
        let next = async {
            stream.proceed::<Create>(created).map_err(broken)?;
            stream.request().await
        };
        let committed = match tokio::time::timeout(max_wait, next).await {
            Ok(Ok(RunnerRequest::Commit(Commit))) => self.sandboxes.commit(&sandbox, now()).await,
            _ => Err(Error::invalid("The sandbox was not completed.")),
        };
        if committed.is_err() {
            self.sandboxes.discard(&sandbox, Cause::NotCommitted).await;
        }
        stream.answer::<Commit>(committed);
    }
}
