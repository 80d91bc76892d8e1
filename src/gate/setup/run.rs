//! The steps of `setup`, in their order. All that can refuse comes before the first change.

use std::io::{Write, stdout};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, ensure};

use super::host::{Host, output_of, warn};
use super::{keys, sshd, units};
use crate::base::privilege::is_root;
use crate::gate::check;
use crate::gate::config::{ACCOUNT, Config, host_name};

pub fn run(config: &Config, key: Option<&str>, is_dry_run: bool) -> anyhow::Result<()> {
    let key = key.map(keys::parse).transpose()?;
    ensure!(!Path::new("/etc/NIXOS").exists(), "on NixOS, the module does this: set services.mcp-sandbox.gate.enable");
    let program = std::env::current_exe()?;
    [&program, &config.file, &config.state_dir].into_iter().try_for_each(|path| units::check_path(path))?;
    let command = format!("{} --config {}", program.display(), config.file.display());
    let helpers = units::helpers(config)?;
    let obstacles = [
        is_root().then_some(()).context("only root can set the host up"),
        Path::new("/run/systemd/system").exists().then_some(()).context("this host does not run systemd"),
        check_access(&program, 0o005),
        check_access(&config.file, 0o004),
    ];
    // sshd is asked only where all else is ready.
    let sshd_obstacle = if obstacles.iter().all(Result::is_ok) { sshd::try_out(&command) } else { Ok(()) };
    for obstacle in obstacles.into_iter().chain([sshd_obstacle]).filter_map(Result::err) {
        ensure!(is_dry_run, "{obstacle:#}. Nothing was changed");
        warn(&format!("a real run would stop here: {obstacle:#}"))?;
    }

    let mut host = Host { is_dry_run, changes: 0 };
    // With `!` for a password, sshd would take the account for locked.
    host.add_user(ACCOUNT, &["--no-create-home", "--home-dir", "/var/empty", "--shell", "/bin/sh", "--password", "*"])?;
    make_state_directory(&mut host, &config.state_dir)?;
    units::install(&mut host, &helpers, &command)?;
    let settings = sshd::configure(&mut host, &command)?;
    keys::write(&mut host, key, &command)?;
    warn_of_logind()?;
    for finding in check::of_file(config) {
        warn(&format!("{}: {}", finding.target, finding.message))?;
    }

    let name = host_name();
    let host_key = settings.host_key().unwrap_or("…".into());
    let summary = if host.changes == 0 {
        "Nothing needed to change."
    } else if is_dry_run {
        "Nothing was changed."
    } else {
        "Done."
    };
    Ok(writeln!(
        stdout(),
        "{summary} To try it all: {command} check --live

# For the sandbox host's configuration. Make `address` one by which it reaches this host.
[gateways.prod]
address = \"{name}:{}\"
user = \"{ACCOUNT}\"
host_key = \"{host_key}\"",
        settings.port()
    )?)
}

/// Every helper's user needs it, and only root may change it.
fn check_access(file: &Path, needed: u32) -> anyhow::Result<()> {
    let file = file.canonicalize()?;
    for (path, needed) in file.ancestors().zip([needed].into_iter().chain(std::iter::repeat(0o001))) {
        let metadata = path.metadata()?;
        let shown = path.display();
        let mode = metadata.mode();
        ensure!(
            mode & needed == needed,
            "the gate's account and each project's user need {}, and {shown} keeps them out. \
             Run `chmod o+rX {shown}`, or keep the gate in /usr/local/bin and its file in /etc/mcp-sandbox",
            file.display()
        );
        if metadata.uid() != 0 || (mode & 0o002 != 0 && mode & 0o1000 == 0) {
            warn(&format!("whoever can change {shown} decides what runs here. Give it to root alone"))?;
        }
    }
    Ok(())
}

fn make_state_directory(host: &mut Host, directory: &Path) -> anyhow::Result<()> {
    let account = nix::unistd::User::from_name(ACCOUNT)?.map(|user| user.uid.as_raw());
    let path = directory.to_string_lossy();
    let is_gates =
        || directory.read_dir().is_ok_and(|mut entries| entries.next().is_none()) || directory.join("ledgers").exists();
    match directory.metadata() {
        Ok(present) if Some(present.uid()) == account => Ok(()),
        // Root has run the gate before there was an account.
        Ok(_) if is_gates() => host.run(&["chown", "-R", "-h", &format!("{ACCOUNT}:"), &path]),
        Ok(_) => anyhow::bail!("state_dir, {path}, has other files. Name a directory for the gate alone"),
        Err(_) => host.run(&["install", "-d", "-o", ACCOUNT, "-g", ACCOUNT, "-m", "711", &path]),
    }
}

fn warn_of_logind() -> anyhow::Result<()> {
    let property = |name| {
        let logind = ["org.freedesktop.login1", "/org/freedesktop/login1", "org.freedesktop.login1.Manager"];
        output_of(&[&["busctl", "--timeout=5", "get-property"][..], &logind, &[name]].concat()).unwrap_or_default()
    };
    if property("KillUserProcesses").contains("true") && !property("KillExcludeUsers").contains(ACCOUNT) {
        warn(&format!(
            "logind would kill each deploy when its SSH session ends. \
             Put `KillExcludeUsers=root {ACCOUNT}` in /etc/systemd/logind.conf, and restart systemd-logind"
        ))?;
    }
    Ok(())
}
