//! Leads a job's git to the server, for the repositories that the job may use.
//!
//! `insteadOf` turns each one's URL into that of a loopback port. The rules are in a file, so a job's environment has
//! the same few variables however many repositories there are.

use std::collections::BTreeMap;
use std::io;
use std::net::Ipv4Addr;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio::sync::OnceCell;

use super::network::outbound;
use super::runner::Runner;
use super::scratch;
use crate::base::crypto::sha256;
use crate::base::encoding::hex;
use crate::base::fs::write_private;
use crate::protocol::git::{GitRoute, Remote, SSH_MARK, TICKET_HEADER};
use crate::protocol::worker::Outbound;

const EXTENSION: &str = "gitconfig";
const COUNT: &str = "GIT_CONFIG_COUNT";
/// `insteadOf` matches a URL's start, and the longest match wins. So `site-docs` and `site.github.io` are kept from the
/// rule for `site` by rules that change nothing. Other names, such as `site2`, are too many, and the server deals with them.
const LONGER_NAMES: [&str; 4] = ["-", "_", ".", ".gith"];

pub struct Git {
    runner: Runner,
    /// The port's URL. It is opened for the first job that has a use for it.
    url: OnceCell<String>,
    /// The repositories that its sandbox has.
    given: Mutex<Vec<String>>,
}

impl Git {
    pub fn new(runner: Runner) -> Self {
        Self { runner, url: OnceCell::new(), given: Mutex::default() }
    }

    pub fn give(&self, repositories: Vec<String>) {
        *self.given.lock() = repositories;
    }

    /// Adds git's settings to a job's variables, after any that are there.
    pub async fn route(&self, mut route: GitRoute, env: &mut BTreeMap<String, String>) -> io::Result<()> {
        route.remotes.retain(|remote| !remote.must_be_given || self.given.lock().contains(&remote.name));
        if route.remotes.is_empty() {
            return Ok(());
        }
        let url = self.url.get_or_try_init(|| self.listen()).await?;
        let variable = |name: &str| env.get(name).cloned().or_else(|| std::env::var(name).ok());
        let mut settings = vec![
            ("include.path".to_owned(), save_rules(url, &route.remotes)?.to_string_lossy().into_owned()),
            (format!("http.{url}.extraHeader"), format!("{TICKET_HEADER}: {}", route.ticket)),
        ];
        // It is left out where it can be, since git would keep to it after a redirect to a host that needs a proxy.
        if !variable("no_proxy").is_some_and(|direct| direct.split(',').any(|host| host.trim() == "127.0.0.1")) {
            settings.push((format!("http.{url}.proxy"), String::new()));
        }
        let mut count: usize = variable(COUNT).and_then(|count| count.parse::<u16>().ok()).unwrap_or(0).into();
        for (key, value) in settings {
            env.insert(format!("GIT_CONFIG_KEY_{count}"), key);
            env.insert(format!("GIT_CONFIG_VALUE_{count}"), value);
            count += 1;
        }
        env.insert(COUNT.into(), count.to_string());
        // cargo's own git reads none of these.
        env.entry("CARGO_NET_GIT_FETCH_WITH_CLI".into()).or_insert("true".into());
        Ok(())
    }

    async fn listen(&self) -> io::Result<String> {
        for entry in std::fs::read_dir(".")?.flatten() {
            if entry.path().extension().is_some_and(|extension| extension == EXTENSION) {
                // It names an earlier worker's port. One that stays is never read.
                let _ = std::fs::remove_file(entry.path());
            }
        }
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let url = format!("http://{}/", listener.local_addr()?);
        tokio::spawn(outbound::serve(listener, Outbound::Git, self.runner.clone()));
        Ok(url)
    }
}

/// The server's URLs have no quotation mark, backslash or control character.
fn rules(url: &str, remotes: &[Remote]) -> String {
    let mut text = format!("[lfs \"{url}\"]\nlocksverify = false\n");
    let mut rewrite = |from: String, to: String| text += &format!("[url \"{to}\"]\ninsteadOf = \"{from}\"\n");
    for Remote { address, spellings, .. } in remotes {
        for spelling in spellings {
            let mark = if spelling.starts_with("http://") || spelling.starts_with("https://") { "" } else { SSH_MARK };
            for ending in ["", ".git"] {
                rewrite(format!("{spelling}{ending}"), format!("{url}{mark}{address}{ending}"));
            }
            for ending in LONGER_NAMES {
                rewrite(format!("{spelling}{ending}"), format!("{spelling}{ending}"));
            }
        }
    }
    text
}

/// The name follows from the content, so jobs with other rules do not disturb each other.
fn save_rules(url: &str, remotes: &[Remote]) -> io::Result<PathBuf> {
    let hash = sha256(serde_json::to_vec(&(url, remotes))?);
    let path = scratch::path(&format!("{}.{EXTENSION}", hex(hash.split_at(8).0)))?;
    if !path.exists() {
        write_private(&path, rules(url, remotes).as_bytes())?;
        // In an image, git may run as another user, and fails if it cannot read this.
        std::fs::set_permissions(&path, PermissionsExt::from_mode(0o644))?;
    }
    Ok(path)
}
