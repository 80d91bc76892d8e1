//! What a sandbox's worker sees: the system read-only, its own directories, and a proxy.

use std::io;
use std::path::Path;
use std::sync::Arc;

use super::cgroup::Group;
use super::seccomp;
use crate::runner::supervise::Launch;
use crate::runner::view::{SYSTEM, View};
use crate::wire::runner::{INSTALLER, Settings, Spec};

pub const PACKAGES: &str = "packages";
const HOME: &str = "/home/agent";
/// The owner's other variables are for the host workspace, and may be credentials.
const INHERITED: &str = "PATH LANG TERM PAGER SHELL USER TZ TZDIR LD_LIBRARY_PATH NIX_LD NIX_LD_LIBRARY_PATH \
                         GIT_TERMINAL_PROMPT SSL_CERT_FILE NODE_EXTRA_CA_CERTS PIP_CERT REQUESTS_CA_BUNDLE \
                         NPM_CONFIG_REGISTRY NPM_CONFIG_PREFIX PIP_INDEX_URL PIP_BREAK_SYSTEM_PACKAGES \
                         PYTHONUNBUFFERED";
const PROXY: &str = "127.0.0.1:3128";

/// No mount point lies in a directory that the sandbox can write.
pub fn launch(
    name: &str,
    directory: &Path,
    spec: &Spec,
    settings: &Settings,
    host_workspace: &Path,
    group: Arc<Group>,
) -> io::Result<Launch> {
    let mut settings = settings.clone();
    settings.read_only.retain(|path| !path.starts_with("/nix/var") && !path.starts_with(host_workspace));
    let env = &mut settings.env;
    // The host's variables may point into its workspace, which is also its home.
    env.values_mut().for_each(|value| *value = value.replace(&*host_workspace.to_string_lossy(), HOME));
    env.retain(|name, _| INHERITED.split_whitespace().any(|inherited| inherited == name));
    let path = spec
        .path
        .iter()
        .cloned()
        .chain([format!("{HOME}/.packages/bin")])
        .chain(env.remove("PATH"))
        .collect::<Vec<_>>()
        .join(":");
    let proxy = format!("http://{PROXY}");
    let direct = if name == INSTALLER { "" } else { "localhost,127.0.0.1,::1" };
    let own =
        [("HOME", HOME), ("PATH", &path), ("PYTHONPATH", &format!("{HOME}/.packages")), ("NODE_USE_ENV_PROXY", "1")];
    env.extend(own.map(|(name, value)| (name.to_owned(), value.to_owned())));
    for (name, value) in [("http_proxy", &*proxy), ("https_proxy", &proxy), ("no_proxy", direct)] {
        env.extend([name.to_owned(), name.to_uppercase()].map(|name| (name, value.to_owned())));
    }

    let mut view = View::new(&settings, &directory.join("tmp"), "/workspace".as_ref())?;
    let shown = SYSTEM.iter().map(Path::new).chain(settings.read_only.iter().map(|path| path.as_path()));
    for hidden in [host_workspace, Path::new("/nix/var")] {
        if shown.clone().any(|shown| hidden.starts_with(shown)) {
            view.args(["--tmpfs".as_ref(), hidden]);
        }
    }
    view.args(["--unshare-net", "--unshare-uts", "--unshare-cgroup-try", "--disable-userns", "--hostname", "sandbox"]);
    view.mount("--bind", directory.join("workspace"), "/workspace");
    view.mount("--bind", directory.join("home"), HOME);
    view.mount("--ro-bind", directory.join("net"), "/run/mcp-sandbox/net");
    view.mount(if name == INSTALLER { "--bind" } else { "--ro-bind" }, PACKAGES, "/packages");
    if let Some(template) = &spec.template_dir {
        view.mount("--ro-bind-try", template, "/template");
    }
    let filter = view.pass(seccomp::filter()?);
    // bubblewrap reads this pipe to its end before it forks, so all that follows starts in the cgroup.
    let (barrier, hold) = io::pipe()?;
    let barrier = view.pass(barrier);
    view.args(["--seccomp".into(), filter.to_string(), "--args".into(), barrier.to_string()]);
    let mut command = view.worker("/workspace".as_ref(), &directory.join("jobs"))?;
    command.args(["--relay", PROXY, "/run/mcp-sandbox/net/proxy"]);
    Ok(Launch { command, prepare: Box::new(move |pid| group.add(pid).map(|()| drop(hold))) })
}
