//! Limits on a sandbox's memory, CPU and tasks, through cgroup v2 or v1.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::Duration;

use crate::base::crypto::sha256;
use crate::base::encoding::hex;
use crate::protocol::runner::{Limits, Usage};

const MOUNT: &str = "/sys/fs/cgroup";
const CONTROLLERS: [&str; 3] = ["memory", "cpu", "pids"];
const PERIOD: f64 = 100_000.0;

/// The directory in which the runner makes groups, for each controller that it may use.
#[derive(Clone, Default)]
pub struct Cgroups(Vec<(&'static str, PathBuf)>);

/// One sandbox's groups.
#[derive(Clone)]
pub struct Cgroup(Cgroups);

impl Cgroups {
    /// Takes over the group that systemd delegated to the runner's unit.
    pub fn delegated() -> Self {
        match own_group("") {
            Some(own) if is_unified() => Self::enter(&own),
            _ => Self::default(),
        }
    }

    /// Makes groups for the runner of this data directory, and gives them to its user. The caller must be root.
    pub fn make_for(data: &Path, uid: u32) -> Self {
        let hand_over = |path: &Path| std::os::unix::fs::chown(path, Some(uid), None);
        let mut made = Self::locations(data);
        made.0.retain(|(_, directory)| fs::create_dir_all(directory).and_then(|()| hand_over(directory)).is_ok());
        match made.0.first() {
            Some((_, directory)) if is_unified() => {
                enable(Path::new(MOUNT));
                // Without this, the runner could make groups but move no process into one.
                if hand_over(&directory.join("cgroup.procs")).is_ok() {
                    Self::enter(directory)
                } else {
                    Self::default()
                }
            }
            _ => made,
        }
    }

    /// Undoes [`Self::make_for`], once the runner has gone. The caller must be root.
    pub fn remove_for(data: &Path) {
        let groups = Self::locations(data);
        groups.remove_empty();
        if !groups.remove() {
            tracing::warn!("the runner's cgroups are still in use, and stay");
        }
    }

    /// Removes what a runner that was killed left behind. A group with a process in it stays.
    pub fn remove_empty(&self) {
        let entries = self.0.iter().flat_map(|(_, directory)| directory.read_dir().into_iter().flatten().flatten());
        for group in entries.filter(|entry| entry.path().is_dir()) {
            // The kernel refuses exactly those that must stay.
            let _ = fs::remove_dir(group.path());
        }
    }

    pub fn has(&self, controller: &str) -> bool {
        self.directory(controller).is_some()
    }

    /// Names a sandbox's groups, and makes nothing yet.
    pub fn child(&self, name: &str) -> Cgroup {
        let below = |(controller, parent): &(_, PathBuf)| (*controller, parent.join(format!("sandbox-{name}")));
        Cgroup(Self(self.0.iter().map(below).collect()))
    }

    /// In cgroup v2, a group with processes cannot have children with limits. So the runner moves into a leaf.
    fn enter(directory: &Path) -> Self {
        let leaf = directory.join("runner");
        if fs::create_dir_all(&leaf).and_then(|()| fs::write(leaf.join("cgroup.procs"), "0")).is_err() {
            return Self::default();
        }
        Self(enable(directory).into_iter().map(|controller| (controller, directory.to_owned())).collect())
    }

    /// In cgroup v1, the groups go below this process's own, whose limits then still hold.
    fn locations(data: &Path) -> Self {
        let name: String =
            format!("mcp-sandbox-{}", hex(&sha256(data.as_os_str().as_encoded_bytes()))).chars().take(24).collect();
        let parent = |controller| {
            if is_unified() { Some(MOUNT.into()) } else { own_group(controller).filter(|own| own.exists()) }
        };
        let controllers = CONTROLLERS.into_iter().chain((!is_unified()).then_some("cpuacct"));
        Self(controllers.filter_map(|controller| Some((controller, parent(controller)?.join(&name)))).collect())
    }

    /// Says whether all are gone. The kernel keeps a group until its last process has been reaped.
    fn remove(&self) -> bool {
        let mut is_gone = true;
        for (_, directory) in &self.0 {
            is_gone &= fs::remove_dir(directory).is_ok() || !directory.exists();
        }
        is_gone
    }

    fn directory(&self, wanted: &str) -> Option<&Path> {
        self.0.iter().find(|(controller, _)| *controller == wanted).map(|(_, directory)| directory.as_path())
    }
}

impl Cgroup {
    /// Whether it limits memory and tasks. Otherwise the worker does, with limits that are fixed at its start.
    pub fn can_grow(&self) -> bool {
        self.0.has("memory") && self.0.has("pids")
    }

    /// Makes the groups, and moves a process into them.
    pub fn enter(&self, pid: u32) -> io::Result<()> {
        let mut directories: Vec<&PathBuf> = self.0.0.iter().map(|(_, directory)| directory).collect();
        directories.dedup();
        directories.into_iter().try_for_each(|directory| {
            fs::create_dir_all(directory)?;
            fs::write(directory.join("cgroup.procs"), pid.to_string())
        })
    }

    /// Sets the limits of new groups, or raises those of groups that are in use.
    pub fn limit(&self, limits: Limits) -> io::Result<()> {
        for (controller, directory) in &self.0.0 {
            match *controller {
                "memory" => limit_memory(directory, limits.memory_mb.saturating_mul(1 << 20))?,
                "cpu" => limit_cpu(directory, (limits.cpus * PERIOD).max(1000.0) as u64)?,
                "pids" => fs::write(directory.join("pids.max"), limits.tasks.to_string())?,
                _ => {}
            }
        }
        Ok(())
    }

    /// Each group, and where a program in the sandbox looks for it.
    pub fn mounts(&self) -> Vec<(PathBuf, PathBuf)> {
        let target = |controller| if is_unified() { MOUNT.into() } else { Path::new(MOUNT).join(controller) };
        let mut mounts: Vec<_> = self.0.0.iter().map(|(name, group)| (group.clone(), target(name))).collect();
        mounts.dedup();
        // In v1, Java ignores all limits unless it sees a mount of this controller too.
        if !is_unified() && !mounts.is_empty() {
            let processors = Path::new(MOUNT).join("cpuset/cpuset.cpus");
            mounts.push((processors.clone(), processors));
        }
        mounts
    }

    pub fn usage(&self) -> Usage {
        let memory = self.number("memory", if is_unified() { "memory.current" } else { "memory.usage_in_bytes" }, "");
        let cpu_ms = if is_unified() {
            self.number("cpu", "cpu.stat", "usage_usec ").map(|microseconds| microseconds / 1000)
        } else {
            self.number("cpuacct", "cpuacct.usage", "").map(|nanoseconds| nanoseconds / 1_000_000)
        };
        Usage {
            memory_bytes: memory,
            cpu_seconds: cpu_ms.map(|ms| ms as f64 / 1000.0),
            task_limit_hits: self.number("pids", "pids.events", "max ").unwrap_or(0),
        }
    }

    fn number(&self, controller: &str, file: &str, key: &str) -> Option<u64> {
        fs::read_to_string(self.0.directory(controller)?.join(file))
            .ok()?
            .lines()
            .find_map(|line| line.strip_prefix(key)?.parse().ok())
    }

    /// Gives its last processes 2 s to go.
    pub async fn remove_when_empty(&self) {
        for _ in 0..400 {
            if self.0.remove() {
                return;
            }
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        tracing::warn!("a stopped sandbox's cgroup still has a process, and stays until the runner restarts");
    }
}

fn limit_memory(group: &Path, bytes: u64) -> io::Result<()> {
    let [(memory, limit), (swap, swap_limit)] = if is_unified() {
        [("memory.max", bytes), ("memory.swap.max", 0)]
    } else {
        [("memory.limit_in_bytes", bytes), ("memory.memsw.limit_in_bytes", bytes)]
    };
    // Without swap accounting, there is no such file.
    let limit_swap =
        || if group.join(swap).exists() { fs::write(group.join(swap), swap_limit.to_string()) } else { Ok(()) };
    // In v1, it counts memory too, and must never be the lower one. So it is raised first, and lowered last.
    let is_set = limit_swap().is_ok();
    fs::write(group.join(memory), limit.to_string())?;
    if is_set { Ok(()) } else { limit_swap() }
}

/// `quota` is in microseconds of each [`PERIOD`].
fn limit_cpu(group: &Path, quota: u64) -> io::Result<()> {
    if is_unified() {
        return fs::write(group.join("cpu.max"), format!("{quota} {PERIOD}"));
    }
    match fs::write(group.join("cpu.cfs_quota_us"), quota.to_string()) {
        // v1 refuses more than an ancestor has. With no quota of its own, the group is held to that smaller one.
        Err(error) if error.kind() == io::ErrorKind::InvalidInput => Ok(()),
        written => written,
    }
}

fn is_unified() -> bool {
    static UNIFIED: LazyLock<bool> = LazyLock::new(|| Path::new(MOUNT).join("cgroup.controllers").exists());
    *UNIFIED
}

/// Returns the controllers that this group's children now have.
fn enable(directory: &Path) -> Vec<&'static str> {
    CONTROLLERS
        .into_iter()
        .filter(|controller| fs::write(directory.join("cgroup.subtree_control"), format!("+{controller}")).is_ok())
        .collect()
}

/// This process's group for a v1 controller, or for v2 if the name is empty.
pub fn own_group(controller: &str) -> Option<PathBuf> {
    let groups = fs::read_to_string("/proc/self/cgroup").ok()?;
    let mut lines = groups.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
    let (_, path) = lines.find(|(names, _)| names.split(',').any(|name| name == controller))?;
    Some(Path::new(MOUNT).join(controller).join(path.trim_start_matches('/')))
}
