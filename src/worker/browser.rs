//! Opens one page in headless Chromium, speaking the DevTools protocol over a pipe.

use std::os::fd::OwnedFd;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, bail};
use command_fds::{CommandFdExt, FdMapping};
use futures_util::StreamExt;
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio::time::{Instant, timeout, timeout_at};
use tokio_util::codec::{AnyDelimiterCodec, FramedRead};

use super::processes;
use crate::base::json::{text, unquoted};
use crate::base::text::{clip, one_line};
use crate::protocol::error::{Error, Result};
use crate::protocol::names::JobId;
use crate::protocol::worker::{Block, Browse, Content};

const PROGRAMS: [&str; 3] = ["chromium", "chromium-browser", "google-chrome"];
/// The sandbox is the confinement: it allows no namespaces, which Chromium's own would need.
const FLAGS: &str = "--headless --no-sandbox --remote-debugging-pipe --disable-gpu --disable-dev-shm-usage \
                     --no-first-run --hide-scrollbars --disable-background-networking --disable-component-update \
                     --disable-sync --disable-crash-reporter --disable-quic";
const LIMIT: Duration = Duration::from_secs(45);
const LOAD: Duration = Duration::from_secs(25);
const MAX_ERRORS: usize = 20;

struct Browser {
    pipe: FramedRead<UnixStream, AnyDelimiterCodec>,
    session: Option<Value>,
    loaded: bool,
    errors: Vec<String>,
}

/// Ends Chromium and all its helpers, however the visit went.
struct Cleanup(JobId, tempfile::TempDir);

impl Drop for Cleanup {
    fn drop(&mut self) {
        processes::signal(self.0, nix::sys::signal::Signal::SIGKILL);
    }
}

pub async fn browse(request: Browse) -> Result<Content> {
    let visit = async {
        let cleanup = Cleanup(JobId::random(), tempfile::tempdir()?);
        start(&cleanup)?.visit(&request).await
    };
    timeout(LIMIT, visit)
        .await
        .map_err(|_| Error::unavailable("The browser did not finish in 45 s."))?
        .map_err(|error| Error::invalid(format!("{error:#}")))
}

fn start(Cleanup(mark, profile): &Cleanup) -> anyhow::Result<Browser> {
    let program = PROGRAMS.into_iter().find_map(|name| which::which(name).ok());
    let program = program.context(
        "Chromium is not installed on this host. The owner can install it, or on NixOS set sandboxes.browser.",
    )?;
    let (near, far) = std::os::unix::net::UnixStream::pair()?;
    near.set_nonblocking(true)?;
    let mut command = std::process::Command::new(program);
    command.args(FLAGS.split_whitespace()).arg(format!("--user-data-dir={}", profile.path().display()));
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    command.fd_mappings(vec![
        FdMapping { parent_fd: OwnedFd::from(far.try_clone()?), child_fd: 3 },
        FdMapping { parent_fd: far.into(), child_fd: 4 },
    ])?;
    // The worker's reaper collects it.
    processes::marked(*mark, || command.spawn()).context("Chromium cannot be started")?;
    let pipe = FramedRead::new(
        UnixStream::from_std(near)?,
        AnyDelimiterCodec::new_with_max_length(vec![0], vec![0], 32 << 20),
    );
    Ok(Browser { pipe, session: None, loaded: false, errors: Vec::new() })
}

impl Browser {
    async fn visit(mut self, request: &Browse) -> anyhow::Result<Content> {
        let target = self.call("Target.createTarget", json!({ "url": "about:blank" })).await?;
        let attached =
            self.call("Target.attachToTarget", json!({ "targetId": target.get("targetId"), "flatten": true })).await?;
        self.session = attached.get("sessionId").cloned();
        for domain in ["Page", "Runtime", "Log"] {
            self.call(&format!("{domain}.enable"), json!({})).await?;
        }
        self.call(
            "Emulation.setDeviceMetricsOverride",
            json!({ "width": 1280, "height": 800, "deviceScaleFactor": 1, "mobile": false }),
        )
        .await?;
        self.loaded = false;
        let deadline = Instant::now() + LOAD;
        let navigated = self.call("Page.navigate", json!({ "url": request.url })).await?;
        if !text(&navigated, "/errorText").is_empty()
            && text(&navigated, "/errorText") != "net::ERR_HTTP_RESPONSE_CODE_FAILURE"
        {
            bail!(
                "{} did not open: {}. For localhost, start the server in this sandbox first.",
                one_line(&request.url, 200),
                text(&navigated, "/errorText")
            );
        }
        self.listen(deadline, |browser| browser.loaded).await?;
        self.listen(Instant::now() + Duration::from_millis(request.wait_ms), |_| false).await?;

        let script = "[document.title, location.href, (document.body?.innerText ?? '').slice(0, 20000)]";
        let page = self.call("Runtime.evaluate", json!({ "expression": script, "returnByValue": true })).await?;
        let [title, url, body] = [0, 1, 2].map(|index| text(&page, &format!("/result/value/{index}")));
        let mut screenshot = ("image/png", self.call("Page.captureScreenshot", json!({ "format": "png" })).await?);
        if text(&screenshot.1, "/data").len() > 900_000 {
            screenshot =
                ("image/jpeg", self.call("Page.captureScreenshot", json!({ "format": "jpeg", "quality": 70 })).await?);
        }
        let errors = if self.errors.is_empty() { " none".into() } else { format!("\n- {}", self.errors.join("\n- ")) };
        let unfinished = if self.loaded { "" } else { " (still loading)" };
        let summary = format!(
            "Title: {}\nURL: {}{unfinished}\nConsole errors:{errors}\nText:\n{}",
            one_line(title, 300),
            one_line(url, 500),
            clip(body, 20_000)
        );
        Ok(vec![
            Block::Text(summary),
            Block::Image { mime: screenshot.0.into(), base64: text(&screenshot.1, "/data").into() },
        ])
    }

    /// Takes in the page's events, until `done` holds or the deadline has passed.
    async fn listen(&mut self, deadline: Instant, done: fn(&Self) -> bool) -> anyhow::Result<()> {
        while !done(self) && Instant::now() < deadline {
            if let Ok(event) = timeout_at(deadline, self.next()).await {
                event?;
            }
        }
        Ok(())
    }

    /// One call at a time, so the next message with id 1 is its answer.
    async fn call(&mut self, method: &str, params: Value) -> anyhow::Result<Value> {
        self.send(1, method, params).await?;
        loop {
            let mut message = self.next().await?;
            if message.get("id") == Some(&1.into()) {
                let failure = format!("The browser refused {method}: {}", text(&message, "/error/message"));
                return message.get_mut("result").map(Value::take).context(failure);
            }
        }
    }

    async fn send(&mut self, id: u32, method: &str, params: Value) -> anyhow::Result<()> {
        let session = self.session.iter().map(|session| ("sessionId", session.clone()));
        let message: Value =
            [("id", id.into()), ("method", method.into()), ("params", params)].into_iter().chain(session).collect();
        Ok(self.pipe.get_mut().write_all(format!("{message}\0").as_bytes()).await?)
    }

    async fn next(&mut self) -> anyhow::Result<Value> {
        let frame = self
            .pipe
            .next()
            .await
            .and_then(|frame| frame.ok())
            .context("Chromium ended early. It needs about 400 MiB and 130 tasks: use a larger sandbox.")?;
        let message: Value = serde_json::from_slice(&frame)?;
        let at = |pointer| text(&message, pointer);
        let error = match at("/method") {
            "Runtime.exceptionThrown" => format!(
                "{} {}",
                at("/params/exceptionDetails/text"),
                at("/params/exceptionDetails/exception/description")
            ),
            "Runtime.consoleAPICalled" if at("/params/type") == "error" => {
                let arguments = message.pointer("/params/args").and_then(Value::as_array).into_iter().flatten();
                let shown = arguments.filter_map(|argument| argument.get("value").or(argument.get("description")));
                shown.map(unquoted).collect::<Vec<_>>().join(" ")
            }
            "Log.entryAdded"
                if at("/params/entry/level") == "error" && !at("/params/entry/url").ends_with("/favicon.ico") =>
            {
                format!("{} {}", at("/params/entry/text"), at("/params/entry/url"))
            }
            // An open dialog would block the page for good.
            "Page.javascriptDialogOpening" => {
                self.send(2, "Page.handleJavaScriptDialog", json!({ "accept": false })).await.map(|()| String::new())?
            }
            method => {
                self.loaded |= method == "Page.loadEventFired";
                String::new()
            }
        };
        if !error.is_empty() && self.errors.len() < MAX_ERRORS {
            self.errors.push(one_line(&error, 300));
        }
        Ok(message)
    }
}
