//! `mcp-sandbox runner pod`: what runs in a pod before its worker, and beside it.

use std::io::{self, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self, UnixStream};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use clap::Parser;
use rustix::process::{DumpableBehavior, set_dumpable_behavior};

use crate::base::disk::space;
use crate::base::portable;
use crate::protocol::cluster::{DIRECTORIES, JOBS, Prepared, SETUP, SUPPLIES, VOLUME};
use crate::runner::machine::{PROXY, PodSetup};

const SOCKET: &str = "mcp-sandbox-worker";
/// How long to wait for an answer from the node or the API server, which are near.
const PROBE_TIME: Duration = Duration::from_millis(300);
/// Some network plugins apply a policy only once the pod runs.
const POLICY_TIME: Duration = Duration::from_secs(5);
/// How long the worker may take to listen on its socket.
const WORKER_TIME: Duration = Duration::from_secs(10);
const KUBELET_PORT: u16 = 10250;
/// This many probes in a row must get no answer, since a single one could have been lost.
const SILENT_PROBES: u32 = 2;
/// More probes must go unanswered once one has got through.
const SILENT_PROBES_AFTER_LEAK: u32 = 6;

#[derive(Parser)]
enum Step {
    /// In the first container, whose image is the owner's: check the network policy, and make the directories and files
    Prepare {
        /// The address of the pod's node, if that must be out of reach too
        #[arg(long)]
        node: Option<IpAddr>,
    },
    /// Become the worker, with these further options
    Start {
        #[arg(allow_hyphen_values = true)]
        options: Vec<String>,
    },
    /// Connect standard input and output to the worker. One byte, before the worker's, says that this has been done
    Connect,
}

pub fn main() -> anyhow::Result<()> {
    match Step::parse_from(std::env::args_os().skip(2)) {
        Step::Prepare { node } => check_network(node).and_then(|()| prepare()),
        Step::Start { options } => start(options),
        Step::Connect => connect(),
    }
}

/// Without a policy, every pod reaches the API server's service and its own node's kubelet.
fn check_network(node: Option<IpAddr>) -> anyhow::Result<()> {
    let variable = |name| std::env::var(format!("KUBERNETES_SERVICE_{name}"));
    let api = SocketAddr::new(variable("HOST")?.parse()?, variable("PORT")?.parse()?);
    let began = Instant::now();
    let mut probes_left = SILENT_PROBES;
    let probe = |address: Option<SocketAddr>| address.filter(|to| TcpStream::connect_timeout(to, PROBE_TIME).is_ok());
    loop {
        let reached = std::thread::scope(|threads| {
            let kubelet = threads.spawn(|| probe(node.map(|node| SocketAddr::new(node, KUBELET_PORT))));
            (probe(Some(api)), kubelet.join().ok().flatten())
        });
        let advice = "The owner must give the cluster a network plugin that enforces policies";
        match reached {
            (None, None) if probes_left == 1 => return Ok(()),
            (None, None) => probes_left -= 1,
            _ if began.elapsed() < POLICY_TIME => {
                probes_left = SILENT_PROBES_AFTER_LEAK;
                std::thread::sleep(PROBE_TIME);
            }
            (Some(api), _) => {
                bail!("the cluster does not enforce the network policy: the pod reached {api}. {advice}.")
            }
            (None, Some(kubelet)) => bail!(
                "the cluster does not enforce the network policy: the pod reached its node, at {kubelet}. {advice}. \
                 For one that exempts only the node, there is sandboxes.kubernetes.allow_node_traffic."
            ),
        }
    }
}

fn prepare() -> anyhow::Result<()> {
    for (directory, _) in DIRECTORIES {
        let made = std::fs::create_dir_all(Path::new(VOLUME).join(directory));
        made.context("its claim cannot be written. The storage class must honour fsGroup, or let every user write")?;
    }
    for (path, text) in setup()?.files() {
        if let Some(directory) = path.parent() {
            std::fs::create_dir_all(directory)?;
        }
        std::fs::write(&path, text)?;
    }
    let prepared = Prepared { disk_bytes: space(VOLUME.as_ref())?.total };
    Ok(std::fs::write("/dev/termination-log", serde_json::to_vec(&prepared)?)?)
}

/// This process was started with the image's variables, and passes them on to the worker.
fn start(options: Vec<String>) -> anyhow::Result<()> {
    let own = std::env::vars_os().map(|(name, value)| format!("{}={}", name.display(), value.display()));
    let (env, for_jobs) = setup()?.variables(own.filter(|variable| !variable.starts_with("KUBERNETES_")).collect());
    let line = portable::command()?;
    let (program, arguments) = line.split_first().context("the command line is empty")?;
    let mut worker = Command::new(program);
    worker.args(arguments).args(["worker", "/workspace", "--proxy", PROXY, "--listen", SOCKET]).args(options);
    worker.args(for_jobs.iter().map(|variable| format!("--job-variable={variable}")));
    Err(worker.current_dir(JOBS).env_clear().envs(env).exec().into())
}

fn connect() -> anyhow::Result<()> {
    set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    let address = net::SocketAddr::from_abstract_name(SOCKET)?;
    let began = Instant::now();
    let mut worker = loop {
        match UnixStream::connect_addr(&address) {
            Err(_) if began.elapsed() < WORKER_TIME => std::thread::sleep(Duration::from_millis(10)),
            connected => break connected?,
        }
    };
    // As trait objects, they are not spliced. A splice that waits would keep the pipe from its reader.
    let copy = |from: &mut dyn Read, to: &mut dyn Write| io::copy(from, to).map(drop);
    let mut inward = worker.try_clone()?;
    std::thread::spawn(move || copy(&mut io::stdin(), &mut inward).and(inward.shutdown(std::net::Shutdown::Both)));
    let mut output = std::fs::File::from(io::stdout().as_fd().try_clone_to_owned()?);
    output.write_all(b"\n")?;
    Ok(copy(&mut worker, &mut output)?)
}

fn setup() -> anyhow::Result<PodSetup> {
    Ok(serde_json::from_slice(&std::fs::read(Path::new(SUPPLIES).join(SETUP))?)?)
}
