//! Builds a bubblewrap command line that shows the system, read-only, or an image, and nothing else.
//!
//! No mount point may lie where a job can swap it for a link, since old bubblewraps would follow that out.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Seek, Write};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use command_fds::{CommandFdExt, FdMapping};
use rustix::fs::{MemfdFlags, memfd_create};
use tokio::process::Command;

use super::ssh_config;
use crate::base::crypto::random;
use crate::base::encoding::hex;
use crate::base::system::SYSTEM_DIRECTORIES;
use crate::runner::machine::{SETTINGS, User, Variables};

const JOBS: &str = "/run/mcp-sandbox/jobs";
/// The launcher's two sockets for the worker come first, if it has them.
pub const FIRST_SOCKET: i32 = 3;
const FIRST_DESCRIPTOR: i32 = FIRST_SOCKET + 2;
const VAR_TMP: &str = "/var/tmp";
/// As process 1, the worker takes no signal from its jobs, and they all end with it.
const NAMESPACES: [&str; 5] = ["--unshare-pid", "--unshare-ipc", "--as-pid-1", "--new-session", "--die-with-parent"];

pub struct BubblewrapCommand {
    command: Command,
    descriptors: Vec<OwnedFd>,
    /// Where what is written to `/tmp` goes.
    tmp: PathBuf,
    /// Mounts that are made read-only once all that lies below them is in place.
    frozen: Vec<PathBuf>,
    /// The entries of `/tmp` that are mounts.
    mounted_in_tmp: Vec<PathBuf>,
    /// The root is built here, and nothing of the host's is shown at `/var/tmp`, or above or below it.
    lacks_var_tmp: bool,
}

impl BubblewrapCommand {
    /// The new command shows no file yet, and needs a user namespace.
    pub fn new(env: &Variables) -> io::Result<Self> {
        let program =
            which::which("bwrap").map_err(|_| io::Error::other("bwrap is not on the PATH. Install bubblewrap"))?;
        let mut this = Self {
            command: Command::new(program),
            descriptors: Vec::new(),
            tmp: PathBuf::new(),
            frozen: Vec::new(),
            mounted_in_tmp: Vec::new(),
            lacks_var_tmp: false,
        };
        // `--clearenv` would leave the launcher's variables in /proc.
        this.command.env_clear();
        this.args(NAMESPACES);
        // Every local user can read a command line, and the values may be credentials.
        this.pass("--args", setenv_arguments(env)?);
        Ok(this)
    }

    /// The root is built from a list. Binding `/` would show the launching user's own files.
    pub fn show_system(&mut self) {
        for directory in SYSTEM_DIRECTORIES.map(Path::new) {
            self.mirror(directory);
        }
    }

    /// Gives a workspace the host's system. Its `/tmp` has been mounted, and what is written there goes to `tmp`.
    pub fn use_host_system(&mut self, tmp: &Path) {
        self.tmp = tmp.into();
        self.lacks_var_tmp = true;
        self.frozen.push("/".into());
        self.args(["--proc", "/proc", "--dev", "/dev"]);
        self.show_system();
    }

    /// Shows the host's name servers. Their file is often a link into `/run`, which stays hidden because it holds sockets
    /// and secrets.
    pub fn show_resolver(&mut self) -> io::Result<()> {
        match Path::new("/etc/resolv.conf").canonicalize() {
            Ok(file) if !is_in_system(&file) => self.show("--ro-bind-try", &file, &file),
            _ => Ok(()),
        }
    }

    /// Root of its user namespace, whom no mode of that namespace's files stops. Other users' files are as closed to it as
    /// they are to the runner.
    pub fn become_root(&mut self, more_capabilities: &[&str]) {
        self.args(["--cap-drop", "ALL"]);
        for capability in ["CAP_DAC_OVERRIDE", "CAP_FOWNER"].iter().chain(more_capabilities) {
            self.args(["--cap-add", capability]);
        }
    }

    /// Has bubblewrap make a namespace in which the runner's user is root, and there is no other.
    pub fn as_only_user(&mut self) {
        self.args(["--unshare-user", "--uid", "0", "--gid", "0"]);
    }

    /// `lower` has the lowest layer first.
    pub fn overlay(&mut self, lower: &[PathBuf], upper: &Path, work: &Path, target: &str) {
        for layer in lower {
            self.args(["--overlay-src".as_ref(), layer.as_path()]);
        }
        self.args(["--overlay".as_ref(), upper, work, target.as_ref()]);
    }

    pub fn args(&mut self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) {
        self.command.args(args);
    }

    /// Mounts at a fixed path, which is not below `/tmp`.
    pub fn mount(&mut self, how: &str, source: impl AsRef<Path>, target: impl AsRef<Path>) {
        self.command.arg(how).arg(source.as_ref()).arg(target.as_ref());
    }

    /// Mounts at a path that the owner chose. Jobs can write to `/tmp`, so the first step of a path below it is a
    /// mount as well, which they can neither move nor change.
    pub fn show(&mut self, how: &str, source: &Path, target: &Path) -> io::Result<()> {
        self.lacks_var_tmp &= !target.starts_with(VAR_TMP) && !Path::new(VAR_TMP).starts_with(target);
        if let Some(first) = target.strip_prefix("/tmp").ok().and_then(|below| below.iter().next()) {
            let top = Path::new("/tmp").join(first);
            if matches!(source.try_exists(), Ok(false)) {
                return Ok(());
            }
            if !self.mounted_in_tmp.contains(&top) {
                make_mount_point(&self.tmp.join(first), top != target || source.is_dir())?;
                if top != target {
                    self.cover(&top);
                }
                self.mounted_in_tmp.push(top);
            }
        }
        // What is mounted over a cover has a mode of its own.
        self.frozen.retain(|cover| cover != target);
        self.mount(how, source, target);
        Ok(())
    }

    /// Gives the workspace its user, its files of settings, and ssh's defaults.
    pub fn set_up_machine(
        &mut self,
        env: &Variables,
        settings: &[(&str, String)],
        ssh_defaults: &str,
    ) -> io::Result<()> {
        let variable = |name| env.get(name).map_or("", String::as_str);
        let user = User::current();
        self.args(["--unshare-user", "--uid", &user.uid.to_string(), "--gid", &user.gid.to_string()]);
        for (path, text) in user.files(variable("HOME").as_ref(), variable("SHELL")) {
            self.replace_file(path.as_ref(), &text)?;
        }
        self.add_settings(settings)?;
        self.replace_ssh_config(ssh_defaults)
    }

    pub fn add_settings(&mut self, settings: &[(&str, String)]) -> io::Result<()> {
        settings.iter().try_for_each(|(name, text)| self.add_file("--file", &Path::new(SETTINGS).join(name), text))
    }

    /// Shows `text` in place of one of the system's files, if there is that file. On NixOS, it is a link into the store, and
    /// elsewhere it may be one into `/run`.
    pub fn replace_file(&mut self, path: &Path, text: &str) -> io::Result<()> {
        match path.canonicalize() {
            Ok(file) if is_in_system(&file) || file.starts_with("/run") => self.add_file("--ro-bind-data", &file, text),
            _ => Ok(()),
        }
    }

    /// Hides a directory behind an empty one.
    pub fn cover(&mut self, path: &Path) {
        self.args(["--tmpfs".as_ref(), path]);
        self.frozen.push(path.into());
    }

    /// Makes `/dev/shm` the only place below `/dev` that takes files, up to this size.
    pub fn shared_memory(&mut self, bytes: u64) {
        self.args(["--perms", "1777", "--size", &bytes.to_string(), "--tmpfs", "/dev/shm"]);
        self.frozen.push("/dev".into());
    }

    /// Adds an option whose value is a descriptor.
    pub fn pass(&mut self, option: &str, descriptor: impl Into<OwnedFd>) {
        let number = self.inherit(descriptor);
        self.args([option, &number.to_string()]);
    }

    /// Ends the command line with a worker for `root`, which keeps its job output in `jobs`. `program` is what starts
    /// this program in there, if its own file cannot.
    pub fn worker(mut self, program: Option<&[String]>, root: &Path, jobs: &Path) -> io::Result<Self> {
        self.mount("--bind", jobs, JOBS);
        if self.lacks_var_tmp {
            self.mount("--symlink", "/tmp", VAR_TMP);
        }
        for path in &self.frozen {
            self.command.arg("--remount-ro").arg(path);
        }
        self.args(["--chdir", JOBS, "--unsetenv", "PWD"]);
        match program {
            Some(program) => self.args(program),
            None => self.own_program()?,
        }
        self.args(["worker".as_ref(), root]);
        Ok(self)
    }

    /// Ends the options with this program. Started through a descriptor, it needs no path that is shown.
    pub fn own_program(&mut self) -> io::Result<()> {
        let program = self.inherit(File::open("/proc/self/exe")?);
        self.args([format!("/proc/self/fd/{program}")]);
        Ok(())
    }

    pub fn into_command(mut self) -> io::Result<Command> {
        self.command.fd_mappings(numbered(self.descriptors)).map_err(io::Error::other)?;
        Ok(self.command)
    }

    /// The program with its arguments, and its descriptors, for another process to run.
    pub fn into_parts(self) -> (Vec<OsString>, Vec<OwnedFd>) {
        let command = self.command.as_std();
        ([command.get_program()].into_iter().chain(command.get_args()).map(Into::into).collect(), self.descriptors)
    }

    /// Shows a path of the host's read-only. A link stays a link, and so leads only to what is shown.
    fn mirror(&mut self, path: &Path) {
        match path.read_link() {
            Ok(target) => self.mount("--symlink", target, path),
            Err(_) => self.mount("--ro-bind-try", path, path),
        }
    }

    fn replace_ssh_config(&mut self, defaults: &str) -> io::Result<()> {
        let Some(replacement) = ssh_config::replacement(defaults) else { return Ok(()) };
        self.cover(ssh_config::DIRECTORY.as_ref());
        for path in &replacement.unchanged {
            self.mirror(path);
        }
        replacement.copies.iter().try_for_each(|(path, text)| self.add_file("--file", path, text))
    }

    fn add_file(&mut self, how: &str, path: &Path, text: &str) -> io::Result<()> {
        self.args(["--perms", "644"]);
        self.pass(how, memory_file(text.as_bytes())?);
        self.args([path]);
        Ok(())
    }

    /// Returns the descriptor's number in bubblewrap.
    fn inherit(&mut self, descriptor: impl Into<OwnedFd>) -> i32 {
        self.descriptors.push(descriptor.into());
        FIRST_DESCRIPTOR + self.descriptors.len() as i32 - 1
    }
}

fn is_in_system(path: &Path) -> bool {
    SYSTEM_DIRECTORIES.iter().any(|shown| path.starts_with(shown))
}

pub fn numbered(descriptors: Vec<OwnedFd>) -> Vec<FdMapping> {
    descriptors
        .into_iter()
        .zip(FIRST_DESCRIPTOR..)
        .map(|(parent_fd, child_fd)| FdMapping { parent_fd, child_fd })
        .collect()
}

/// Whether bubblewrap is missing, or fails whatever it is asked to run.
pub async fn is_unusable() -> bool {
    let mut probe = Command::new("bwrap");
    probe.args(NAMESPACES).args(["--unshare-user", "--ro-bind", "/", "/", "--proc", "/proc", "true"]);
    probe.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).kill_on_drop(true);
    let ended = tokio::time::timeout(Duration::from_secs(2), probe.status()).await;
    ended.is_ok_and(|status| !status.is_ok_and(|status| status.success()))
}

/// A file in memory with this content, ready to be read.
pub fn memory_file(content: &[u8]) -> io::Result<File> {
    let mut file = File::from(memfd_create("bubblewrap", MemfdFlags::CLOEXEC)?);
    file.write_all(content)?;
    file.rewind()?;
    Ok(file)
}

fn setenv_arguments(env: &Variables) -> io::Result<File> {
    let mut arguments = String::new();
    for (name, value) in env {
        if name.contains('\0') || value.contains('\0') {
            return Err(io::Error::other(format!("the variable {name:?} holds a NUL character")));
        }
        arguments += &format!("--setenv\0{name}\0{value}\0");
    }
    memory_file(arguments.as_bytes())
}

/// No job runs meanwhile. Anything else that one has left under this name, a link above all, is moved aside.
fn make_mount_point(path: &Path, is_directory: bool) -> io::Result<()> {
    match path.symlink_metadata() {
        Ok(found) if (is_directory && found.is_dir()) || (!is_directory && found.is_file()) => return Ok(()),
        Ok(_) => std::fs::rename(path, path.with_added_extension(hex(&random::<4>())))?,
        Err(error) if error.kind() == io::ErrorKind::NotFound => {}
        Err(error) => return Err(error),
    }
    if is_directory { std::fs::create_dir(path) } else { File::create_new(path).map(drop) }
}
