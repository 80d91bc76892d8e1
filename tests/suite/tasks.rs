//! Tasks and URL elicitation, which only a client that declares them gets.

use crate::support::passkey::Passkey;
use crate::support::server::{Answer, send};
use crate::support::*;

const SHORT_WAIT: &str = "limits.max_wait_seconds = 1";
const WAITS_FOR_GO: &str = "echo before; until [ -e go ]; do sleep 0.05; done; echo after; exit 3";

struct Client<'a> {
    server: &'a Server,
    token: String,
    capabilities: Value,
}

impl<'a> Client<'a> {
    fn new(server: &'a Server, capabilities: Value) -> Self {
        Self { server, token: server.token.clone(), capabilities }
    }

    fn with_tasks(server: &'a Server) -> Self {
        Self::new(server, json!({ "extensions": { "io.modelcontextprotocol/tasks": {} } }))
    }

    fn ask(&self, method: &str, params: Value) -> Answer {
        send(self.server.modern_request(method, params, self.capabilities.clone()).bearer_auth(&self.token))
    }

    #[track_caller]
    fn result(&self, method: &str, params: Value) -> Value {
        let answer = self.ask(method, params);
        assert!(answer.json["result"].is_object(), "{}", answer.text);
        answer.json["result"].clone()
    }

    #[track_caller]
    fn call(&self, tool: &str, arguments: Value) -> Value {
        self.result("tools/call", json!({ "name": tool, "arguments": arguments }))
    }

    /// The task of a deploy whose approval link the user has opened.
    #[track_caller]
    fn deploy_task(&self) -> Value {
        let mut opens_links = Client::with_tasks(self.server);
        opens_links.capabilities["elicitation"] = json!({ "url": {} });
        opens_links.answer(&opens_links.call("prod_deploy", json!({ "project": "app" })), "accept")
    }

    /// The deploy again, with the user's answer to what `asked` wanted.
    #[track_caller]
    fn answer(&self, asked: &Value, action: &str) -> Value {
        let params = json!({
            "name": "prod_deploy",
            "arguments": { "project": "app" },
            "requestState": asked["requestState"],
            "inputResponses": { "approval": { "action": action } },
        });
        self.result("tools/call", params)
    }

    #[track_caller]
    fn get(&self, task: &Value) -> Value {
        self.result("tasks/get", json!({ "taskId": task["taskId"] }))
    }

    /// The tool's result, once there is one.
    #[track_caller]
    fn finish(&self, task: &Value) -> Value {
        let mut latest = Value::Null;
        eventually("the task is completed", || {
            latest = self.get(task);
            latest["status"] == "completed"
        });
        latest["result"].take()
    }
}

pub fn protected(passkey: &Passkey) -> Production {
    let production = Production::new(&format!("approvers = [\"{}\"]", passkey.line()), "approval = true");
    production.push("one");
    production
}

pub fn approve_latest(production: &Production, passkey: &Passkey) {
    let status = production.ask("status project=app").ok();
    let job = production.ask(&format!("job job={} wait_seconds=0", status["recent"][0]["job"].str())).ok();
    production.ask(&passkey.approve(&job)).ok();
}

#[test]
fn a_command_that_outlasts_its_call_is_a_task_and_its_polls_stay_out_of_the_trail() {
    let server = Setup::new(SHORT_WAIT).start();
    let client = Client::with_tasks(&server);
    assert!(
        client.result("server/discover", json!({}))["capabilities"]["extensions"]["io.modelcontextprotocol/tasks"]
            .is_object()
    );
    let task = client.call("run_command", json!({ "command": WAITS_FOR_GO }));
    assert_eq!((task["resultType"].str(), task["status"].str()), ("task", "working"), "{task}");
    for _ in 0..3 {
        let polled = client.get(&task);
        assert_eq!((polled["status"].str(), &polled["createdAt"]), ("working", &task["createdAt"]));
    }
    server.put("go", "");
    let result = client.finish(&task);
    let facts = &result["structuredContent"];
    assert_eq!(
        (&result["isError"], &facts["exit_code"], facts["stdout"].str()),
        (&json!(false), &json!(3), "before\nafter\n")
    );
    has(task["statusMessage"].str(), facts["job"].str());
    let calls = server.trail(&["--event", "call"]);
    assert_eq!(calls.iter().map(|call| call["detail"]["tool"].str()).collect::<Vec<_>>(), ["run_command", "read_job"]);
}

#[test]
fn a_call_that_is_meant_to_return_early_is_no_task() {
    let server = Setup::new(SHORT_WAIT).start();
    let client = Client::with_tasks(&server);
    for (name, value) in
        [("wait_seconds", json!(0)), ("wait_for", json!("never")), ("tty", json!(true)), ("stdin", json!(""))]
    {
        let result = client.call("run_command", json!({ "command": WAITS_FOR_GO, name: value }));
        assert_eq!(result["structuredContent"]["status"], "running", "{name}: {result}");
    }
    assert_eq!(
        client.call("run_command", json!({ "command": "sleep 640 &" }))["structuredContent"]["status"],
        "exited"
    );
    assert_eq!(
        client.call("run_command", json!({ "command": WAITS_FOR_GO, "wait_seconds": 600 }))["resultType"],
        "task"
    );
    let plain = Client::new(&server, json!({})).call("run_command", json!({ "command": WAITS_FOR_GO }));
    assert_eq!(plain["structuredContent"]["status"], "running", "{plain}");
}

#[test]
fn cancelling_a_task_stops_its_command() {
    let server = Setup::new(SHORT_WAIT).start();
    let client = Client::with_tasks(&server);
    server.facts("sandbox_create", json!({ "name": "a" }));
    let task = client.call("run_command", json!({ "command": "sleep 641; true", "sandbox": "a" }));
    client.result("tasks/update", json!({ "taskId": task["taskId"], "inputResponses": {} }));
    assert_eq!(server.pids("sleep 641").len(), 1);
    client.result("tasks/cancel", json!({ "taskId": task["taskId"] }));
    assert_eq!(client.finish(&task)["structuredContent"]["status"], "killed");
    assert!(server.pids("sleep 641").is_empty());
    client.result("tasks/cancel", json!({ "taskId": task["taskId"] }));
}

#[test]
fn a_task_id_gives_no_right_and_names_nothing_but_a_job() {
    let server = Setup::new(SHORT_WAIT).start();
    let client = Client::with_tasks(&server);
    let task = client.call("run_command", json!({ "command": "sleep 642; true" }));
    let narrow = Client { token: server.new_token(&["--scope", "sandbox"]), ..Client::with_tasks(&server) };
    for method in ["tasks/get", "tasks/cancel"] {
        assert_eq!(narrow.ask(method, json!({ "taskId": task["taskId"] })).status, 403, "{method}");
        for id in ["x", "job::1", "job:000000000000:1", "job:gone.000000000000:1", "production:control:a:1"] {
            assert_eq!(client.ask(method, json!({ "taskId": id })).json["error"]["code"], -32602, "{method} {id}");
        }
    }
    assert_eq!(server.pids("sleep 642").len(), 1);
    server.press("pause", "");
    has(client.get(&task)["statusMessage"].str(), "paused");
    server.press("resume", "");
    assert_eq!(client.finish(&task)["structuredContent"]["reason"], "owner");
}

#[test]
fn a_deploy_that_waits_is_a_task_that_outlasts_a_restart_and_an_outage() {
    let passkey = Passkey::new("phone");
    let mut production = protected(&passkey);
    let mut server = production.with_server("");
    let task = Client::with_tasks(&server).deploy_task();
    assert_eq!(task["resultType"], "task", "{task}");
    has(task["statusMessage"].str(), &format!("{}/admin/approve/prod/", server.url));

    server.restart();
    let client = Client::with_tasks(&server);
    assert_eq!(client.get(&task)["statusMessage"], task["statusMessage"]);
    production.stop_sshd();
    let polled = client.get(&task);
    assert_eq!(polled["status"], "working");
    has(polled["statusMessage"].str(), "cannot be reached");
    production.start_sshd("");
    let sound = read(production.path("gate.toml"));
    write(production.path("gate.toml"), format!("a slip\n{sound}"));
    let polled = client.get(&task);
    assert_eq!(polled["status"], "working");
    has(polled["statusMessage"].str(), "configuration is broken");
    write(production.path("gate.toml"), sound);
    approve_latest(&production, &passkey);
    assert_eq!(client.finish(&task)["structuredContent"]["status"], "succeeded");
    assert_eq!(client.ask("tasks/get", json!({ "taskId": "production:prod:none:1" })).json["error"]["code"], -32602);
}

#[test]
fn a_slow_deploy_that_fails_is_a_completed_task_with_an_error_result() {
    let mut production = Production::new("", "");
    production.push("slow");
    let server = production.with_server(SHORT_WAIT);
    let client = Client::with_tasks(&server);
    let task = client.call("prod_deploy", json!({ "project": "app" }));
    write(production.path("jammed"), "");
    write(production.path("go"), "");
    let result = client.finish(&task);
    assert_eq!((&result["isError"], result["structuredContent"]["status"].str()), (&json!(true), "failed"), "{result}");
}

#[test]
fn the_approval_link_is_elicited_and_the_answer_never_deploys_again() {
    let passkey = Passkey::new("phone");
    let mut production = protected(&passkey);
    let server = production.with_server(SHORT_WAIT);
    let deploy = |client: &Client| client.call("prod_deploy", json!({ "project": "app" }));
    let link = deploy(&Client::new(&server, json!({ "elicitation": {} })))["structuredContent"]["approval_url"].clone();

    let client = Client::new(&server, json!({ "elicitation": { "url": {} } }));
    let asked = deploy(&client);
    let params = &asked["inputRequests"]["approval"]["params"];
    assert_eq!((asked["resultType"].str(), params["mode"].str(), &params["url"]), ("input_required", "url", &link));
    has(params["message"].str(), "Job app-");
    for action in ["decline", "cancel", "accept"] {
        has(client.answer(&asked, action)["content"][0]["text"].str(), link.str());
    }
    let mut both = Client::with_tasks(&server);
    both.capabilities["elicitation"] = json!({ "url": {} });
    has(both.answer(&asked, "decline")["content"][0]["text"].str(), link.str());
    let task = both.answer(&asked, "accept");

    approve_latest(&production, &passkey);
    assert_eq!(both.finish(&task)["structuredContent"]["status"], "succeeded");
    production.push("two");
    assert_eq!(client.answer(&asked, "accept")["structuredContent"]["status"], "succeeded");
    assert_eq!(production.ask("status project=app").ok()["recent"].as_array().unwrap().len(), 1);
    for (tool, project, state) in [
        ("prod_deploy", "app", &json!("x")),
        ("prod_deploy", "other", &asked["requestState"]),
        ("prod_rollback", "app", &asked["requestState"]),
    ] {
        let mixed_up = json!({ "name": tool, "arguments": { "project": project }, "requestState": state });
        assert_eq!(client.ask("tools/call", mixed_up).json["error"]["code"], -32602, "{tool} {project}");
    }
}

#[test]
fn cancelling_a_task_withdraws_its_request_for_approval() {
    let mut production = protected(&Passkey::new("phone"));
    let server = production.with_server("");
    let client = Client::with_tasks(&server);
    let task = client.deploy_task();
    client.result("tasks/cancel", json!({ "taskId": task["taskId"] }));
    assert_eq!(client.finish(&task)["structuredContent"]["status"], "denied");
}

#[test]
fn a_client_that_follows_tasks_and_opens_no_links_gets_the_approval_link_in_a_plain_result() {
    let mut production = protected(&Passkey::new("phone"));
    let server = production.with_server("");
    let result = Client::with_tasks(&server).call("prod_deploy", json!({ "project": "app" }));
    assert_eq!(result["resultType"], "complete", "{result}");
    has(result["content"][0]["text"].str(), &format!("{}/admin/approve/prod/", server.url));
}
