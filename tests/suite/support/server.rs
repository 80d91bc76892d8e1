//! The built server on loopback, and calls to it.

use std::cell::Cell;
use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::Mutex;
use std::time::Duration;

use reqwest::blocking::{Client, RequestBuilder};
use reqwest::header::HeaderMap;
use tempfile::TempDir;

use super::*;

pub const SERVER: &str = env!("CARGO_BIN_EXE_mcp-sandbox");
pub const PASSWORD: &str = "correct horse battery";

/// What to start a server with. Its files are in `dir`.
pub struct Setup {
    pub dir: TempDir,
    pub port: u16,
    pub config: String,
    pub args: Vec<String>,
    pub env: Vec<(String, String)>,
    pub uid: Option<u32>,
    pub program: PathBuf,
}

pub struct Server {
    process: Mutex<Option<Process>>,
    pub setup: Setup,
    pub url: String,
    pub token: String,
    pub http: Client,
    /// The sandbox that stands in for the host workspace, by its name and its directory.
    stand_in: Option<(&'static str, PathBuf)>,
    /// What it needs for as long as it runs.
    namespace: Option<cluster::Namespace>,
    registry: Option<images::ImageRegistry>,
}

thread_local! {
    /// While it is set, this thread's servers do in a busybox image what they are asked to do in the host workspace.
    pub static IN_BUSYBOX: Cell<bool> = const { Cell::new(false) };
    /// While it is set, their sandboxes are pods.
    pub static IN_CLUSTER: Cell<bool> = const { Cell::new(false) };
}

pub struct Answer {
    pub status: u16,
    pub headers: HeaderMap,
    pub text: String,
    pub json: Value,
}

impl Setup {
    /// `config` follows the keys that every test needs.
    pub fn new(config: &str) -> Self {
        print_panics_at_once();
        let dir = tempfile::tempdir().unwrap();
        let port = free_port();
        write(dir.path().join("password"), format!("{PASSWORD}\n"));
        let base = format!(
            "listen = \"127.0.0.1:{port}\"\nstate_dir = \"state\"\nworkspace = \
             \"workspace\"\nadmin_password_file = \"password\"\n"
        );
        Self { dir, port, config: base + config, args: Vec::new(), env: Vec::new(), uid: None, program: SERVER.into() }
    }

    /// When the tests run as root, starts the server as somebody else.
    pub fn for_ordinary_user(mut self) -> Self {
        if is_root() {
            self.program = self.path("mcp-sandbox");
            run(Command::new("cp").arg(SERVER).arg(&self.program)).ok();
            write(self.path("config.toml"), "");
            run(Command::new("chown").args(["-R", "1:1"]).arg(self.dir.path())).ok();
            self.uid = Some(1);
        }
        self
    }

    /// Starts the server in a mount namespace of its own, in which `directory` is a small disk.
    pub fn with_small_disk(self, directory: &str, bytes: u64) -> Self {
        let disk = self.path(directory);
        self.for_ordinary_user()
            .wrapped(&format!("exec bwrap --dev-bind / / --die-with-parent --size {bytes} --tmpfs {}", disk.display()))
    }

    /// For the server, `allowed.test` and `other.test` are this machine.
    pub fn with_test_hosts(self) -> Self {
        let hosts = write(self.path("hosts"), "127.0.0.1 localhost allowed.test other.test\n");
        self.for_ordinary_user()
            .wrapped(&format!("exec bwrap --dev-bind / / --die-with-parent --ro-bind {} /etc/hosts", hosts.display()))
    }

    /// Starts the server as an ordinary user to whom `/etc/subuid` gives a range. That takes root.
    pub fn with_subordinate_ids(self) -> Self {
        let ranges = write(self.path("ranges"), "1:300000:65536\n");
        let mounts =
            ["subuid", "subgid"].map(|file| format!("mount --bind {} /etc/{file}", ranges.display())).join("; ");
        let prefix =
            format!("exec unshare --mount sh -ec '{mounts}; exec setpriv --reuid 1 --regid 1 --clear-groups \"$@\"' -");
        Self { uid: None, ..self.for_ordinary_user().wrapped(&prefix) }
    }

    /// Gives the agent the Node of the test clients, which is newer than Debian's.
    pub fn with_new_node(mut self) -> Self {
        let node = std::fs::canonicalize(std::env::var("NODE").unwrap()).unwrap();
        let copy = "mkdir -p new/bin && cp \"$0\" new/bin && if [ -d \"${0%/*}/../lib\" ]; then cp -a \"${0%/*}/../lib\" new; fi";
        run(Command::new("sh").args(["-c", copy]).arg(node).current_dir(self.dir.path())).ok();
        self.config +=
            &format!("agent.read_only = [\"new\"]\nagent.env.PATH = \"{}:/usr/bin\"\n", self.path("new/bin").display());
        self.for_ordinary_user()
    }

    /// Starts the server from a shell script, in which its command line follows `prefix`.
    pub fn wrapped(mut self, prefix: &str) -> Self {
        let script = format!("#!/bin/sh\n{prefix} {} \"$@\"\n", self.program.display());
        self.program = write_program(self.path("wrapper"), &script);
        self
    }

    /// Makes one call through `mcp-sandbox stdio`, and returns its result.
    pub fn call_over_stdio(&self, tool: &str, arguments: Value) -> Value {
        let mut child = Process(self.command(&["stdio"]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap());
        let mut input = child.0.stdin.take().unwrap();
        let initialized = json!({ "jsonrpc": "2.0", "method": "notifications/initialized" });
        let params = json!({ "name": tool, "arguments": arguments });
        let call = json!({ "jsonrpc": "2.0", "id": 2, "method": "tools/call", "params": params });
        writeln!(input, "{}\n{initialized}\n{call}", initialize("2025-06-18")).unwrap();
        let mut lines = BufReader::new(child.0.stdout.take().unwrap()).lines();
        let mut reply: Value = serde_json::from_str(&lines.nth(1).unwrap().unwrap()).unwrap();
        drop(input);
        assert!(child.0.wait().unwrap().success());
        reply["result"].take()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub fn command(&self, args: &[&str]) -> Command {
        if read(self.path("config.toml")) != self.config {
            write(self.path("config.toml"), &self.config);
        }
        let mut command = Command::new(&self.program);
        command.arg("--config").arg(self.path("config.toml")).args(args).envs(self.env.clone()).current_dir("/");
        if let Some(uid) = self.uid {
            command.uid(uid).gid(uid);
        }
        command
    }

    pub fn cli(&self, args: &[&str]) -> Ran {
        run(&mut self.command(args))
    }

    pub fn start(mut self) -> Server {
        let namespace = IN_CLUSTER.get().then(cluster::Namespace::new);
        // The cluster's node has no password for a registry.
        let registry = if namespace.is_some() { images::ImageRegistry::open } else { images::ImageRegistry::private };
        let registry = IN_BUSYBOX.get().then(registry);
        if let Some(registry) = &registry {
            self = registry.allow(self);
        }
        if let Some(namespace) = &namespace {
            self = namespace.allow(self, "");
        }
        let mut server = self.start_server();
        (server.namespace, server.registry) = (namespace, registry);
        let Some(registry) = &server.registry else { return server };
        let image = registry.push("busybox", &[images::busybox().gzip()]);
        server.facts("sandbox_create", json!({ "name": "box", "image": image }));
        eventually("it runs", || server.facts("sandbox_list", json!({}))["sandboxes"][0]["state"] == "running");
        let sandboxes = server.setup.path("state/runner/sandboxes");
        let record = |name: &str| serde_json::from_str::<Value>(&read(sandboxes.join("box").join(name))).unwrap();
        let files = match &server.namespace {
            Some(namespace) => cluster::file("volumes").join(&namespace.names("pvc")[0]).join("files"),
            None => sandboxes.join(".layers").join(record("layers.json")["upper"].str()),
        };
        server.stand_in = Some(("box", files.join("workspace")));
        server
    }

    fn start_server(self) -> Server {
        let mut server = self.elsewhere();
        server.launch();
        server.token = server.new_token(&["--all-scopes"]);
        server
    }

    /// For a server that something else runs at its port.
    pub fn elsewhere(self) -> Server {
        #[expect(deprecated)]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let http = Client::builder()
            .redirect(reqwest::redirect::Policy::none())
            .no_proxy()
            .tls_certs_only([])
            .timeout(Duration::from_secs(60))
            .build()
            .unwrap();
        Server {
            url: format!("http://127.0.0.1:{}", self.port),
            setup: self,
            process: Mutex::default(),
            token: String::new(),
            http,
            stand_in: None,
            namespace: None,
            registry: None,
        }
    }
}

impl Server {
    pub fn start() -> Self {
        Setup::new("").start()
    }

    pub fn launch(&mut self) {
        self.spawn();
    }

    /// Kills the server and starts it again, while other threads go on calling it.
    pub fn crash(&self) {
        drop(self.process.lock().unwrap().take());
        self.spawn();
    }

    fn spawn(&self) {
        let log = std::fs::File::create(self.setup.path("log")).unwrap();
        let mut process = Process(
            self.setup.command(&["serve"]).args(&self.setup.args).stdin(Stdio::null()).stderr(log).spawn().unwrap(),
        );
        eventually("the server listens", || {
            assert!(process.0.try_wait().unwrap().is_none(), "the server ended:\n{}", self.log());
            self.log().contains("listening on")
        });
        *self.process.lock().unwrap() = Some(process);
    }

    /// Returns the exit code.
    pub fn stop(&mut self, signal: &str) -> Option<i32> {
        let mut process = self.process.get_mut().unwrap().take()?;
        process.signal(signal);
        process.0.wait().unwrap().code()
    }

    pub fn restart(&mut self) {
        assert_eq!(self.stop("TERM"), Some(0));
        self.launch();
    }

    pub fn pid(&self) -> u32 {
        self.process.lock().unwrap().as_ref().unwrap().0.id()
    }

    /// The server's descendants, and the processes of its pods, whose command line starts so.
    pub fn pids(&self, start: &str) -> Vec<u32> {
        let mut all = descendants(self.pid());
        if std::env::var_os("CLUSTER").is_some() {
            let db = rusqlite::Connection::open(self.setup.path("state/state.db")).unwrap();
            let id: String =
                db.query_one("SELECT value FROM settings WHERE key = 'cluster_id'", [], |row| row.get(0)).unwrap();
            let is_in_pod = |pid: &u32| {
                read(format!("/proc/{pid}/mountinfo")).contains(&format!("/mcp-{id}-"))
                    && read(format!("/proc/{pid}/cgroup")).contains("kubepods")
            };
            all.extend(
                processes().into_iter().map(|(pid, _, command)| (pid, command)).filter(|(pid, _)| is_in_pod(pid)),
            );
        }
        all.into_iter().filter(|(_, command)| command.starts_with(start)).map(|(pid, _)| pid).collect()
    }

    pub fn log(&self) -> String {
        read(self.setup.path("log"))
    }

    pub fn new_token(&self, options: &[&str]) -> String {
        self.setup.cli(&[&["token", "create", "--name", "test"], options].concat()).ok()
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.stand_in.as_ref().map_or(self.setup.path("workspace"), |(_, directory)| directory.clone()).join(name)
    }

    /// Puts a file in the workspace, as the agent's.
    pub fn put(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        use std::os::unix::fs::MetadataExt;
        let path = write(self.file(name), content);
        let owner = self.file("").metadata().unwrap();
        for made in path.ancestors().take_while(|made| *made != self.file("")) {
            std::os::unix::fs::chown(made, Some(owner.uid()), Some(owner.gid())).unwrap();
        }
        path
    }

    pub fn get(&self, path: &str) -> RequestBuilder {
        self.http.get(format!("{}{path}", self.url))
    }

    pub fn post(&self, path: &str) -> RequestBuilder {
        self.http.post(format!("{}{path}", self.url))
    }

    /// An MCP request of the 2025 era, without a token.
    pub fn request(&self, method: &str, params: Value) -> RequestBuilder {
        let request = self
            .post("/mcp")
            .header("accept", "application/json, text/event-stream")
            .header("mcp-protocol-version", "2025-11-25");
        request.json(&json!({ "jsonrpc": "2.0", "id": 1, "method": method, "params": params }))
    }

    /// One of the 2026 era, from a client that declares these capabilities.
    pub fn modern_request(&self, method: &str, mut params: Value, capabilities: Value) -> RequestBuilder {
        let mut request = self.post("/mcp").header("mcp-protocol-version", "2026-07-28").header("mcp-method", method);
        if let Some(name) = params.get("name").or(params.get("taskId")) {
            request = request.header("mcp-name", name.str());
        }
        params["_meta"] = json!({
            "io.modelcontextprotocol/protocolVersion": "2026-07-28",
            "io.modelcontextprotocol/clientCapabilities": capabilities,
        });
        request.json(&json!({ "jsonrpc": "2.0", "id": 1, "method": method, "params": params }))
    }

    pub fn call_as(&self, token: &str, tool: &str, mut arguments: Value) -> Answer {
        if let Some((sandbox, _)) = self.stand_in
            && ["run_command", "read_file", "write_file", "edit_file", "list_directory", "share"].contains(&tool)
        {
            arguments["sandbox"] = sandbox.into();
        }
        send(self.request("tools/call", json!({ "name": tool, "arguments": arguments })).bearer_auth(token))
    }

    pub fn tools(&self, token: &str) -> Vec<Value> {
        send(self.request("tools/list", json!({})).bearer_auth(token)).json["result"]["tools"]
            .as_array()
            .unwrap()
            .clone()
    }

    #[track_caller]
    pub fn call(&self, tool: &str, arguments: Value) -> Value {
        let answer = self.call_as(&self.token, tool, arguments);
        assert!(answer.status == 200 && answer.json["result"].is_object(), "{} {}", answer.status, answer.text);
        answer.json["result"].clone()
    }

    /// The text blocks of a call that must succeed.
    #[track_caller]
    pub fn texts(&self, tool: &str, arguments: Value) -> Vec<String> {
        let result = self.call(tool, arguments);
        assert_eq!(result["isError"], false, "{result}");
        result["content"]
            .as_array()
            .unwrap()
            .iter()
            .filter_map(|block| block["text"].as_str().map(Into::into))
            .collect()
    }

    /// The structured result of a call that must succeed.
    #[track_caller]
    pub fn facts(&self, tool: &str, arguments: Value) -> Value {
        let result = self.call(tool, arguments);
        assert_eq!(result["isError"], false, "{result}");
        result["structuredContent"].clone()
    }

    /// Makes a call that must fail with this kind of error. `fact` is what its message must name, such as the argument,
    /// path or limit at fault, or else the few words that tell this error from the others of its kind.
    #[track_caller]
    pub fn refuses(&self, tool: &str, arguments: Value, kind: Kind, fact: &str) -> Value {
        let result = self.call(tool, arguments);
        assert_eq!(result["isError"], true, "{result}");
        assert_eq!(result["_meta"]["mcp-sandbox/error"]["kind"], json!(kind), "{result}");
        has(result["content"][0]["text"].str(), fact);
        result["structuredContent"].clone()
    }

    #[track_caller]
    pub fn run(&self, command: &str) -> Value {
        self.facts("run_command", json!({ "command": command }))
    }

    /// The output of a command that must succeed.
    #[track_caller]
    pub fn sh(&self, command: &str) -> String {
        let result = self.run(command);
        assert_eq!(result["exit_code"], 0, "{result}");
        result["stdout"].str().to_owned()
    }

    /// Runs a command that must fail, for this reason.
    #[track_caller]
    pub fn denied(&self, sandbox: &str, command: &str, reason: &str) {
        let result = self.facts("run_command", json!({ "sandbox": sandbox, "command": command }));
        assert_ne!(result["exit_code"], 0, "{command}: {result}");
        has(result["stderr"].str(), reason);
    }

    /// Presses a button of the console, as the signed-in owner.
    pub fn press(&self, action: &str, id: &str) {
        self.owner().press(action, &[("id", id)]);
    }

    /// Starts a command that must still be running, and returns its job.
    #[track_caller]
    pub fn start_job(&self, sandbox: &str, command: &str) -> Value {
        let command = format!("echo started; {command}");
        let result =
            self.facts("run_command", json!({ "sandbox": sandbox, "command": command, "wait_for": "started" }));
        assert_eq!(result["status"], "running", "{result}");
        result["job"].clone()
    }

    /// Makes a call that returns a job, and waits for that to end however busy the machine is.
    #[track_caller]
    pub fn finished(&self, tool: &str, arguments: Value) -> Value {
        let mut result = self.facts(tool, arguments);
        for _ in 0..8 {
            if result["status"] == "running" {
                result = self.facts("read_job", json!({ "job": result["job"] }));
            }
        }
        result
    }

    /// A job as it is now.
    #[track_caller]
    pub fn job(&self, job: &Value) -> Value {
        self.facts("read_job", json!({ "job": job, "wait_seconds": 0 }))
    }

    pub fn trail(&self, options: &[&str]) -> Vec<Value> {
        let lines = self.setup.cli(&[&["audit", "tail", "--json", "-n", "1000000"], options].concat()).ok();
        lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.stop("TERM");
        if std::thread::panicking() {
            eprintln!("server log:\n{}", self.log());
        }
    }
}

impl Answer {
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }

    /// Asserts an OAuth error, with its reason.
    #[track_caller]
    pub fn is(&self, status: u16, code: &str, reason: &str) {
        assert_eq!((self.status, self.json["error"].as_str()), (status, Some(code)), "{}", self.text);
        has(self.json["error_description"].str(), reason);
    }
}

#[track_caller]
pub fn send(request: RequestBuilder) -> Answer {
    let response = request.send().unwrap();
    let status = response.status().as_u16();
    let headers = response.headers().clone();
    let text = response.text().unwrap();
    Answer { status, headers, json: serde_json::from_str(&text).unwrap_or_default(), text }
}

pub fn initialize(version: &str) -> Value {
    json!({
        "jsonrpc": "2.0",
        "id": 1,
        "method": "initialize",
        "params": { "protocolVersion": version, "capabilities": {}, "clientInfo": { "name": "test", "version": "1" } },
    })
}

/// The kinds of a tool's error, as docs/tools.md lists them.
#[derive(Clone, Copy, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    NotFound,
    Invalid,
    Limit,
    Unavailable,
    Unsent,
    OutcomeUnknown,
    Internal,
}
