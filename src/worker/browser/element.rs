//! Finds an action's target on the page, and acts on it there.

use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::Instant;

use super::page::Page;
use crate::base::json::text;
use crate::protocol::error::{Error, Kind, Result};

const RETRY: Duration = Duration::from_millis(100);
/// Of several, the first that is visible.
const QUERY: &str = "(selector => { const all = [...document.querySelectorAll(selector)]; \
                     const visible = all.filter(element => element.checkVisibility({ visibilityProperty: true })); \
                     return visible.length ? visible : all })";

/// The protocol's id of an element.
pub struct Element(pub String);

/// Does a step of `element.js`, and tries again for `patience` while the page is not ready for it. Returns the element, or
/// the one that the step gave in its place, and the step's answer.
pub async fn act(
    page: &mut Page,
    target: &str,
    step: &str,
    text: &str,
    patience: Duration,
) -> Result<(Element, Value)> {
    let until = page.browser.deadline.min(Instant::now() + patience);
    loop {
        let attempt = async {
            let (element, count) = find(page, target).await?;
            let arguments = [step, text].map(|value| json!({ "value": value }));
            let call = json!({ "objectId": element.0, "functionDeclaration": include_str!("element.js"), "arguments": arguments });
            let answer = page.browser.evaluate("Runtime.callFunctionOn", call).await?;
            if count > 1 && step != "see" {
                page.browser.events.notes.add(format!("{count} elements match {target}, and the first was taken."));
            }
            let element = answer.get("objectId").and_then(Value::as_str).map_or(element, |other| Element(other.into()));
            Result::Ok((element, answer.get("value").cloned().unwrap_or_default()))
        };
        match attempt.await {
            Err(error) if error.kind == Kind::Invalid && Instant::now() + 2 * RETRY < until => {
                page.browser.listen(RETRY, |_| false).await?
            }
            done => return done,
        };
    }
}

/// Also says how many match. Its error is `NotFound` where waiting cannot help.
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
        return Ok((Element(text(&resolved, "/object/objectId").into()), 1));
    }
    let all =
        browser.evaluate("Runtime.evaluate", json!({ "expression": format!("{QUERY}({})", json!(target)) })).await;
    let all = all.map_err(|error| match error.message.starts_with("SyntaxError") {
        true => Error::not_found("That is neither a reference, such as e3, nor a CSS selector."),
        false => error,
    })?;
    let of_all = |function| json!({ "objectId": text(&all, "/objectId"), "functionDeclaration": function });
    let count = browser.evaluate("Runtime.callFunctionOn", of_all("function () { return this.length }")).await?;
    let first = browser.evaluate("Runtime.callFunctionOn", of_all("function () { return this[0] }")).await?;
    match count.get("value").and_then(Value::as_u64) {
        Some(count @ 1..) => Ok((Element(text(&first, "/objectId").into()), count)),
        _ => Err(Error::invalid("Nothing on the page matches it.")),
    }
}

/// The middle of the part of it that is on the screen.
pub async fn middle(page: &mut Page, element: &Element) -> Result<(f64, f64)> {
    let answer = page.browser.call("DOM.getContentQuads", json!({ "objectId": element.0 })).await?;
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

/// Models also write it as the outline does, or as other browser tools do.
fn reference(target: &str) -> Option<u64> {
    let bare = target.trim().trim_matches(['[', ']']).trim_start_matches("ref=").trim_start_matches('@');
    bare.strip_prefix('e')?.parse().ok()
}
