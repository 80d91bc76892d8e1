//! The changes that `setup` makes. Each is printed, is left out if it is not needed, and is only printed in a dry run.

use std::fs::Permissions;
use std::io::{Write, stdout};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, bail};

use crate::base::fs::write_private;
use crate::gate::command;

/// Starts each file that `setup` may overwrite or remove.
pub const MARK: &str = "Written by `mcp-sandbox-gate setup`, which overwrites it.";
const SEARCH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub struct Host {
    pub is_dry_run: bool,
    pub changes: usize,
}

impl Host {
    /// Returns whether to make the change.
    pub fn announce(&mut self, change: &str) -> anyhow::Result<bool> {
        self.changes += 1;
        writeln!(stdout(), "{}{change}", if self.is_dry_run { "would " } else { "" })?;
        Ok(!self.is_dry_run)
    }

    pub fn run(&mut self, argv: &[&str]) -> anyhow::Result<()> {
        if self.announce(&format!("run {}", shlex::try_join(argv.iter().copied())?))? {
            output_of(argv)?;
        }
        Ok(())
    }

    /// Returns whether the file differed.
    pub fn write(&mut self, path: &Path, content: &str) -> anyhow::Result<bool> {
        if std::fs::read(path).is_ok_and(|present| present == content.as_bytes()) {
            return Ok(false);
        }
        if self.announce(&format!("write {}", path.display()))? {
            write_public(path, content.as_bytes())?;
        } else {
            content.lines().try_for_each(|line| writeln!(stdout(), "    {line}"))?;
        }
        Ok(true)
    }

    pub fn remove(&mut self, path: &Path) -> anyhow::Result<()> {
        if self.announce(&format!("remove {}", path.display()))? {
            std::fs::remove_file(path)?;
        }
        Ok(())
    }

    pub fn add_user(&mut self, name: &str, options: &[&str]) -> anyhow::Result<()> {
        if nix::unistd::User::from_name(name)?.is_some() {
            return Ok(());
        }
        let group: &[&str] =
            if nix::unistd::Group::from_name(name)?.is_some() { &["--gid", name] } else { &["--user-group"] };
        self.run(&[&["useradd", "--system"], group, options, &[name]].concat())
    }
}

pub fn warn(message: &str) -> anyhow::Result<()> {
    Ok(writeln!(stdout(), "warning: {message}")?)
}

pub fn is_marked(path: &Path) -> bool {
    std::fs::read_to_string(path).is_ok_and(|text| text.contains(MARK))
}

pub fn write_public(path: &Path, content: &[u8]) -> anyhow::Result<()> {
    let write = || {
        std::fs::DirBuilder::new().recursive(true).mode(0o755).create(path.parent().unwrap_or(path))?;
        write_private(path, content)?;
        std::fs::set_permissions(path, Permissions::from_mode(0o644))
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// Runs a program unannounced, in a dry run too, and returns what it printed.
pub fn output_of(argv: &[&str]) -> anyhow::Result<String> {
    let (program, arguments) = argv.split_first().context("there is no program")?;
    let mut command = command::with_clean_env(program);
    // `su` without `-` leaves out the directories that have sshd and useradd.
    command.args(arguments).env("PATH", format!("{}:{SEARCH}", std::env::var("PATH").unwrap_or(SEARCH.into())));
    let (ending, printed) = command::capture(command, Duration::from_secs(120), 64 << 10);
    match ending.failure() {
        Some(how) => bail!(format!("`{}` {how}. {printed}", argv.join(" ")).trim_end().to_owned()),
        None => Ok(printed),
    }
}
