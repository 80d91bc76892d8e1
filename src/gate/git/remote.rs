//! Talks to a git host, and keeps its token out of arguments and messages.

use std::os::unix::fs::PermissionsExt;

use anyhow::{anyhow, ensure};
use url::Url;

use super::process::Process;
use super::repository::Repository;
use crate::base::text::{one_line, without_credentials};
use crate::base::toml::read_text;
use crate::gate::config::Project;
use crate::gate::secrets::Mask;

/// git runs this through a shell, in which `printf` is built in.
const CREDENTIAL_HELPER: &str =
    r#"!f() { [ "$1" != get ] || printf 'username=%s\npassword=%s\n' "$GATE_USERNAME" "$GATE_PASSWORD"; }; f"#;
/// GitHub wants this one, and most other hosts take any.
const USERNAME: &str = "x-access-token";

pub struct Remote<'a> {
    repository: &'a Repository<'a>,
    pub url: String,
    is_submodule: bool,
}

struct Login {
    origin: String,
    username: String,
    password: String,
}

impl<'a> Remote<'a> {
    pub fn of_project(repository: &'a Repository) -> Self {
        let url = repository.project.repository.clone().unwrap_or_default();
        Self { repository, url, is_submodule: false }
    }

    pub fn of_submodule(repository: &'a Repository, url: String) -> Self {
        Self { repository, url, is_submodule: true }
    }

    /// `command` has the subcommand and its options. `what` follows the remote's name.
    pub fn run(&self, command: &[&str], what: &[&str]) -> anyhow::Result<String> {
        let mut git = self.repository.command();
        git.args(["-c", &format!("remote.source.url={}", self.url)]);
        if self.url.starts_with('/') || self.url.starts_with("file:") {
            // The owner listed this path, and it is usually another user's.
            git.args([
                "-c",
                "remote.source.uploadpack=git -c 'safe.directory=*' upload-pack",
                "-c",
                "safe.directory=*",
            ]);
        }
        let login = login(self.repository.project)?;
        if let Some(Login { origin, username, password }) = &login {
            // The empty value resets git's list of helpers, so that none of the host's stores the credentials.
            for helper in ["", CREDENTIAL_HELPER] {
                git.args(["-c", &format!("credential.{origin}.helper={helper}")]);
            }
            git.env("GATE_USERNAME", username).env("GATE_PASSWORD", password);
        }
        git.args(command).arg("source").args(what);
        let printed = Process::start(git, Vec::new(), &self.repository.deadline).and_then(Process::output);
        printed.map(|bytes| String::from_utf8_lossy(&bytes).into()).map_err(|error| {
            let secrets = login.iter().map(|login| &login.password);
            // A host may echo what it was sent.
            let mut message = Mask::new(secrets).map_or_else(|fault| fault, |mask| mask.text(&format!("{error:#}")));
            message = without_credentials(&message);
            if !self.is_submodule {
                message = message.replace(&self.url, "the repository");
            }
            anyhow!(one_line(&message, 600))
        })
    }
}

/// The token is sent only to the origin of `repository`, where a submodule may be too.
fn login(project: &Project) -> anyhow::Result<Option<Login>> {
    let (Some(file), Some(url)) = (&project.token_file, &project.repository) else { return Ok(None) };
    let token = read_text(file)?;
    let shown = file.display();
    ensure!(
        file.metadata()?.permissions().mode() & 0o004 == 0,
        "every user can read the token_file {shown}. Give it to the gate's account, and run chmod 600 on it"
    );
    let token = token.trim();
    ensure!(!token.is_empty() && !token.contains(char::is_control), "{shown} must hold a token alone, on one line");
    Ok(Some(Login {
        origin: Url::parse(url)?.origin().ascii_serialization(),
        username: project.username.clone().unwrap_or(USERNAME.into()),
        password: token.into(),
    }))
}
