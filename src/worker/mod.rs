//! The worker: jobs, files, packages and the browser inside one workspace.
//!
//! It knows nothing of MCP, OAuth or SSH, nor of how it was started. It speaks on standard input and output, which
//! can be any pair of pipes, or on a socket. Its working directory is where it keeps job output. It checks no path: what it can reach
//! is what the operating system lets it reach.

mod archive;
mod browser;
mod code;
mod counters;
mod files;
mod git;
mod handler;
mod image;
mod jobs;
mod limits;
mod network;
mod oom_score;
mod packages;
mod processes;
mod runner;
mod scratch;
mod transfers;

#[cfg(any(test, feature = "fuzz"))]
#[path = "../../fuzz/worker.rs"]
pub(crate) mod fuzz;

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd, RawFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use clap::Parser;
use tokio::net::unix::pipe;
use tokio::net::{TcpListener, UnixListener};
use tokio::select;
use tokio::signal::unix::{SignalKind, signal};

use crate::protocol::connection::Connection;
use crate::protocol::worker::{Outbound, Reason};
use handler::Handler;
use jobs::Jobs;
use network::{Diverted, outbound};
use runner::Runner;

#[derive(Parser)]
struct Options {
    /// Where relative paths start
    root: PathBuf,
    /// Be an HTTP proxy at this address, by way of the runner
    #[arg(long)]
    proxy: Option<SocketAddr>,
    /// Resolve names, and carry the connections that arrive at the two inherited sockets
    #[arg(long)]
    intercept: bool,
    /// The image's own /run, which is copied
    #[arg(long)]
    image_run: Option<PathBuf>,
    /// Jobs can change their user
    #[arg(long)]
    has_users: bool,
    /// A variable that jobs get and the worker must not have, as NAME=value
    #[arg(long)]
    job_variable: Vec<String>,
    /// Take connections at this abstract socket, and keep the jobs when one ends
    #[arg(long, value_name = "NAME")]
    listen: Option<String>,
    /// Why the worker before this one was lost
    #[arg(long, value_parser = |reason: &str| serde_json::from_value::<Reason>(reason.into()))]
    lost_for: Option<Reason>,
    /// Let no job take disk space without writing it
    #[arg(long)]
    no_preallocation: bool,
    /// The most processes and threads, where no cgroup limits them
    #[arg(long)]
    max_tasks: Option<u64>,
    /// The most memory of all jobs, where no cgroup limits it
    #[arg(long)]
    max_memory_mb: Option<u64>,
}

pub fn main() -> anyhow::Result<()> {
    let options = Options::parse_from(std::env::args_os().skip(1));
    let diverted = options.intercept.then(Diverted::inherit).transpose()?;
    close_inherited_descriptors(&diverted.iter().flat_map(Diverted::descriptors).collect::<Vec<_>>())?;
    // By this, a runner knows when the worker that an earlier one started has gone.
    let _lock = std::fs::File::open(".").ok().filter(|directory| directory.try_lock_shared().is_ok());
    jobs::set_variables(&options.job_variable);
    if let Err(error) = oom_score::init() {
        eprintln!("when memory runs out, the worker may be killed in place of a job: {error}");
    }
    // Jobs run as the same user. This keeps them from the worker's memory and descriptors.
    rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable)?;
    crate::base::process::mark_limit()?;
    if let Some(Err(error)) = options.image_run.as_deref().map(image::fill_run) {
        eprintln!("some of what the image has in /run is missing: {error}");
    }
    if options.has_users {
        image::prepare_for_users()?;
    }
    if options.no_preallocation {
        limits::refuse_preallocation()?;
    }
    options.max_tasks.map(limits::limit_tasks).transpose()?;
    rustix::thread::set_name(c"mcp-worker")?;
    // Orphans come back to the worker, wherever it sits in the process tree.
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
    // It fails if the launcher has already given the worker a session of its own.
    let _ = rustix::process::setsid();

    let input = take(io::stdin())?;
    let output = take(io::stdout())?;
    let null = std::fs::File::options().read(true).write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdin(&null)?;
    rustix::stdio::dup2_stdout(&null)?;

    // One thread starts all processes: `processes::marked` and the reaper rely on it.
    let runtime = tokio::runtime::Builder::new_current_thread().max_blocking_threads(8).enable_all().build()?;
    runtime.block_on(serve(options, diverted, input, output))?;
    runtime.shutdown_background();
    Ok(())
}

async fn serve(options: Options, diverted: Option<Diverted>, input: OwnedFd, output: OwnedFd) -> anyhow::Result<()> {
    let root: Arc<Path> = options.root.into();
    let jobs = Arc::new(Jobs::load(root.clone(), options.lost_for));
    if let Err(error) = files::remove_unfinished_writes() {
        eprintln!("cannot remove what an unfinished write left: {error}");
    }
    tokio::spawn(jobs.clone().reap_orphans());
    if let Some(max_mb) = options.max_memory_mb {
        tokio::spawn(limits::limit_memory(max_mb));
    }
    let runner = Runner::default();
    if let Err(error) = packages::migration::move_unlisted(&root) {
        eprintln!("the packages in ~/.packages cannot be moved, and do not import: {error}");
    }
    diverted.map(|diverted| diverted.serve(&runner)).transpose()?;
    if let Some(address) = options.proxy {
        counters::watch_network(!options.intercept);
        tokio::spawn(outbound::serve(TcpListener::bind(address).await?, Outbound::Proxy, runner.clone()));
    }
    let handler = Arc::new(Handler::new(root, jobs, runner.clone(), options.max_tasks));
    if let Some(name) = options.listen {
        return listen(&name, handler, runner).await;
    }
    let input = pipe::Receiver::from_owned_fd_unchecked(input)?;
    let output = pipe::Sender::from_owned_fd_unchecked(output)?;
    answer(Connection::server(input, output), handler.clone(), runner).await;
    handler.jobs.kill_all();
    Ok(())
}

/// Returns at SIGTERM. A runner ends the jobs before it has that sent, so any that are left are being evicted.
async fn listen(name: &str, handler: Arc<Handler>, runner: Runner) -> anyhow::Result<()> {
    let listener = UnixListener::bind(format!("\0{name}"))?;
    let mut terminate = signal(SignalKind::terminate())?;
    while let Some(accepted) = select! { accepted = listener.accept() => Some(accepted), _ = terminate.recv() => None }
    {
        match accepted.map(|(socket, _)| socket.into_split()) {
            Ok((input, output)) => {
                tokio::spawn(answer(Connection::server(input, output), handler.clone(), runner.clone()));
            }
            Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
        }
    }
    handler.jobs.stop_all(Reason::Evicted, true).await;
    Ok(())
}

/// Returns when the connection has ended.
async fn answer(connection: Connection, handler: Arc<Handler>, runner: Runner) {
    let connection = Arc::new(connection);
    runner.connect(connection.clone());
    while let Ok(stream) = connection.accept().await {
        tokio::spawn(handler.clone().handle(stream));
    }
}

/// Whatever was open in the program that started the server must not reach a job.
fn close_inherited_descriptors(kept: &[RawFd]) -> io::Result<()> {
    let entries = std::fs::read_dir("/proc/self/fd")?;
    let open: Vec<i32> = entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()).collect();
    for descriptor in open.into_iter().filter(|descriptor| *descriptor > 2 && !kept.contains(descriptor)) {
        // One of them was the listing's own, which is closed already.
        let _ = nix::unistd::close(descriptor);
    }
    Ok(())
}

/// Returns a non-blocking copy that no job inherits.
fn take(standard: impl AsFd) -> io::Result<OwnedFd> {
    let copy = standard.as_fd().try_clone_to_owned()?;
    rustix::io::ioctl_fionbio(&copy, true)?;
    Ok(copy)
}
