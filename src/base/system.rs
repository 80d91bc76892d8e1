//! Where a Linux system keeps its programs, and how it numbers its calls.

use std::collections::BTreeMap;
use std::path::Path;

/// The system's programs, libraries and settings, without any user's files.
pub const SYSTEM_DIRECTORIES: [&str; 11] = [
    "/usr",
    "/bin",
    "/sbin",
    "/lib",
    "/lib32",
    "/lib64",
    "/libx32",
    "/etc",
    "/opt",
    "/nix/store",
    "/run/current-system",
];

const USUAL_PATH: [&str; 4] = ["/usr/local/bin", "/usr/bin", "/bin", "/run/current-system/sw/bin"];

/// Returns a `PATH` with the wanted entries of `inherited`, and then the usual ones.
pub fn search_path(inherited: &str, wanted: impl Fn(&Path) -> bool) -> String {
    let mut entries: Vec<&str> = Vec::new();
    for entry in inherited.split(':').filter(|entry| wanted(Path::new(entry))).chain(USUAL_PATH) {
        if !entries.contains(&entry) {
            entries.push(entry);
        }
    }
    entries.join(":")
}

/// Completes the rules of a seccomp filter. On x86_64, each system call has a twin with one more bit set.
pub fn with_x32_twins<T: Clone>(mut rules: BTreeMap<i64, T>) -> BTreeMap<i64, T> {
    if cfg!(target_arch = "x86_64") {
        rules.extend(rules.clone().into_iter().map(|(call, rule)| (call | 0x4000_0000, rule)));
    }
    rules
}
