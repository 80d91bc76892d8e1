//! What processes take up.

use super::*;

/// A figure from one of a process's files in `/proc`, or 0 once it has gone.
pub fn mib(pid: u32, file: &str, key: &str) -> f64 {
    let text = read(format!("/proc/{pid}/{file}"));
    let kib = |line: &str| line.strip_prefix(key)?.strip_prefix(':')?.trim().strip_suffix(" kB")?.parse::<f64>().ok();
    text.lines().find_map(kib).unwrap_or(0.0) / 1024.0
}

/// The server, its runner and their workers, without any job.
pub fn own_processes(server: &Server) -> Vec<u32> {
    [vec![server.pid()], server.pids("mcp-sandbox"), server.pids("/proc/self/fd")].concat()
}

/// Only root can see those of the server's processes.
pub fn descriptors(pid: u32) -> usize {
    std::fs::read_dir(format!("/proc/{pid}/fd")).map_or(0, Iterator::count)
}
