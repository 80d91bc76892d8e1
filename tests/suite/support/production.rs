//! A production host: a real sshd on loopback, the gate as its forced command, and one project, `app`.
//!
//! The project's repository has a `deploy` script and a `version` file. A version can ask its
//! deploy to misbehave: `broken`, `unhealthy`, `slow`.

use std::net::TcpStream;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use tempfile::TempDir;

use super::*;

pub const GATE: &str = env!("CARGO_BIN_EXE_mcp-sandbox-gate");

const DEPLOY: &str = r#"#!/bin/sh
version=$(cat version)
echo "deploying $version"
echo "$1" >>"$ROOT/runs"
case $version in
  broken*) exit 3 ;;
  slow*) while [ ! -e "$ROOT/go" ]; do sleep 0.05; done ;;
esac
[ ! -e "$ROOT/jammed" ] || exit 4
echo "$version" >"$ROOT/public/live"
echo "started $version at $1" >>"$ROOT/app.log"
"#;

pub struct Production {
    sshd: Option<Process>,
    pub sshd_program: String,
    /// The gate's command line, up to its own arguments.
    pub program: Vec<String>,
    disk: Option<Process>,
    pub dir: TempDir,
    pub port: u16,
}

pub struct Replied {
    pub code: i32,
    pub json: Value,
}

impl Production {
    /// The gate alone. `top` goes before the project in its configuration, and `rest` after the project's keys.
    pub fn new(top: &str, rest: &str) -> Self {
        let production = Self {
            sshd: None,
            sshd_program: std::env::var("SSHD").unwrap_or("/usr/sbin/sshd".into()),
            program: vec![std::env::var("GATE").unwrap_or(GATE.into())],
            disk: None,
            dir: tempfile::tempdir().unwrap(),
            port: free_port(),
        };
        production.configure(top, rest);
        write(production.path("public/live"), "nothing\n");
        write(production.path("clone/deploy"), DEPLOY);
        production.git(
            "chmod +x deploy && git init -q -b main && git init -q --bare -b main ../app.git && git remote add \
             origin ../app.git",
        );
        production
    }

    pub fn configure(&self, top: &str, rest: &str) {
        let root = self.dir.path().display();
        let config = format!(
            r#"state_dir = "{root}/state"
allow_gate_account = true
{top}
[projects.app]
repository = "{root}/app.git"
refs = ["refs/heads/main", "refs/tags/v*"]
deploy = ["{{source}}/deploy", "{{revision}}"]
health = ["grep", "-v", "unhealthy", "{root}/public/live"]
health_timeout_seconds = 1
status = ["cat", "{root}/public/live"]
logs = ["tail", "-n", "{{lines}}", "{root}/app.log"]
restart = ["sh", "-c", "echo restarted >>$ROOT/app.log"]
readable = "{root}/public"
env.ROOT = "{root}"
{rest}
"#
        );
        write(self.path("gate.toml"), config);
    }

    /// Takes the setting back with which commands run as the gate's own account.
    pub fn require_helpers(&self) {
        self.reconfigure("allow_gate_account = true\n", "");
    }

    /// Changes a part of the configuration.
    #[track_caller]
    pub fn reconfigure(&self, old: &str, new: &str) {
        let config = read(self.path("gate.toml"));
        has(&config, old);
        write(self.path("gate.toml"), config.replacen(old, new, 1));
    }

    /// From now on the gate runs in a mount namespace, in which its state is on a small disk. Returns the way there.
    pub fn shrink_disk(&mut self, options: &str) -> PathBuf {
        let state = self.path("state").display().to_string();
        let script =
            format!("mkdir {state}; mount -t tmpfs -o {options} disk {state}; touch {state}/mounted; exec cat");
        let holder = Command::new("unshare").args(["-rm", "sh", "-ec", &script]).stdin(Stdio::piped()).spawn().unwrap();
        let pid = holder.id().to_string();
        let way = PathBuf::from(format!("/proc/{}/root{state}", holder.id()));
        self.disk = Some(Process(holder));
        eventually("the disk is mounted", || way.join("mounted").exists());
        self.program.splice(..0, ["nsenter", "--preserve-credentials", "-U", "-m", "-t", &pid].map(String::from));
        way
    }

    /// Pushes a commit whose deploy is this shell script.
    pub fn push_script(&self, version: &str, script: &str) -> String {
        write(self.path("clone/deploy"), format!("#!/bin/sh\n{script}\n"));
        self.push(version)
    }

    /// A job, once it is no longer open.
    pub fn finish(&self, job: &Value) -> Value {
        self.ask(&format!("job job={} wait_seconds=100", job["job"].str())).json
    }

    /// The gate as root, or as the root of a user namespace.
    pub fn as_root(&self, args: &[&str]) -> Ran {
        let mut gate = self.gate(args);
        if is_root() {
            run(&mut gate)
        } else {
            run(Command::new("unshare").arg("--map-root-user").arg(gate.get_program()).args(gate.get_args()))
        }
    }

    /// Waits until the gate has cleared up after its jobs.
    pub fn rest(&self) {
        eventually("the gate rests", || self.gate_pids("run").is_empty() && self.gate_pids("tidy").is_empty());
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    /// Runs a shell command in the developer's clone.
    pub fn git(&self, script: &str) -> String {
        let identity = ["AUTHOR", "COMMITTER"]
            .map(|role| [(format!("GIT_{role}_NAME"), "test"), (format!("GIT_{role}_EMAIL"), "test@example.com")]);
        run(Command::new("sh")
            .args(["-ec", script])
            .current_dir(self.path("clone"))
            .env("GIT_CONFIG_GLOBAL", "/dev/null")
            .envs(identity.concat()))
        .ok()
    }

    /// Pushes a new version to main, and returns its commit.
    pub fn push(&self, version: &str) -> String {
        self.git(&format!(
            "echo {version} >version; git add -A; git commit -qm 'Release {version}'; git push -qf origin main >&2; \
             git rev-parse HEAD"
        ))
    }

    pub fn live(&self) -> String {
        read(self.path("public/live")).trim().to_owned()
    }

    /// The revision of each run of the deploy script.
    pub fn runs(&self) -> Vec<String> {
        read(self.path("runs")).lines().map(Into::into).collect()
    }

    pub fn gate(&self, args: &[&str]) -> Command {
        let mut command = Command::new(&self.program[0]);
        command.args(&self.program[1..]).arg("--config").arg(self.path("gate.toml")).args(args);
        command
    }

    /// Asks the gate as sshd would.
    #[track_caller]
    pub fn ask(&self, request: &str) -> Replied {
        let ran = run(self.gate(&[]).env("SSH_ORIGINAL_COMMAND", request));
        Replied {
            code: ran.code,
            json: serde_json::from_str(&ran.stdout).unwrap_or_else(|_| panic!("{}{}", ran.stdout, ran.stderr)),
        }
    }

    /// A server whose gateway `prod` is this host, with sshd started.
    pub fn with_server(&mut self, config: &str) -> Server {
        self.setup(config).start()
    }

    pub fn setup(&mut self, config: &str) -> Setup {
        self.new_host_key();
        let user = run(Command::new("id").arg("-un")).ok();
        let host_key = read(self.path("host_key.pub"));
        let setup = Setup::new(&format!(
            "{config}\n[gateways.prod]\naddress = \"127.0.0.1:{}\"\nuser = \"{user}\"\nhost_key = \"{}\"\n",
            self.port,
            host_key.trim()
        ));
        let key = setup.cli(&["gateway", "key"]).ok();
        write(
            self.path("authorized_keys"),
            format!(
                "restrict,command=\"{} --config {}\" {key}\n",
                self.program.join(" "),
                self.path("gate.toml").display()
            ),
        );
        self.start_sshd("");
        setup
    }

    pub fn new_host_key(&self) {
        let _ = std::fs::remove_file(self.path("host_key"));
        run(Command::new("ssh-keygen").args(["-q", "-t", "ed25519", "-N", "", "-f"]).arg(self.path("host_key"))).ok();
    }

    /// Stock settings, so that only the key's own line restricts it.
    pub fn start_sshd(&mut self, settings: &str) {
        self.stop_sshd();
        let root = self.dir.path().display();
        let port = self.port;
        // With SHLVL set, bash does not read the start-up files of whoever runs the tests.
        let config = format!(
            "{settings}\nListenAddress 127.0.0.1:{port}\nHostKey {root}/host_key\nAuthorizedKeysFile \
             {root}/authorized_keys\nPidFile none\nStrictModes no\nPasswordAuthentication \
             no\nKbdInteractiveAuthentication no\nSubsystem sftp internal-sftp\nSetEnv SHLVL=2\n"
        );
        let config = write(self.path("sshd_config"), config);
        for directory in ["/run/sshd", "/var/empty"].into_iter().filter(|_| is_root()) {
            std::fs::create_dir_all(directory).unwrap();
        }
        let program = &self.sshd_program;
        let log = std::fs::File::create(self.path("sshd.log")).unwrap();
        let mut sshd = Process(
            Command::new(program)
                .args(["-D", "-e", "-f"])
                .arg(config)
                .stdin(Stdio::null())
                .stderr(log)
                .spawn()
                .unwrap(),
        );
        eventually("sshd listens", || {
            assert!(sshd.0.try_wait().unwrap().is_none(), "{}", self.sshd_log());
            self.sshd_log().contains("listening")
        });
        self.sshd = Some(sshd);
    }

    pub fn sshd_log(&self) -> String {
        read(self.path("sshd.log"))
    }

    /// Signals the sshd processes that serve open connections.
    pub fn signal_connections(&self, name: &str) {
        let below = self.sshd.iter().flat_map(|sshd| descendants(sshd.0.id()));
        below.filter(|(_, command)| command.starts_with("sshd")).for_each(|(pid, _)| signal(pid, name));
    }

    /// Signals those, and the one that listens.
    pub fn signal_sshd(&self, name: &str) {
        self.sshd.iter().for_each(|sshd| sshd.signal(name));
        self.signal_connections(name);
    }

    pub fn stop_sshd(&mut self) {
        self.signal_connections("KILL");
        if self.sshd.take().is_some() {
            eventually("sshd has gone", || TcpStream::connect(("127.0.0.1", self.port)).is_err());
        }
    }

    /// OpenSSH's own client or sftp, with the server's gateway key.
    pub fn ssh(&self, program: &str, server: &Server, options: &[&str]) -> Command {
        let known =
            write(self.path("known_hosts"), format!("[127.0.0.1]:{} {}", self.port, read(self.path("host_key.pub"))));
        let mut ssh = Command::new("timeout");
        ssh.args([
            "20",
            program,
            "-F",
            "none",
            "-oBatchMode=yes",
            "-oIdentitiesOnly=yes",
            "-oStrictHostKeyChecking=yes",
            &format!("-oPort={}", self.port),
        ]);
        ssh.arg(format!("-oUserKnownHostsFile={}", known.display()))
            .arg("-i")
            .arg(server.setup.path("state/gateway_key"))
            .args(options)
            .arg("127.0.0.1");
        ssh
    }

    /// The gate's detached processes whose command line holds `part`.
    pub fn gate_pids(&self, part: &str) -> Vec<u32> {
        let own = format!("mcp-sandbox-gate --config {} {part}", self.path("gate.toml").display());
        processes().into_iter().filter(|(.., command)| command.starts_with(&own)).map(|(pid, ..)| pid).collect()
    }
}

impl Drop for Production {
    fn drop(&mut self) {
        self.signal_connections("KILL");
        [self.gate_pids("run"), self.gate_pids("tidy")].concat().into_iter().for_each(|pid| signal(pid, "KILL"));
    }
}

impl Replied {
    #[track_caller]
    pub fn ok(self) -> Value {
        assert_eq!(self.code, 0, "{}", self.json);
        self.json
    }

    #[track_caller]
    pub fn refused(self, reason: &str) {
        assert_eq!(self.code, 77, "{}", self.json);
        has(self.json["error"].str(), reason);
    }
}
