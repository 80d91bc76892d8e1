//! Limits on a sandbox's memory, CPU and tasks, through cgroup v2 or v1.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use crate::common::{hex, sha256};
use crate::wire::runner::Limits;

const MOUNT: &str = "/sys/fs/cgroup";
const CONTROLLERS: [&str; 3] = ["memory", "cpu", "pids"];
const PERIOD: f64 = 100_000.0;

/// For each controller that the runner may use, the directory in which it makes groups.
#[derive(Clone, Default)]
pub struct Cgroups(Vec<(&'static str, PathBuf)>);

/// One sandbox's groups. They are removed when this is dropped.
pub struct Group(Cgroups);

impl Cgroups {
    /// Takes over the group that systemd delegated to the runner's unit.
    pub fn delegated() -> Self {
        own_group("").filter(|_| is_unified()).map(|own| Self::enter(&own)).unwrap_or_default()
    }

    /// As root: makes groups for the runner of this data directory, and gives them to its user.
    pub fn make_for(data: &Path, uid: u32) -> Self {
        let hand_over = |path: &Path| std::os::unix::fs::chown(path, Some(uid), None);
        let mut made = Self::places(data);
        made.0.retain(|(_, directory)| fs::create_dir_all(directory).and_then(|()| hand_over(directory)).is_ok());
        match made.0.first().filter(|_| is_unified()) {
            Some((_, directory)) => {
                enable(Path::new(MOUNT));
                let _ = hand_over(&directory.join("cgroup.procs"));
                Self::enter(directory)
            }
            None => made,
        }
    }

    /// As root: undoes [`Self::make_for`], once the runner has gone.
    pub fn remove_for(data: &Path) {
        let places = Self::places(data);
        places.remove_empty();
        places.0.iter().for_each(|(_, directory)| drop(fs::remove_dir(directory)));
    }

    /// Removes what a runner that was killed left behind. A group with a process in it stays.
    pub fn remove_empty(&self) {
        let entries = self.0.iter().flat_map(|(_, directory)| directory.read_dir().into_iter().flatten().flatten());
        entries.filter(|entry| entry.path().is_dir()).for_each(|entry| drop(fs::remove_dir(entry.path())));
    }

    pub fn unenforced(&self) -> Vec<String> {
        let missing = CONTROLLERS.into_iter().filter(|controller| self.directory(controller).is_none());
        missing.map(|controller| controller.replace("pids", "tasks")).collect()
    }

    pub fn create(&self, name: &str, limits: Limits) -> io::Result<Group> {
        let group = Group(Self(
            self.0.iter().map(|(controller, parent)| (*controller, parent.join(format!("sandbox-{name}")))).collect(),
        ));
        let bytes = limits.memory_mb.saturating_mul(1 << 20).to_string();
        let quota = (limits.cpus * PERIOD).max(1000.0) as u64;
        for (controller, directory) in &group.0.0 {
            fs::create_dir_all(directory)?;
            let set = |file: &str, value: &str| fs::write(directory.join(file), value);
            // Without swap accounting, the second file of each pair is missing.
            match (*controller, is_unified()) {
                ("memory", true) => set("memory.max", &bytes).map(|()| drop(set("memory.swap.max", "0"))),
                ("memory", false) => {
                    set("memory.limit_in_bytes", &bytes).map(|()| drop(set("memory.memsw.limit_in_bytes", &bytes)))
                }
                ("cpu", true) => set("cpu.max", &format!("{quota} {PERIOD}")),
                ("cpu", false) => set("cpu.cfs_quota_us", &quota.to_string()),
                ("pids", _) => set("pids.max", &limits.tasks.to_string()),
                _ => Ok(()),
            }?;
        }
        Ok(group)
    }

    /// In v2, a group with processes cannot have children with limits. So the runner moves into a leaf.
    fn enter(directory: &Path) -> Self {
        let leaf = directory.join("runner");
        if fs::create_dir_all(&leaf).and_then(|()| fs::write(leaf.join("cgroup.procs"), "0")).is_err() {
            return Self::default();
        }
        Self(enable(directory).into_iter().map(|controller| (controller, directory.to_owned())).collect())
    }

    /// In v1, they go below this process's own groups, whose limits then still hold.
    fn places(data: &Path) -> Self {
        let name: String =
            format!("mcp-sandbox-{}", hex(&sha256(data.as_os_str().as_encoded_bytes()))).chars().take(24).collect();
        let parent = |controller| {
            if is_unified() { Some(MOUNT.into()) } else { own_group(controller).filter(|own| own.exists()) }
        };
        let controllers = CONTROLLERS.into_iter().chain((!is_unified()).then_some("cpuacct"));
        Self(controllers.filter_map(|controller| Some((controller, parent(controller)?.join(&name)))).collect())
    }

    fn directory(&self, wanted: &str) -> Option<&Path> {
        self.0.iter().find(|(controller, _)| *controller == wanted).map(|(_, directory)| directory.as_path())
    }
}

impl Group {
    pub fn add(&self, pid: u32) -> io::Result<()> {
        let mut directories: Vec<&PathBuf> = self.0.0.iter().map(|(_, directory)| directory).collect();
        directories.dedup();
        directories.into_iter().try_for_each(|directory| fs::write(directory.join("cgroup.procs"), pid.to_string()))
    }

    pub fn memory_bytes(&self) -> Option<u64> {
        self.number("memory", "memory.current", "").or_else(|| self.number("memory", "memory.usage_in_bytes", ""))
    }

    pub fn cpu_seconds(&self) -> Option<f64> {
        let micros = self
            .number("cpu", "cpu.stat", "usage_usec ")
            .or_else(|| Some(self.number("cpuacct", "cpuacct.usage", "")? / 1000));
        micros.map(|micros| (micros / 1000) as f64 / 1000.0)
    }

    /// How often a fork has been refused.
    pub fn task_limit_hits(&self) -> u64 {
        self.number("pids", "pids.events", "max ").unwrap_or(0)
    }

    fn number(&self, controller: &str, file: &str, key: &str) -> Option<u64> {
        fs::read_to_string(self.0.directory(controller)?.join(file))
            .ok()?
            .lines()
            .find_map(|line| line.strip_prefix(key)?.parse().ok())
    }

    /// Says whether it is gone. The kernel keeps a group until its last process has been reaped.
    pub fn remove(&self) -> bool {
        self.0.0.iter().filter(|(_, directory)| fs::remove_dir(directory).is_err() && directory.exists()).count() == 0
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.remove();
    }
}

fn is_unified() -> bool {
    Path::new(MOUNT).join("cgroup.controllers").exists()
}

/// Answers the controllers that this group's children now have.
fn enable(directory: &Path) -> Vec<&'static str> {
    CONTROLLERS
        .into_iter()
        .filter(|controller| fs::write(directory.join("cgroup.subtree_control"), format!("+{controller}")).is_ok())
        .collect()
}

/// This process's group for a v1 controller, or for v2 if the name is empty.
fn own_group(controller: &str) -> Option<PathBuf> {
    let groups = fs::read_to_string("/proc/self/cgroup").ok()?;
    let mut lines = groups.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
    let (_, path) = lines.find(|(names, _)| names.split(',').any(|name| name == controller))?;
    Some(Path::new(MOUNT).join(controller).join(path.trim_start_matches('/')))
}
