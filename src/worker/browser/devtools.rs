//! One Chromium process, and calls to it.

use std::io;
use std::os::fd::OwnedFd;
use std::process::Stdio;
use std::sync::Once;
use std::time::Duration;

use command_fds::{CommandFdExt, FdMapping};
use futures_util::StreamExt;
use nix::sys::signal::Signal;
use regex::bytes::{Captures, Regex};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio::time::{Instant, timeout_at};
use tokio_util::codec::{AnyDelimiterCodec, FramedRead};

use super::events::Events;
use crate::base::json::{text, with};
use crate::base::remove_tree::remove_tree;
use crate::base::text::one_line;
use crate::protocol::error::{Error, Hint, Result};
use crate::protocol::names::JobId;
use crate::worker::{processes, scratch};

const PROGRAMS: [&str; 3] = ["chromium", "chromium-browser", "google-chrome"];
/// The sandbox is the confinement: it allows no namespaces, which Chromium's own would need. Without site isolation,
/// all frames of a page are in one process, and so in reach of one connection.
const FLAGS: &str = "--headless --no-sandbox --remote-debugging-pipe --disable-gpu --disable-dev-shm-usage \
                     --no-first-run --hide-scrollbars --disable-background-networking --disable-component-update \
                     --disable-sync --disable-crash-reporter --disable-quic --allow-insecure-localhost \
                     --disable-site-isolation-trials --disable-back-forward-cache --password-store=basic \
                     --disable-features=IsolateSandboxedIframes,PasswordLeakDetection,AutofillServerCommunication";
/// The error code for a call to a tab that has closed.
const NO_SUCH_SESSION: i32 = -32_001;
const MAX_MESSAGE: usize = 32 << 20;

/// Dropping it ends Chromium and all its helpers.
pub struct DevTools {
    pipe: FramedRead<UnixStream, AnyDelimiterCodec>,
    last_id: u64,
    pub events: Events,
    /// No call waits beyond this time.
    pub deadline: Instant,
    /// The process has ended, or has sent what cannot be read.
    pub has_gone: bool,
    /// Marks Chromium's processes, so that all of them can be killed.
    mark: JobId,
    _profile: TempDir,
}

impl DevTools {
    pub fn start(deadline: Instant) -> Result<Self> {
        let program = PROGRAMS.into_iter().find_map(|name| which::which(name).ok()).ok_or_else(|| {
            Error::invalid(
                "Chromium is not installed here. In an image, install it, or use another image. \
                 Otherwise the owner can add it to the host, on NixOS with sandboxes.browser.",
            )
        })?;
        let start = || {
            let mark = JobId::random();
            let profile = new_profile()?;
            let (near, far) = std::os::unix::net::UnixStream::pair()?;
            near.set_nonblocking(true)?;
            let pipe = FramedRead::new(
                UnixStream::from_std(near)?,
                AnyDelimiterCodec::new_with_max_length(vec![0], vec![0], MAX_MESSAGE),
            );
            let mut command = std::process::Command::new(program);
            command.args(FLAGS.split_whitespace()).arg(format!("--user-data-dir={}", profile.path().display()));
            command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
            command.fd_mappings(vec![
                FdMapping { parent_fd: OwnedFd::from(far.try_clone()?), child_fd: 3 },
                FdMapping { parent_fd: far.into(), child_fd: 4 },
            ])?;
            // The worker's reaper collects it.
            processes::marked(mark, || command.spawn())?;
            anyhow::Ok(Self {
                pipe,
                last_id: 0,
                events: Events::default(),
                deadline,
                has_gone: false,
                mark,
                _profile: profile,
            })
        };
        start().map_err(|error| Error::invalid(format!("Chromium cannot be started: {error}")))
    }

    /// Calls a method of the tab that is attached, or of the browser if its name starts with `Target.`.
    pub async fn call(&mut self, method: &str, params: Value) -> Result<Value> {
        self.call_until(self.deadline, method, params).await
    }

    /// The error is `Unavailable` if the time runs out, and `Invalid` if the browser refuses.
    pub async fn call_until(&mut self, deadline: Instant, method: &str, params: Value) -> Result<Value> {
        let deadline = deadline.min(self.deadline);
        let answer = async {
            let id = self.send(method, params).await?;
            loop {
                let mut message = self.next().await?;
                let is_answer = message.get("id") == Some(&id.into());
                if is_answer && message.pointer("/error/code") == Some(&NO_SUCH_SESSION.into()) {
                    self.events.tabs.retain(|tab| *tab != self.events.tab);
                }
                // A click can close its tab, which then answers nothing.
                if !method.starts_with("Target.") && self.events.has_tab_closed() {
                    return Ok(Value::Null);
                }
                if is_answer {
                    let refused = Error::invalid(format!(
                        "The browser says: {}.",
                        one_line(text(&message, "/error/message"), 300)
                    ));
                    return message.get_mut("result").map(Value::take).ok_or(refused);
                }
            }
        };
        timeout_at(deadline, answer)
            .await
            .unwrap_or_else(|_| Err(Error::unavailable("The page did not answer in time.")))
    }

    /// Calls a method that runs a script, and returns the protocol's `RemoteObject`. An exception becomes an error.
    async fn run_script(&mut self, method: &str, params: Value) -> Result<Value> {
        let mut answer = self.call(method, with(json!({ "awaitPromise": true }), params)).await?;
        let Some(thrown) = answer.get("exceptionDetails") else {
            return Ok(answer.get_mut("result").map(Value::take).unwrap_or_default());
        };
        let reasons = ["/exception/value", "/exception/description", "/text"].map(|pointer| text(thrown, pointer));
        let reason = reasons.into_iter().find_map(|reason| reason.lines().next()).unwrap_or_default();
        Err(Error::invalid(one_line(reason, 1000)))
    }

    /// `params` are those of `Runtime.evaluate`.
    pub async fn evaluate(&mut self, params: Value) -> Result<Value> {
        self.run_script("Runtime.evaluate", params).await
    }

    /// Calls a function in the page, with the object that has this id as its `this`.
    pub async fn call_function(&mut self, object: &str, function: &str, arguments: &[Value]) -> Result<Value> {
        let arguments: Value = arguments.iter().map(|value| json!({ "value": value })).collect();
        let params = json!({ "objectId": object, "functionDeclaration": function, "arguments": arguments });
        self.run_script("Runtime.callFunctionOn", params).await
    }

    /// Evaluates an expression, and returns its value as JSON.
    pub async fn value_of(&mut self, expression: &str) -> Result<Value> {
        let mut result = self.evaluate(json!({ "expression": expression, "returnByValue": true })).await?;
        Ok(result.get_mut("value").map(Value::take).unwrap_or_default())
    }

    /// Handles events until `done` holds, or `time` has passed. Running out of time is no error.
    pub async fn wait_until(&mut self, time: Duration, done: impl Fn(&Events) -> bool) -> Result<()> {
        let deadline = self.deadline.min(Instant::now() + time);
        while !done(&self.events) && Instant::now() < deadline {
            if let Ok(event) = timeout_at(deadline, self.next()).await {
                event?;
            }
        }
        Ok(())
    }

    /// Handles events for this long.
    pub async fn pause(&mut self, time: Duration) -> Result<()> {
        self.wait_until(time, |_| false).await
    }

    /// Returns the call's id, and does not wait for its answer.
    pub async fn send(&mut self, method: &str, params: Value) -> Result<u64> {
        self.last_id += 1;
        let session = Some(&self.events.session).filter(|_| !method.starts_with("Target."));
        let message =
            with(json!({ "id": self.last_id, "method": method, "params": params }), json!({ "sessionId": session }));
        let sent = self.pipe.get_mut().write_all(format!("{message}\0").as_bytes()).await;
        sent.map(|()| self.last_id).map_err(|_| self.gone())
    }

    pub async fn next(&mut self) -> Result<Value> {
        let frame = self.pipe.next().await.and_then(|frame| frame.ok()).ok_or_else(|| self.gone())?;
        let message =
            serde_json::from_slice(&frame).or_else(|_| serde_json::from_slice(&without_lone_surrogates(&frame)));
        let message: Value = message.unwrap_or_default();
        // An open dialog would block the page for good.
        if let Some(answer) = self.events.handle(&message) {
            self.send("Page.handleJavaScriptDialog", answer).await?;
        }
        if self.events.has_crashed { Err(self.gone()) } else { Ok(message) }
    }

    fn gone(&mut self) -> Error {
        self.has_gone = true;
        Error::unavailable("Chromium ended early. It needs about 400 MiB and 130 tasks.").hint(Hint::LargerSize)
    }
}

impl Drop for DevTools {
    fn drop(&mut self) {
        processes::signal(self.mark, Signal::SIGKILL);
    }
}

/// Makes a profile directory. The first call also removes the profiles that an earlier worker left, with their cookies.
fn new_profile() -> io::Result<TempDir> {
    static CLEARED: Once = Once::new();
    let profiles = scratch::path("profiles")?;
    CLEARED.call_once(|| {
        // A leftover only takes up space, since each browser gets a new profile.
        let _ = remove_tree(&profiles);
    });
    std::fs::create_dir_all(&profiles)?;
    tempfile::tempdir_in(profiles)
}

/// A page's text can have half a surrogate pair, which no Rust string can hold. This replaces each such half.
pub fn without_lone_surrogates(json: &[u8]) -> Vec<u8> {
    // An escaped backslash and a whole pair match first, so that no part of them is taken for a half.
    let pattern = r"(?i-u)(?<kept>\\\\|\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2})|\\ud[89a-f][0-9a-f]{2}";
    let replacement = |found: &Captures| found.name("kept").map_or(&br"\ufffd"[..], |kept| kept.as_bytes()).to_vec();
    Regex::new(pattern).map_or(json.into(), |escapes| escapes.replace_all(json, replacement).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_half_a_surrogate_pair_is_replaced() {
        let repaired = without_lone_surrogates(br#""\ud83d\ude00 \ude00 \\ud83d \\\ud83d\ud83d\ude00\ud83d""#);
        let text: String = serde_json::from_slice(&repaired).unwrap();
        assert_eq!(text, "😀 \u{fffd} \\ud83d \\\u{fffd}😀\u{fffd}");
    }
}
