//! What can be done on a page.

use std::path::Path;
use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::Instant;

use super::element::{Step, act, find, middle};
use super::keys;
use super::page::Page;
use super::report::describe;
use crate::base::json::text as text_at;
use crate::base::text::clip;
use crate::protocol::browser::{Action, ActionKind};
use crate::protocol::error::{Error, Result};
use crate::worker::files;

/// How long an action waits for its target to appear, and to be ready.
const TARGET_TIMEOUT: Duration = Duration::from_secs(4);
const WAIT_TIME: Duration = Duration::from_secs(15);
const POLL: Duration = Duration::from_millis(100);
const MAX_TYPED: usize = 100;
const MAX_RESULT: usize = 4000;

/// Performs an action, and waits for the page to settle. For `eval`, returns the script's result.
pub async fn perform(page: &mut Page, root: &Path, Action { kind, target, text }: &Action) -> Result<Option<String>> {
    page.follow_tabs().await?;
    let earlier_requests: Vec<String> = page.browser.events.requests.keys().cloned().collect();
    let mut result = None;
    match (kind, target.as_deref(), text.as_deref()) {
        (ActionKind::Click, Some(target), _) => click(page, target).await?,
        (ActionKind::Type, Some(target), text) => fill(page, root, target, text.unwrap_or_default()).await?,
        (ActionKind::Type, None, Some(text)) => insert(page, text).await?,
        (ActionKind::Select, Some(target), text) => {
            act(page, target, Step::Select, text.unwrap_or_default(), TARGET_TIMEOUT).await?;
        }
        (ActionKind::Press, target, Some(key)) => press(page, target, key).await?,
        (ActionKind::Scroll, Some(target), None) => {
            act(page, target, Step::ScrollIntoView, "", TARGET_TIMEOUT).await?;
        }
        (ActionKind::Scroll, target, distance) => scroll(page, target, distance.unwrap_or("down")).await?,
        (ActionKind::Wait, target, text) => wait(page, target, text).await?,
        (ActionKind::Eval, target, Some(script)) => result = Some(evaluate(page, target, script).await?),
        (ActionKind::Click | ActionKind::Select, None, _) => return Err(Error::invalid("It needs a target.")),
        (_, _, None) => return Err(Error::invalid("It needs text.")),
    }
    page.settle(&earlier_requests).await?;
    Ok(result)
}

async fn click(page: &mut Page, target: &str) -> Result<()> {
    let (element, _) = act(page, target, Step::PrepareClick, "", TARGET_TIMEOUT).await?;
    // Its frame may have to come into view too.
    page.browser.call("DOM.scrollIntoViewIfNeeded", json!({ "objectId": element.object_id })).await?;
    let (x, y) = middle(page, &element).await?;
    if page.is_phone() {
        for (kind, points) in [("touchStart", json!([{ "x": x, "y": y }])), ("touchEnd", json!([]))] {
            page.browser.call("Input.dispatchTouchEvent", json!({ "type": kind, "touchPoints": points })).await?;
        }
        return Ok(());
    }
    for (kind, button) in [("mouseMoved", "none"), ("mousePressed", "left"), ("mouseReleased", "left")] {
        let event = json!({ "type": kind, "x": x, "y": y, "button": button, "clickCount": 1 });
        page.browser.call("Input.dispatchMouseEvent", event).await?;
    }
    Ok(())
}

/// Replaces a field's content. For a file input, `text` is the file's path.
async fn fill(page: &mut Page, root: &Path, target: &str, text: &str) -> Result<()> {
    let (element, how) = act(page, target, Step::PrepareTyping, text, TARGET_TIMEOUT).await?;
    match how.as_str() {
        Some("file") => {
            let path = files::resolve(root, text);
            files::open(&path)?;
            page.browser
                .call("DOM.setFileInputFiles", json!({ "objectId": element.object_id, "files": [path] }))
                .await
                .map(drop)
        }
        Some(key @ ("ArrowUp" | "ArrowDown")) => press(page, None, key).await,
        Some(_) if text.is_empty() => press(page, None, "Delete").await,
        Some(_) => insert(page, text).await,
        None => Ok(()),
    }
}

async fn insert(page: &mut Page, text: &str) -> Result<()> {
    let nothing_has_focus = "document.activeElement === document.body && !document.body.isContentEditable";
    if page.browser.value_of(nothing_has_focus).await? == true {
        return Err(Error::invalid("No field has the focus. Give a target."));
    }
    // Pages listen for key events, but those are slow. So only the end of a long text is typed, and the rest is pasted.
    let (pasted, typed) = text.split_at(text.ceil_char_boundary(text.len().saturating_sub(MAX_TYPED)));
    if !pasted.is_empty() {
        page.browser.call("Input.insertText", json!({ "text": pasted })).await?;
    }
    for character in typed.chars() {
        if matches!(character, ' '..='~') {
            press(page, None, &character.to_string()).await?;
        } else {
            page.browser.call("Input.insertText", json!({ "text": character })).await?;
        }
    }
    // A character outside ASCII is inserted without a key event, for which the page may be waiting.
    if text.ends_with(|last: char| !last.is_ascii()) { press(page, None, "End").await } else { Ok(()) }
}

async fn press(page: &mut Page, target: Option<&str>, key: &str) -> Result<()> {
    let events = keys::events(key)?;
    if let Some(target) = target {
        let (element, _) = act(page, target, Step::CheckVisible, "", TARGET_TIMEOUT).await?;
        page.browser.call_function(&element.object_id, "function () { this.focus() }", &[]).await?;
    }
    for event in events {
        page.browser.call("Input.dispatchKeyEvent", event).await?;
    }
    Ok(())
}

async fn scroll(page: &mut Page, target: Option<&str>, distance: &str) -> Result<()> {
    let screen = f64::from(page.size.1) * 0.9;
    let pixels = match distance.trim().to_lowercase().as_str() {
        "down" => screen,
        "up" => -screen,
        "bottom" => 1e7,
        "top" => -1e7,
        number => number.trim_end_matches("px").parse().ok().filter(|pixels: &f64| pixels.is_finite()).ok_or_else(|| {
            Error::invalid("text is down, up, top, bottom or a number of pixels. Or give only a target, to bring it into view.")
        })?,
    };
    call_on(page, target, include_str!("scroll.js"), json!(pixels)).await.map(drop)
}

/// Waits for a target to be visible, for text to be on the page or in the target, or for a number of seconds.
async fn wait(page: &mut Page, target: Option<&str>, text: Option<&str>) -> Result<()> {
    let until = Instant::now() + WAIT_TIME;
    let seconds = text.map_or(Some(1.0), |text| text.trim().parse::<f64>().ok());
    let wanted = match (target, text, seconds) {
        (Some(target), None, _) => return act(page, target, Step::CheckVisible, "", WAIT_TIME).await.map(drop),
        (None, _, Some(seconds @ 0.0..=15.0)) => {
            return page.browser.pause(Duration::from_secs_f64(seconds)).await;
        }
        (_, text, _) => json!(text),
    };
    let function = "function (text) { return (this === window ? document.body : this).innerText.includes(text) }";
    // An error counts as "not yet", since the call fails for a moment while another page loads.
    while !call_on(page, target, function, wanted.clone())
        .await
        .is_ok_and(|found| found.get("value") == Some(&true.into()))
    {
        if Instant::now() + POLL >= until.min(page.browser.deadline) {
            let number =
                if seconds.is_some() && target.is_none() { " A pause is given in seconds, up to 15." } else { "" };
            return Err(Error::invalid(format!("That text did not appear.{number}")));
        }
        page.browser.pause(POLL).await?;
    }
    Ok(())
}

/// Runs a script as the browser's console does: the last expression's value counts, and `await` works. A function is
/// called, with the target.
async fn evaluate(page: &mut Page, target: Option<&str>, script: &str) -> Result<String> {
    if target.is_some() {
        call_on(page, target, "function () { window.element = this }", Value::Null).await?;
    }
    let run = |script| json!({ "expression": script, "replMode": true, "userGesture": true });
    let mut result = match page.browser.evaluate(run(script.to_owned())).await {
        // A script with `return` is run again as a function's body. Only the message identifies this error.
        Err(error) if error.message == "SyntaxError: Illegal return statement" => {
            page.browser.evaluate(run(format!("async () => {{ {script}\n}}"))).await?
        }
        result => result?,
    };
    if let Some(object) = result.get("objectId").and_then(Value::as_str) {
        let function = "function () { return typeof this === 'function' ? this(window.element) : this }";
        result = page.browser.call_function(object, function, &[]).await?;
    }
    Ok(clip(&describe(&mut page.browser, &result).await, MAX_RESULT))
}

/// Calls a function in the page, on the target or else the window.
async fn call_on(page: &mut Page, target: Option<&str>, function: &str, argument: Value) -> Result<Value> {
    let object = match target {
        Some(target) => find(page, target).await?.0.object_id,
        None => text_at(&page.browser.evaluate(json!({ "expression": "window" })).await?, "/objectId").into(),
    };
    page.browser.call_function(&object, function, &[argument]).await
}
