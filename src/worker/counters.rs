//! The counts that explain why a job failed, when they have risen since it started.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{LazyLock, OnceLock};

// Every job asks, so the files stay open.
static MEMORY: LazyLock<Option<File>> = LazyLock::new(|| File::open("/proc/vmstat").ok());
static OWN_MEMORY_KILLS: AtomicU64 = AtomicU64::new(0);
static OUTBOUND: AtomicU64 = AtomicU64::new(0);
static IS_PROXY_ONLY: AtomicBool = AtomicBool::new(false);
static NETWORK: OnceLock<Option<File>> = OnceLock::new();

#[derive(Clone, Copy, Default)]
pub struct Counters {
    memory_kills: u64,
    undelivered: Option<u64>,
    outbound: u64,
}

/// Starts counting for a worker whose network is its own, and has only loopback.
pub fn watch_network(is_proxy_only: bool) {
    IS_PROXY_ONLY.store(is_proxy_only, Relaxed);
    NETWORK.get_or_init(|| File::open("/proc/net/snmp").ok());
}

/// Counts a process that the worker itself has killed for its memory.
pub fn count_memory_kill() {
    OWN_MEMORY_KILLS.fetch_add(1, Relaxed);
}

/// Counts a name or a connection for which the runner is asked.
pub fn count_outbound() {
    OUTBOUND.fetch_add(1, Relaxed);
}

impl Counters {
    /// What a job can raise at once. With only the proxy, that includes the packets of its first lookup.
    pub fn before_start() -> Self {
        let undelivered = IS_PROXY_ONLY.load(Relaxed).then(undelivered);
        Self { memory_kills: 0, undelivered, outbound: OUTBOUND.load(Relaxed) }
    }

    /// Adds the rest, which is slow enough to be read while the job's shell starts.
    pub fn completed(self) -> Self {
        Self { memory_kills: memory_kills(), undelivered: self.undelivered.or_else(|| Some(undelivered())), ..self }
    }

    pub fn has_killed_for_memory(&self) -> bool {
        memory_kills() > self.memory_kills
    }

    pub fn has_lost_packets(&self) -> bool {
        self.undelivered.is_some_and(|before| undelivered() > before)
    }

    pub fn has_used_network(&self) -> bool {
        OUTBOUND.load(Relaxed) > self.outbound
    }
}

/// How many processes the kernel, or the worker, has killed for lack of memory.
fn memory_kills() -> u64 {
    let count = |text: &str| text.split_once("\noom_kill ")?.1.lines().next()?.parse().ok();
    with_text(MEMORY.as_ref(), count).unwrap_or(0) + OWN_MEMORY_KILLS.load(Relaxed)
}

/// Packets for which there is no route, and datagrams for which nothing listens.
fn undelivered() -> u64 {
    let count = |text: &str, protocol: &str, name: &str| {
        let mut rows = text.lines().filter_map(|line| line.strip_prefix(protocol)).map(str::split_whitespace);
        rows.next()?.zip(rows.next()?).find(|(column, _)| *column == name)?.1.parse::<u64>().ok()
    };
    let both = |text: &str| Some(count(text, "Ip:", "OutNoRoutes")? + count(text, "Udp:", "NoPorts")?);
    with_text(NETWORK.get().and_then(Option::as_ref), both).unwrap_or(0)
}

/// `parse` gets only whole lines, and is tried on what has been read so far.
fn with_text(file: Option<&File>, parse: impl Fn(&str) -> Option<u64>) -> Option<u64> {
    let file = file?;
    let mut text = [0; 16 << 10];
    let mut length = 0;
    // One read gives a page at most, and for each the kernel adds all the counters up again.
    while let Ok(count @ 1..) = file.read_at(text.split_at_mut(length).1, length as u64) {
        length += count;
        let (lines, _) = str::from_utf8(text.split_at(length).0).ok()?.rsplit_once('\n')?;
        if let Some(number) = parse(lines) {
            return Some(number);
        }
    }
    None
}
