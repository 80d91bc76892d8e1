//! The lifecycle against the fake backend, with the time given.

use std::time::{Duration, Instant};

use serde_json::json;
use tempfile::TempDir;

use super::lifecycle::Cause;
use super::registry::Registry;
use super::shared::Shared;
use crate::base::time::{Time, now};
use crate::protocol::error::Kind;
use crate::protocol::names::{SandboxName, SnapshotName};
use crate::protocol::runner::{
    Create, Expire, RunnerRequest, SandboxRef, SandboxSettings, Settings, SnapshotAction, Spec, State,
};
use crate::protocol::worker::{Access, Reason};
use crate::runner::backend::fake::Fake;
use crate::runner::backend::kubernetes::Pods;
use crate::runner::settings::SharedSettings;

const DAY: Time = 86_400;

struct Rig {
    registry: Registry,
    backend: Fake,
    root: TempDir,
    /// The tests count from here. It is the real time, since a record's is that of its file.
    zero: Time,
}

fn name(name: &str) -> SandboxName {
    SandboxName::parse(name).unwrap()
}

fn named(text: &str) -> SandboxRef {
    SandboxRef::Name(name(text))
}

fn spec() -> Spec {
    Spec { idle_seconds: 3600, ..Spec::default() }
}

fn load(backend: &Fake, root: &TempDir, now: Time) -> Registry {
    let settings = SharedSettings::default();
    let sandboxes = SandboxSettings { max: 3, disk_mb: [(spec().size, 30)].into(), ..SandboxSettings::default() };
    assert!(settings.set_if_unset(Settings { sandboxes, ..Settings::default() }));
    let backend = std::sync::Arc::new(backend.clone());
    let installer = tokio::sync::mpsc::channel(1).0;
    let pods = Pods::new(Default::default(), settings.clone());
    let shared =
        Shared::new(backend, pods, settings, Default::default(), Default::default(), installer, root.path().into());
    Registry::load(shared, now).unwrap()
}

fn creation(text: &str, spec: Spec) -> Create {
    Create { name: name(text), spec, from: None }
}

impl Rig {
    async fn with(names: &[&str]) -> Self {
        let backend = Fake::default();
        let root = tempfile::tempdir().unwrap();
        let zero = now();
        let rig = Self { registry: load(&backend, &root, zero), backend, root, zero };
        for name in names {
            rig.registry.commit(&rig.create(name, spec(), 0).await, 0).await.unwrap();
        }
        rig
    }

    async fn create(&self, text: &str, spec: Spec, time: Time) -> SandboxRef {
        SandboxRef::Id(self.registry.create(creation(text, spec), self.zero + time).await.unwrap().info.id)
    }

    async fn restart(&mut self) {
        self.registry.shut_down().await;
        self.registry = load(&self.backend, &self.root, self.zero);
    }

    async fn call(&self, name: &str, access: Access, time: Time) -> Result<(), Kind> {
        let sandbox = self.registry.ready(&named(name)).map_err(|error| error.kind)?;
        sandbox.lease(access, self.zero + time).await.map(drop).map_err(|error| error.kind)
    }

    /// Sweeps, and returns each sandbox's state.
    async fn states_at(&self, time: Time) -> Vec<&'static str> {
        for removal in self.registry.sweep(self.zero + time).await {
            removal.finish().await.unwrap();
        }
        self.registry.list(self.zero + time).await.iter().map(|info| info.state.name()).collect()
    }

    async fn until_nothing_is_stored(&self) {
        for _ in 0..1000 {
            if self.root.path().read_dir().unwrap().count() == 0 && self.backend.world().volumes.is_empty() {
                return;
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        panic!("something is still stored");
    }
}

#[tokio::test]
async fn a_sandbox_stops_when_idle_and_expires_only_if_it_is_stopped_and_was_not_used_since() {
    let rig = Rig::with(&["a"]).await;
    rig.call("a", Access::USE, 1000).await.unwrap();
    rig.call("a", Access::POLL, 4000).await.unwrap();
    let id = rig.registry.get(&named("a")).unwrap().id.clone();
    let expire = async |time: Time| {
        rig.registry.expire(Expire { sandbox: id.clone(), last_use: rig.zero + time }).await.unwrap()
    };
    assert!(!expire(1000).await);
    assert_eq!(rig.states_at(4600).await, ["running"]);
    assert_eq!(rig.states_at(4601).await, ["stopped"]);
    assert_eq!(rig.backend.world().reasons, [Reason::Idle]);
    assert_eq!([expire(999).await, expire(1000).await], [false, true]);
    rig.until_nothing_is_stored().await;
}

#[tokio::test]
async fn output_cpu_and_a_request_under_way_are_use_and_a_trickle_of_cpu_is_not() {
    let rig = Rig::with(&["a"]).await;
    rig.backend.world().activity.output_bytes = 1;
    assert_eq!(rig.states_at(4000).await, ["running"]);
    rig.backend.world().activity.cpu_ms = 4000 * 20;
    assert_eq!(rig.states_at(8000).await, ["running"]);
    let lease = rig.registry.get(&named("a")).unwrap().lease(Access::USE, rig.zero + 8000).await.unwrap();
    assert_eq!(rig.states_at(20_000).await, ["running"]);
    drop(lease);
    assert_eq!(rig.states_at(23_000).await, ["running"]);
    rig.backend.world().activity.cpu_ms += 1000 * 19;
    assert_eq!(rig.states_at(24_000).await, ["stopped"]);
}

#[tokio::test]
async fn only_real_work_starts_a_stopped_sandbox() {
    let rig = Rig::with(&["a"]).await;
    rig.registry.stop(&named("a"), Reason::Owner).await.unwrap();
    assert_eq!(rig.call("a", Access::POLL, 1).await, Err(Kind::Unavailable));
    rig.call("a", Access::STORED, 1).await.unwrap();
    assert_eq!(rig.call("a", Access::POLL, 1).await, Err(Kind::Unavailable));
    assert_eq!((rig.states_at(2).await, rig.backend.world().stops), (vec!["stopped"], 1));
    assert_eq!((rig.states_at(9).await, rig.backend.world().stops), (vec!["stopped"], 2));

    rig.call("a", Access::STORED, 10).await.unwrap();
    rig.call("a", Access::USE, 10).await.unwrap();
    assert_eq!((rig.states_at(99).await, rig.backend.world().starts), (vec!["running"], 3));
}

#[tokio::test]
async fn the_last_use_outlasts_a_restart_and_time_alone_deletes_nothing() {
    let mut rig = Rig::with(&["a"]).await;
    rig.call("a", Access::USE, 10 * DAY).await.unwrap();
    rig.restart().await;
    assert_eq!(rig.states_at(999 * DAY).await, ["stopped"]);
    assert_eq!(rig.registry.describe(name("a"), 0).await.unwrap().last_use, rig.zero + 10 * DAY);
}

#[tokio::test]
async fn clean_up_by_id_spares_a_later_sandbox_of_the_same_name() {
    let rig = Rig::with(&[]).await;
    let first = rig.create("a", spec(), 0).await;
    assert_eq!(
        (rig.call("a", Access::USE, 0).await, rig.states_at(0).await),
        (Err(Kind::Unavailable), vec!["starting"])
    );
    rig.registry.delete(&named("a"), Cause::Requested).await.unwrap();
    rig.registry.commit(&rig.create("a", spec(), 0).await, 0).await.unwrap();
    assert_eq!(rig.registry.commit(&first, 0).await.unwrap_err().kind, Kind::NotFound);
    rig.registry.discard(&first, Cause::NotCommitted).await;
    assert_eq!((rig.states_at(1).await, rig.backend.world().volumes.len()), (vec!["running"], 1));
}

#[tokio::test]
async fn what_is_not_committed_goes_at_a_restart_at_a_pause_and_when_it_cannot_start() {
    let mut rig = Rig::with(&[]).await;
    rig.create("a", spec(), 0).await;
    rig.restart().await;
    rig.until_nothing_is_stored().await;

    rig.create("a", spec(), 0).await;
    rig.registry.stop_all().await.unwrap();
    rig.until_nothing_is_stored().await;

    rig.backend.world().fails_to_start = true;
    for (size, cause) in [("small", "there is no room"), ("unsupported", "is not supported")] {
        let refusal = rig.registry.create(creation("a", Spec { size: size.into(), ..spec() }), 0).await.unwrap_err();
        assert!(refusal.message.contains(cause), "{refusal}");
        rig.until_nothing_is_stored().await;
    }
}

#[tokio::test]
async fn a_removal_that_fails_is_reported_and_finished_by_the_next_runner() {
    let mut rig = Rig::with(&["a"]).await;
    rig.backend.world().fails_to_delete = true;
    let refusal = rig.registry.delete(&named("a"), Cause::Requested).await.unwrap_err();
    assert!(refusal.message.contains("could not be removed: it is busy"), "{refusal}");
    rig.backend.world().fails_to_delete = false;
    rig.restart().await;
    rig.until_nothing_is_stored().await;
}

#[tokio::test]
async fn a_sandbox_over_its_limit_is_stopped_for_growth_and_not_for_a_walk_that_missed_moving_files() {
    let mut rig = Rig::with(&["a"]).await;
    rig.backend.world().bytes = 40 << 20;
    rig.backend.world().move_time = Some(Duration::from_millis(200));
    rig.restart().await;
    let sandbox = rig.registry.get(&named("a")).unwrap();
    let walk_in_mid_move = async || {
        let began = Instant::now();
        while !rig.backend.world().is_moving {
            assert!(began.elapsed() < Duration::from_secs(60), "no files move");
            tokio::task::yield_now().await;
        }
        sandbox.check_disk().await;
    };
    let state_after_walk = async || {
        rig.call("a", Access::USE, 1000).await.unwrap();
        sandbox.check_disk().await;
        sandbox.state(rig.zero).name()
    };
    sandbox.check_disk().await;

    tokio::join!(rig.call("a", Access::USE, 1000), walk_in_mid_move()).0.unwrap();
    assert_eq!(state_after_walk().await, "running");

    let name = SnapshotName::try_from("one".to_owned()).unwrap();
    let (saved, ()) = tokio::join!(sandbox.snapshot(&name, SnapshotAction::Save, rig.zero + 1000), walk_in_mid_move());
    assert!(saved.is_err());
    assert_eq!(state_after_walk().await, "running");

    rig.backend.world().bytes = 45 << 20;
    assert_eq!(state_after_walk().await, "stopped");
}

#[tokio::test]
async fn a_broken_sandbox_never_ages() {
    let mut rig = Rig::with(&["a"]).await;
    std::fs::write(rig.root.path().join("a/sandbox.json"), "").unwrap();
    rig.restart().await;
    assert_eq!(rig.states_at(999 * DAY).await, ["broken"]);
}

#[tokio::test]
async fn an_instance_that_outlived_its_runner_is_taken_over() {
    let mut rig = Rig::with(&["a"]).await;
    rig.backend.world().is_left_running = true;
    rig.restart().await;
    let info = rig.registry.describe(name("a"), rig.zero + 5).await.unwrap();
    assert!(matches!(info.state, State::Running { uptime_seconds: 5, .. }));
    // While it cannot be reached, it still counts as running, so that looking at it does not end in a stop.
    rig.backend.world().fails_to_start = true;
    assert_eq!(rig.call("a", Access::STORED, 6).await, Err(Kind::Unavailable));
    rig.backend.world().fails_to_start = false;
    assert_eq!(rig.call("a", Access::STORED, 7).await, Ok(()));
    assert_eq!(rig.states_at(60).await, ["running"]);
    // It was started by the first runner, and connected to once by this one, which now sees its job.
    let info = rig.registry.describe(name("a"), rig.zero + 60).await.unwrap();
    assert_eq!((info.running_jobs, rig.backend.world().starts), (1, 2));
}

#[tokio::test]
async fn throwaway_sandboxes_have_a_limit_and_an_age_of_their_own() {
    let rig = Rig::with(&["a", "b", "c"]).await;
    let refusal = rig.registry.create(creation("d", spec()), 0).await.unwrap_err();
    assert_eq!(refusal.kind, Kind::Limit { retry_after_seconds: None });
    let throwaway = |client: &str| Spec { throwaway: true, created_by: Some(client.into()), ..spec() };
    let make = async |name: &str, client, time| {
        rig.registry.commit(&rig.create(name, throwaway(client), time).await, 0).await.unwrap()
    };
    let stop = async |name| rig.registry.stop(&named(name), Reason::Stopped).await.unwrap();
    make("theirs", "other", 0).await;
    stop("theirs").await;
    // Four in each second.
    for number in 0..200 {
        make(&format!("run-{number}"), "own", number / 4 + 1).await;
    }
    let refusal = rig.registry.create(creation("more", throwaway("own")), 0).await.unwrap_err();
    assert!(refusal.message.contains("200 throw-away sandboxes that still run"), "{refusal}");
    for name in ["run-5", "run-9", "run-10"] {
        stop(name).await;
    }
    tokio::join!(make("one", "own", 200), make("two", "own", 200));
    let exists = |name| rig.registry.get(&named(name)).is_ok();
    assert_eq!(["theirs", "run-0", "run-5", "run-9", "run-10"].map(exists), [true, true, false, false, true]);
    assert_eq!(rig.states_at(DAY).await.len(), 204);
    assert_eq!(rig.states_at(DAY + 201).await.len(), 3);
}

#[test]
fn a_specification_with_an_unknown_field_is_refused() {
    let mut request = json!({ "Create": { "name": "a", "spec": spec() } });
    assert!(serde_json::from_value::<RunnerRequest>(request.clone()).is_ok());
    request["Create"]["spec"]["gpu"] = "any".into();
    let refusal = serde_json::from_value::<RunnerRequest>(request).map(drop).unwrap_err().to_string();
    assert!(refusal.starts_with("unknown field `gpu`"), "{refusal}");
}
