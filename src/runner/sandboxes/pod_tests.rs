//! The lifecycle of pods, against a stand-in for the server that has the cluster.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tempfile::TempDir;
use tokio::time::{sleep, timeout};

use super::registry::Registry;
use super::shared::Shared;
use crate::base::time::now;
use crate::protocol::cluster::{ClusterRequest, CopyClaim, ListPods, PodFacts, PodNews, StartPod};
use crate::protocol::connection::Connection;
use crate::protocol::error::{Error, Result};
use crate::protocol::names::{SandboxName, SnapshotName};
use crate::protocol::runner::{
    Create, Opening, PodSpec, SandboxRef, SandboxSettings, Settings, Snapshot, SnapshotAction, Spec,
};
use crate::protocol::stream::{Message, Stream};
use crate::protocol::worker::{Access, Reason};
use crate::runner::backend::fake::Fake;
use crate::runner::backend::kubernetes::Pods;
use crate::runner::servers::Servers;
use crate::runner::settings::SharedSettings;

struct Rig {
    registry: Registry,
    /// The reply to each request to remove something, and how long that takes.
    removal: Arc<Mutex<(Result<()>, Duration)>>,
    root: TempDir,
    _connection: Arc<Connection>,
}

impl Rig {
    async fn with(names: &[&str]) -> Self {
        let (near, far) = tokio::io::duplex(4096);
        let ((reader, writer), (far_reader, far_writer)) = (tokio::io::split(near), tokio::io::split(far));
        let connection = Arc::new(Connection::server(reader, writer));
        let server = Connection::client(far_reader, far_writer).await.unwrap();
        let removal = Arc::new(Mutex::new((Ok(()), Duration::ZERO)));
        let current = removal.clone();
        tokio::spawn(async move {
            while let Ok(stream) = server.accept().await {
                tokio::spawn(answer(stream, current.lock().clone()));
            }
        });

        let servers = Servers::default();
        let settings = SharedSettings::default();
        let root = tempfile::tempdir().unwrap();
        servers.add(&connection, true);
        let sandboxes = SandboxSettings { max: 3, has_cluster: true, ..SandboxSettings::default() };
        assert!(settings.set_if_unset(Settings { sandboxes, ..Settings::default() }));
        let pods = Pods::new(servers, settings.clone());
        let local = std::sync::Arc::new(Fake::default());
        let installer = tokio::sync::mpsc::channel(1).0;
        let shared =
            Shared::new(local, pods, settings, Default::default(), Default::default(), installer, root.path().into());
        let registry = Registry::load(shared, now()).unwrap();
        for name in names {
            let spec = Spec { pod: Some(PodSpec::default()), ..Spec::default() };
            registry.create(Create { name: SandboxName::parse(name).unwrap(), spec, from: None }, now()).await.unwrap();
            registry.commit(&named(name), now()).await.unwrap();
        }
        Self { registry, removal, root, _connection: connection }
    }

    /// Returns whether the files were copied.
    async fn snapshot(&self, sandbox: &str, action: SnapshotAction) -> bool {
        let request =
            Snapshot { sandbox: named(sandbox), name: SnapshotName::try_from("one".to_owned()).unwrap(), action };
        self.registry.snapshot(&request, now()).await.unwrap().was_copied
    }
}

fn named(name: &str) -> SandboxRef {
    SandboxRef::Name(SandboxName::parse(name).unwrap())
}

/// The claims of the sandbox named `copied` are copied, and all others are cloned.
async fn answer(mut stream: Stream, (removed, delay): (Result<()>, Duration)) {
    stream.request::<Opening>().await.unwrap();
    match stream.request().await.unwrap() {
        ClusterRequest::StartPod(_) => {
            stream.proceed::<StartPod>(PodNews::Connected(PodFacts::default())).unwrap();
            let (reader, writer) = tokio::io::split(stream);
            return Fake::default().work(Connection::server(reader, writer)).await;
        }
        ClusterRequest::ListPods(_) => stream.proceed::<ListPods>(Vec::new()).unwrap(),
        ClusterRequest::CopyClaim(copy) => stream.proceed::<CopyClaim>(copy.name == "copied").unwrap(),
        ClusterRequest::RemovePod(_) | ClusterRequest::RemoveClaims(_) => {
            sleep(delay).await;
            // The runner may have given up.
            let _ = stream.writer.send(Message::encode(&removed).unwrap());
        }
    }
    stream.writer.abandoned().await;
}

#[tokio::test]
async fn a_sandbox_that_has_lost_its_list_of_claims_gets_no_empty_claim() {
    let rig = Rig::with(&["a"]).await;
    rig.registry.stop(&named("a"), Reason::Stopped).await.unwrap();
    let file = rig.root.path().join("a/pod.json");
    std::fs::remove_file(&file).unwrap();
    let refusal = rig.registry.get(&named("a")).unwrap().lease(Access::USE, now()).await.map(drop).unwrap_err();
    assert!(refusal.message.contains("Its pod.json cannot be read"), "{refusal}");
    assert!(!file.exists());
}

#[tokio::test]
async fn each_of_two_copies_at_once_says_whether_it_was_a_clone() {
    let rig = Rig::with(&["copied", "cloned"]).await;
    assert!(rig.snapshot("copied", SnapshotAction::Save).await);
    assert!(!rig.snapshot("cloned", SnapshotAction::Save).await);
    // So both restores have made their claims before either has removed the one that it replaces.
    *rig.removal.lock() = (Ok(()), Duration::from_millis(300));
    let restore = |sandbox| rig.snapshot(sandbox, SnapshotAction::Restore);
    assert_eq!(tokio::join!(restore("copied"), restore("cloned")), (true, false));
}

#[tokio::test]
async fn a_stop_that_failed_is_completed_by_a_cluster_that_is_slow() {
    let rig = Rig::with(&["a"]).await;
    *rig.removal.lock() = (Err(Error::unavailable("It is down.")), Duration::ZERO);
    let refusal = rig.registry.stop(&named("a"), Reason::Stopped).await.unwrap_err();
    assert!(refusal.message.contains("A pod may still run"), "{refusal}");

    *rig.removal.lock() = (Ok(()), Duration::from_millis(1200));
    let has_ended = async {
        while Pods::is_ending(&rig.root.path().join("a")) {
            sleep(Duration::from_millis(20)).await;
        }
    };
    tokio::select! {
        () = super::pods::watch(&rig.registry) => unreachable!(),
        ended = timeout(Duration::from_secs(20), has_ended) => ended.expect("the stop is not completed"),
    }
}
