//! One SSH connection to production, and commands on it.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{anyhow, bail};
use russh::client::{self, Handle, Msg};
use russh::keys::{HashAlg, PrivateKeyWithHashAlg, PublicKeyOrCertificate};
use russh::{Channel, ChannelMsg, Preferred};

use crate::server::config::ssh_keys::{HostKey, Key};

/// The largest reply is a diff for the approval page.
const MAX_REPLY: usize = 2 << 20;

pub struct Login<'a> {
    pub host: &'a str,
    pub port: u16,
    pub user: &'a str,
    pub host_key: &'a HostKey,
}

pub struct Connection(Handle<Pinned>);

pub struct Session(Channel<Msg>);

#[derive(Default)]
pub struct Output {
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
    /// `None` when the channel ended without one: what the command did is then unknown.
    pub status: Option<u32>,
}

struct Pinned(HostKey);

impl client::Handler for Pinned {
    type Error = anyhow::Error;

    async fn check_server_key(&mut self, presented: &PublicKeyOrCertificate) -> anyhow::Result<bool> {
        match presented {
            PublicKeyOrCertificate::PublicKey { key, .. } if self.0.accepts(key) => Ok(true),
            PublicKeyOrCertificate::PublicKey { key, .. } => bail!(
                "its host key ({}) is not the pinned one. If production was reinstalled, \
                 the owner must update host_key; if not, someone is in between",
                key.fingerprint(HashAlg::Sha256)
            ),
            PublicKeyOrCertificate::Certificate(_) => Ok(false),
        }
    }
}

impl Connection {
    pub async fn open(login: Login<'_>, key: &Key) -> anyhow::Result<Self> {
        let config = client::Config {
            // Without it, each request waits 40 ms for a delayed ACK.
            nodelay: true,
            keepalive_interval: Some(Duration::from_secs(5)),
            keepalive_max: 3,
            preferred: Preferred { key: login.host_key.algorithms().into(), ..Preferred::default() },
            ..client::Config::default()
        };
        let address = (login.host, login.port);
        let mut handle =
            client::connect(Arc::new(config), address, Pinned(login.host_key.clone())).await.map_err(|error| {
                match error.downcast_ref() {
                    Some(russh::Error::NoCommonAlgo { kind: russh::AlgorithmKind::Key, .. }) => {
                        anyhow!("it has no host key of the pinned type. The owner must update host_key")
                    }
                    _ => error,
                }
            })?;
        let identity = PrivateKeyWithHashAlg::new(key.private.clone(), Some(HashAlg::Sha512));
        if !handle.authenticate_publickey(login.user, identity).await?.success() {
            bail!(
                "it refused the gateway key for user {}. The owner must authorize the key that `mcp-sandbox \
                 gateway key` prints",
                login.user
            );
        }
        Ok(Self(handle))
    }

    /// sshd frees a closed session a moment late, so a refusal is worth a few more tries.
    pub async fn session(&self) -> anyhow::Result<Session> {
        for _ in 0..50 {
            match self.0.channel_open_session().await {
                Err(russh::Error::ChannelOpenFailure(_)) => tokio::time::sleep(Duration::from_millis(20)).await,
                opened => return Ok(Session(opened?)),
            }
        }
        bail!("its sshd allows no further session. Leave MaxSessions at 10 or more")
    }

    /// Anything but a refusal counts: an sshd that tries and fails to make one drops the connection.
    pub async fn gets_terminal(self) -> anyhow::Result<bool> {
        let mut channel = self.session().await?.0;
        channel.request_pty(true, "dumb", 80, 24, 0, 0, &[]).await?;
        loop {
            match channel.wait().await {
                Some(ChannelMsg::Failure) => return Ok(false),
                Some(ChannelMsg::Success) | None => return Ok(true),
                Some(_) => {}
            }
        }
    }

    /// Nothing is sent through what gets opened.
    pub async fn gets_forwarding(&self, own_port: u16) -> bool {
        let opened = self.0.channel_open_direct_tcpip("127.0.0.1", own_port.into(), "127.0.0.1", 0).await;
        !matches!(opened, Err(russh::Error::ChannelOpenFailure(russh::ChannelOpenFailure::AdministrativelyProhibited)))
    }
}

impl Session {
    /// Runs a command until it ends or `limit` passes, and always closes the channel: sshd allows ten.
    pub async fn run(mut self, command: &str, limit: Duration) -> Output {
        let mut output = Output::default();
        let run = async {
            self.0.exec(true, command).await.ok()?;
            self.0.eof().await.ok()?;
            while output.stdout.len() + output.stderr.len() <= MAX_REPLY {
                match self.0.wait().await? {
                    ChannelMsg::Data { data } => output.stdout.extend(data),
                    ChannelMsg::ExtendedData { data, .. } => output.stderr.extend(data),
                    ChannelMsg::ExitStatus { exit_status } => output.status = Some(exit_status),
                    ChannelMsg::Failure | ChannelMsg::Close => break,
                    _ => {}
                }
            }
            Some(())
        };
        // Running out of time leaves the status unset, which the caller reports.
        let _ = tokio::time::timeout(limit, run).await;
        // A channel that cannot be closed is on a dead connection, which the next request replaces.
        let _ = tokio::time::timeout(Duration::from_millis(500), self.0.close()).await;
        output
    }
}
