//! Answers one server's requests.

use std::io::ErrorKind;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::net::UnixStream;

use crate::base::time::{Monotonic, now};
use crate::protocol::connection::Connection;
use crate::protocol::error::{Error, Result};
use crate::protocol::image::FindImage;
use crate::protocol::request::{MAX_REQUEST, broken, lost};
use crate::protocol::rights::Rights;
use crate::protocol::runner::{
    Busiest, Commit, Configure, Configured, Create, Delete, Describe, Destination, Expire, Forward, Hello, List,
    NotCreated, Notices, OnBehalf, Orphans, RunnerRequest, SandboxRef, Snapshot, Stop, StopAll, Survey, Surveyed,
    Update, VERSION, Welcome,
};
use crate::protocol::stream::{Message, Stream};
use crate::protocol::worker::{Access, WhenStopped};
use crate::runner::backend::{Backend, Shortfalls, bubblewrap};
use crate::runner::git::GitServers;
use crate::runner::sandboxes::{Cause, Registry, Visible};
use crate::runner::settings::{Ownership, SharedSettings};
use crate::runner::supervisor::Lease;

/// Longer than any call, so only a server that hangs runs into it.
const COMMIT_TIME: Duration = Duration::from_secs(120);
/// The time to commit a sandbox whose image may have to be pulled first.
const IMAGE_COMMIT_TIME: Duration = Duration::from_secs(2 * 3600);
const NO_ISOLATION: &str = "\nIsolation needs bubblewrap and unprivileged user namespaces. \
                            On Ubuntu 24.04 and later, give bwrap an AppArmor profile; in a container, allow namespaces. \
                            To run anyway, with the agent unconfined: --no-isolation";

pub struct Runner {
    pub workspace: PathBuf,
    pub sandboxes: Arc<Registry>,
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
        let mut rights = Rights::ALL;
        let mut request = stream.request().await;
        if let Ok(RunnerRequest::OnBehalf(OnBehalf(given))) = request {
            rights = given;
            request = stream.request().await;
        }
        let sandboxes = &*self.sandboxes;
        let visible = Visible { registry: sandboxes, rights };
        let request = match request.and_then(|request| check_visible(visible, &request).map(|()| request)) {
            Ok(request) => request,
            Err(error) => return stream.refuse(error),
        };
        match request {
            RunnerRequest::Hello(Hello) => stream.answer::<Hello>(Ok(self.welcome())),
            RunnerRequest::Configure(configure) => {
                stream.answer::<Configure>(Ok(Box::pin(self.configure(configure, &server)).await))
            }
            RunnerRequest::Forward(forward) => self.forward(forward, visible, stream).await,
            RunnerRequest::Create(create) => Box::pin(self.create(create, stream)).await,
            RunnerRequest::OnBehalf(_) | RunnerRequest::Commit(Commit) => {
                stream.refuse(Error::invalid("That message is out of its place."));
            }
            RunnerRequest::NotCreated(failed) => {
                sandboxes.remember(failed);
                stream.answer::<NotCreated>(Ok(()));
            }
            RunnerRequest::Describe(Describe(name)) => stream.answer::<Describe>(sandboxes.describe(name, now()).await),
            RunnerRequest::List(List) => stream.answer::<List>(Ok(visible.filter(sandboxes.list(now()).await))),
            RunnerRequest::Survey(Survey) => {
                let sandboxes = visible.filter(Box::pin(sandboxes.survey(now())).await);
                stream.answer::<Survey>(Ok(Surveyed { sandboxes, not_created: visible.not_created() }));
            }
            RunnerRequest::Snapshot(snapshot) => {
                stream.answer::<Snapshot>(Box::pin(sandboxes.snapshot(&snapshot, now())).await);
            }
            RunnerRequest::Update(update) => stream.answer::<Update>(Box::pin(sandboxes.update(&update, now())).await),
            RunnerRequest::Notices(Notices { workspace, from_ms, to_ms, has_lost_packets }) => {
                let found = visible.workspace(&workspace);
                stream.answer::<Notices>(found.map(|found| found.notices(from_ms..=to_ms, has_lost_packets)));
            }
            RunnerRequest::Stop(Stop { sandbox, reason }) => {
                stream.answer::<Stop>(Box::pin(sandboxes.stop(&sandbox, reason)).await)
            }
            RunnerRequest::StopAll(StopAll) => {
                *self.stopped_all.lock() = Monotonic::now();
                self.local.cancel_imports();
                stream.answer::<StopAll>(Box::pin(sandboxes.stop_all()).await);
            }
            RunnerRequest::Delete(Delete(sandbox)) => {
                stream.answer::<Delete>(Box::pin(sandboxes.delete(&sandbox, Cause::Requested)).await);
            }
            RunnerRequest::Expire(expire) => stream.answer::<Expire>(Box::pin(sandboxes.expire(expire)).await),
            RunnerRequest::Orphans(Orphans) => stream.answer::<Orphans>(self.local.orphans().await),
            RunnerRequest::Busiest(Busiest) => {
                let all = Box::pin(sandboxes.tasks(|sandbox| visible.has(sandbox))).await;
                stream.answer::<Busiest>(Ok(all.into_iter().max_by_key(|tasks| tasks.used.count)));
            }
            RunnerRequest::FindImage(FindImage(name)) => {
                stream.answer::<FindImage>(Ok(self.local.find_image(&name, now())))
            }
            RunnerRequest::ImportImage(import) => match self.settings.get() {
                Ok(settings) => self.local.import_image(import, &settings.sandboxes, stream).await,
                Err(error) => stream.refuse(error),
            },
        }
    }

    fn welcome(&self) -> Welcome {
        let host = &self.sandboxes.host;
        let Shortfalls { one_user, proxy_only } = self.local.shortfalls();
        Welcome {
            version: VERSION,
            workspace: self.workspace.clone(),
            isolated: self.is_isolated(),
            has_host_pod: !host.capabilities().is_local,
            program: std::env::current_exe().unwrap_or_default(),
            outdated: self.is_isolated() && host.is_outdated(),
            has_owner: self.settings.has_owner(),
            one_user,
            proxy_only,
        }
    }

    /// Whether the host workspace runs under bubblewrap.
    fn is_isolated(&self) -> bool {
        self.sandboxes.host.capabilities().is_local && !self.sandboxes.host.is_unconfined()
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
        self.sandboxes.host.follow_settings().await;
        if serves_git {
            self.git.0.add(&server.connection, as_owner && applied);
        }
        if has_cluster {
            self.sandboxes.pods().cluster.servers.add(&server.connection, as_owner && applied);
        }
        Configured { applied, unreachable }
    }

    async fn forward(&self, forward: Forward, visible: Visible<'_>, mut stream: Stream) {
        match self.ask_worker(&forward, visible, &mut stream).await {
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
        visible: Visible<'_>,
        stream: &mut Stream,
    ) -> Result<(Lease, Message, Stream)> {
        let request = stream.reader.receive(MAX_REQUEST).await.map_err(broken)?;
        // Nothing is awaited between this and the queue for a workspace's control. So a request either fails here, or is ahead
        // of the stop, which then ends what it has started.
        if access.when_stopped == WhenStopped::Start && *began < *self.stopped_all.lock() {
            return Err(Error::unavailable("The owner has paused all agent access. Stop, and tell the user."));
        }
        let lease = self.lease(to, *access, visible).await?;
        // A worker that never answers must not make requests pile up here.
        let (reply, inner) = tokio::select! {
            biased;
            exchanged = lease.worker.exchange(request, access.is_stream) => exchanged?,
            () = stream.writer.abandoned() => return Err(lost()),
        };
        Ok((lease, reply, inner))
    }

    async fn lease(&self, to: &Destination, access: Access, visible: Visible<'_>) -> Result<Lease> {
        let workspace = visible.workspace(to)?;
        let lease = match to {
            // The host workspace never counts as stopped, so any request gets a worker.
            Destination::Host => {
                match workspace.lease(Access { when_stopped: WhenStopped::Start, ..access }, now()).await {
                    Err(error) if self.is_isolated() && Box::pin(bubblewrap::is_unusable()).await => {
                        return Err(error.suffix(NO_ISOLATION));
                    }
                    lease => lease?,
                }
            }
            Destination::Sandbox(sandbox) => self.sandboxes.ready(sandbox)?.lease(access, now()).await?,
        };
        if access.is_use {
            workspace.visit(visible.rights, &lease.worker).await;
        }
        // It may have come to need another right while this waited.
        visible.check(&workspace).map(|()| lease)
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

/// Refuses a request about a sandbox that its token does not see. Nothing may be awaited before the request finds that again.
fn check_visible(visible: Visible<'_>, request: &RunnerRequest) -> Result<()> {
    let sandbox = match request {
        RunnerRequest::Describe(Describe(name)) => SandboxRef::Name(name.clone()),
        RunnerRequest::Snapshot(Snapshot { sandbox, .. })
        | RunnerRequest::Update(Update { sandbox, .. })
        | RunnerRequest::Stop(Stop { sandbox, .. })
        | RunnerRequest::Delete(Delete(sandbox)) => sandbox.clone(),
        RunnerRequest::Expire(Expire { sandbox, .. }) => SandboxRef::Id(sandbox.clone()),
        RunnerRequest::Create(Create { name, from, .. }) => {
            visible.check_name(name)?;
            let Some(source) = from else { return Ok(()) };
            SandboxRef::Id(source.sandbox.clone())
        }
        // These name none, or are checked where they are carried out.
        RunnerRequest::Hello(_)
        | RunnerRequest::OnBehalf(_)
        | RunnerRequest::Configure(_)
        | RunnerRequest::Forward(_)
        | RunnerRequest::Commit(_)
        | RunnerRequest::NotCreated(_)
        | RunnerRequest::List(_)
        | RunnerRequest::Survey(_)
        | RunnerRequest::Notices(_)
        | RunnerRequest::StopAll(_)
        | RunnerRequest::Orphans(_)
        | RunnerRequest::Busiest(_)
        | RunnerRequest::FindImage(_)
        | RunnerRequest::ImportImage(_) => return Ok(()),
    };
    visible.get(&sandbox).map(drop)
}
