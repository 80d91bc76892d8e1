//! Binds the gate's account to the gate in sshd, and never leaves sshd with a configuration that it rejects.

use std::io::Write;
use std::path::Path;

use anyhow::{Context, ensure};

use super::host::{Host, MARK, output_of, warn, write_public};
use super::keys;
use crate::base::text::wildcard;
use crate::gate::config::ACCOUNT;

const MAIN_FILE: &str = "/etc/ssh/sshd_config";
const DROP_IN: &str = "/etc/ssh/sshd_config.d/mcp-sandbox-gate.conf";

/// What `sshd -T` prints for the gate's account.
#[derive(Default)]
pub struct Settings(String);

/// Fails unless sshd would take the drop-in. It changes nothing.
pub fn try_out(command: &str) -> anyhow::Result<()> {
    // Where sshd is started by its socket, this is missing between connections, and every test fails without it.
    std::fs::create_dir_all("/run/sshd")?;
    output_of(&["sshd", "-t"]).context("sshd is missing, or rejects its configuration as it is. Fix that first")?;
    let mut trial = tempfile::NamedTempFile::new()?;
    write!(trial, "Include {MAIN_FILE}\n{}", drop_in(command))?;
    output_of(&["sshd", "-t", "-f", &trial.path().to_string_lossy()]).context("sshd would reject the drop-in").map(drop)
}

pub fn configure(host: &mut Host, command: &str) -> anyhow::Result<Settings> {
    let before = std::fs::read(DROP_IN).ok();
    let has_changed = host.write(Path::new(DROP_IN), &drop_in(command))?;
    let settings = if host.is_dry_run { Ok(Settings::read().unwrap_or_default()) } else { verify(command) };
    if settings.is_err() && has_changed {
        match before {
            Some(content) => write_public(Path::new(DROP_IN), &content)?,
            None => std::fs::remove_file(DROP_IN)?,
        }
    }
    let settings = settings.with_context(|| format!("{DROP_IN} is as it was before"))?;
    // sshd is reloaded every time, in case an earlier run was cut off just here. Open connections stay.
    let is_known = |unit: &&str| output_of(&["systemctl", "cat", unit]).is_ok();
    match ["ssh.service", "sshd.service"].into_iter().find(is_known) {
        Some(unit) if has_changed => host.run(&["systemctl", "try-reload-or-restart", unit])?,
        Some(unit) if !host.is_dry_run => {
            output_of(&["systemctl", "try-reload-or-restart", unit])?;
        }
        Some(_) => {}
        None => warn("sshd has no unit that is known here. Reload it yourself")?,
    }
    settings.warn_of_exclusion()?;
    Ok(settings)
}

fn verify(command: &str) -> anyhow::Result<Settings> {
    output_of(&["sshd", "-t"])?;
    let settings = Settings::read()?;
    ensure!(
        settings.values("forcecommand").eq([command]) && settings.values("authorizedkeysfile").eq([keys::FILE]),
        "sshd does not go by the drop-in. Make `Include /etc/ssh/sshd_config.d/*.conf` the first line of {MAIN_FILE}, \
         and remove any other `Match` block that sets ForceCommand or AuthorizedKeysFile for {ACCOUNT}"
    );
    Ok(settings)
}

fn drop_in(command: &str) -> String {
    format!(
        "# {MARK}
Match User {ACCOUNT}
  AuthorizedKeysFile {}
  ForceCommand {command}
  PubkeyAuthentication yes
  AuthenticationMethods publickey
  DisableForwarding yes
  PermitTTY no
  PermitTunnel no
  PermitUserRC no
",
        keys::FILE
    )
}

impl Settings {
    fn read() -> anyhow::Result<Self> {
        output_of(&["sshd", "-T", "-C", &format!("user={ACCOUNT},host=localhost,addr=127.0.0.1")]).map(Self)
    }

    pub fn port(&self) -> &str {
        self.values("port").next().unwrap_or("22")
    }

    /// The host's Ed25519 key, if it has one.
    pub fn host_key(&self) -> Option<String> {
        let keys = self
            .values("hostkey")
            .filter_map(|file| keys::parse(&std::fs::read_to_string(format!("{file}.pub")).ok()?).ok());
        keys.min_by_key(|key| !key.starts_with("ssh-ed25519"))
    }

    fn values(&self, key: &str) -> impl Iterator<Item = &str> {
        self.0.lines().filter_map(move |line| line.strip_prefix(key)?.strip_prefix(' '))
    }

    /// Warns if one of sshd's lists of users or groups keeps the gate's account out. Changing it is the owner's
    /// decision.
    fn warn_of_exclusion(&self) -> anyhow::Result<()> {
        let names_account = |entry: &str| wildcard(entry.split('@').next().unwrap_or_default(), ACCOUNT);
        for setting in ["AllowUsers", "AllowGroups", "DenyUsers", "DenyGroups"] {
            let entries: Vec<&str> = self.values(&setting.to_lowercase()).flat_map(str::split_whitespace).collect();
            if !entries.is_empty() && entries.into_iter().any(names_account) != setting.starts_with("Allow") {
                warn(&format!("sshd's {setting} keeps the gate out. Change it to let {ACCOUNT} in, and reload sshd"))?;
            }
        }
        Ok(())
    }
}
