//! The variables that a worker, and so every job, starts with.

use std::collections::BTreeMap;
use std::path::Path;

use super::exit::Exit;
use super::user::{self, HOSTNAME};
use crate::base::system::{SYSTEM_DIRECTORIES, search_path};
use crate::base::text::without_credentials;
use crate::protocol::packages::{ENVIRONMENTS, PROGRAM_DIRECTORIES};
use crate::protocol::runner::{Settings, Spec};
use crate::runner::role::Role;

pub type Variables = BTreeMap<String, String>;

pub const SANDBOX_HOME: &str = "/home/agent";
/// Where a workspace under bubblewrap has its files of settings.
pub const SETTINGS: &str = "/run/mcp-sandbox/etc";
/// Where a worker listens as an HTTP proxy.
pub const PROXY: &str = "127.0.0.1:3128";
/// What a sandbox gets of the owner's variables. The others may be credentials.
const INHERITED: &str = "PATH LANG TERM PAGER SHELL TZ TZDIR LD_LIBRARY_PATH NIX_LD NIX_LD_LIBRARY_PATH \
                         GIT_TERMINAL_PROMPT GIT_AUTHOR_NAME GIT_AUTHOR_EMAIL GIT_COMMITTER_NAME GIT_COMMITTER_EMAIL \
                         NPM_CONFIG_REGISTRY NPM_CONFIG_PREFIX PIP_INDEX_URL PIP_BREAK_SYSTEM_PACKAGES \
                         PYTHONUNBUFFERED JAVA_HOME GOROOT RUSTUP_HOME SSL_CERT_FILE";
/// The variables of the programs that do not read `SSL_CERT_FILE`.
const CERTIFICATE_FILES: [&str; 5] =
    ["NODE_EXTRA_CA_CERTS", "PIP_CERT", "REQUESTS_CA_BUNDLE", "GIT_SSL_CAINFO", "CARGO_HTTP_CAINFO"];
/// Where pip, uv, npm, cargo and Go install programs, below the home directory.
const INSTALLED: [&str; 3] = [".local/bin", ".cargo/bin", "go/bin"];
/// The names by which a sandbox's servers are reached from within. Its host name is left to the proxy, since many programs
/// would take that for the ending of its peers' names too.
const OWN_NAMES: [&str; 6] = ["localhost", "127.0.0.1", "::1", "0.0.0.0", "::", ".localhost"];

/// For the host workspace under `--no-isolation`. `files` is the directory with the files of settings.
pub fn unconfined(settings: &Settings, workspace: &Path, files: &Path) -> Variables {
    let own = nix::unistd::User::from_uid(nix::unistd::getuid()).ok().flatten();
    let name = own.map_or(user::NAME.into(), |own| own.name);
    let home = workspace.to_string_lossy();
    let first = first_programs(&Spec::default(), &home);
    complete(defaults(settings, &name, &home, files, false), settings.env.clone(), first)
}

/// For a workspace that sees only the system's directories and `read_only`.
pub fn on_host_system(settings: &Settings, spec: &Spec, role: &Role, host_workspace: &Path, exit: Exit) -> Variables {
    let workspace = host_workspace.to_string_lossy();
    let (home, owners) = if *role == Role::Host {
        (&*workspace, settings.env.clone())
    } else {
        let mut owners = inherit(settings, INHERITED.split_whitespace().chain(CERTIFICATE_FILES));
        // The host's variables may point into its workspace, which is also its home.
        owners.values_mut().for_each(|value| *value = value.replace(&*workspace, SANDBOX_HOME));
        (SANDBOX_HOME, owners)
    };
    let defaults = defaults(settings, user::NAME, home, SETTINGS.as_ref(), true);
    let mut env = complete(defaults, owners, first_programs(spec, home));
    add_package_hooks(&mut env);
    env.extend(for_network(exit, *role == Role::Installer));
    env
}

pub fn is_own_name(host: &str) -> bool {
    host == HOSTNAME || host.ends_with(".localhost") || OWN_NAMES.contains(&host)
}

/// Picks the owner's variables that have these names. A URL among them loses its user and password.
pub(super) fn inherit<'a>(settings: &Settings, names: impl Iterator<Item = &'a str>) -> Variables {
    names.filter_map(|name| Some((name.to_owned(), without_credentials(settings.env.get(name)?)))).collect()
}

/// What goes in front of a sandbox's `PATH`.
pub(super) fn first_programs(spec: &Spec, home: &str) -> Vec<String> {
    let of_packages = PROGRAM_DIRECTORIES.map(|directory| format!("{home}/{ENVIRONMENTS}/{directory}"));
    [spec.path.clone(), installed(home), of_packages.into()].concat()
}

/// Makes Python and Node load the scripts through which they find the workspace's packages.
pub(super) fn add_package_hooks(env: &mut Variables) {
    let node = format!("--require={SETTINGS}/node.cjs");
    for (name, separator, value) in [("PYTHONPATH", ":", SETTINGS), ("NODE_OPTIONS", " ", &node)] {
        env.entry(name.into()).and_modify(|own| *own += &format!("{separator}{value}")).or_insert(value.into());
    }
}

pub(super) fn for_network(exit: Exit, is_installer: bool) -> Variables {
    let mut env = match exit {
        Exit::Machine => return Variables::new(),
        // The installer has no server of its own, and a registry may be at any address of the host's loopback.
        _ if is_installer => proxy_variables(&[]),
        Exit::Proxy => proxy_variables(&OWN_NAMES),
        Exit::Direct => Variables::new(),
    };
    // These would often only be refused.
    env.extend(variables([
        ("NPM_CONFIG_UPDATE_NOTIFIER", "false"),
        ("PIP_DISABLE_PIP_VERSION_CHECK", "1"),
        ("NEXT_TELEMETRY_DISABLED", "1"),
    ]));
    env
}

/// What every workspace has, whatever its system. `files` is the directory with the files of settings.
pub(super) fn basics(user: &str, home: &str, files: &Path) -> Variables {
    variables([
        ("USER", user),
        ("LOGNAME", user),
        ("HOME", home),
        ("LANG", "C.UTF-8"),
        ("PYTHONUNBUFFERED", "1"),
        // Nothing may wait for a person: no pager, no password prompt.
        ("TERM", "dumb"),
        ("PAGER", "cat"),
        ("GIT_TERMINAL_PROMPT", "0"),
        ("GIT_CONFIG_SYSTEM", &files.join("gitconfig").to_string_lossy()),
        // Where the system's directory is read-only, pip then installs for the user.
        ("PIP_BREAK_SYSTEM_PACKAGES", "1"),
    ])
}

/// Whether an isolated workspace sees this path of the host's.
pub(super) fn is_shown(settings: &Settings, path: &Path) -> bool {
    SYSTEM_DIRECTORIES.iter().any(|shown| path.starts_with(shown))
        || settings.read_only.iter().any(|shown| path.starts_with(shown))
}

fn defaults(settings: &Settings, user: &str, home: &str, files: &Path, isolated: bool) -> Variables {
    let is_shown = |path: &Path| is_shown(settings, path);
    let path = search_path(&settings.path, |directory| !isolated || is_shown(directory));
    // Without it, each bash would look the user up, and might find a shell such as nologin.
    let shell = which::which_in("bash", Some(&path), "/").unwrap_or("bash".into());
    let mut env = basics(user, home, files);
    env.extend(variables([
        ("PATH", &path),
        ("SHELL", &shell.to_string_lossy()),
        ("NPM_CONFIG_PREFIX", &format!("{home}/.local")),
    ]));
    env.extend(settings.certificate_files.clone().into_iter().filter(|(_, file)| is_shown(Path::new(file))));
    env
}

/// Lets the owner's variables win, adds those that follow from others, and puts `first` in front of `PATH`.
pub(super) fn complete(mut env: Variables, owners: Variables, mut first: Vec<String>) -> Variables {
    env.extend(owners);
    let certificates = CERTIFICATE_FILES.map(|name| (name, "SSL_CERT_FILE"));
    for (name, source) in certificates.into_iter().chain([("UV_DEFAULT_INDEX", "PIP_INDEX_URL")]) {
        if let Some(value) = env.get(source).cloned() {
            env.entry(name.into()).or_insert(value);
        }
    }
    let path = env.entry("PATH".into()).or_default();
    let rest: Vec<String> = path.split(':').map(String::from).filter(|entry| !first.contains(entry)).collect();
    first.extend(rest);
    *path = first.join(":");
    env
}

fn installed(home: &str) -> Vec<String> {
    INSTALLED.map(|directory| format!("{home}/{directory}")).into()
}

fn proxy_variables(direct: &[&str]) -> Variables {
    let (proxy, (host, port)) = (format!("http://{PROXY}"), PROXY.split_once(':').unwrap_or_default());
    // Java leaves out loopback by itself. Maven has ignored Java's settings since 3.9, unless it is told otherwise.
    let java = format!(
        "-Dhttp.proxyHost={host} -Dhttp.proxyPort={port} -Dhttps.proxyHost={host} -Dhttps.proxyPort={port} \
         -Dhttp.nonProxyHosts={HOSTNAME} -Daether.connector.http.useSystemProperties=true"
    );
    let mut env = variables([("NODE_USE_ENV_PROXY", "1"), ("JAVA_TOOL_OPTIONS", &java)]);
    for (name, value) in [("http_proxy", &proxy), ("https_proxy", &proxy), ("no_proxy", &direct.join(","))] {
        env.extend(variables([(name, value), (&name.to_uppercase(), value)]));
    }
    env
}

pub(super) fn variables<const N: usize>(pairs: [(&str, &str); N]) -> Variables {
    pairs.into_iter().map(|(name, value)| (name.to_owned(), value.to_owned())).collect()
}
