//! MCP over HTTP and stdio, in both eras, and what bad requests get.

use std::io::{Read, Write};
use std::net::TcpStream;

use reqwest::blocking::RequestBuilder;

use crate::support::server::{initialize, send};
use crate::support::*;

fn modern_params(mut params: Value) -> Value {
    params["_meta"] = json!({
        "io.modelcontextprotocol/protocolVersion": "2026-07-28",
        "io.modelcontextprotocol/clientCapabilities": {},
    });
    params
}

fn modern(server: &Server, method: &str) -> RequestBuilder {
    server.modern_request(method, json!({}), json!({})).bearer_auth(&server.token)
}

fn with_every_tool(production: &mut Production) -> Server {
    let setup =
        production.setup("github.api_url = \"http://127.0.0.1:1\"\ngithub.repos.\"o/r\".token_file = \"token\"");
    write(setup.path("token"), "unused");
    setup.start()
}

#[test]
fn each_2025_revision_initializes_with_any_accept_and_no_session() {
    let mut server = Server::start();
    for version in ["2025-03-26", "2025-06-18", "2025-11-25"] {
        let answer =
            send(server.post("/mcp").bearer_auth(&server.token).header("accept", "*/*").json(&initialize(version)));
        assert_eq!((answer.json["result"]["protocolVersion"].str(), answer.header("mcp-session-id")), (version, ""));
        assert_eq!(answer.json["result"]["serverInfo"]["name"], "mcp-sandbox");
    }
    server.restart();
    assert_eq!(server.sh("echo ok"), "ok\n");
    assert_eq!(send(server.get("/mcp").bearer_auth(&server.token)).status, 405);
}

#[test]
fn the_2026_revision_discovers_and_lists() {
    let server = Server::start();
    has(&send(modern(&server, "server/discover")).json["result"]["supportedVersions"].to_string(), "2026-07-28");
    let list = &send(modern(&server, "tools/list")).json["result"];
    assert_eq!(
        (&list["resultType"], list["ttlMs"].is_number(), &list["cacheScope"]),
        (&json!("complete"), true, &json!("private"))
    );
}

#[test]
fn claudes_mismatched_version_pair_is_served_and_no_other() {
    let server = Server::start();
    let params = modern_params(json!({ "name": "run_command", "arguments": { "command": "echo ok" } }));
    let answer = send(server.request("tools/call", params.clone()).bearer_auth(&server.token));
    assert_eq!(answer.json["result"]["structuredContent"]["stdout"], "ok\n", "{}", answer.text);
    let other = server.post("/mcp").bearer_auth(&server.token).header("mcp-protocol-version", "2025-06-18");
    assert_eq!(
        send(other.json(&json!({ "jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params }))).status,
        400
    );
}

#[test]
fn host_and_origin_checks_work_behind_a_proxy() {
    let server =
        Setup::new("public_url = \"https://mcp.example.com\"\nallowed_origins = [\"https://app.example/\"]").start();
    let with = |name, value| send(server.request("ping", json!({})).bearer_auth(&server.token).header(name, value));
    for (name, value, status) in [
        ("host", "mcp.example.com", 200),
        ("host", "MCP.example.com:443", 200),
        ("host", "evil.example", 403),
        ("origin", "https://chatgpt.com", 200),
        ("origin", "https://app.example", 200),
        ("origin", "http://localhost:6274", 200),
        ("origin", "https://claude.ai.evil.example", 403),
        ("origin", "null", 403),
    ] {
        assert_eq!(with(name, value).status, status, "{name}: {value}");
    }
}

#[test]
fn browser_clients_get_cors_but_the_owners_pages_do_not() {
    let server = Server::start();
    let preflight = |path: &str, origin| {
        let request =
            server.http.request(reqwest::Method::OPTIONS, format!("{}{path}", server.url)).header("origin", origin);
        send(
            request
                .header("access-control-request-method", "POST")
                .header("access-control-request-headers", "authorization,mcp-method"),
        )
    };
    let allowed = preflight("/mcp", "http://localhost:6274");
    assert_eq!(
        (allowed.header("access-control-allow-origin"), allowed.header("access-control-allow-headers")),
        ("http://localhost:6274", "authorization,mcp-method")
    );
    for (path, expected) in [("/mcp", ""), ("/token", "*"), ("/register", "*"), ("/authorize", ""), ("/admin", "")] {
        assert_eq!(preflight(path, "https://other.example").header("access-control-allow-origin"), expected, "{path}");
    }
    has(
        send(server.post("/mcp").header("origin", "https://claude.ai")).header("access-control-expose-headers"),
        "www-authenticate",
    );
}

#[test]
fn every_tool_definition_fits_every_client() {
    let mut production = Production::new(
        "",
        "[actions.df]\ndescription = \"Free space\"\nargv = [\"df\", \
         \"{at}\"]\nread_only = true\nparams.at.one_of = [\"/\"]",
    );
    let server = with_every_tool(&mut production);
    let tools = server.tools(&server.token);
    let whole = Value::from(tools.clone()).to_string();
    let own = tools.iter().filter(|tool| !tool["name"].str().contains("_action_"));
    let bytes = Value::from_iter(own.cloned()).to_string().len();
    assert!(bytes < 25_000, "{bytes} bytes, without the owner's actions");
    for banned in ["$ref", "anyOf", "oneOf", "allOf", "\"type\":[", "\"format\"", "\"app\""] {
        assert!(!whole.contains(banned), "{banned}");
    }
    let name = regex::Regex::new("^[a-zA-Z0-9_-]{1,64}$").unwrap();
    for tool in &tools {
        assert!(
            name.is_match(tool["name"].str())
                && !tool["title"].str().is_empty()
                && !tool["description"].str().is_empty(),
            "{tool}"
        );
    }
    let names: std::collections::BTreeSet<&str> = tools.iter().map(|tool| tool["name"].str()).collect();
    assert_eq!(names.len(), tools.len(), "two tools have the same name");
    assert_eq!(tools, server.tools(&server.token));
}

/// Clients cache the list, and programs are written against it. A deliberate addition updates the fixture.
#[test]
fn the_tool_list_equals_its_saved_copy() {
    let action = "[actions.say]\ndescription = \"Print words\"\nargv = [\"echo\", \"{word}\", \"{count}\", \"{to}\"]\n\
                  params.word = { pattern = \"[a-z]+\", description = \"What to say\" }\n\
                  params.count = { min = 1, max = 9, default = 2 }\nparams.to.one_of = [\"a\", \"b\"]";
    let mut production = Production::new("", action);
    let server = with_every_tool(&mut production);
    let listed = serde_json::to_string_pretty(&server.tools(&server.token)).unwrap() + "\n";
    let saved = read(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/tools.json"));
    if listed != saved {
        let copy = write(concat!(env!("CARGO_TARGET_TMPDIR"), "/tools.json"), &listed);
        let diff = similar::TextDiff::from_lines(&saved, &listed).unified_diff().to_string();
        panic!("{diff}\nIf this change is meant, run: cp {} tests/fixtures/tools.json", copy.display());
    }
}

#[test]
fn a_model_that_fills_in_every_field_gets_what_it_meant() {
    let server = Server::start();
    let job = server.start_job("", "sleep 630");
    let stop = json!({ "job": job, "input": "", "eof": false, "signal": "TERM" });
    assert_eq!(server.facts("control_job", stop)["status"], "killed");

    server.put("a", "1\n2\n3\n");
    let read = json!({ "path": "a", "offset": 2, "limit": 0, "byte_offset": 0, "sandbox": "" });
    assert_eq!(server.texts("read_file", read), ["2\n3\n"]);
    let list = json!({ "path": "", "depth": 0, "glob": "", "sandbox": "" });
    assert_eq!(server.texts("list_directory", list), ["file\t6\ta\n"]);
    server.facts("share", json!({ "path": "a", "port": 0, "upload": false, "minutes": 0, "sandbox": "" }));
    server.facts("sandbox_create", json!({ "name": "a", "template": "", "domains": [], "auto_stop_minutes": 0 }));
    let code = |network| json!({ "code": "print(1)", "language": "python", "sandbox": "a", "network": network });
    assert_eq!(server.facts("run_code", code("none"))["stdout"], "1\n");
    server.refuses("run_code", code("public"), Kind::Invalid, "sandbox_update");
}

#[test]
fn the_tool_reference_matches_the_tool_list() {
    let mut production = Production::new("", "");
    let server = with_every_tool(&mut production);
    let reference = include_str!("../../docs/tools.md");
    let row = regex::Regex::new(r"(?m)^\| `([a-z_]+)` \| (string|integer|number|boolean|object|array)(, required)? \|")
        .unwrap();
    let documented = reference.split("\n### `").skip(1).map(|section| {
        let arguments =
            row.captures_iter(section).map(|row| (row[1].to_owned(), row[2].to_owned(), row.get(3).is_some()));
        (section.split('`').next().unwrap().replace("<gateway>", "prod"), arguments.collect::<Vec<_>>())
    });
    let listed = server.tools(&server.token).into_iter().map(|tool| {
        let required = |name: &str| {
            tool["inputSchema"]["required"].as_array().is_some_and(|required| required.contains(&name.into()))
        };
        let arguments = tool["inputSchema"]["properties"]
            .as_object()
            .unwrap()
            .iter()
            .map(|(name, schema)| (name.clone(), schema["type"].str().to_owned(), required(name)));
        (tool["name"].str().to_owned(), arguments.collect::<Vec<_>>())
    });
    let documented: String = documented.map(|tool| format!("{tool:?}\n")).collect();
    let listed: String = listed.map(|tool| format!("{tool:?}\n")).collect();
    let diff = similar::TextDiff::from_lines(&documented, &listed);
    assert!(documented == listed, "{}", diff.unified_diff().context_radius(0).header("docs/tools.md", "tools/list"));
}

#[test]
fn arguments_are_coerced_and_unknown_ones_are_named() {
    let server = Server::start();
    let loose = json!({
        "command": "echo $N; test -t 0",
        "tty": "True",
        "wait_seconds": "900",
        "env": "{\"N\": 7}",
        "cwd": null,
    });
    let result = server.facts("run_command", loose);
    assert_eq!((&result["stdout"], &result["exit_code"]), (&json!("7\n"), &json!(0)));
    server.put("a", "1\n2\n3\n");
    assert_eq!(server.texts("read_file", json!({ "path": "a", "offset": "-2", "limit": 1.0 }))[0], "2\n");
    server.refuses(
        "run_command",
        json!({ "command": "touch ran", "timeout": 5 }),
        Kind::Invalid,
        "Unknown argument `timeout`. The known ones are: command, cwd,",
    );
    server.refuses(
        "edit_file",
        json!({ "path": "a", "edits": [{ "oldText": "1", "new": "x" }] }),
        Kind::Invalid,
        "old, new, all",
    );
    server.refuses("run_command", json!({}), Kind::Invalid, "`command`");
    server.refuses(
        "run_command",
        json!({ "command": "touch ran", "wait_seconds": "soon" }),
        Kind::Invalid,
        "`wait_seconds`",
    );
    assert!(!server.file("ran").exists());
    assert_eq!(server.call_as(&server.token, "nope", json!({})).json["error"]["code"], -32602);
}

#[test]
fn no_argument_value_causes_a_panic() {
    let server = Setup::new("limits = { calls_per_minute = 0, max_wait_seconds = 1 }").start();
    server.put("a", "1\n2\n");
    let job = server.run("true")["job"].clone();
    let odd = json!([i64::MIN, i64::MAX, u64::MAX, -1, 0, 1e308, 1e-9, "", "\0", "é", "~", "(", "18446744073709551615:18446744073709551615", true, [], [[]], {}, { "": "" }]);
    let usual =
        json!({ "command": "true", "path": "a", "content": "1\n", "job": job, "edits": [{ "old": "1", "new": "2" }] });
    // Those two would start an interpreter or a browser for each value.
    for tool in server
        .tools(&server.token)
        .into_iter()
        .filter(|tool| tool["name"] != "run_code" && tool["name"] != "sandbox_browse")
    {
        let required = tool["inputSchema"]["required"].as_array().cloned().unwrap_or_default();
        let names = tool["inputSchema"]["properties"].as_object().unwrap().keys();
        let base: Value = names
            .clone()
            .filter(|name| required.contains(&name.as_str().into()) || *name == "job")
            .map(|name| (name.clone(), usual.get(name).unwrap_or(&json!("x")).clone()))
            .collect();
        for (name, value) in names.flat_map(|name| odd.as_array().unwrap().iter().map(move |value| (name, value))) {
            let mut arguments = base.clone();
            arguments[name] = value.clone();
            let result = server.call(tool["name"].str(), arguments.clone()).to_string();
            assert!(!result.contains("mid-") && !result.contains("panic"), "{arguments}: {result}");
        }
    }
    assert!(!server.log().contains("panicked"), "{}", server.log());
}

#[test]
fn malformed_and_oversized_requests_get_protocol_errors() {
    let server = Server::start();
    let post = |body: Vec<u8>| {
        send(server.post("/mcp").bearer_auth(&server.token).header("content-type", "application/json").body(body))
    };
    for body in [&b""[..], b"{", b"null", b"\xff\xfe", b"{\"jsonrpc\":\"2.0\"}", &b"[".repeat(100_000)] {
        let answer = post(body.into());
        assert!(
            (400..500).contains(&answer.status) && answer.json["error"]["code"].is_number(),
            "{} {}",
            answer.status,
            answer.text
        );
    }
    let mut raw = TcpStream::connect(("127.0.0.1", server.setup.port)).unwrap();
    write!(
        raw,
        "POST /mcp HTTP/1.1\r\nhost: localhost\r\nauthorization: Bearer {}\r\ncontent-length: 99999999\r\n\r\n",
        server.token
    )
    .unwrap();
    let mut status = [0; 12];
    raw.read_exact(&mut status).unwrap();
    assert_eq!(&status, b"HTTP/1.1 413");
    server.texts("write_file", json!({ "path": "big", "content": "x".repeat(15 << 20) }));
    assert_eq!(server.file("big").metadata().unwrap().len(), 15 << 20);
}

#[test]
fn progress_goes_to_a_client_that_asks_and_rises() {
    let server = Server::start();
    let params = json!({
        "name": "run_command",
        "arguments": { "command": "sleep 3.5; echo ok" },
        "_meta": { "progressToken": "p" },
    });
    let answer = send(server.request("tools/call", params).bearer_auth(&server.token));
    let events: Vec<Value> =
        answer.text.lines().filter_map(|line| serde_json::from_str(line.strip_prefix("data:")?).ok()).collect();
    let (result, progress) = events.split_last().unwrap();
    assert_eq!(result["result"]["structuredContent"]["stdout"], "ok\n");
    assert!(
        progress.len() >= 2
            && progress.is_sorted_by(|a, b| a["params"]["progress"].as_f64() < b["params"]["progress"].as_f64()),
        "{}",
        answer.text
    );
}

#[test]
fn the_call_quota_says_when_to_try_again() {
    let server = Setup::new("limits.calls_per_minute = 2").start();
    (0..2).for_each(|_| drop(server.sh("true")));
    let refused = server.call("run_command", json!({ "command": "touch ran" }));
    let error = &refused["_meta"]["mcp-sandbox/error"];
    assert_eq!(error["kind"], "limit");
    let seconds = error["retry_after_seconds"].as_u64().unwrap();
    assert!((1..=30).contains(&seconds), "{error}");
    has(refused["content"][0]["text"].str(), &format!("{seconds} s"));
    assert!(!server.file("ran").exists());
    assert_eq!(
        server.call_as(&server.new_token(&["--scope", "host"]), "list_directory", json!({})).json["result"]["isError"],
        false
    );
}

#[test]
fn sigterm_hands_back_the_job_and_leaves_no_process() {
    let mut server = Server::start();
    let health = send(server.get("/health")).json;
    assert_eq!(health.as_object().unwrap().keys().collect::<Vec<_>>(), ["status", "uptime_seconds", "runner", "store"]);
    assert_eq!(health["status"], "ok");
    let (result, family) = std::thread::scope(|scope| {
        let call = scope.spawn(|| server.run("sleep 4321; true"));
        eventually("the command runs", || !server.pids("sleep 4321").is_empty());
        let family = descendants(server.pid());
        signal(server.pid(), "TERM");
        (call.join().unwrap(), family)
    });
    assert_eq!(result["status"], "running");
    assert_eq!(server.stop("TERM"), Some(0));
    eventually("all have ended", || processes().iter().all(|(pid, ..)| family.iter().all(|member| member.0 != *pid)));
}

#[test]
fn stdio_works_alone_and_beside_a_server_whose_jobs_it_shares() {
    let over_stdio = |setup: &Setup, tool: &str, arguments: Value| {
        setup.call_over_stdio(tool, arguments)["structuredContent"].take()
    };
    let setup = Setup::new("");
    let secret = json!({ "command": format!("cat {}", setup.path("password").display()) });
    has(over_stdio(&setup, "run_command", secret)["stderr"].str(), "No such file");
    let server = setup.start();
    let job = over_stdio(
        &server.setup,
        "run_command",
        json!({ "command": "echo started; sleep 999", "wait_for": "started" }),
    )["job"]
        .clone();
    assert_eq!(server.facts("read_job", json!({ "job": job, "wait_seconds": 0 }))["status"], "running");
    assert_eq!(server.trail(&["--client", "stdio", "--event", "call"]).len(), 2);
}

/// The Python client sends its headers and its body apart, and goes on to use the same connection.
#[test]
fn a_refusal_that_comes_before_the_body_says_that_the_connection_ends() {
    use std::io::{BufRead, Write};
    let server = Server::start();
    let mut connection = std::net::TcpStream::connect(("127.0.0.1", server.setup.port)).unwrap();
    connection.write_all(b"POST /mcp HTTP/1.1\r\nhost: localhost\r\ncontent-length: 2\r\n\r\n").unwrap();
    let lines = std::io::BufReader::new(connection).lines().map(Result::unwrap);
    let head: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
    assert!(head[0].contains("401") && head.contains(&"connection: close".into()), "{head:?}");
}
