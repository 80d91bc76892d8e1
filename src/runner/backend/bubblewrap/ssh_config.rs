//! Makes the host's SSH client configuration usable in a user namespace.
//!
//! ssh refuses an included file that belongs neither to root nor to its user, and in a user namespace, root's files
//! seem to be `nobody`'s. So a workspace gets its own copies of them.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::base::system::SYSTEM_DIRECTORIES;

pub const DIRECTORY: &str = "/etc/ssh";
const MAIN_FILE: &str = "ssh_config";
/// This also ends the recursion for a file that includes itself.
const MAX_COPIES: usize = 64;

/// What to show in [`DIRECTORY`].
#[derive(Default)]
pub struct Replacement {
    /// Each with its content.
    pub copies: Vec<(PathBuf, String)>,
    /// The host's own, such as its known hosts.
    pub unchanged: Vec<PathBuf>,
    /// How many copies have been begun. One is added to `copies` only after the files that it includes.
    started: usize,
}

/// `defaults` follow the host's settings. `None` if the host has no such directory.
pub fn replacement(defaults: &str) -> Option<Replacement> {
    let main = Path::new(DIRECTORY).join(MAIN_FILE);
    let mut replacement = Replacement::default();
    let text = replacement.redirect_includes(&read_system_file(&main).unwrap_or_default()) + defaults;
    let entries = std::fs::read_dir(DIRECTORY).ok()?.flatten().map(|entry| entry.path());
    replacement.unchanged = entries.filter(|path| *path != main && !is_for_sshd(path)).collect();
    replacement.copies.push((main, text));
    Some(replacement)
}

impl Replacement {
    /// An `Include` stays one, since it scopes the `Host` lines of its file.
    fn redirect_includes(&mut self, text: &str) -> String {
        let mut redirected = String::new();
        for line in text.lines() {
            let Some(patterns) = included_patterns(line) else {
                redirected += &format!("{line}\n");
                continue;
            };
            for pattern in patterns {
                for file in self.copy_matches(&Path::new(DIRECTORY).join(pattern)) {
                    redirected += &format!("Include \"{}\"\n", file.display());
                }
            }
        }
        redirected
    }

    /// Returns what to include instead. What cannot be copied is left for ssh to judge.
    fn copy_matches(&mut self, pattern: &Path) -> Vec<PathBuf> {
        let options = glob::MatchOptions { require_literal_leading_dot: true, ..glob::MatchOptions::new() };
        let matches = glob::glob_with(&pattern.to_string_lossy(), options).into_iter().flatten().flatten();
        let files: Vec<PathBuf> = matches.map(|file| self.copy(&file).unwrap_or(file)).collect();
        if files.is_empty() { vec![pattern.into()] } else { files }
    }

    fn copy(&mut self, file: &Path) -> Option<PathBuf> {
        if self.started >= MAX_COPIES {
            return None;
        }
        let text = read_system_file(file)?;
        self.started += 1;
        let copy = Path::new(DIRECTORY).join(format!("included-{}", self.started));
        let text = self.redirect_includes(&text);
        self.copies.push((copy.clone(), text));
        Some(copy)
    }
}

/// Each entry that is kept costs a mount, and the client needs none of these.
fn is_for_sshd(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    name.starts_with("ssh_host_") || name.starts_with("sshd_config")
}

fn included_patterns(line: &str) -> Option<Vec<String>> {
    let is_separator = |character: char| character.is_whitespace() || character == '=';
    let (keyword, rest) = line.trim().split_once(is_separator)?;
    if !keyword.eq_ignore_ascii_case("include") {
        return None;
    }
    shlex::split(rest.trim_start_matches(is_separator))
}

/// Reads only a file of root's that a workspace sees anyway, so that a copy reveals nothing.
fn read_system_file(file: &Path) -> Option<String> {
    let file =
        file.canonicalize().ok().filter(|file| SYSTEM_DIRECTORIES.iter().any(|shown| file.starts_with(shown)))?;
    file.metadata().ok().filter(|found| found.uid() == 0 && found.is_file())?;
    Some(String::from_utf8_lossy(&std::fs::read(file).ok()?).into_owned())
}
