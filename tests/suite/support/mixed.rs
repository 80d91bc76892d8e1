//! An agent's ordinary work, in steps that check their own results.

use super::server::send;
use super::*;

/// The server also needs the gateway `prod`.
pub const CONFIG: &str = "limits = { calls_per_minute = 0, sandboxes_per_hour = 0 }";
pub const KINDS: usize = 12;
const SANDBOXES: usize = 4;

pub struct Client<'a> {
    server: &'a Server,
    token: String,
    name: String,
    sandbox: String,
}

impl<'a> Client<'a> {
    /// Each has a token and a directory of its own. They share a few sandboxes.
    pub fn many(server: &'a Server, count: usize) -> Vec<Self> {
        let sandbox = |number| format!("shared-{}", number % SANDBOXES);
        for number in 0..SANDBOXES {
            server.facts("sandbox_create", json!({ "name": sandbox(number) }));
        }
        let client = |number| {
            let name = format!("client-{number}");
            server.put(&format!("{name}/data"), name.repeat(10_000));
            Self { server, token: server.new_token(&["--all-scopes"]), name, sandbox: sandbox(number) }
        };
        (0..count).map(client).collect()
    }

    pub fn step(&self, kind: usize) {
        let name = &self.name;
        match kind {
            0 => {
                assert_eq!(self.run(json!({ "command": format!("ls {name}/d*") }))["stdout"], format!("{name}/data\n"))
            }
            1 => self.write_edit_and_read(""),
            2 => has(&self.text("list_directory", json!({ "path": name })), "\tdata\n"),
            3 => self.start_and_stop_a_job(),
            4 => assert_eq!(self.run(json!({ "command": "uname -n", "sandbox": self.sandbox }))["stdout"], "sandbox\n"),
            5 => self.page_through_long_output(),
            6 => self.write_edit_and_read(&self.sandbox),
            7 => assert_eq!(
                self.call("prod_status", json!({ "project": "app" }))["structuredContent"]["state"],
                "nothing"
            ),
            8 => self.type_into_a_terminal(),
            9 => self.download(),
            10 => assert!(self.server.tools(&self.token).len() > 10),
            _ => self.make_use_and_delete_a_sandbox(),
        }
    }

    fn write_edit_and_read(&self, sandbox: &str) {
        let path = format!("{}/notes", self.name);
        let word = fastrand::u64(..).to_string();
        self.call("write_file", json!({ "sandbox": sandbox, "path": path, "content": "first draft\n" }));
        self.call("edit_file", json!({ "sandbox": sandbox, "path": path, "edits": [{ "old": "first", "new": word }] }));
        assert_eq!(self.text("read_file", json!({ "sandbox": sandbox, "path": path })), format!("{word} draft\n"));
    }

    fn start_and_stop_a_job(&self) {
        let job = &self.run(json!({ "command": "sleep 620 & echo ready; wait", "wait_for": "ready" }))["job"];
        self.call("control_job", json!({ "job": job, "signal": "TERM" }));
        assert_eq!(self.call("read_job", json!({ "job": job }))["structuredContent"]["status"], "killed");
    }

    fn page_through_long_output(&self) {
        let result = self.run(json!({ "command": "seq 20000" }));
        assert!(result["stdout"].str().ends_with("\n20000\n"));
        has(&self.text("read_job", json!({ "job": result["job"], "cursor": result["omitted_cursor"] })), "\n3000\n");
    }

    fn type_into_a_terminal(&self) {
        let ask = json!({ "command": "read -p 'Name? ' name; echo hello $name", "tty": true, "wait_for": "Name?" });
        let job = &self.run(ask)["job"];
        self.call("control_job", json!({ "job": job, "input": format!("{}\n", self.name) }));
        has(&self.text("read_job", json!({ "job": job })), &format!("hello {}", self.name));
    }

    /// On a connection that is then closed.
    fn download(&self) {
        let link = self.call("share", json!({ "path": format!("{}/data", self.name), "minutes": 1 }));
        let request = self.server.http.get(link["structuredContent"]["url"].str()).header("connection", "close");
        assert!(send(request).text == self.name.repeat(10_000));
    }

    fn make_use_and_delete_a_sandbox(&self) {
        self.call("sandbox_create", json!({ "name": self.name, "size": "small" }));
        assert_eq!(self.run(json!({ "command": "ls; touch file", "sandbox": self.name }))["stdout"], "");
        self.call("sandbox_stop", json!({ "sandbox": self.name, "delete": true }));
    }

    #[track_caller]
    fn call(&self, tool: &str, arguments: Value) -> Value {
        let mut answer = self.server.call_as(&self.token, tool, arguments);
        assert_eq!(answer.json["result"]["isError"], false, "{tool}: {} {}", answer.status, answer.text);
        answer.json["result"].take()
    }

    #[track_caller]
    fn run(&self, arguments: Value) -> Value {
        self.call("run_command", arguments)["structuredContent"].take()
    }

    #[track_caller]
    fn text(&self, tool: &str, arguments: Value) -> String {
        self.call(tool, arguments)["content"][0]["text"].str().into()
    }
}
