//! Carries out one request, in a fresh browser or in the session's.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Mutex, Notify};
use tokio::time::{Instant, sleep, timeout_at};

use super::page::Page;
use super::{actions, report};
use crate::base::json::unquoted;
use crate::base::text::one_line;
use crate::protocol::browser::{Browse, Browsed};
use crate::protocol::error::{Error, Result};

/// What is kept back from a request's time, to show the page whatever has happened.
const REPORT_TIME: Duration = Duration::from_secs(9);
const MAX_RESULTS: usize = 10_000;
/// A file which shows that there has been a session. It is beside the jobs' records, and so outlasts a stop.
const MARKER: &str = "browser.session";
const LOST: &str =
    "The earlier session's browser was closed, for being idle or with its sandbox. Its page and cookies are gone.";

#[derive(Default)]
pub struct Browser {
    /// Between requests, a background task holds this lock, and handles the page's events.
    session: Arc<Mutex<Option<Page>>>,
    /// Tells that task to release the lock.
    wanted: Arc<Notify>,
}

impl Browser {
    pub async fn browse(&self, root: &Path, request: &Browse) -> Result<Browsed> {
        let deadline = Instant::now() + Duration::from_millis(request.limit_ms);
        let Some(idle_ms) = request.session_idle_ms else {
            return visit(&mut Page::open(deadline).await?, root, request, deadline).await;
        };
        let acquire = async {
            // The notice is repeated, since it is lost if the background task is not waiting for it yet.
            loop {
                self.wanted.notify_waiters();
                if let Ok(guard) =
                    timeout_at(Instant::now() + Duration::from_millis(200), self.session.clone().lock_owned()).await
                {
                    return guard;
                }
            }
        };
        let busy = |_| Error::retry_after(10, "The session is still busy with another call, so nothing was done.");
        let mut slot = timeout_at(deadline - 2 * REPORT_TIME, acquire).await.map_err(busy)?;
        let page = match &mut *slot {
            Some(page) => page,
            empty => empty.insert(begin(request, deadline).await?),
        };
        let browsed = visit(page, root, request, deadline).await;
        slot.take_if(|page| page.browser.has_gone);

        let wanted = self.wanted.clone();
        tokio::spawn(async move {
            let Some(page) = &mut *slot else { return };
            page.browser.events.accepts_dialogs = false;
            tokio::select! {
                () = wanted.notified() => return,
                () = sleep(Duration::from_millis(idle_ms)) => {}
                () = async { while page.browser.next().await.is_ok() {} } => {}
            }
            *slot = None;
        });
        browsed
    }
}

async fn begin(request: &Browse, deadline: Instant) -> Result<Page> {
    let had_one = Path::new(MARKER).exists();
    if request.url.is_none() {
        return Err(Error::invalid(format!(
            "{} Give url.",
            if had_one { LOST } else { "The session has no page yet." }
        )));
    }
    let mut page = Page::open(deadline).await?;
    if had_one {
        page.browser.events.notes.add(LOST.into());
    }
    // If this fails, a later session only lacks the note about this one.
    let _ = std::fs::File::create_new(MARKER);
    Ok(page)
}

async fn visit(page: &mut Page, root: &Path, request: &Browse, deadline: Instant) -> Result<Browsed> {
    page.browser.deadline = deadline - REPORT_TIME;
    page.follow_tabs().await?;
    let size = (request.width.unwrap_or(page.size.0), request.height.unwrap_or(page.size.1));
    if size != page.size {
        page.resize(size).await?;
    }
    let pause = Duration::from_millis(request.wait_ms);
    if let Some(url) = &request.url {
        page.go_to(url).await?;
        page.browser.pause(pause).await?;
    }
    let (results, failure) = perform_all(page, root, request).await;
    if request.url.is_none() && failure.is_none() {
        page.browser.pause(pause).await?;
    }

    page.browser.deadline = deadline;
    page.follow_tabs().await?;
    let failed_requests = page.browser.events.failed_requests.first.clone();
    let head = failure.clone().unwrap_or_default() + &results;
    let (text, screenshot) = loop {
        let shown = (report::text_of(page, head.clone()).await, report::screenshot(&mut page.browser).await);
        if !page.browser.events.has_tab_closed() {
            break shown;
        }
        page.follow_tabs().await?;
    };
    let text = text.map_err(|error| if head.is_empty() { error } else { error.prefix(&head) })?;
    let missing = screenshot.as_ref().err().map(|error| format!("\n[There is no screenshot. {error}]"));
    Ok(Browsed {
        text: text + &missing.unwrap_or_default(),
        screenshot: screenshot.ok(),
        has_failed: failure.is_some(),
        failed_requests,
    })
}

/// Returns what the scripts gave, and why the actions stopped if they did.
async fn perform_all(page: &mut Page, root: &Path, request: &Browse) -> (String, Option<String>) {
    let mut results = String::new();
    let count = request.actions.len();
    page.browser.events.accepts_dialogs = true;
    for (number, action) in (1..).zip(&request.actions) {
        let performed = if Instant::now() < page.browser.deadline {
            actions::perform(page, root, action).await
        } else {
            Err(Error::unavailable("The call's time ran out before it began."))
        };
        match performed {
            Ok(Some(_)) if results.len() > MAX_RESULTS => {
                results += &format!("Action {number} gave more than fits here.\n")
            }
            Ok(Some(result)) => results += &format!("Action {number} gave: {result}\n"),
            Ok(None) => {}
            Err(error) => {
                let target = action.target.as_ref().map(|target| format!(" {}", one_line(target, 100)));
                let which =
                    format!("Action {number} of {count} ({}{})", unquoted(action.kind), target.unwrap_or_default());
                let rest = if number < count { " The later ones were not tried." } else { "" };
                return (results, Some(format!("{which} failed: {error}{rest}\n")));
            }
        }
    }
    (results, None)
}
