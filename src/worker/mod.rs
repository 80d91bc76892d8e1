//! Jobs and file operations inside one workspace.
//!
//! A worker knows nothing of MCP, OAuth or SSH, nor of how it was started. Its requests arrive on
//! standard input, a socket. Its working directory is where it keeps job output. It checks no
//! path: what it can reach is what the operating system lets it reach.

mod browser;
pub mod files;
mod job;
mod jobs;
pub mod log;
pub mod output;
pub mod plain;
mod processes;
mod spawn;
mod streams;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use serde::Serialize;

use crate::wire::work::Work;
use crate::wire::{self, encode};
use jobs::Jobs;

#[derive(clap::Args)]
pub struct Options {
    /// Where relative paths start
    root: PathBuf,
    /// Lead connections to this address on to this Unix socket
    #[arg(long, num_args = 2)]
    relay: Vec<String>,
}

pub fn main(Options { root, relay }: Options) -> anyhow::Result<()> {
    // Jobs run as the same user. This keeps them from the worker's memory and descriptors.
    rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable)?;
    // Whatever was open in the program that started the server must not reach a job.
    let open = std::fs::read_dir("/proc/self/fd")?.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    for descriptor in open.filter(|&descriptor| descriptor > 2).collect::<Vec<i32>>() {
        let _ = nix::unistd::close(descriptor);
    }
    let _ = rustix::thread::set_name(c"mcp-worker");
    // Orphans come back to the worker, wherever it sits in the process tree.
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
    let _ = rustix::process::setsid();
    let socket = std::os::unix::net::UnixStream::from(rustix::io::fcntl_dupfd_cloexec(std::io::stdin(), 3)?);
    socket.set_nonblocking(true)?;
    let null = std::fs::File::options().read(true).write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdin(&null)?;
    rustix::stdio::dup2_stdout(&null)?;

    // One thread starts all processes: `processes::marked` and the reaper rely on it.
    let runtime = tokio::runtime::Builder::new_current_thread().max_blocking_threads(8).enable_all().build()?;
    runtime.block_on(async {
        let jobs = Arc::new(Jobs::load(root.into()));
        tokio::spawn(jobs.clone().reap_orphans());
        if let [address, socket] = relay.as_slice() {
            tokio::spawn(streams::relay(
                tokio::net::TcpListener::bind(address.parse::<std::net::SocketAddr>()?).await?,
                socket.into(),
            ));
        }
        let streams = Arc::new(streams::Streams::default());
        let (reader, writer) = tokio::net::UnixStream::from_std(socket)?.into_split();
        wire::link::serve(reader, writer, |request| answer(jobs.clone(), streams.clone(), request)).await;
        jobs.kill_all();
        anyhow::Ok(())
    })?;
    runtime.shutdown_background();
    Ok(())
}

async fn answer(jobs: Arc<Jobs>, streams: Arc<streams::Streams>, request: Bytes) -> Bytes {
    let Ok(work) = serde_json::from_slice(&request) else { return wire::not_understood() };
    drop(request);
    let root = jobs.root.clone();
    match work {
        Work::Ping => encode(Ok::<_, String>(jobs.running())),
        Work::KillAll => encode(Ok::<_, String>(jobs.kill_all())),
        Work::Browse(browse) => encode(Box::pin(browser::browse(browse)).await),
        Work::Exists(path) => blocking(root, move |root| files::exists(root, &path)).await,
        Work::Open(source) => encode(streams.open(&root, source).await),
        Work::Stream(id, work) => encode(streams.work(id, work).await),
        Work::Run(run) => encode(jobs.run(run).await),
        Work::ReadJob(read) => encode(jobs.read(read).await),
        Work::ControlJob(control) => encode(jobs.control(control).await),
        Work::ListJobs => encode(Ok::<_, String>(jobs.list())),
        Work::ReadFile(read) => blocking(root, move |root| files::read(root, &read)).await,
        Work::WriteFile(write) => blocking(root, move |root| files::write(root, &write)).await,
        Work::EditFile(edit) => blocking(root, move |root| files::edit(root, &edit)).await,
        Work::ListDirectory(list) => blocking(root, move |root| files::list(root, &list)).await,
        Work::Probe { unreadable, unchangeable } => {
            blocking(root, |_| Ok(files::probe(unreadable, unchangeable))).await
        }
    }
}

async fn blocking<T: Serialize>(
    root: Arc<Path>,
    work: impl FnOnce(&Path) -> Result<T, String> + Send + 'static,
) -> Bytes {
    let done = tokio::task::spawn_blocking(move || encode(work(&root))).await;
    done.unwrap_or_else(|error| encode(Err::<(), _>(format!("The file operation failed: {error}"))))
}
