//! An interpreter that outlasts its cells. It is one job, and each cell is another. While a cell runs, the
//! interpreter's output goes to the cell's job.

use std::path::Path;
use std::pin::pin;
use std::process::ExitStatus;
use std::sync::Arc;
use std::time::Duration;

use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use tokio::io::AsyncWriteExt;
use tokio::sync::{Mutex, MutexGuard, mpsc, oneshot};
use tokio::time::{Instant, sleep_until};

use super::driver::{Cell, Driver};
use crate::protocol::code::Stage;
use crate::protocol::error::{Error, Result};
use crate::protocol::names::JobId;
use crate::worker::jobs::{Event, Jobs, Task, exited, killed};
use crate::worker::packages::Interpreter;
use crate::worker::processes;

/// An interrupt that came before the code had begun is lost, so it is sent once more.
const REPEAT_AFTER: Duration = Duration::from_secs(1);

/// One language's session.
#[derive(Default)]
pub struct Session {
    /// The channel to the interpreter, if one has been started. The cell that runs holds this lock.
    interpreter: Mutex<Option<mpsc::Sender<Request>>>,
    latest_cell: parking_lot::Mutex<Option<JobId>>,
}

pub struct SessionGuard<'a>(MutexGuard<'a, Option<mpsc::Sender<Request>>>);

struct Request {
    task: Arc<Task>,
    line: Vec<u8>,
    done: oneshot::Sender<Option<ExitStatus>>,
}

/// How a cell has ended.
enum Ending {
    Answered(Option<ExitStatus>),
    /// The interpreter has exited.
    Died(Option<ExitStatus>),
}

impl Session {
    /// Waits until the earlier cells have ended. Cells run in the order in which they came.
    pub async fn lock(&self, task: &Task) -> Result<SessionGuard<'_>> {
        if let (Err(_), Some(cell)) = (self.interpreter.try_lock(), *self.latest_cell.lock()) {
            task.update(|outcome| outcome.stage = Stage::Queued(cell));
        }
        let guard = task.unless_ended(self.interpreter.lock()).await?;
        task.update(|outcome| outcome.stage = Stage::Starting);
        *self.latest_cell.lock() = Some(task.id());
        Ok(SessionGuard(guard))
    }
}

impl SessionGuard<'_> {
    pub async fn run(
        &mut self,
        jobs: &Arc<Jobs>,
        task: &Arc<Task>,
        interpreter: &Interpreter,
        root: &Path,
        cell: &Cell<'_>,
    ) -> Result<Option<ExitStatus>> {
        task.check_not_ended()?;
        let cells = match self.0.as_ref().filter(|cells| !cells.is_closed()) {
            Some(cells) => cells,
            None => self.0.insert(start(jobs, task, interpreter, root)?),
        };
        let (done, ended) = oneshot::channel();
        let sent = cells.send(Request { task: task.clone(), line: cell.encode()?, done }).await;
        let gone = || Error::unavailable("The session ended just now, before this cell ran. Its variables are gone.");
        sent.map_err(|_| gone())?;
        ended.await.map_err(|_| gone())
    }
}

fn start(jobs: &Arc<Jobs>, cell: &Task, interpreter: &Interpreter, root: &Path) -> Result<mpsc::Sender<Request>> {
    let name = interpreter.ecosystem.name();
    let session = Task::new(jobs, &format!("the session of {name}"))?;
    let driver = Driver::start(&session, interpreter, root, true)?;
    // This file shows that there has been a session. It is beside the jobs' records, and so outlasts a stop.
    let marker = Path::new(name).with_extension("session");
    if marker.exists() {
        cell.note("The earlier session has ended, and its variables are gone. This cell ran in a new one.");
    }
    // If this fails, a later session only lacks the note about this one.
    let _ = std::fs::File::create_new(&marker);
    cell.update(|outcome| outcome.began_session = true);
    session.update(|outcome| outcome.first_cell = Some(cell.id()));
    let (sender, cells) = mpsc::channel(1);
    tokio::spawn(serve(session, driver, cells));
    Ok(sender)
}

async fn serve(session: Task, mut driver: Driver, mut cells: mpsc::Receiver<Request>) {
    let (status, last) = loop {
        tokio::select! {
            event = driver.process.next() => match event {
                Some(Event::Exited(status)) => break (status.ok(), None),
                Some(event) => session.take(event),
                None => break (None, None),
            },
            Some(request) = cells.recv() => match run_cell(&session, &mut driver, &request).await {
                Ending::Answered(status) => {
                    // This fails only if the worker is ending.
                    let _ = request.done.send(status);
                }
                Ending::Died(status) => break (status, Some(request)),
            },
        }
    };
    drop(cells);
    session
        .drain(&mut driver.process, |event| {
            route_event(&session, last.as_ref().map_or(&session, |last| &last.task), event)
        })
        .await;
    if let Some(Request { task, done, .. }) = last {
        task.note("The session has ended with this cell, and its variables are gone.");
        // This fails only if the worker is ending.
        let _ = done.send(status);
    }
    session.end_with(driver.process, status).await;
}

async fn run_cell(session: &Task, driver: &mut Driver, Request { task, line, .. }: &Request) -> Ending {
    let Driver { process, requests, replies, interrupts } = driver;
    let mut signals = task.signals.clone();
    let group = Pid::from_raw(process.pid);
    // Either of these fails only if the interpreter has gone, which the loop below then sees.
    let interrupt = || {
        // As with Ctrl-C, the signal also reaches the programs that the cell waits for.
        let _ = killpg(group, Signal::SIGINT);
        let _ = interrupts.try_write(format!("{}\n", task.id()).as_bytes());
    };
    let mut sending = pin!(requests.write_all(line));
    let mut is_sent = false;
    let mut can_reply = true;
    let mut repeat_at = None;
    loop {
        tokio::select! {
            _ = &mut sending, if !is_sent => is_sent = true,
            Ok(()) = signals.changed() => if *signals.borrow() == Some(Signal::SIGKILL) {
                processes::signal(session.id(), Signal::SIGKILL);
            } else {
                interrupt();
                repeat_at = Some(Instant::now() + REPEAT_AFTER);
            },
            () = async { sleep_until(repeat_at.unwrap_or_else(Instant::now)).await }, if repeat_at.is_some() => {
                interrupt();
                repeat_at = None;
            }
            event = process.next() => match event {
                Some(Event::Exited(status)) => return Ending::Died(status.ok()),
                Some(event) => route_event(session, task, event),
                None => return Ending::Died(None),
            },
            reply = replies.next(), if can_reply => {
                let Some(reply) = reply else {
                    can_reply = false;
                    processes::signal(session.id(), Signal::SIGKILL);
                    continue;
                };
                // What it printed is in the pipes, and the runtime learns of that in its next round.
                tokio::task::yield_now().await;
                let mut died = None;
                let take = |event| match event {
                    Event::Exited(status) => died = Some(status.ok()),
                    event => route_event(session, task, event),
                };
                process.drain(Duration::ZERO, take).await;
                reply.record(task);
                if let Some(status) = died {
                    return Ending::Died(status);
                }
                let signal = *task.signals.borrow();
                if signal.is_some() {
                    task.note("The cell was interrupted. The session goes on, with its variables.");
                }
                return Ending::Answered(match signal {
                    Some(signal) if reply.was_interrupted => killed(signal),
                    _ => exited(reply.exit_code),
                });
            }
        }
    }
}

/// Output goes to the cell's job. Any other event, such as the end of all output, goes to the session's.
fn route_event(session: &Task, cell: &Task, event: Event) {
    if matches!(event, Event::Output { .. }) { cell.take(event) } else { session.take(event) }
}
