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

use super::{Shared, guard};
use crate::audit::chain::Head;
use crate::wire::work::Work;
use crate::workspace::Place;

/// Whether the runner answered, and when. Anyone can ask, so they all share one probe a second.
#[derive(Default)]
pub struct Health(tokio::sync::Mutex<Option<(Instant, bool)>>);

pub async fn health(State(server): Shared) -> Response {
    let mut last = server.health.0.lock().await;
    last.take_if(|(when, _)| when.elapsed() > Duration::from_secs(1));
    let runner = match *last {
        Some((_, runner)) => runner,
        None => {
            let ping = server.app.workspaces.work::<usize>(&Place::Host, &Work::Ping);
            let runner = matches!(tokio::time::timeout(Duration::from_secs(3), ping).await, Ok(Ok(_)));
            last.insert((Instant::now(), runner)).1
        }
    };
    let store = server.app.store.read(Head::of).is_ok() && server.app.audit.is_working();
    let (code, status) =
        if runner && store { (StatusCode::OK, "ok") } else { (StatusCode::SERVICE_UNAVAILABLE, "failing") };
    let uptime = server.started.elapsed().as_secs();
    let facts = json!({ "status": status, "uptime_seconds": uptime, "runner": runner, "store": store });
    (code, Json(facts)).into_response()
}

/// Any valid token will do: these are totals, and name no client.
pub async fn metrics(State(server): Shared, request: Request) -> Result<Response, Response> {
    guard::admit(&server, &request.into_parts().0).await?;
    let app = &server.app;
    let mut registry = Registry::with_prefix("mcp_sandbox");
    app.metrics.register(&mut registry);
    let sandboxes = app.workspaces.sandboxes().await.unwrap_or_default();
    let on_host: usize = app.workspaces.work(&Place::Host, &Work::Ping).await.unwrap_or(0);
    for (name, help, value) in [
        ("uptime_seconds", "Time since the server started", server.started.elapsed().as_secs()),
        ("paused", "Whether the owner has paused agent access", app.is_paused().into()),
        (
            "jobs_running",
            "Jobs whose shell is running",
            sandboxes.iter().map(|info| info.running_jobs).fold(on_host, usize::saturating_add) as u64,
        ),
        ("sandboxes", "Sandboxes that exist", sandboxes.iter().filter(|info| !info.spec.throwaway).count() as u64),
        (
            "sandboxes_running",
            "Sandboxes that are running",
            sandboxes.iter().filter(|info| info.uptime_seconds.is_some()).count() as u64,
        ),
        (
            "audit_head",
            "The number of the newest audit record",
            app.store.read(Head::of).map_or(0, |head| head.id as u64),
        ),
    ] {
        let gauge = Gauge::<u64, AtomicU64>::default();
        gauge.set(value);
        registry.register(name, help, gauge);
    }
    let mut text = String::new();
    let _ = prometheus_client::encoding::text::encode(&mut text, &registry);
    Ok(([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text).into_response())
}
