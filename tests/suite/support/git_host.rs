//! A git host on loopback, with one repository, `app.git`. It answers over HTTPS behind a password, and over SSH.

use std::process::Command;

use super::*;

pub const TOKEN: &str = "not-a-real-token-0123456789abcdefghij";
/// For a job's `git commit`.
pub const IDENTITY: &str = "export GIT_AUTHOR_NAME=agent GIT_AUTHOR_EMAIL=agent@example.com \
                            GIT_COMMITTER_NAME=agent GIT_COMMITTER_EMAIL=agent@example.com";

/// What a git host lets a key do.
const SHELL: &str = r#"#!/bin/sh
case $SSH_ORIGINAL_COMMAND in
  git-lfs-authenticate*) cat "${0%/*}/lfs-endpoint" ;;
  *) exec git-shell -c "$SSH_ORIGINAL_COMMAND" ;;
esac
"#;

pub struct GitHost {
    /// Only its repository, the owner's clone of that, and its sshd are used.
    pub owner: Production,
    pub port: u16,
    web: Option<Process>,
}

impl GitHost {
    pub fn start() -> Self {
        let mut host = Self { owner: Production::new("", ""), port: free_port(), web: None };
        let issued = rcgen::generate_simple_self_signed(["localhost".into(), "127.0.0.1".into()]).unwrap();
        write(host.path("tls.pem"), issued.cert.pem());
        write(host.path("tls.key"), issued.signing_key.serialize_pem());
        host.start_web();
        host
    }

    pub fn start_web(&mut self) {
        let mut node = node("git-host.mjs", &self.path(""), self.port);
        self.web = Some(Process::start(node.env("TLS", self.path("tls"))));
        eventually("the git host listens", || std::net::TcpStream::connect(("127.0.0.1", self.port)).is_ok());
    }

    pub fn stop_web(&mut self) {
        self.web = None;
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.owner.path(name)
    }

    pub fn url(&self, repository: &str) -> String {
        format!("https://localhost:{}/{repository}", self.port)
    }

    pub fn ssh_url(&self) -> String {
        let user = run(Command::new("id").arg("-un")).ok();
        format!("ssh://{user}@127.0.0.1:{}{}", self.owner.port, self.path("app.git").display())
    }

    /// The table that lists one of its repositories by HTTPS.
    pub fn listing(&self, name: &str) -> String {
        let url = self.url(&format!("{name}.git"));
        format!("[git.repos.{name}]\nurl = \"{url}\"\ntoken_file = \"token\"\nwrite_branches = [\"agent/*\"]\n")
    }

    /// A server that lists `app` by HTTPS. `rest` follows its keys.
    pub fn setup(&self, top: &str, rest: &str) -> Setup {
        self.trusted_by(Setup::new(&format!("{top}\n{}{rest}\n", self.listing("app"))))
    }

    /// A server that lists `app` by SSH.
    pub fn ssh_setup(&mut self) -> Setup {
        self.owner.new_host_key();
        let setup = self.trusted_by(Setup::new(&format!(
            "[git.repos.app]\nurl = \"{}\"\nkey_file = \"key\"\nhost_key = \"{}\"\nwrite_branches = [\"agent/*\"]\n",
            self.ssh_url(),
            read(self.path("host_key.pub")).trim()
        )));
        run(Command::new("ssh-keygen").args(["-q", "-t", "ed25519", "-N", "", "-f"]).arg(setup.path("key"))).ok();
        let shell = write_program(self.path("shell"), SHELL);
        let line = format!("restrict,command=\"{}\" {}", shell.display(), read(setup.path("key.pub")));
        write(self.path("authorized_keys"), line);
        let endpoint = json!({ "href": self.url("app.git/info/lfs"), "header": { "Authorization": basic() } });
        write(self.path("lfs-endpoint"), endpoint.to_string());
        self.owner.start_sshd("AcceptEnv GIT_PROTOCOL");
        setup
    }

    /// Runs git in the bare repository.
    pub fn git(&self, arguments: &str) -> String {
        self.owner.git(&format!("git -C ../app.git {arguments}"))
    }

    pub fn fault(&self, name: &str) {
        write(self.path("git-fault"), name);
    }

    /// Gives a server the host's token and certificate.
    pub fn trusted_by(&self, mut setup: Setup) -> Setup {
        write(setup.path("token"), format!("{TOKEN}\n"));
        setup.env.push(("SSL_CERT_FILE".into(), self.path("tls.pem").display().to_string()));
        setup
    }
}

/// The header that has the token.
pub fn basic() -> String {
    format!("Basic {}", base64::Engine::encode(&base64::prelude::BASE64_STANDARD, format!("x-access-token:{TOKEN}")))
}

/// A script of `tests/clients` that serves the repositories in `root`.
pub fn node(script: &str, root: &Path, port: u16) -> Command {
    let mut node = Command::new(std::env::var("NODE").unwrap_or("node".into()));
    node.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/clients").join(script));
    node.env("GIT_ROOT", root).env("GIT_LOGIN", format!("x-access-token:{TOKEN}")).env("FREE_PORT", port.to_string());
    node
}

impl Server {
    /// The output of a script that must succeed at every step, and may commit.
    #[track_caller]
    pub fn git(&self, sandbox: &str, script: &str) -> String {
        let result = self.git_job(sandbox, script);
        assert_eq!(result["exit_code"], 0, "{script}\n{}", result["stderr"].str());
        result["stdout"].str().trim_end().to_owned()
    }

    /// The same for one whose last step must fail, for this reason. Returns its standard error.
    #[track_caller]
    pub fn git_fails(&self, sandbox: &str, script: &str, reason: &str) -> String {
        let result = self.git_job(sandbox, script);
        assert_ne!(result["exit_code"], 0, "{script}\n{result}");
        has(result["stderr"].str(), reason);
        result["stderr"].str().to_owned()
    }

    /// The details of the trail's records of git.
    pub fn git_trail(&self, operation: &str) -> Vec<Value> {
        let details = self.trail(&["--event", "git"]).into_iter().map(|mut record| record["detail"].take());
        details.filter(|detail| detail["operation"] == operation).collect()
    }

    #[track_caller]
    fn git_job(&self, sandbox: &str, script: &str) -> Value {
        self.facts("run_command", json!({ "sandbox": sandbox, "command": format!("set -e; {IDENTITY}\n{script}") }))
    }
}
