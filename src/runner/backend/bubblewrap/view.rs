//! What a workspace sees: the host's system or an image, and its own directories.

use std::io;
use std::path::{Path, PathBuf};

use super::command::BubblewrapCommand;
use super::seccomp;
use super::storage::Part;
use crate::base::portable;
use crate::base::system::SYSTEM_DIRECTORIES;
use crate::protocol::image::Image;
use crate::protocol::packages::{CACHE, SETS};
use crate::runner::backend::Launch;
use crate::runner::machine::{self, Exit, SETTINGS};
use crate::runner::role::Role;

/// The cache of packages, in the runner's data directory.
pub const PACKAGES: &str = "packages";
/// The worker for images, also there. It is a copy, since the runner's user may be unable to reach the program's path.
pub const WORKER: &str = "worker";
/// Where the worker finds what its image has in `/run`.
pub const IMAGE_RUN: &str = "/run/mcp-sandbox/image";

/// What root may do to an image's users. This is Docker's list without what would have no effect, and `CAP_SYS_PTRACE`,
/// which the worker keeps to itself. The last two have none either, but a program that asks for one would not start.
const OVER_USERS: [&str; 11] = [
    "CAP_CHOWN",
    "CAP_FSETID",
    "CAP_KILL",
    "CAP_SETFCAP",
    "CAP_SETGID",
    "CAP_SETPCAP",
    "CAP_SETUID",
    "CAP_SYS_CHROOT",
    "CAP_SYS_PTRACE",
    "CAP_NET_BIND_SERVICE",
    "CAP_NET_RAW",
];

/// The directories that a workspace must not see, unless they are its own.
pub struct Places {
    /// The host workspace's path.
    pub workspace: PathBuf,
    /// That directory as the runner sees it.
    pub workspace_source: PathBuf,
    /// The runner's data directory.
    pub data: PathBuf,
    /// Has a directory for each sandbox. It may lie outside the data directory, behind a link.
    pub sandboxes: PathBuf,
}

/// The first of the `parts` is `/tmp`.
pub fn on_host_system(
    launch: &Launch<'_>,
    places: &Places,
    parts: &[Part],
    exit: Exit,
) -> io::Result<BubblewrapCommand> {
    let Launch { spec, settings, role, .. } = *launch;
    let is_host = *role == Role::Host;
    let (tmp, others) = parts.split_first().ok_or(io::ErrorKind::NotFound)?;
    let env = machine::on_host_system(settings, spec, role, &places.workspace, exit);
    let mut command = BubblewrapCommand::new(&env)?;
    mount(&mut command, tmp);
    command.use_host_system(&tmp.upper);
    command.set_up_machine(&env, &machine::settings_files(&env, exit), &machine::ssh_defaults(exit))?;
    if exit == Exit::Machine {
        command.show_resolver()?;
    } else {
        machine::network_files().iter().try_for_each(|(path, text)| command.replace_file(path.as_ref(), text))?;
    }

    let elsewhere = places.sandboxes.read_link().ok();
    let mut hidden: Vec<&Path> = [places.data.as_path()].into_iter().chain(elsewhere.as_deref()).collect();
    if !is_host {
        // /nix/var has the Nix daemon's socket.
        hidden.extend([&places.workspace, Path::new("/nix/var")]);
    }
    let mut shown: Vec<&Path> = SYSTEM_DIRECTORIES.iter().map(Path::new).collect();
    for path in settings.read_only.iter().filter(|path| !hidden.iter().any(|hidden| path.starts_with(hidden))) {
        command.show("--ro-bind-try", path, path)?;
        shown.push(path);
    }
    for path in hidden.into_iter().filter(|hidden| shown.iter().any(|shown| hidden.starts_with(shown))) {
        // What the runner cannot reach, no workspace can, and bubblewrap could not mount over it.
        if path.exists() {
            command.cover(path);
        }
    }

    for part in others {
        mount(&mut command, part);
    }
    if *role == Role::Installer {
        command.mount("--bind", PACKAGES, CACHE);
    } else {
        command.mount("--ro-bind", Path::new(PACKAGES).join(SETS), Path::new(CACHE).join(SETS));
    }
    if is_host {
        command.show("--bind", &places.workspace_source, &places.workspace)?;
    }
    let (link, target) = machine::node_modules(env.get("HOME").map_or("", String::as_str));
    command.mount("--symlink", target, link);
    Ok(command)
}

/// Builds the command of a sandbox with an image, and the variables that only its jobs get. The first of the `parts` is
/// its root.
///
/// The jobs can write anywhere in the root. So each mount point lies at the top, where they cannot move it, or on a
/// file system that is new at each start. The sandbox gets no cache of packages, since as root it could list that.
pub fn in_image(
    launch: &Launch<'_>,
    image: &Image,
    parts: &[Part],
    exit: Exit,
    has_users: bool,
) -> io::Result<(BubblewrapCommand, Vec<String>)> {
    let Launch { spec, settings, .. } = *launch;
    let certificates = machine::certificates(settings);
    let (env, for_jobs) = machine::for_image(settings, spec, image, certificates.is_some(), exit);
    let mut command = BubblewrapCommand::new(&env)?;
    for part in parts {
        mount(&mut command, part);
    }
    command.args(["--proc", "/proc", "--dev", "/dev"]);
    command.cover("/sys".as_ref());
    let run_bytes = (spec.limits.memory_mb.saturating_mul(1 << 20) / 8).clamp(1 << 20, 64 << 20);
    command.args(["--size", &run_bytes.to_string(), "--tmpfs", "/run", "--perms", "1777", "--dir", "/run/lock"]);
    command.args(["--perms", "755", "--dir", "/run/mcp-sandbox"]);
    // No job has changed this directory, since it has always been covered.
    let root = parts.first().ok_or(io::ErrorKind::NotFound)?;
    command.mount("--ro-bind-try", root.lower.first().unwrap_or(&root.upper).join("run"), IMAGE_RUN);
    if spec.template_dir.is_some() {
        // It is a mount point even while the template's directory is missing.
        command.args(["--size", "4096", "--tmpfs", "/template"]);
    }
    command.mount("--ro-bind", WORKER, portable::DIRECTORY);
    command.add_settings(&machine::image_files(exit, has_users))?;
    if let Some(file) = certificates {
        command.mount("--ro-bind", file, Path::new(SETTINGS).join(machine::CERTIFICATES));
    }
    if has_users {
        command.become_root(&OVER_USERS);
    } else {
        command.as_only_user();
        command.become_root(&[]);
        command.pass("--add-seccomp-fd", seccomp::ignore_changes_of_owner()?);
    }
    Ok((command, for_jobs))
}

fn mount(command: &mut BubblewrapCommand, part: &Part) {
    if part.lower.is_empty() {
        command.mount("--bind", &part.upper, part.target);
    } else {
        command.overlay(&part.lower, &part.upper, &part.work(), part.target);
    }
}
