//! Talks to a git host, and keeps the credentials in the `repository` URL out of arguments and messages.

use anyhow::anyhow;
use percent_encoding::percent_decode_str;
use url::Url;

use super::process::Process;
use super::repository::Repository;
use crate::base::text::{one_line, without_credentials};
use crate::gate::secrets::Mask;

/// git runs this through a shell, in which `printf` is built in.
const CREDENTIAL_HELPER: &str =
    r#"!f() { [ "$1" != get ] || printf 'username=%s\npassword=%s\n' "$GATE_USERNAME" "$GATE_PASSWORD"; }; f"#;

pub struct Remote<'a> {
    repository: &'a Repository<'a>,
    /// Without credentials.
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
        let url = if login(&url).is_some() { without_credentials(&url) } else { url };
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
        let login = self.repository.project.repository.as_deref().and_then(login);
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
            let secrets = login.iter().flat_map(|login| [&login.username, &login.password]);
            // A host may echo what it was sent.
            let mut message = Mask::new(secrets).map_or_else(|fault| fault, |mask| mask.text(&format!("{error:#}")));
            message = without_credentials(&message);
            if !self.is_submodule {
                message = message.replace(&without_credentials(&self.url), "the repository");
            }
            anyhow!(one_line(&message, 600))
        })
    }
}

fn login(repository: &str) -> Option<Login> {
    let url = Url::parse(repository).ok().filter(|url| matches!(url.scheme(), "http" | "https"))?;
    let decoded = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    (!url.username().is_empty() || url.password().is_some()).then(|| Login {
        origin: url.origin().ascii_serialization(),
        username: decoded(url.username()),
        password: decoded(url.password().unwrap_or_default()),
    })
}
