//! Starts a job's shell, on pipes or on a terminal, and reports what it does.

use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};
use std::pin::{Pin, pin};
use std::process::{ExitStatus, Stdio};
use std::sync::OnceLock;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use futures_util::{FutureExt, StreamExt};
use tempfile::TempPath;
use tokio::io::AsyncWrite;
use tokio::process::{Child, Command};
use tokio::time::{Instant, timeout_at};
use tokio_process_stream::{Item, ProcessChunkStream};
use tokio_util::io::ReaderStream;

use super::record;
use super::user::User;
use crate::protocol::error::{Error, Hint, Result};
use crate::protocol::worker::Run;
use crate::worker::{files, processes};

/// Linux refuses a single argument of 128 KiB. Longer commands are read from a file.
const MAX_ARGUMENT: usize = 120 << 10;

/// What every job gets beside the worker's own variables.
static VARIABLES: OnceLock<Vec<(String, String)>> = OnceLock::new();

pub type Input = Pin<Box<dyn AsyncWrite + Send>>;

pub struct Shell {
    pub pid: i32,
    /// The file of a command that is too long to be an argument. Dropping it removes it.
    pub script: Option<TempPath>,
    source: Source,
    exited: bool,
    closed: bool,
}

enum Source {
    Pipes(Box<ProcessChunkStream>),
    Terminal(Box<Child>, ReaderStream<pty_process::OwnedReadPty>),
}

pub enum Event {
    Output {
        stderr: bool,
        bytes: Bytes,
    },
    /// The shell has ended. What it left in the background may print on.
    Exited(io::Result<ExitStatus>),
    /// Nothing holds the output open any more.
    Closed,
}

/// Each is `NAME=value`.
pub fn set_variables(variables: &[String]) {
    let pairs = variables.iter().filter_map(|variable| variable.split_once('='));
    VARIABLES.get_or_init(|| pairs.map(|(name, value)| (name.into(), value.into())).collect());
}

pub fn spawn(root: &Path, run: &Run) -> Result<(Shell, Option<Input>)> {
    let cwd = files::resolve(root, run.cwd.as_deref().unwrap_or_default());
    if run.cwd.is_some() && !cwd.is_dir() {
        return Err(Error::invalid(format!(
            "cwd {} is not a directory. Create it first, or leave cwd out.",
            cwd.display()
        )));
    }
    if let Some(name) = run.env.keys().find(|name| name.is_empty() || name.contains(['=', '\0'])) {
        return Err(Error::invalid(format!("{name:?} cannot be the name of an environment variable.")));
    }
    if run.command.contains('\0') || run.env.values().any(|value| value.contains('\0')) {
        return Err(Error::invalid("A command or variable cannot hold a NUL character. Use printf '\\0' to make one."));
    }
    let program = find_shell()?;
    let user = run.user.as_deref().map(User::find).transpose()?.flatten();
    let started = arguments(run, &program).and_then(|(arguments, script)| {
        let start = if run.tty { on_terminal } else { on_pipes };
        let start = || start(run, user.as_ref(), &cwd, &program, arguments);
        let (shell, input) = processes::marked(run.job, || match &user {
            Some(user) => user.start(start),
            None => start(),
        })?;
        Ok((Shell { script, ..shell }, input))
    });
    started.map_err(|error| cannot_start(&format!("{} in {}", program.display(), cwd.display()), &error))
}

pub fn cannot_start(what: &str, error: &io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::WouldBlock => Error::limit("No further process can be started.").hint(Hint::FewerTasks),
        _ => Error::invalid(format!("Cannot start {what}: {error}")),
    }
}

/// The shell is looked up in the worker's own `PATH`, so that a job's `env` cannot lose it. An image may have only
/// `sh`, and may get bash later.
fn find_shell() -> Result<PathBuf> {
    static BASH: OnceLock<PathBuf> = OnceLock::new();
    match BASH.get() {
        Some(bash) => Ok(bash.clone()),
        None => which::which("bash")
            .map(|bash| BASH.get_or_init(|| bash).clone())
            .or_else(|_| which::which("sh"))
            .map_err(|_| Error::invalid("No command can run here, since there is neither bash nor sh on the PATH.")),
    }
}

fn arguments(run: &Run, program: &Path) -> io::Result<(Vec<OsString>, Option<TempPath>)> {
    if run.command.len() <= MAX_ARGUMENT {
        let options = program.ends_with("bash").then_some("--norc").into_iter();
        return Ok((options.chain(["-c", "--", &run.command]).map(Into::into).collect(), None));
    }
    let script = TempPath::try_from_path(record::file(run.job, "sh"))?;
    std::fs::write(&script, &run.command)?;
    Ok((vec![script.as_os_str().into()], Some(script)))
}

fn on_pipes(
    run: &Run,
    user: Option<&User>,
    cwd: &Path,
    program: &Path,
    arguments: Vec<OsString>,
) -> io::Result<(Shell, Option<Input>)> {
    let mut command = Command::new(program);
    command.arg0(program.file_name().unwrap_or_default()).args(arguments).current_dir(cwd);
    command.envs(user.iter().flat_map(|user| user.variables.clone())).envs(&run.env);
    command.stdin(if run.stdin.is_some() { Stdio::piped() } else { Stdio::null() });
    with_pipes(command)
}

/// Starts any program in place of a shell.
pub fn with_pipes(mut command: Command) -> io::Result<(Shell, Option<Input>)> {
    for (name, value) in VARIABLES.get().into_iter().flatten() {
        if command.as_std().get_envs().all(|(given, _)| given != name.as_str()) {
            command.env(name, value);
        }
    }
    let mut child = command.process_group(0).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    let input = child.stdin.take().map(|stdin| Box::pin(stdin) as Input);
    Ok((Shell::new(child.id(), Source::Pipes(Box::new(child.into()))), input))
}

fn on_terminal(
    run: &Run,
    user: Option<&User>,
    cwd: &Path,
    program: &Path,
    arguments: Vec<OsString>,
) -> io::Result<(Shell, Option<Input>)> {
    let (terminal, far_end) = pty_process::open().map_err(io::Error::other)?;
    terminal.resize(pty_process::Size::new(50, 200)).map_err(io::Error::other)?;
    // Python 3.13's own prompt repaints the screen at every key.
    let defaults = [("TERM", "xterm"), ("PYTHON_BASIC_REPL", "1")];
    let command = pty_process::Command::new(program).arg0(program.file_name().unwrap_or_default());
    let command = command.args(arguments).current_dir(cwd).envs(VARIABLES.get().into_iter().flatten().cloned());
    let command = command.envs(user.iter().flat_map(|user| user.variables.clone()));
    let child = command.envs(defaults).envs(&run.env).spawn(far_end).map_err(io::Error::other)?;
    let (output, input) = terminal.into_split();
    Ok((Shell::new(child.id(), Source::Terminal(Box::new(child), ReaderStream::new(output))), Some(Box::pin(input))))
}

impl Shell {
    fn new(pid: Option<u32>, source: Source) -> Self {
        Self { pid: pid.unwrap_or_default() as i32, script: None, source, exited: false, closed: false }
    }

    /// `None` follows once there has been both an `Exited` and a `Closed`.
    pub async fn next(&mut self) -> Option<Event> {
        std::future::poll_fn(|context| self.poll(context)).await
    }

    /// Once the shell has ended, all that it printed is in the pipes. This hands that to `take`.
    pub async fn drain(&mut self, max_wait: Duration, mut take: impl FnMut(Event)) {
        let deadline = Instant::now() + max_wait;
        let mut after_deadline = 0;
        loop {
            let next = tokio::task::unconstrained(self.next());
            // A timer would take a millisecond, however short it is.
            let event = if max_wait.is_zero() { next.now_or_never() } else { timeout_at(deadline, next).await.ok() };
            let Some(Some(event)) = event else { return };
            take(event);
            // A pipe holds at most 256 chunks. More than that comes from the background.
            after_deadline += usize::from(Instant::now() > deadline);
            if after_deadline > 512 {
                return;
            }
        }
    }

    fn poll(&mut self, context: &mut Context<'_>) -> Poll<Option<Event>> {
        // The stream reports the exit only after the last process has closed the pipes.
        let child = match &mut self.source {
            Source::Pipes(stream) => stream.child_mut(),
            Source::Terminal(child, _) => Some(&mut **child),
        };
        if !self.exited
            && let Some(child) = child
            && let Poll::Ready(status) = pin!(child.wait()).poll(context)
        {
            self.exited = true;
            return Poll::Ready(Some(Event::Exited(status)));
        }
        if self.closed {
            return if self.exited { Poll::Ready(None) } else { Poll::Pending };
        }
        let event = match &mut self.source {
            Source::Pipes(stream) => match ready!(stream.poll_next_unpin(context)) {
                Some(Item::Stdout(bytes)) => Event::Output { stderr: false, bytes },
                Some(Item::Stderr(bytes)) => Event::Output { stderr: true, bytes },
                Some(Item::Done(status)) if !self.exited => Event::Exited(status),
                _ => Event::Closed,
            },
            // A terminal that nobody holds any more reads as EIO.
            Source::Terminal(_, output) => match ready!(output.poll_next_unpin(context)) {
                Some(Ok(bytes)) => Event::Output { stderr: false, bytes },
                _ => Event::Closed,
            },
        };
        self.exited |= matches!(event, Event::Exited(_));
        self.closed |= matches!(event, Event::Closed);
        Poll::Ready(Some(event))
    }
}
