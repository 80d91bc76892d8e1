//! `/admin/sandboxes`: each one's state, image, snapshots and use.

use std::time::Duration;

use axum::response::Response;
use maud::{Markup, html};

use super::layout::{Page, SLOW_REFRESH, framed};
use super::session::Owner;
use super::widgets::{action, badge, list, time, url};
use crate::base::json::unquoted;
use crate::base::text::{self, one_line};
use crate::base::time::Time;
use crate::protocol::rights::Rights;
use crate::protocol::runner::{Disk, SandboxInfo, State, Survey};
use crate::server::audit::activity::{Outcome, Tone};
use crate::server::limits::deadline::Deadline;
use crate::server::sandboxes::deletion;

pub async fn show(owner: Owner) -> Response {
    let page = async {
        let all =
            owner.console.workspaces.runner.ask(&Survey, Deadline::after(Duration::from_secs(20))).await?.sandboxes;
        let rows: Vec<Markup> = all
            .iter()
            .filter(|info| !info.is_throwaway() || info.is_running())
            .map(|info| row(info, deletion::deletes_at(&owner.console.sandboxes, info)))
            .collect();
        let content = list(&rows, "There are no sandboxes.");
        Ok(Page { title: "Sandboxes", refresh: Some(SLOW_REFRESH), content, ..Page::default() })
    };
    framed(&owner, page).await
}

fn row(info: &SandboxInfo, deletes_at: Option<Time>) -> Markup {
    let (name, Disk { bytes, limit_mb, is_hard, .. }) = (info.name.as_str(), info.disk);
    let state = match &info.state {
        State::Stopped => Outcome::new(Tone::Plain, "Stopped", ""),
        State::Starting { progress } => Outcome::new(Tone::Running, "Starting", &format!("It is {progress}.")),
        State::Running { .. } => Outcome::new(Tone::Good, "Running", ""),
        State::Broken { problem } => Outcome::new(Tone::Failed, "Broken", problem),
    };
    html! {
        li aria-label=(name) { div {
            .head { a.title href=(url("/admin/activity", &[("sandbox", name)])) { (name) } (badge(&state)) }
            @if !state.detail.is_empty() { p.detail { (state.detail) } }
            dl {
                @if let Some(spec) = &info.spec {
                    dt { "System" }
                    dd {
                        @if let Some(image) = &spec.image {
                            (one_line(&image.name, 200)) small { (text::clip(&image.digest, 19)) }
                        } @else if let Some(pod) = &spec.pod {
                            (one_line(pod.image.as_deref().unwrap_or("The default image"), 200)) small { "In a pod" }
                        } @else {
                            "The host's"
                        }
                    }
                    dt { "Size" } dd { (spec.size) }
                    dt { "Network" } dd { @if spec.domains.is_empty() { (unquoted(spec.network)) } @else { (text::list(&spec.domains)) } }
                    @if !spec.peers.is_empty() { dt { "Peers" } dd { (text::list(spec.peers.iter().map(ToString::to_string))) } }
                    @if spec.needs != Rights::default() { dt { "For tokens with" } dd { (spec.needs.names().join(" and ")) } }
                    @if !spec.repositories.is_empty() { dt { "Git" } dd { (text::list(&spec.repositories)) } }
                }
                @if let State::Running { usage, .. } = &info.state {
                    dt { "Jobs" } dd { (info.running_jobs) " running" }
                    @if let Some(bytes) = usage.memory_bytes {
                        dt { "Memory" }
                        dd { (bytes >> 20) @if let Some(spec) = &info.spec { " of " (spec.limits.memory_mb) } " MB" }
                    }
                }
                dt { "Disk" }
                dd {
                    @match (bytes, limit_mb) {
                        (None, Some(limit)) if info.is_pod() => { "Up to " (limit) " MB" },
                        (None, None) if info.is_pod() => "Not limited by the cluster's storage",
                        (None, _) => "Not measured yet",
                        (Some(bytes), None) => { (bytes.div_ceil(1 << 20)) " MB" },
                        (Some(bytes), Some(limit)) => {
                            (bytes.div_ceil(1 << 20)) " of " (limit) " MB, a " (if is_hard { "hard" } else { "soft" }) " limit"
                        },
                    }
                }
                @if let Some(when) = deletes_at { dt { "Will be deleted" } dd { (time(when)) ", unless it is used" } }
                @if !info.snapshots.is_empty() {
                    dt { "Snapshots" }
                    dd { @for saved in info.snapshots.iter().rev() { div { (saved.name) " " span.quiet { (time(saved.created)) } } } }
                }
            }
            .actions {
                @if info.is_running() { (action("stop-sandbox", name, "Stop")) }
                (action("delete-sandbox", name, "Delete"))
            }
        } }
    }
}
