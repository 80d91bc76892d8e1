//! Describes the page's current state, as text and as a screenshot.

use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::Instant;

use super::devtools::DevTools;
use super::events::Kept;
use super::outline;
use super::page::Page;
use crate::base::json::{text, unquoted};
use crate::base::text::{clip, one_line};
use crate::protocol::error::Result;

const MAX_REPORT: usize = 28_000;
const MAX_OUTLINE: usize = 12_000;
const MAX_TEXT: usize = 20_000;
/// The tree of a larger page would not fit one message.
const MAX_ELEMENTS: u64 = 15_000;
/// The size limit for a screenshot, in bytes of base64.
const MAX_SCREENSHOT: usize = 900_000;
const ANSWER_TIME: Duration = Duration::from_secs(3);

const FACTS: &str = "({ title: document.title, url: location.href, text: (document.body?.innerText ?? '').slice(0, 20000), \
                     elements: document.getElementsByTagName('*').length, \
                     scrolled: scrollY / (document.scrollingElement?.scrollHeight || 1) })";
/// A function that renders an object as JSON, including the values that `JSON.stringify` shows as `{}` or refuses.
const FIELDS: &str = "function () { if (this instanceof Error) return this.stack ?? String(this); const seen = new Set(); \
                      const plain = (_, value) => typeof value === 'bigint' || value instanceof Error ? String(value) \
                      : value instanceof Element ? value.outerHTML.slice(0, 500) \
                      : value instanceof Response ? { status: value.status, url: value.url } \
                      : typeof value !== 'object' || !value ? value : seen.has(value) || seen.size > 2000 ? '…' \
                      : seen.add(value) && !Array.isArray(value) && value[Symbol.iterator] ? [...value] : value; \
                      return (JSON.stringify(this, plain) ?? String(this)).slice(0, 5000) }";

/// The report's text, which starts with `head`.
pub async fn text_of(page: &mut Page, mut head: String) -> Result<String> {
    stop_if_unresponsive(&mut page.browser).await?;
    let facts = page.browser.value_of(FACTS).await?;
    let unfinished = if page.browser.events.is_loading { " (still loading)" } else { "" };
    head += &format!(
        "Title: {}\nURL: {}{unfinished}\n",
        one_line(text(&facts, "/title"), 300),
        one_line(text(&facts, "/url"), 500)
    );

    let logged = std::mem::take(&mut page.browser.events.console_errors);
    let mut errors = Kept { first: Vec::new(), more: logged.more };
    for arguments in logged.first {
        let mut parts = Vec::new();
        for argument in &arguments {
            parts.push(describe(&mut page.browser, argument).await);
        }
        errors.first.push(one_line(parts.join(" ").trim_end(), 300));
    }
    let events = &mut page.browser.events;
    head += &section("Console errors", errors);
    let mut tail = section("Failed requests", std::mem::take(&mut events.failed_requests));
    if !events.notes.first.is_empty() {
        tail += &section("Notes", std::mem::take(&mut events.notes));
    }

    let room = MAX_OUTLINE.min(MAX_REPORT.saturating_sub(head.len() + tail.len()) * 2 / 3);
    tail += &if facts.get("elements").and_then(Value::as_u64).is_some_and(|count| count > MAX_ELEMENTS) {
        "Outline: the page is too large for one. Use CSS selectors.".into()
    } else {
        let lines = outline::lines(&mut page.browser, &mut page.references).await?;
        format!("Outline:{}", excerpt(&lines, room, facts.get("scrolled").and_then(Value::as_f64).unwrap_or(0.0)))
    };
    let room = MAX_TEXT.min(MAX_REPORT.saturating_sub(head.len() + tail.len()));
    Ok(format!("{head}Text:\n{}\n\n{tail}", clip(text(&facts, "/text"), room)))
}

/// Returns the image's media type and its base64. It is a PNG, or a JPEG if that is too large.
pub async fn screenshot(browser: &mut DevTools) -> Result<(String, String)> {
    let mut taken = ("image/png", browser.call("Page.captureScreenshot", json!({ "format": "png" })).await?);
    for quality in [70, 30] {
        if text(&taken.1, "/data").len() > MAX_SCREENSHOT {
            taken = (
                "image/jpeg",
                browser.call("Page.captureScreenshot", json!({ "format": "jpeg", "quality": quality })).await?,
            );
        }
    }
    Ok((taken.0.into(), text(&taken.1, "/data").into()))
}

/// Renders a `RemoteObject` with its fields. For an object of an earlier page, only its preview is left.
pub async fn describe(browser: &mut DevTools, object: &Value) -> String {
    let Some(id) = object.get("objectId").and_then(Value::as_str) else {
        return object
            .get("value")
            .or(object.get("description"))
            .or(object.get("type"))
            .map(unquoted)
            .unwrap_or_default();
    };
    if let Ok(fields) = browser.call_function(id, FIELDS, &[]).await {
        return text(&fields, "/value").into();
    }
    let is_error = text(object, "/subtype") == "error";
    let properties = if is_error { None } else { object.pointer("/preview/properties").and_then(Value::as_array) };
    let fields =
        properties.into_iter().flatten().map(|field| format!("{}: {}", text(field, "/name"), text(field, "/value")));
    match fields.collect::<Vec<_>>().join(", ") {
        fields if fields.is_empty() => text(object, "/description").into(),
        fields => format!("{{{fields}}}"),
    }
}

/// A page answers nothing while a script of its own loops, or while it waits for the first byte of the next page.
async fn stop_if_unresponsive(browser: &mut DevTools) -> Result<()> {
    let answer =
        browser.call_until(Instant::now() + ANSWER_TIME, "Runtime.evaluate", json!({ "expression": "0" })).await;
    if answer.is_err() {
        let is_loading = browser.events.is_loading;
        browser.send("Page.stopLoading", json!({})).await?;
        browser.send("Runtime.terminateExecution", json!({})).await?;
        let what = if is_loading { "loading was" } else { "its script was" };
        browser.events.notes.add(format!("The page did not answer, so {what} stopped."));
        // The termination may hit the next script instead. This one takes that hit, so its failure is expected.
        let _ = browser.call("Runtime.evaluate", json!({ "expression": "0" })).await;
    }
    Ok(())
}

fn section(title: &str, Kept { first, more }: Kept<String>) -> String {
    let lines: String = first
        .into_iter()
        .chain((more > 0).then(|| format!("and {more} more")))
        .map(|line| format!("\n- {line}"))
        .collect();
    format!("{title}:{}\n", if lines.is_empty() { " none" } else { &lines })
}

/// Returns as many lines as fit, from about where the page is scrolled to.
fn excerpt(lines: &[String], room: usize, scrolled: f64) -> String {
    let latest_start = lines.len() - count_fitting(lines.iter().rev(), room);
    let start = ((lines.len() as f64 * scrolled) as usize).saturating_sub(20).min(latest_start);
    let shown = count_fitting(lines.iter().skip(start), room);
    let left_out = |count: usize, side| (count > 0).then(|| format!("[{count} more {side}: scroll to see them]"));
    let all = left_out(start, "above").into_iter().chain(lines.iter().skip(start).take(shown).cloned());
    let text: String =
        all.chain(left_out(lines.len() - start - shown, "below")).map(|line| format!("\n{line}")).collect();
    if text.is_empty() { " nothing".into() } else { text }
}

/// How many of the first lines fit into `room` bytes, each with its line break.
fn count_fitting<'a>(lines: impl Iterator<Item = &'a String>, room: usize) -> usize {
    let mut used = 0;
    lines
        .take_while(|line| {
            used += line.len() + 1;
            used <= room
        })
        .count()
}
