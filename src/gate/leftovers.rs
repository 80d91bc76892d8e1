//! Ends what a failed command has left running, so that it cannot change production after the gate has gone back.

use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use rustix::process::{Rlimit, getrlimit, setrlimit};
use serde::{Deserialize, Serialize};

use super::uptime::boot_id;
use crate::base::crypto::random;
use crate::base::process::{self, MAX_MARK};
use crate::base::text::{list, one_line};

/// Between TERM and KILL.
const GRACE: Duration = Duration::from_secs(2);
/// How long to wait for a process that cannot be killed to end by itself.
const TIMEOUT: Duration = Duration::from_secs(5);

/// The processes of one run of a command. It finds them even after its helper and its job have died.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Family {
    /// The value of a resource limit that each member inherits. See [`process`].
    mark: u64,
    /// The helper's session, if it is the gate's child. `sudo` can clear the mark, but it keeps the session.
    session: Option<i32>,
    boot: String,
}

impl Family {
    pub fn new(session: Option<i32>) -> Self {
        // A high value, so that no process has it as a real limit.
        let mark = (u64::from_le_bytes(random::<8>()) & MAX_MARK) | (MAX_MARK / 2 + 1);
        Self { mark, session, boot: boot_id() }
    }

    /// Makes this process a member, with all that it starts from now on.
    pub fn join(&self) -> std::io::Result<()> {
        let limit = process::mark_limit()?;
        Ok(setrlimit(limit, Rlimit { current: Some(self.mark), ..getrlimit(limit) })?)
    }

    /// The family's helper has gone by now, so a session that has a leader is a later one with the same number.
    fn session(&self) -> Option<i32> {
        self.session.filter(|&leader| !process::is_alive(leader))
    }
}

/// Kills these families' processes. The error lists those that could not be ended, by id and name.
pub fn end(families: &[Family]) -> Result<(), String> {
    let boot = boot_id();
    let families: Vec<&Family> = families.iter().filter(|family| family.boot == boot).collect();
    let began = Instant::now();
    let mut signal = Some(Signal::SIGTERM);
    let mut was_empty = false;
    loop {
        let Members { marked, unmarked } = members(&families);
        let is_empty = marked.is_empty() && unmarked.is_empty();
        // One look can miss the child of a process that forks and exits.
        if is_empty && was_empty {
            return Ok(());
        }
        was_empty = is_empty;
        if !is_empty && began.elapsed() > TIMEOUT {
            return Err(list(marked.iter().chain(&unmarked).take(5).map(|&pid| describe(pid))));
        }
        if let Some(signal) = signal.take().or((began.elapsed() > GRACE).then_some(Signal::SIGKILL)) {
            // Only the mark is proof enough to kill by.
            for &pid in &marked {
                // It has just ended, or it is another user's and the next look finds it again.
                let _ = kill(Pid::from_raw(pid), signal);
            }
        }
        if !is_empty {
            std::thread::sleep(Duration::from_millis(20));
        }
    }
}

/// This helper's cgroup, if all in it is killed when the helper exits. That is known only of the units that `setup` or
/// the NixOS module has made.
pub fn unit_cgroup() -> Option<Vec<u8>> {
    let own = process::proc_file(std::process::id() as i32, "cgroup");
    lazy_regex::regex_is_match!(r"(?m)/mcp-sandbox-gate-[^/]*\.service$", &String::from_utf8_lossy(&own)).then_some(own)
}

/// The ids and names of a family's processes that end with this helper's unit, if there are any.
pub fn ending_with_unit(family: &Family) -> Option<String> {
    let own = unit_cgroup()?;
    let mut marked = members(&[family]).marked;
    marked.retain(|&pid| process::proc_file(pid, "cgroup") == own);
    (!marked.is_empty()).then(|| list(marked.into_iter().take(5).map(describe)))
}

/// The ids of some families' live processes.
struct Members {
    marked: Vec<i32>,
    /// The processes that are in a family's session, but lack its mark.
    unmarked: Vec<i32>,
}

fn members(families: &[&Family]) -> Members {
    let sessions: Vec<i32> = families.iter().filter_map(|family| family.session()).collect();
    let mut marked = Vec::new();
    let mut unmarked = Vec::new();
    for pid in process::all().filter(|&pid| pid != std::process::id() as i32) {
        let mark = process::mark_of(pid);
        if families.iter().any(|family| Some(family.mark) == mark) {
            marked.push(pid);
        } else if !sessions.is_empty() && process::stat(pid).is_some_and(|stat| sessions.contains(&stat.session)) {
            unmarked.push(pid);
        }
    }
    marked.retain(|&pid| process::is_alive(pid));
    unmarked.retain(|&pid| process::is_alive(pid));
    Members { marked, unmarked }
}

/// A process's id and name. Its arguments are left out, since they may hold a secret.
fn describe(pid: i32) -> String {
    format!("{pid} ({})", one_line(String::from_utf8_lossy(&process::proc_file(pid, "comm")).trim_end(), 20))
}
