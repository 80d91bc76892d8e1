//! A copy of this program that runs in any image, whatever C library that has.
//!
//! It is started through a copy of its own loader, beside copies of its libraries.

use std::fs::File;
use std::io;
use std::process::Command;
use std::sync::OnceLock;

/// Where a sandbox has it.
pub const DIRECTORY: &str = "/run/mcp-sandbox/worker";
const PROGRAM: &str = "mcp-sandbox";
const LOADER: &str = "ld.so";
/// The running program, even after an upgrade has replaced the file at its path.
const OWN: &str = "/proc/self/exe";

/// Each file of the copy, by its name there.
pub fn files() -> io::Result<Vec<(String, File)>> {
    let mut files = vec![(PROGRAM.into(), File::open(OWN)?)];
    let Some(loader) = loader()? else { return Ok(files) };
    files.push((LOADER.into(), File::open(loader)?));
    // A library is looked for under a name that its file need not have.
    let listed = Command::new(loader).args(["--list", "/proc/self/fd/0"]).stdin(File::open(OWN)?).output()?;
    if !listed.status.success() {
        let printed = String::from_utf8_lossy(&listed.stderr);
        return Err(io::Error::other(format!("the worker's libraries cannot be listed: {}", printed.trim())));
    }
    for (name, rest) in String::from_utf8_lossy(&listed.stdout).lines().filter_map(|line| line.split_once(" => ")) {
        if !name.contains('/') {
            files.push((name.trim().into(), File::open(rest.rsplit_once(" (").map_or(rest, |(path, _)| path))?));
        }
    }
    Ok(files)
}

/// The command line that starts the copy.
pub fn command() -> io::Result<Vec<String>> {
    let program = format!("{DIRECTORY}/{PROGRAM}");
    Ok(match loader()? {
        Some(_) => vec![format!("{DIRECTORY}/{LOADER}"), "--library-path".into(), DIRECTORY.into(), program],
        None => vec![program],
    })
}

/// The path of this program's dynamic loader. A static build has none.
fn loader() -> io::Result<Option<&'static str>> {
    static FOUND: OnceLock<Option<String>> = OnceLock::new();
    if let Some(found) = FOUND.get() {
        return Ok(found.as_deref());
    }
    let maps = std::fs::read_to_string("/proc/self/maps")?;
    let mut mapped = maps.lines().filter_map(|line| Some(line.get(line.find('/')?..)?.trim_end_matches(" (deleted)")));
    let is_loader = |name: &str| name.starts_with("ld-") || name == LOADER;
    let found = mapped.find(|path| path.rsplit('/').next().is_some_and(is_loader));
    Ok(FOUND.get_or_init(|| found.map(Into::into)).as_deref())
}
