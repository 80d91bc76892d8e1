//! The variables that a worker, and so every job, starts with.

use std::collections::BTreeMap;
use std::path::Path;

use crate::base::system::{SYSTEM_DIRECTORIES, search_path};
use crate::protocol::runner::{Settings, Spec};
use crate::protocol::worker::REPOSITORIES_VARIABLE;

pub type Variables = BTreeMap<String, String>;

pub const SANDBOX_HOME: &str = "/home/agent";
/// Where a sandbox's worker listens as an HTTP proxy.
pub const PROXY: &str = "127.0.0.1:3128";
/// What a sandbox gets of the host workspace's variables. The others may be credentials.
const INHERITED: &str = "PATH LANG TERM PAGER SHELL USER TZ TZDIR LD_LIBRARY_PATH NIX_LD NIX_LD_LIBRARY_PATH \
                         GIT_TERMINAL_PROMPT SSL_CERT_FILE NODE_EXTRA_CA_CERTS PIP_CERT REQUESTS_CA_BUNDLE \
                         NPM_CONFIG_REGISTRY NPM_CONFIG_PREFIX PIP_INDEX_URL PIP_BREAK_SYSTEM_PACKAGES \
                         PYTHONUNBUFFERED";

/// An `isolated` worker sees only the system's directories and `read_only`.
pub fn for_host(settings: &Settings, workspace: &Path, isolated: bool) -> Variables {
    let is_shown = |path: &Path| {
        SYSTEM_DIRECTORIES.iter().any(|shown| path.starts_with(shown))
            || settings.read_only.iter().any(|shown| path.starts_with(shown))
    };
    let path = search_path(&settings.path, |directory| !isolated || is_shown(directory));
    // Without it, each bash would look the user up, and find a shell such as nologin.
    let shell = which::which_in("bash", Some(&path), "/").unwrap_or("bash".into());
    let mut env = variables([
        ("HOME", &workspace.to_string_lossy()),
        ("PATH", &path),
        ("SHELL", &shell.to_string_lossy()),
        ("LANG", "C.UTF-8"),
        ("PYTHONUNBUFFERED", "1"),
        // Nothing may wait for a person: no pager, no password prompt.
        ("TERM", "dumb"),
        ("PAGER", "cat"),
        ("GIT_TERMINAL_PROMPT", "0"),
    ]);
    env.extend(settings.certificate_files.clone().into_iter().filter(|(_, file)| is_shown(Path::new(file))));
    env.extend(settings.env.clone());
    env
}

pub fn for_sandbox(settings: &Settings, spec: &Spec, host_workspace: &Path, is_installer: bool) -> Variables {
    let mut env = for_host(settings, host_workspace, true);
    env.retain(|name, _| INHERITED.split_whitespace().any(|inherited| inherited == name));
    // The host's variables may point into its workspace, which is also its home.
    for value in env.values_mut() {
        *value = value.replace(&*host_workspace.to_string_lossy(), SANDBOX_HOME);
    }
    let mut path = spec.path.clone();
    path.push(format!("{SANDBOX_HOME}/.packages/bin"));
    path.extend(env.remove("PATH"));
    env.extend(variables([
        ("HOME", SANDBOX_HOME),
        ("PATH", &path.join(":")),
        ("PYTHONPATH", &format!("{SANDBOX_HOME}/.packages")),
        ("NODE_USE_ENV_PROXY", "1"),
    ]));
    if !spec.repositories.is_empty() {
        env.insert(REPOSITORIES_VARIABLE.into(), spec.repositories.join(" "));
    }
    let proxy = format!("http://{PROXY}");
    // The installer has no server of its own, and a registry may be on the host's loopback.
    let direct = if is_installer { "" } else { "localhost,127.0.0.1,::1" };
    for (name, value) in [("http_proxy", proxy.as_str()), ("https_proxy", &proxy), ("no_proxy", direct)] {
        env.extend(variables([(name, value), (&name.to_uppercase(), value)]));
    }
    env
}

fn variables<const N: usize>(pairs: [(&str, &str); N]) -> Variables {
    pairs.into_iter().map(|(name, value)| (name.to_owned(), value.to_owned())).collect()
}
