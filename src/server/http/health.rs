//! `/health` and `/metrics`.

use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use axum::Json;
use axum::extract::{Request, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use serde_json::json;
use tokio::sync::Mutex;

use super::authentication;
use super::state::Shared;
use crate::protocol::runner::{Destination, Hello, List};
use crate::protocol::worker::Ping;
use crate::server::audit::chain::Head;
use crate::server::deadline::Deadline;
use crate::server::services::Services;

const PROBE_TIME: Duration = Duration::from_secs(3);

/// Anyone can ask, so they all share one probe a second.
static LAST_PROBE: Mutex<Option<Probe>> = Mutex::const_new(None);

#[derive(Clone, Copy)]
struct Probe {
    time: Instant,
    runner: bool,
    store: bool,
}

async fn probe(services: &Services) -> Probe {
    let deadline = Deadline::after(PROBE_TIME);
    // A server that was restarted for its cluster's faults would be no better.
    let answers = match services.config.host_pod() {
        Some(_) => services.runner.ask(&Hello, deadline).await.is_ok(),
        None => services.runner.work(Destination::Host, &Ping, deadline).await.is_ok(),
    };
    let runner = answers && !services.runner.keeps_dying().await;
    let store = services.store.read(Head::of).is_ok() && services.audit.is_working().await;
    Probe { time: Instant::now(), runner, store }
}

pub async fn health(State(server): Shared) -> Response {
    let mut last = LAST_PROBE.lock().await;
    let Probe { runner, store, .. } = match *last {
        Some(recent) if recent.time.elapsed() < Duration::from_secs(1) => recent,
        _ => *last.insert(probe(&server.services).await),
    };
    let (code, status) =
        if runner && store { (StatusCode::OK, "ok") } else { (StatusCode::SERVICE_UNAVAILABLE, "failing") };
    let uptime = server.started.elapsed().as_secs();
    let facts = json!({ "status": status, "uptime_seconds": uptime, "runner": runner, "store": store });
    (code, Json(facts)).into_response()
}

/// Any valid token will do: these are totals, and name no client.
pub async fn metrics(State(server): Shared, request: Request) -> Result<Response, Response> {
    authentication::admit(&server, &request.into_parts().0).await?;
    let services = &server.services;
    let mut registry = Registry::with_prefix("mcp_sandbox");
    services.metrics.register(&mut registry);
    let sandboxes = services.runner.ask(&List, Deadline::usual()).await.unwrap_or_default();
    let on_host =
        services.runner.work(Destination::Host, &Ping, Deadline::usual()).await.map_or(0, |pong| pong.running_jobs);
    for (name, help, value) in [
        ("uptime_seconds", "Time since the server started", server.started.elapsed().as_secs()),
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
