//! The units that run each helper as its user, and the rule that lets a project restart its own service.

use std::path::{Path, PathBuf};

use anyhow::ensure;

use super::host::{Host, MARK, is_marked, output_of, warn};
use crate::base::crypto::sha256;
use crate::base::encoding::hex;
use crate::gate::config::{ACCOUNT, Config, User, unit_name};
use crate::gate::secrets::env_file::{CREDENTIAL, MISSING};
use crate::gate::step::{HelperAddress, Step};

const UNITS: &str = "/etc/systemd/system";
const POLKIT_RULE: &str = "/etc/polkit-1/rules.d/50-mcp-sandbox-gate.rules";

pub struct Helper<'a> {
    serves: String,
    socket: &'a Path,
    /// `None` for the journal's, which has a user of systemd's making.
    user: Option<String>,
    env_file: Option<&'a Path>,
    /// The service that it may restart.
    service: Option<&'a str>,
}

/// The helpers whose units `setup` is to write.
pub fn helpers(config: &Config) -> anyhow::Result<Vec<Helper<'_>>> {
    let mut helpers = Vec::new();
    for target in config.targets() {
        let project = config.project(target);
        let action = config.action(target);
        let HelperAddress { name: serves, socket } = Step::Probe.helper(config, target);
        let Some(socket) = socket else { continue };
        let named =
            project.and_then(|project| project.user.as_ref()).or(action.and_then(|action| action.user.as_ref()));
        let service = project.and_then(|project| project.unit.as_deref());
        // Several projects' services may share a user, so that is taken only beside a `socket` of the owner's.
        let of_service = || service_user(service.filter(|_| !config.with_own_user.contains(target))?);
        let user = Some(named.map(|User(name)| name.clone()).or_else(of_service).unwrap_or_else(|| own_user(target)));
        let env_file = project.and_then(|project| project.env_file.as_deref());
        helpers.push(Helper { serves, socket, user, env_file, service });
    }
    let journal = |socket| Helper { serves: "journal".into(), socket, user: None, env_file: None, service: None };
    helpers.extend(config.journal_socket.as_deref().map(journal));
    for helper in helpers.extract_if(.., |helper| helper.is_owners()).collect::<Vec<_>>() {
        warn(&format!("{} is served by a unit of your own, which stays as it is", helper.socket.display()))?;
    }
    helpers.iter().flat_map(|helper| [Some(helper.socket), helper.env_file]).flatten().try_for_each(check_path)?;
    Ok(helpers)
}

/// Refuses a path that would need quoting. It goes into unit files, sshd's configuration and a shell's command, which
/// all quote differently.
pub fn check_path(path: &Path) -> anyhow::Result<()> {
    let is_plain = path.to_string_lossy().chars().all(|c| c.is_ascii_alphanumeric() || "/._+-@".contains(c));
    ensure!(is_plain && path.is_absolute(), "setup needs an absolute path of letters, digits and /._+-@, not {path:?}");
    Ok(())
}

pub fn install(host: &mut Host, helpers: &[Helper], command: &str) -> anyhow::Result<()> {
    let changes_before = host.changes;
    let wanted: Vec<PathBuf> =
        helpers.iter().flat_map(|helper| [helper.file(".socket"), helper.file("@.service")]).collect();
    for path in Path::new(UNITS).read_dir()?.flatten().map(|entry| entry.path()) {
        if !wanted.contains(&path) && is_marked(&path) {
            if let Some(socket) =
                path.file_name().and_then(|name| name.to_str()).filter(|name| name.ends_with(".socket"))
            {
                host.run(&["systemctl", "disable", "--now", socket])?;
            }
            host.remove(&path)?;
        }
    }
    let mut to_start = Vec::new();
    for helper in helpers {
        if let Some(user) = &helper.user {
            host.add_user(
                user,
                &[
                    "--create-home",
                    "--skel",
                    "/dev/null",
                    "--home-dir",
                    &format!("/var/lib/{user}"),
                    "--shell",
                    "/usr/sbin/nologin",
                ],
            )?;
        }
        let socket = unit_name(&helper.serves) + ".socket";
        host.write(&helper.file("@.service"), &helper.service_unit(command))?;
        let has_changed = host.write(&helper.file(".socket"), &helper.socket_unit())?;
        if has_changed
            || ["is-active", "is-enabled"].iter().any(|question| output_of(&["systemctl", question, &socket]).is_err())
        {
            to_start.push(socket);
        }
    }
    if host.changes > changes_before || !to_start.is_empty() {
        host.run(&["systemctl", "daemon-reload"])?;
    }
    if !to_start.is_empty() {
        for verb in ["enable", "restart"] {
            let mut argv = vec!["systemctl", verb];
            argv.extend(to_start.iter().map(String::as_str));
            host.run(&argv)?;
        }
    }
    allow_restarts(host, helpers)
}

fn allow_restarts(host: &mut Host, helpers: &[Helper]) -> anyhow::Result<()> {
    // polkit gets a unit's full name.
    let full_name = |unit: &str| if unit.contains('.') { unit.to_owned() } else { format!("{unit}.service") };
    let pair = |helper: &Helper| Some(serde_json::json!({ "user": helper.user, "unit": full_name(helper.service?) }));
    let own: Vec<_> = helpers.iter().filter_map(pair).collect();
    let path = Path::new(POLKIT_RULE);
    if own.is_empty() {
        return if is_marked(path) { host.remove(path) } else { Ok(()) };
    }
    // Up to 0.105, polkit reads no rules of this kind.
    if !output_of(&["pkaction", "--version"]).is_ok_and(|version| !version.contains(" 0.105")) {
        warn("a project cannot restart its unit without polkit 0.106 or later. On Debian: apt install polkitd")?;
    }
    let rule = format!(
        r#"// {MARK}
polkit.addRule(function (action, subject) {{
  var own = {};
  var verbs = ["restart", "try-restart", "reload", "reload-or-restart"];
  if (action.id == "org.freedesktop.systemd1.manage-units"
      && verbs.indexOf(action.lookup("verb")) >= 0
      && own.some(function (project) {{
        return project.user == subject.user && project.unit == action.lookup("unit");
      }})) {{
    return polkit.Result.YES;
  }}
}});
"#,
        serde_json::json!(own)
    );
    host.write(path, &rule).map(drop)
}

/// A name that is too long ends in its hash, so that no two share a user.
fn own_user(target: &str) -> String {
    if target.len() <= 27 { format!("gate-{target}") } else { format!("gate-{target:.18}-{:.8}", hex(&sha256(target))) }
}

/// Whom a service runs as, unless that is root or a user of systemd's making.
fn service_user(service: &str) -> Option<String> {
    let name = output_of(&["systemctl", "show", "--property=User", "--value", service]).ok()?.trim().to_owned();
    let is_dynamic =
        output_of(&["systemctl", "show", "--property=DynamicUser", "--value", service]).ok()?.trim() == "yes";
    let user = nix::unistd::User::from_name(&name).ok()??;
    (!user.uid.is_root() && !is_dynamic && name != ACCOUNT).then_some(name)
}

impl Helper<'_> {
    fn file(&self, suffix: &str) -> PathBuf {
        Path::new(UNITS).join(unit_name(&self.serves) + suffix)
    }

    /// Whether the owner has set up a unit for this socket by hand.
    fn is_owners(&self) -> bool {
        let file = self.file(".socket");
        !is_marked(&file) && (file.exists() || std::os::unix::net::UnixStream::connect(self.socket).is_ok())
    }

    fn socket_unit(&self) -> String {
        format!(
            "# {MARK}
[Socket]
ListenStream={}
SocketGroup={ACCOUNT}
SocketMode=0660
Accept=yes
RemoveOnStop=yes
TriggerLimitIntervalSec=0

[Install]
WantedBy=sockets.target
",
            self.socket.display()
        )
    }

    fn service_unit(&self, command: &str) -> String {
        let serves = &self.serves;
        let name = serves.rsplit(':').next().unwrap_or_default();
        let (directory, mut settings) = match &self.user {
            Some(user) => (
                format!("/var/lib/mcp-sandbox-work/{name}"),
                format!("User={user}\nStateDirectory=mcp-sandbox-work/{name}\nStateDirectoryMode=0711\n"),
            ),
            // Reading one unit's journal takes the right to read them all, which deployed code must not have.
            None => (
                "/".into(),
                "DynamicUser=yes\nSupplementaryGroups=systemd-journal\nRestrictAddressFamilies=AF_UNIX\n".into(),
            ),
        };
        if let Some(file) = self.env_file {
            settings +=
                &format!("LoadCredential={CREDENTIAL}:{}\nSetCredential={CREDENTIAL}:{MISSING}\n", file.display());
        }
        format!(
            "# {MARK}
[Unit]
Description=mcp-sandbox gate: a command of {serves}
CollectMode=inactive-or-failed

[Service]
ExecStart={command} step {serves} {directory}
StandardInput=socket
StandardOutput=journal
# If the helper is killed, going back waits until its processes have gone.
TimeoutStopSec=5
{settings}"
        )
    }
}
