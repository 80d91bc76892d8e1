//! `/health` and `/metrics`.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use axum::extract::{Request, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use serde_json::json;
use tokio::sync::Mutex;

use crate::protocol::runner::{Destination, Hello, List};
use crate::protocol::worker::Ping;
use crate::server::audit::chain::Head;
use crate::server::call::endpoint::Endpoint;
use crate::server::limits::deadline::Deadline;
use crate::server::oauth::bearer::admit;
use crate::server::workspaces::state::Workspaces;

const PROBE_TIME: Duration = Duration::from_secs(3);

struct Monitor {
    endpoint: Arc<Endpoint>,
    workspaces: Arc<Workspaces>,
    started: Instant,
    /// Anyone can ask, so they all share one probe a second.
    last_probe: Mutex<Option<Probe>>,
}

pub fn routes(endpoint: Arc<Endpoint>, workspaces: Arc<Workspaces>) -> Router {
    let monitor = Monitor { endpoint, workspaces, started: Instant::now(), last_probe: Mutex::default() };
    Router::new().route("/health", get(health)).route("/metrics", get(metrics)).with_state(Arc::new(monitor))
}

#[derive(Clone, Copy)]
struct Probe {
    time: Instant,
    runner: bool,
    store: bool,
}

async fn probe(workspaces: &Workspaces) -> Probe {
    let services = &workspaces.services;
    let deadline = Deadline::after(PROBE_TIME);
    // A server that was restarted for its cluster's faults would be no better.
    let answers = match workspaces.setup.host_pod {
        Some(_) => workspaces.runner.ask(&Hello, deadline).await.is_ok(),
        None => workspaces.runner.work(Destination::Host, &Ping, deadline).await.is_ok(),
    };
    let runner = answers && !workspaces.runner.keeps_dying().await;
    let store = services.store.read(Head::of).is_ok() && services.audit.is_working().await;
    Probe { time: Instant::now(), runner, store }
}

async fn health(State(monitor): State<Arc<Monitor>>) -> Response {
    let mut last = monitor.last_probe.lock().await;
    let Probe { runner, store, .. } = match *last {
        Some(recent) if recent.time.elapsed() < Duration::from_secs(1) => recent,
        _ => *last.insert(probe(&monitor.workspaces).await),
    };
    let (code, status) =
        if runner && store { (StatusCode::OK, "ok") } else { (StatusCode::SERVICE_UNAVAILABLE, "failing") };
    let uptime = monitor.started.elapsed().as_secs();
    let facts = json!({ "status": status, "uptime_seconds": uptime, "runner": runner, "store": store });
    (code, Json(facts)).into_response()
}

/// Any valid token will do: these are totals, and name no client.
async fn metrics(State(monitor): State<Arc<Monitor>>, request: Request) -> Result<Response, Response> {
    admit(&monitor.endpoint.authority, &request.into_parts().0).await?;
    let workspaces = &monitor.workspaces;
    let services = &workspaces.services;
    let mut registry = Registry::with_prefix("mcp_sandbox");
    monitor.endpoint.dispatcher.metrics.register(&mut registry);
    let sandboxes = workspaces.runner.ask(&List, Deadline::usual()).await.unwrap_or_default();
    let on_host =
        workspaces.runner.work(Destination::Host, &Ping, Deadline::usual()).await.map_or(0, |pong| pong.running_jobs);
    for (name, help, value) in [
        ("uptime_seconds", "Time since the server started", monitor.started.elapsed().as_secs()),
        ("paused", "Whether the owner has paused agent access", services.store.is_paused().into()),
        (
            "jobs_running",
            "Jobs whose shell is running",
            sandboxes.iter().map(|info| info.running_jobs).fold(on_host, usize::saturating_add) as u64,
        ),
        ("sandboxes", "Sandboxes that exist", sandboxes.iter().filter(|info| !info.is_throwaway()).count() as u64),
        (
            "sandboxes_running",
            "Sandboxes that are running",
            sandboxes.iter().filter(|info| info.is_running()).count() as u64,
        ),
        (
            "audit_head",
            "The number of the newest audit record",
            services.store.read(Head::of).map_or(0, |head| head.id as u64),
        ),
    ] {
        let gauge = Gauge::<u64, AtomicU64>::default();
        gauge.set(value);
        registry.register(name, help, gauge);
    }
    let mut text = String::new();
    // Writing to a string cannot fail.
    let _ = prometheus_client::encoding::text::encode(&mut text, &registry);
    Ok(([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text).into_response())
}
