//! Builds a bubblewrap command line that shows the system, read-only, and nothing else.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use command_fds::{CommandFdExt, FdMapping};
use tokio::process::Command;

use crate::wire::runner::Settings;

/// The root is built from this list. Binding `/` would show the launching user's own files.
pub const SYSTEM: [&str; 11] = [
    "/usr",
    "/bin",
    "/sbin",
    "/lib",
    "/lib32",
    "/lib64",
    "/libx32",
    "/etc",
    "/opt",
    "/nix/store",
    "/run/current-system",
];
const JOBS: &str = "/run/mcp-sandbox/jobs";

pub struct View {
    command: Command,
    descriptors: Vec<FdMapping>,
}

impl View {
    /// Old bubblewraps can be escaped through a mount point that a job has tampered with. So `/tmp`
    /// is the directory `tmp` only if nothing is mounted below it, and is otherwise new and in memory.
    pub fn new(settings: &Settings, tmp: &Path, workspace: &Path) -> io::Result<Self> {
        let program = crate::common::find_program("bwrap")
            .ok_or_else(|| io::Error::other("bwrap is not on the PATH. Install bubblewrap"))?;
        let mut view = Self { command: Command::new(program), descriptors: Vec::new() };
        // `--clearenv` would leave the launcher's variables in /proc.
        view.command.env_clear();
        // As process 1, the worker takes no signal from its jobs, and they all end with it.
        view.args([
            "--unshare-user",
            "--unshare-pid",
            "--unshare-ipc",
            "--as-pid-1",
            "--new-session",
            "--die-with-parent",
        ]);
        view.args(["--proc", "/proc", "--dev", "/dev"]);
        if workspace.starts_with("/tmp") || settings.read_only.iter().any(|path| path.starts_with("/tmp")) {
            view.args(["--tmpfs", "/tmp"]);
        } else {
            view.mount("--bind", tmp, "/tmp");
        }
        for directory in SYSTEM.map(Path::new) {
            match directory.read_link() {
                Ok(target) => view.mount("--symlink", target, directory),
                Err(_) => view.mount("--ro-bind-try", directory, directory),
            }
        }
        // Often a link into /run, which stays hidden because it holds sockets and secrets.
        let resolver = Path::new("/etc/resolv.conf")
            .canonicalize()
            .ok()
            .filter(|file| !SYSTEM.iter().any(|shown| file.starts_with(shown)));
        for path in resolver.iter().chain(&settings.read_only) {
            view.mount("--ro-bind-try", path, path);
        }
        for (name, value) in &settings.env {
            view.args(["--setenv", name, value]);
        }
        Ok(view)
    }

    pub fn args(&mut self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) {
        self.command.args(args);
    }

    pub fn mount(&mut self, how: &str, source: impl AsRef<Path>, target: impl AsRef<Path>) {
        self.command.arg(how).arg(source.as_ref()).arg(target.as_ref());
    }

    /// Hands a descriptor to bubblewrap, and answers its number there.
    pub fn pass(&mut self, descriptor: impl Into<OwnedFd>) -> i32 {
        let child_fd = 3 + self.descriptors.len() as i32;
        self.descriptors.push(FdMapping { parent_fd: descriptor.into(), child_fd });
        child_fd
    }

    /// Ends the command line with a worker for `root`, which keeps its job output in `jobs`.
    pub fn worker(mut self, root: &Path, jobs: &Path) -> io::Result<Command> {
        self.mount("--bind", jobs, JOBS);
        self.args(["--remount-ro", "/", "--chdir", JOBS, "--unsetenv", "PWD"]);
        // Started through a descriptor, the program needs no path that the workspace can see.
        let program = self.pass(File::open("/proc/self/exe")?);
        self.args([format!("/proc/self/fd/{program}"), "worker".into()]);
        self.command.arg(root).fd_mappings(self.descriptors).map_err(io::Error::other)?;
        Ok(self.command)
    }
}
