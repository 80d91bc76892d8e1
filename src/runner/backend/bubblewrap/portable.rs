//! A copy of this program that runs in any image, whatever C library that has.
//!
//! It is started through a copy of its own loader, beside copies of its libraries. They are copies because the runner's
//! user may not be able to reach the program's path, and an upgrade replaces what is there.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use crate::base::remove_tree::remove_tree;

/// In the runner's data directory.
pub const DIRECTORY: &str = "worker";
/// Where a sandbox has it.
pub const TARGET: &str = "/run/mcp-sandbox/worker";
const PROGRAM: &str = "mcp-sandbox";

/// Makes the copy, and returns the command line that starts it in a sandbox.
pub fn install() -> io::Result<Vec<String>> {
    remove_tree(DIRECTORY.as_ref())?;
    std::fs::create_dir(DIRECTORY)?;
    copy("/proc/self/exe", PROGRAM)?;
    let maps = std::fs::read_to_string("/proc/self/maps")?;
    let files: BTreeSet<&str> = maps.lines().filter_map(|line| line.get(line.find('/')?..)).collect();
    let mut command = Vec::new();
    for path in files.into_iter().map(|path| path.trim_end_matches(" (deleted)")) {
        let name = path.rsplit('/').next().unwrap_or_default();
        if name.contains(".so") {
            copy(path, name)?;
        }
        // A static build has no loader.
        if name.starts_with("ld-") {
            command = vec![format!("{TARGET}/{name}"), "--library-path".into(), TARGET.into()];
        }
    }
    command.push(format!("{TARGET}/{PROGRAM}"));
    Ok(command)
}

fn copy(source: &str, name: &str) -> io::Result<()> {
    let mut target = File::options().write(true).create_new(true).mode(0o555).open(Path::new(DIRECTORY).join(name))?;
    io::copy(&mut File::open(source)?, &mut target).map(drop)
}
