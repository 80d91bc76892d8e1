//! The host that has a repository. Its credential goes to git and ssh from here, and into no message.

use std::path::Path;
use std::time::Duration;

use anyhow::ensure;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use super::process::{Finished, Process, Programs, file_error};
use super::refs::{Refs, Update};
use super::scratch::{Scratch, ScratchDirectory};
use crate::base::fs::write_private;
use crate::base::text::one_line;
use crate::base::toml::read_text;
use crate::protocol::error::{Error, Kind, Result};
use crate::server::config::ssh_keys::Key;
use crate::server::git::settings::GitRepository;
use crate::server::git::url::GitUrl;
use crate::server::redact::Redactor;

/// GitHub asks for this name beside a token. GitLab, Gitea and Forgejo take any.
const USERNAME: &str = "x-access-token";
/// A transfer may be silent for this many times as long as a listing, since either end can have much to compute.
const TRANSFER_TIMEOUT_FACTOR: u32 = 10;
/// The host's name in its `known_hosts`, whatever its port.
const ALIAS: &str = "upstream";

pub struct Upstream {
    name: String,
    pub url: GitUrl,
    credential: Credential,
    /// What a message must not hold.
    secrets: Vec<String>,
    /// How long the host may take to list its refs.
    pub timeout: Duration,
    programs: Programs,
    scratch: Scratch,
}

enum Credential {
    None,
    /// The value of an `Authorization` header.
    Http(String),
    Ssh {
        key: String,
        known_hosts: String,
    },
}

impl Upstream {
    pub fn open(
        name: &str,
        listed: &GitRepository,
        timeout: Duration,
        programs: Programs,
        scratch: Scratch,
        redactor: &Redactor,
    ) -> anyhow::Result<Self> {
        let (credential, secrets) = match (&listed.token_file, &listed.key_file, &listed.host_key) {
            (Some(file), ..) => {
                let token = read_token(file)?;
                let basic = STANDARD.encode(format!("{}:{token}", listed.username.as_deref().unwrap_or(USERNAME)));
                (Credential::Http(format!("Basic {basic}")), vec![basic, token])
            }
            (None, Some(file), Some(host_key)) => {
                let key = Key::read(file)?.text;
                redactor.add(&key);
                (Credential::Ssh { key, known_hosts: host_key.known_hosts(ALIAS)? }, Vec::new())
            }
            _ => (Credential::None, Vec::new()),
        };
        secrets.iter().for_each(|secret| redactor.add(secret));
        Ok(Self { name: name.into(), url: listed.url.clone(), credential, secrets, timeout, programs, scratch })
    }

    pub async fn list(&self) -> Result<Refs> {
        let git = self.programs.git("/nonexistent".as_ref()).args(["ls-remote", "--symref", "--", &self.url.text]);
        let git = git.args(["HEAD", "refs/heads/*", "refs/tags/*"]);
        let finished = self.run(git.idle_timeout(self.timeout)).await?;
        Refs::parse(&self.succeeded(finished)?.stdout)
    }

    /// Makes a repository's branches and tags the same as upstream's.
    pub async fn fetch(&self, git: Process) -> Result<()> {
        let git = git
            .setting("fetch.unpackLimit", "1")
            .args(["fetch", "--progress", "--prune", "--no-tags", "--no-write-fetch-head", "--no-auto-maintenance"])
            .args(["--update-shallow", "--", &self.url.text, "+refs/heads/*:refs/heads/*", "+refs/tags/*:refs/tags/*"]);
        self.succeeded(self.run(git.idle_timeout(self.timeout * TRANSFER_TIMEOUT_FACTOR)).await?).map(drop)
    }

    /// Never forces. Returns what the host said, such as a link to open a pull request. Without `^{commit}`, git would
    /// take an id for the name of a branch, if there were such a one.
    pub async fn push(&self, git: Process, updates: &[Update]) -> Result<Vec<String>> {
        let git = git
            .args(["push", "--porcelain", "--progress"])
            .args((updates.len() > 1).then_some("--atomic"))
            .args(["--", &self.url.text])
            .args(updates.iter().map(|update| format!("{}^{{commit}}:{}", update.new, update.name)));
        let finished = self.run(git.idle_timeout(self.timeout * TRANSFER_TIMEOUT_FACTOR)).await?;
        let said = finished.messages.iter().filter_map(|line| line.strip_prefix("remote: "));
        let said: Vec<String> = said.map(|line| self.mask(line, 300)).collect();
        if finished.code == Some(0) {
            return Ok(said);
        }
        let report = String::from_utf8_lossy(&finished.stdout);
        let rejected = report.lines().filter(|line| line.starts_with('!') && line.contains("rejected]"));
        let rejected: Vec<_> =
            rejected.filter_map(|line| Some(self.mask(&line.split_once(':')?.1.replace('\t', " "), 300))).collect();
        if !rejected.is_empty() {
            let advice =
                if report.contains("[remote rejected]") { "" } else { " Fetch, merge or rebase, and push again." };
            let reasons = [rejected, said].concat().join("; ");
            return Err(Error::invalid(format!("{} refuses the push: {reasons}.{advice}", self.url.host)));
        }
        let error = self.explain(&finished);
        // The connection may have broken after the host had taken it.
        match self.list().await {
            Ok(refs) if updates.iter().all(|update| refs.ids.get(&update.name) == Some(&update.new)) => Ok(said),
            Ok(_) if finished.code.is_some() => Err(error),
            _ => Err(Error::outcome_unknown(format!(
                "It is unknown whether the push arrived. The same push again is safe. {error}"
            ))),
        }
    }

    /// Asks for the right to push, and sends nothing.
    pub async fn check_writable(&self) -> Result<()> {
        let empty = self.scratch.directory()?;
        let git = || self.programs.git(empty.path());
        git().init().output().await?;
        // From an empty repository, this pattern matches nothing.
        let push = git().args(["push", "--dry-run", "--", &self.url.text, "refs/heads/*:refs/heads/*"]);
        let finished = self.run(push.idle_timeout(self.timeout)).await?;
        if finished.stderr_contains("No refs in common") { Ok(()) } else { self.succeeded(finished).map(drop) }
    }

    /// The `Authorization` header, if the host is reached by HTTPS with a token.
    pub fn authorization(&self) -> Option<&str> {
        if let Credential::Http(header) = &self.credential { Some(header) } else { None }
    }

    /// Asks a host that is reached by SSH where its Git LFS server is. Returns its JSON.
    pub async fn authenticate_lfs(&self, operation: &str) -> Result<Vec<u8>> {
        let GitUrl { host, port, path, user, .. } = &self.url;
        let (_files, options) = self.ssh_options()?;
        let ssh = self.programs.program("ssh").args(options).idle_timeout(self.timeout);
        let ssh = ssh.args(port.map(|port| format!("-p{port}"))).args(user.as_ref().map(|user| format!("-l{user}")));
        let path = path.strip_prefix('/').filter(|path| path.starts_with('~')).unwrap_or(path);
        let finished =
            ssh.args(["--", host.trim_matches(['[', ']']), "git-lfs-authenticate", path, operation]).finish().await?;
        if finished.code == Some(127) {
            return Err(Error::unavailable(format!(
                "{host} offers no Git LFS by way of git-lfs-authenticate. The owner can list {} by its HTTPS URL.",
                self.name
            )));
        }
        Ok(self.succeeded(finished)?.stdout)
    }

    /// The host's message on one line, without the credential, which a host may echo.
    pub fn mask(&self, text: &str, max: usize) -> String {
        one_line(&self.secrets.iter().fold(text.to_owned(), |text, secret| text.replace(secret, "[redacted]")), max)
    }

    async fn run(&self, git: Process) -> Result<Finished> {
        // A redirect would get the credential too.
        let git = git.env("GIT_ALLOW_PROTOCOL", "https:http:ssh").setting("http.followRedirects", "false");
        let git = match std::env::var_os("SSL_CERT_FILE") {
            Some(file) => git.env("GIT_SSL_CAINFO", file),
            None => git,
        };
        match &self.credential {
            Credential::None => git.finish().await,
            Credential::Http(header) => {
                git.setting("http.extraHeader", format!("Authorization: {header}")).finish().await
            }
            Credential::Ssh { .. } => {
                let (_files, options) = self.ssh_options()?;
                let options = shlex::try_join(options.iter().map(String::as_str)).unwrap_or_default();
                git.env("GIT_SSH_COMMAND", format!("ssh {options}")).finish().await
            }
        }
    }

    /// ssh takes a key only from a file that is private and has plain line endings, which the owner's need not be.
    fn ssh_options(&self) -> Result<(ScratchDirectory, Vec<String>)> {
        let Credential::Ssh { key, known_hosts } = &self.credential else {
            return Err(Error::internal("This repository has no SSH key."));
        };
        let files = self.scratch.directory()?;
        let mut options = vec!["-F".to_owned(), "none".into()];
        for (option, content) in [("IdentityFile", key), ("UserKnownHostsFile", known_hosts)] {
            let path = files.path().join(option);
            write_private(&path, content.as_bytes()).map_err(file_error)?;
            options.push(format!("-o{option}=\"{}\"", path.to_string_lossy().replace('%', "%%")));
        }
        let fixed = "BatchMode=yes IdentitiesOnly=yes IdentityAgent=none StrictHostKeyChecking=yes UpdateHostKeys=no \
                     GlobalKnownHostsFile=/dev/null LogLevel=ERROR ServerAliveInterval=15";
        options.extend(fixed.split(' ').map(|option| format!("-o{option}")));
        options.push(format!("-oHostKeyAlias={ALIAS}"));
        Ok((files, options))
    }

    fn succeeded(&self, finished: Finished) -> Result<Finished> {
        if finished.code == Some(0) { Ok(finished) } else { Err(self.explain(&finished)) }
    }

    /// git and ssh have one exit code for every cause, so their words are all that there is to go by.
    fn explain(&self, finished: &Finished) -> Error {
        let name = &self.name;
        let host = &self.url.host;
        let said = |signs: &[&str]| signs.iter().any(|sign| finished.stderr_contains(sign));
        // A repository's name, or a hook's message, may have any words.
        let git_said = |signs: &[&str]| signs.iter().any(|sign| finished.own_words_contain(sign));
        let local = finished.local_error();
        let words = self.mask(&finished.messages.join(" "), 600);
        Error::unavailable(if finished.code.is_none() {
            format!("{host}, which has {name}, does not answer in time. Try again later.")
        } else if git_said(&["Host key verification failed"]) {
            format!(
                "{host} shows another SSH key than the host_key of {name}. \
                 If it has a new one, the owner must update host_key; if not, someone is in between."
            )
        } else if git_said(&["could not read Username", "Authentication failed", "Permission denied (", "error: 401"]) {
            match self.credential {
                Credential::None => format!("{host} wants a credential for {name}. The owner must set token_file."),
                Credential::Http(_) => format!(
                    "{host} refuses the server's credential for {name}. \
                     The owner must check the token, which may have expired or been revoked, and `username`."
                ),
                Credential::Ssh { .. } => format!(
                    "{host} refuses the server's credential for {name}. \
                     The owner must check that the host has its public key, and the URL the right user, such as git@."
                ),
            }
        } else if git_said(&["certificate"]) {
            format!(
                "The certificate of {host} is not trusted. For a private authority, \
                 the owner can set SSL_CERT_FILE for the server, and for doctor. {words}"
            )
        } else if said(&[
            "' not found",
            "ot appear to be a git repository",
            "Repository not found",
            "Cannot find repository",
        ]) {
            format!(
                "{host} has no {name}, or hides it. The owner must check its url, and the credential's rights. {words}"
            )
        } else if git_said(&["error: 403"]) {
            format!("{host} forbids that. The owner must give the credential for {name} more rights. {words}")
        } else if git_said(&["error: 30"]) && !self.url.text.trim_end_matches('/').ends_with(".git") {
            format!(
                "{host} answers with a redirect, which the server does not follow. The url of {name} does not end \
                 in .git, which GitLab needs. The owner must add that, or list the new URL if it has moved."
            )
        } else if git_said(&["error: 30"]) {
            format!("{name} has moved: {host} answers with a redirect. The owner must list its new URL.")
        } else if git_said(&["ssh: not found", "ssh: command not found"]) {
            "The server cannot find ssh on its PATH. The owner must install OpenSSH's client.".into()
        } else if matches!(local.kind, Kind::Limit { .. }) && !said(&["remote: "]) {
            return local;
        } else {
            format!("The server's request to {host} for {name} failed: {words}")
        })
    }
}

pub fn read_token(file: &Path) -> anyhow::Result<String> {
    let token = read_text(file)?.trim().to_owned();
    ensure!(
        !token.is_empty() && !token.contains(char::is_control) && !token.contains(char::is_whitespace),
        "{} must hold a token alone, on one line",
        file.display()
    );
    Ok(token)
}
