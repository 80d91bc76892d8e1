//! What a sandbox gets where its system is an image's, and the agent is root.

use std::path::PathBuf;

use super::exit::Exit;
use super::files::{node_modules, settings_files, ssh_defaults, tunnel};
use super::user::network_files;
use super::variables::inherit;
use super::variables::{
    SETTINGS, Variables, add_package_hooks, basics, complete, first_programs, for_network, is_shown, variables,
};
use crate::protocol::image::Image;
use crate::protocol::runner::{Settings, Spec};

/// The name of the owner's certificates among the files of settings.
pub const CERTIFICATES: &str = "certificates.pem";
const SSH_DEFAULTS: &str = "ssh_defaults";
const HOME: &str = "/root";
const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// What it gets of the owner's variables. The others may be credentials, or name the host's files.
const INHERITED: &str =
    "TZ GIT_AUTHOR_NAME GIT_AUTHOR_EMAIL GIT_COMMITTER_NAME GIT_COMMITTER_EMAIL NPM_CONFIG_REGISTRY PIP_INDEX_URL";
/// apt downloads as a user of its own, unless it is told that there is only root.
const APT: &str = "APT::Sandbox::User \"root\";\n";

/// Returns the worker's variables, and those that only its jobs get, each as `NAME=value`: the loader's would put the
/// image's libraries into the worker.
pub fn for_image(
    settings: &Settings,
    spec: &Spec,
    image: &Image,
    has_certificates: bool,
    exit: Exit,
) -> (Variables, Vec<String>) {
    let mut env = basics("root", HOME, SETTINGS.as_ref());
    env.extend(variables([("APT_CONFIG", &format!("{SETTINGS}/apt.conf")), ("DEBIAN_FRONTEND", "noninteractive")]));
    let (mut env, for_jobs) =
        with_image(env, &image.env, inherited(settings), first_programs(spec, HOME), has_certificates);
    env.extend(for_network(exit, false));
    (env, for_jobs)
}

pub(super) fn inherited(settings: &Settings) -> Variables {
    inherit(settings, INHERITED.split_whitespace())
}

/// Adds the image's variables to `env`, and then the owner's. Returns as [`for_image`] does.
pub(super) fn with_image(
    mut env: Variables,
    image: &[String],
    owners: Variables,
    first: Vec<String>,
    has_certificates: bool,
) -> (Variables, Vec<String>) {
    env.insert("PATH".into(), PATH.into());
    if has_certificates {
        env.insert("SSL_CERT_FILE".into(), format!("{SETTINGS}/{CERTIFICATES}"));
    }
    let (for_jobs, own): (Vec<_>, Vec<_>) = image.iter().cloned().partition(|variable| variable.starts_with("LD_"));
    let own = own.iter().filter_map(|variable| variable.split_once('='));
    // The image's home is that of the user which it would run as.
    env.extend(own.filter(|(name, _)| !["", "HOME"].contains(name)).map(|(name, value)| (name.into(), value.into())));

    let mut env = complete(env, owners, first);
    add_package_hooks(&mut env);
    (env, for_jobs)
}

/// The host's file of certificates, if the owner or the server names one that a workspace would see.
pub fn certificates(settings: &Settings) -> Option<PathBuf> {
    let file = PathBuf::from(settings.env.get("SSL_CERT_FILE").or(settings.certificate_files.get("SSL_CERT_FILE"))?);
    file.canonicalize().ok().filter(|real| is_shown(settings, real) && real.is_file())
}

/// The files of settings, each with its content.
pub fn image_files(exit: Exit, has_users: bool) -> Vec<(&'static str, String)> {
    let mut files = settings_files(&variables([("HOME", HOME)]), exit);
    files.push(("apt.conf", if has_users { "" } else { APT }.into()));
    files.push((SSH_DEFAULTS, ssh_defaults(exit)));
    // An image of format 2 names it in ssh's configuration, whatever the way out is.
    files.extend((exit != Exit::Proxy).then(tunnel));
    files
}

/// These files are written into an image when it is stored, since no mount point may lie in a sandbox's `/etc`.
pub fn files_for_images() -> Vec<(PathBuf, String)> {
    let ssh = ("/etc/ssh/ssh_config.d/mcp-sandbox.conf", format!("Include {SETTINGS}/{SSH_DEFAULTS}\n"));
    network_files().into_iter().chain([ssh]).map(|(path, text)| (path.into(), text)).collect()
}

pub fn links_for_images() -> Vec<(PathBuf, PathBuf)> {
    vec![node_modules(HOME)]
}
