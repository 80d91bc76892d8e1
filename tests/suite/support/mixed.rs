//! An agent's ordinary work, in steps that check their own results.
//!
//! A wrong result panics. A call that fails, or whose job was lost, ends its step with a [`Failure`].

use std::collections::BTreeMap;
use std::sync::Mutex;

use super::*;

/// The server also needs the gateway `prod`.
pub const CONFIG: &str = "limits = { calls_per_minute = 0, sandboxes_per_hour = 0 }";
pub const KINDS: usize = 12;
const SANDBOXES: usize = 4;

pub type Failure = String;
pub type Step<T = ()> = Result<T, Failure>;

pub struct Client<'a> {
    pub server: &'a Server,
    pub name: String,
    token: String,
    sandbox: String,
    /// What the server last acknowledged of each subject. A subject is absent while a change to it is unconfirmed.
    pub facts: Mutex<BTreeMap<String, Fact>>,
}

/// Something that the server has acknowledged, and so must not lose.
#[derive(Clone, Debug)]
pub enum Fact {
    File {
        sandbox: String,
        path: String,
        content: String,
    },
    Output {
        job: Value,
        stdout: String,
    },
    Link {
        url: String,
        content: String,
    },
    Sandbox {
        name: String,
        exists: bool,
    },
    Snapshot {
        sandbox: String,
        name: String,
    },
    Push {
        branch: String,
        commit: String,
    },
    /// A call with this word in its arguments, made after this time.
    Recorded {
        word: String,
        after_ms: i64,
    },
}

pub fn word() -> String {
    format!("{:016x}", fastrand::u64(..))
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
            let token = server.new_token(&["--all-scopes"]);
            server.put(&format!("{name}/data"), name.repeat(10_000));
            Self { server, token, name, sandbox: sandbox(number), facts: Mutex::default() }
        };
        (0..count).map(client).collect()
    }

    pub fn step(&self, kind: usize) -> Step {
        let name = &self.name;
        match kind {
            0 => {
                let listed = self.run(json!({ "command": format!("ls {name}/d*") }))?;
                assert_eq!(listed["stdout"], format!("{name}/data\n"));
            }
            1 => self.write_edit_and_read("")?,
            2 => has(&self.text("list_directory", json!({ "path": name }))?, "\tdata\n"),
            3 => self.start_and_stop_a_job()?,
            4 => self.run_in_a_sandbox()?,
            5 => self.page_through_long_output()?,
            6 => self.write_edit_and_read(&self.sandbox)?,
            7 => assert_eq!(self.structure("prod_status", json!({ "project": "app" }))?["state"], "nothing"),
            8 => self.type_into_a_terminal()?,
            9 => self.share_and_download()?,
            10 => assert!(self.request("tools/list", json!({}))?["tools"].as_array().unwrap().len() > 10),
            _ => {
                self.create(name, json!({ "size": "small" }))?;
                assert_eq!(self.run(json!({ "command": "ls; touch file", "sandbox": name }))?["stdout"], "");
                self.delete(name)?;
            }
        }
        Ok(())
    }

    pub fn remember(&self, subject: &str, fact: Fact) {
        self.facts.lock().unwrap().insert(subject.into(), fact);
    }

    pub fn forget(&self, subject: &str) -> Option<Fact> {
        self.facts.lock().unwrap().remove(subject)
    }

    pub fn recall(&self, subject: &str) -> Option<Fact> {
        self.facts.lock().unwrap().get(subject).cloned()
    }

    /// Makes a sandbox anew, whatever an interrupted step has left under its name.
    pub fn create(&self, name: &str, mut arguments: Value) -> Step {
        let is_absent = matches!(self.forget(name), Some(Fact::Sandbox { exists: false, .. }));
        if !is_absent && self.listed(name)?.is_some() {
            self.call("sandbox_stop", json!({ "sandbox": name, "delete": true }))?;
        }
        arguments["name"] = name.into();
        assert_eq!(self.structure("sandbox_create", arguments)?["state"], "running");
        self.remember(name, Fact::Sandbox { name: name.into(), exists: true });
        Ok(())
    }

    pub fn delete(&self, name: &str) -> Step {
        self.forget(name);
        self.call("sandbox_stop", json!({ "sandbox": name, "delete": true }))?;
        self.remember(name, Fact::Sandbox { name: name.into(), exists: false });
        Ok(())
    }

    pub fn listed(&self, name: &str) -> Step<Option<Value>> {
        let list = self.structure("sandbox_list", json!({}))?;
        Ok(list["sandboxes"].as_array().unwrap().iter().find(|sandbox| sandbox["name"] == name).cloned())
    }

    /// On a connection that is then closed.
    pub fn download(&self, url: &str) -> Step<String> {
        let response = self.server.http.get(url).header("connection", "close").send();
        response.and_then(|response| response.error_for_status()?.text()).map_err(|_| "A download broke.".into())
    }

    pub fn run(&self, arguments: Value) -> Step<Value> {
        self.structure("run_command", arguments)
    }

    pub fn structure(&self, tool: &str, arguments: Value) -> Step<Value> {
        Ok(self.call(tool, arguments)?["structuredContent"].take())
    }

    pub fn text(&self, tool: &str, arguments: Value) -> Step<String> {
        Ok(self.call(tool, arguments)?["content"][0]["text"].str().into())
    }

    pub fn call(&self, tool: &str, arguments: Value) -> Step<Value> {
        let result = self.request("tools/call", json!({ "name": tool, "arguments": arguments }))?;
        if result["isError"] == true {
            return Err(result["content"][0]["text"].str().into());
        }
        match result["structuredContent"]["reason"].as_str() {
            None | Some("signal") => Ok(result),
            Some(reason) => Err(format!("The job was killed: {reason}")),
        }
    }

    fn request(&self, method: &str, params: Value) -> Step<Value> {
        let response = self.server.request(method, params).bearer_auth(&self.token).send();
        let text = response.and_then(|response| response.text()).map_err(|_| "The connection broke.")?;
        let mut reply: Value = serde_json::from_str(&text).unwrap_or_default();
        assert!(reply["result"].is_object(), "{text}");
        Ok(reply["result"].take())
    }

    fn write_edit_and_read(&self, sandbox: &str) -> Step {
        let path = format!("{}/notes", self.name);
        let subject = format!("notes in {sandbox}");
        let file = |content: &str| Fact::File { sandbox: sandbox.into(), path: path.clone(), content: content.into() };
        let word = word();
        let edited = |word: &str| format!("{word} draft\n");
        self.forget(&subject);
        self.call("write_file", json!({ "sandbox": sandbox, "path": path, "content": "first draft\n" }))?;
        self.call(
            "edit_file",
            json!({ "sandbox": sandbox, "path": path, "edits": [{ "old": "first", "new": word }] }),
        )?;
        self.remember(&subject, file(&edited(&word)));
        assert_eq!(self.text("read_file", json!({ "sandbox": sandbox, "path": path }))?, edited(&word));
        Ok(())
    }

    fn run_in_a_sandbox(&self) -> Step {
        let word = word();
        let after_ms = chrono::Utc::now().timestamp_millis();
        let result = self.run(json!({ "command": format!("uname -n; echo {word}"), "sandbox": self.sandbox }))?;
        let stdout = format!("sandbox\n{word}\n");
        assert_eq!(result["stdout"], stdout);
        self.remember("job", Fact::Output { job: result["job"].clone(), stdout });
        self.remember("record", Fact::Recorded { word, after_ms });
        Ok(())
    }

    fn start_and_stop_a_job(&self) -> Step {
        // The timeout ends a job whose step was interrupted.
        let start = json!({ "command": "sleep 620 & echo ready; wait", "wait_for": "ready", "timeout_seconds": 100 });
        let job = &self.run(start)?["job"];
        self.call("control_job", json!({ "job": job, "signal": "TERM" }))?;
        assert_eq!(self.structure("read_job", json!({ "job": job }))?["status"], "killed");
        Ok(())
    }

    fn page_through_long_output(&self) -> Step {
        let result = self.run(json!({ "command": "seq 20000" }))?;
        assert!(result["stdout"].str().ends_with("\n20000\n"), "{result}");
        has(&self.text("read_job", json!({ "job": result["job"], "cursor": result["omitted_cursor"] }))?, "\n3000\n");
        Ok(())
    }

    fn type_into_a_terminal(&self) -> Step {
        let command = "read -p 'Name? ' name; echo hello $name";
        let job =
            &self.run(json!({ "command": command, "tty": true, "wait_for": "Name?", "timeout_seconds": 100 }))?["job"];
        self.call("control_job", json!({ "job": job, "input": format!("{}\n", self.name) }))?;
        has(&self.text("read_job", json!({ "job": job }))?, &format!("hello {}", self.name));
        Ok(())
    }

    fn share_and_download(&self) -> Step {
        let link = self.structure("share", json!({ "path": format!("{}/data", self.name), "minutes": 3 }))?;
        let url = link["url"].str();
        let content = self.name.repeat(10_000);
        self.remember("link", Fact::Link { url: url.into(), content: content.clone() });
        assert!(self.download(url)? == content);
        Ok(())
    }
}
