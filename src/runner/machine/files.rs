//! The settings that cannot be given as variables. They are defaults: the host's and the agent's own win.

use std::path::{Path, PathBuf};

use super::exit::Exit;
use super::user::HOSTNAME;
use super::variables::{PROXY, SETTINGS, Variables};
use crate::base::json::to_json;
use crate::protocol::packages::{ENVIRONMENTS, LENT_MODULES, NODE_MODULES};

const GIT: &str = r#"[user]
name = Agent
email = agent@localhost
[core]
sshCommand = \"${GIT_SSH:-ssh}\" -F \"${GIT_CONFIG_SYSTEM%/*}/ssh_config\"
"#;
/// What `git lfs install` would set. Without it, a clone has pointers in place of files.
const GIT_LFS: &str = "[filter \"lfs\"]\nprocess = git-lfs filter-process\nrequired = true\n";

/// Each file's name and content, for a worker with these variables.
pub fn settings_files(env: &Variables, exit: Exit) -> Vec<(&'static str, String)> {
    let home = to_json(&env.get("HOME").map_or("", String::as_str));
    let for_proxy = if exit == Exit::Proxy { include_str!("node-proxy.cjs") } else { "" };
    let mut files = git_files(env, exit);
    files.push(("node.cjs", format!("{}{for_proxy}", include_str!("node.cjs"))));
    files.push(("usercustomize.py", include_str!("usercustomize.py").replace("\"@HOME@\"", &home)));
    files.extend((exit == Exit::Proxy).then(tunnel));
    files
}

/// ssh's way through the proxy.
pub(super) fn tunnel() -> (&'static str, String) {
    ("tunnel", include_str!("tunnel.sh").into())
}

/// A link, and its target: the sandbox's list of npm's packages. Node looks there last, so a project's own win.
pub fn node_modules(home: &str) -> (PathBuf, PathBuf) {
    (LENT_MODULES.into(), Path::new(home).join(ENVIRONMENTS).join(NODE_MODULES))
}

/// Goes at the end of ssh's configuration, where the first value counts. Nobody is there to confirm a new host's key.
pub fn ssh_defaults(exit: Exit) -> String {
    let mut text = "Host *\nStrictHostKeyChecking accept-new\n".to_owned();
    if exit == Exit::Proxy {
        text += &format!(
            "Host * !localhost !127.0.0.1 !::1 !{HOSTNAME}\nProxyCommand bash {SETTINGS}/tunnel {PROXY} '%h' %p\n"
        );
    }
    text
}

pub fn git_files(env: &Variables, exit: Exit) -> Vec<(&'static str, String)> {
    let lfs = if which::which_in("git-lfs", env.get("PATH"), "/").is_ok() { GIT_LFS } else { "" };
    vec![
        ("gitconfig", format!("{GIT}{lfs}[include]\npath = /etc/gitconfig\n")),
        // For git's ssh, since not every workspace has an /etc of its own.
        ("ssh_config", format!("Include ~/.ssh/config /etc/ssh/ssh_config\n{}", ssh_defaults(exit))),
    ]
}
