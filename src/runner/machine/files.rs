//! The settings that cannot be given as variables. They are defaults: the host's and the agent's own win.

use std::path::{Path, PathBuf};

use super::user::HOSTNAME;
use super::variables::{PROXY, SETTINGS, Variables};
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
pub fn host_files(env: &Variables) -> Vec<(&'static str, String)> {
    common(env, false)
}

pub fn sandbox_files(env: &Variables) -> Vec<(&'static str, String)> {
    let home = env.get("HOME").map_or("", String::as_str);
    let scripts = [
        ("tunnel", include_str!("tunnel.sh").into()),
        ("node.cjs", include_str!("node.cjs").into()),
        ("usercustomize.py", include_str!("usercustomize.py").replace("@HOME@", home)),
    ];
    common(env, true).into_iter().chain(scripts).collect()
}

/// A link, and its target: the sandbox's list of npm's packages. Node looks there last, so a project's own win.
pub fn node_modules(home: &str) -> (PathBuf, PathBuf) {
    (LENT_MODULES.into(), Path::new(home).join(ENVIRONMENTS).join(NODE_MODULES))
}

/// Goes at the end of ssh's configuration, where the first value counts. Nobody is there to confirm a new host's key.
pub fn ssh_defaults(has_proxy: bool) -> String {
    let mut text = "Host *\nStrictHostKeyChecking accept-new\n".to_owned();
    if has_proxy {
        text += &format!(
            "Host * !localhost !127.0.0.1 !::1 !{HOSTNAME}\nProxyCommand bash {SETTINGS}/tunnel {PROXY} '%h' %p\n"
        );
    }
    text
}

fn common(env: &Variables, has_proxy: bool) -> Vec<(&'static str, String)> {
    let lfs = if which::which_in("git-lfs", env.get("PATH"), "/").is_ok() { GIT_LFS } else { "" };
    vec![
        ("gitconfig", format!("{GIT}{lfs}[include]\npath = /etc/gitconfig\n")),
        // For git's ssh, since not every workspace has an /etc of its own.
        ("ssh_config", format!("Include ~/.ssh/config /etc/ssh/ssh_config\n{}", ssh_defaults(has_proxy))),
    ]
}
