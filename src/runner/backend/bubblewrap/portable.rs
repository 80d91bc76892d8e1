//! A copy of this program that runs in any image, whatever C library that has.
//!
//! It is started through a copy of its own loader, beside copies of its libraries. They are copies because the runner's
//! user may not be able to reach the program's path, and an upgrade replaces what is there.

use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::process::Command;

use crate::base::remove_tree::remove_tree;

/// In the runner's data directory.
pub const DIRECTORY: &str = "worker";
/// Where a sandbox has it.
pub const TARGET: &str = "/run/mcp-sandbox/worker";
const PROGRAM: &str = "mcp-sandbox";
const LOADER: &str = "ld.so";

/// Makes the copy, and returns the command line that starts it in a sandbox.
pub fn install() -> io::Result<Vec<String>> {
    remove_tree(DIRECTORY.as_ref())?;
    std::fs::create_dir(DIRECTORY)?;
    copy("/proc/self/exe", PROGRAM)?;
    let maps = std::fs::read_to_string("/proc/self/maps")?;
    let mut mapped = maps.lines().filter_map(|line| Some(line.get(line.find('/')?..)?.trim_end_matches(" (deleted)")));
    let program = format!("{TARGET}/{PROGRAM}");
    // A static build has no loader.
    let Some(loader) = mapped.find(|path| path.rsplit('/').next().is_some_and(|name| name.starts_with("ld-"))) else {
        return Ok(vec![program]);
    };
    copy(loader, LOADER)?;
    // A library is looked for under a name that its file need not have.
    let listed = Command::new(loader).arg("--list").arg(Path::new(DIRECTORY).join(PROGRAM)).output()?;
    if !listed.status.success() {
        let printed = String::from_utf8_lossy(&listed.stderr);
        return Err(io::Error::other(format!("the worker's libraries cannot be listed: {}", printed.trim())));
    }
    for (name, rest) in String::from_utf8_lossy(&listed.stdout).lines().filter_map(|line| line.split_once(" => ")) {
        if !name.contains('/') {
            copy(rest.rsplit_once(" (").map_or(rest, |(path, _)| path), name.trim())?;
        }
    }
    Ok(vec![format!("{TARGET}/{LOADER}"), "--library-path".into(), TARGET.into(), program])
}

fn copy(source: &str, name: &str) -> io::Result<()> {
    let mut target = File::options().write(true).create_new(true).mode(0o555).open(Path::new(DIRECTORY).join(name))?;
    io::copy(&mut File::open(source)?, &mut target).map(drop)
}
