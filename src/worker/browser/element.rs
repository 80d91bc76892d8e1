//! Finds an action's target on the page, and acts on it there.

use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::Instant;

use super::page::Page;
use crate::base::json::text;
use crate::protocol::error::{Error, Kind, Result};

const RETRY: Duration = Duration::from_millis(100);
/// A function that returns the visible elements that match a selector, or else the hidden ones.
const QUERY: &str = "(selector => { const all = [...document.querySelectorAll(selector)]; \
                     const visible = all.filter(element => element.checkVisibility({ visibilityProperty: true })); \
                     return visible.length ? visible : all })";

pub struct Element {
    pub object_id: String,
}

/// What `element.js` does with an element.
#[derive(Clone, Copy, PartialEq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Step {
    CheckVisible,
    ScrollIntoView,
    /// Checks that a click would hit it. For a hidden checkbox, the script returns its label in its place.
    PrepareClick,
    /// Gives it the focus. The script returns how the text gets there: as a file, by the keyboard, or by an arrow key.
    PrepareTyping,
    Select,
}

/// Does a step, and tries again until `timeout` while the page is not ready for it. Returns the element, or the one
/// that the script returned in its place, and any other value that the script returned.
pub async fn act(page: &mut Page, target: &str, step: Step, text: &str, timeout: Duration) -> Result<(Element, Value)> {
    let until = page.browser.deadline.min(Instant::now() + timeout);
    loop {
        let attempt = async {
            let (element, count) = find(page, target).await?;
            let script = include_str!("element.js");
            let arguments = [json!(step), json!(text)];
            let answer = page.browser.call_function(&element.object_id, script, &arguments).await?;
            if count > 1 && step != Step::CheckVisible {
                page.browser.events.notes.add(format!("{count} elements match {target}, and the first was taken."));
            }
            let element =
                answer.get("objectId").and_then(Value::as_str).map_or(element, |id| Element { object_id: id.into() });
            Result::Ok((element, answer.get("value").cloned().unwrap_or_default()))
        };
        match attempt.await {
            Err(error) if error.kind == Kind::Invalid && Instant::now() + 2 * RETRY < until => {
                page.browser.pause(RETRY).await?;
            }
            done => return done,
        }
    }
}

/// Returns the first element that matches, and how many do. The error is `NotFound` where waiting cannot help.
pub async fn find(page: &mut Page, target: &str) -> Result<(Element, u64)> {
    let browser = &mut page.browser;
    if let Some(number) = reference(target) {
        let stale = || {
            Error::not_found(
                "That reference is not on this page. Take one from the latest outline of the same session.",
            )
        };
        let node = page.references.node(number, browser.events.documents).ok_or_else(stale)?;
        let resolved = browser.call("DOM.resolveNode", json!({ "backendNodeId": node })).await;
        let resolved = resolved.map_err(|error| if error.kind == Kind::Invalid { stale() } else { error })?;
        return Ok((Element { object_id: text(&resolved, "/object/objectId").into() }, 1));
    }
    let all = browser.evaluate(json!({ "expression": format!("{QUERY}({})", json!(target)) })).await;
    let all = all.map_err(|error| {
        if error.message.starts_with("SyntaxError") {
            Error::not_found("That is neither a reference, such as e3, nor a CSS selector.")
        } else {
            error
        }
    })?;
    let count = browser.call_function(text(&all, "/objectId"), "function () { return this.length }", &[]).await?;
    let first = browser.call_function(text(&all, "/objectId"), "function () { return this[0] }", &[]).await?;
    match count.get("value").and_then(Value::as_u64) {
        Some(count @ 1..) => Ok((Element { object_id: text(&first, "/objectId").into() }, count)),
        _ => Err(Error::invalid("Nothing on the page matches it.")),
    }
}

/// The centre of the part of the element that is on the screen.
pub async fn middle(page: &mut Page, element: &Element) -> Result<(f64, f64)> {
    let answer = page.browser.call("DOM.getContentQuads", json!({ "objectId": element.object_id })).await?;
    let screen = page.browser.value_of("[innerWidth, innerHeight]").await?;
    let quads: Vec<[f64; 8]> =
        serde_json::from_value(answer.get("quads").cloned().unwrap_or_default()).unwrap_or_default();
    let (width, height): (f64, f64) = serde_json::from_value(screen).unwrap_or_default();
    let [left, top, _, _, right, bottom, _, _] = quads
        .iter()
        .find(|[left, top, _, _, right, bottom, ..]| left != right && top != bottom)
        .ok_or_else(|| Error::invalid("It has no size."))?;
    let middle = |start: f64, end: f64, limit: f64| (start.clamp(0.0, limit) + end.clamp(0.0, limit)) / 2.0;
    Ok((middle(*left, *right, width.max(0.0)), middle(*top, *bottom, height.max(0.0))))
}

/// Parses a reference such as `e3`. Models also write `[e3]`, as the outline does, or `ref=e3` and `@e3`.
fn reference(target: &str) -> Option<u64> {
    let bare = target.trim().trim_matches(['[', ']']).trim_start_matches("ref=").trim_start_matches('@');
    bare.strip_prefix('e')?.parse().ok()
}
