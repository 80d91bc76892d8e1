//! The variables that the agent's side starts with. `runner::sandbox::launch` lists those that sandboxes get too.

use std::path::{Path, PathBuf};

use super::Config;
use crate::runner::view::SYSTEM;
use crate::wire::runner::Settings;

const CA_VARIABLES: [&str; 4] = ["SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS", "PIP_CERT", "REQUESTS_CA_BUNDLE"];

impl Config {
    /// Where the runner looks for bubblewrap. A relative entry could lead into the workspace.
    pub fn launcher_path(&self) -> String {
        let workspace = self.workspace();
        search_path(|directory| directory.is_absolute() && !directory.starts_with(&workspace))
    }

    pub fn worker_settings(&self) -> Settings {
        let shown = SYSTEM.iter().map(Path::new).chain(self.agent.read_only.iter().map(PathBuf::as_path));
        let path = search_path(|directory| !self.isolation || shown.clone().any(|shown| directory.starts_with(shown)));
        // Without it, each bash would look the user up, and find a shell such as nologin.
        let shell = std::env::split_paths(&path).map(|directory| directory.join("bash")).find(|bash| bash.is_file());
        let shell = shell.unwrap_or("bash".into());
        // Nothing may wait for a person: no pager, no password prompt.
        let defaults = [
            ("PATH", &*path),
            ("SHELL", &shell.to_string_lossy()),
            ("LANG", "C.UTF-8"),
            ("TERM", "dumb"),
            ("PAGER", "cat"),
            ("GIT_TERMINAL_PROMPT", "0"),
            ("PYTHONUNBUFFERED", "1"),
        ];
        // What the host's own programs need to reach its registries.
        let is_shown = |value: &String| shown.clone().any(|shown| Path::new(value).starts_with(shown));
        let authorities =
            CA_VARIABLES.into_iter().filter_map(|name| Some((name, std::env::var(name).ok().filter(is_shown)?)));
        let registries = self.sandboxes.registries().into_iter().map(|(name, url)| (name, url.into()));
        let env =
            defaults.into_iter().map(|(name, value)| (name, value.to_owned())).chain(authorities).chain(registries);
        let env = env.map(|(name, value)| (name.to_owned(), value)).chain(self.agent.env.clone());
        Settings { env: env.collect(), read_only: self.agent.read_only.clone(), sandboxes: self.sandboxes.settings() }
    }
}

/// The wanted entries of this process's `PATH`, then the usual ones.
fn search_path(wanted: impl Fn(&Path) -> bool) -> String {
    let inherited = std::env::var("PATH").unwrap_or_default();
    let mut entries: Vec<&str> = Vec::new();
    for entry in inherited.split(':').filter(|entry| wanted(Path::new(entry))).chain([
        "/usr/local/bin",
        "/usr/bin",
        "/bin",
        "/run/current-system/sw/bin",
    ]) {
        if !entries.contains(&entry) {
            entries.push(entry);
        }
    }
    entries.join(":")
}
