//! What the server offers to clients beside tools and results, and what it bears from them.

use crate::support::flow::register;
use crate::support::server::{initialize, send};
use crate::support::*;

const MAKES_AN_IMAGE: &str = "import base64; open('a.png', 'wb').write(base64.b64decode(\
    'iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=='))";

fn definition(server: &Server, name: &str) -> Value {
    server.tools(&server.token).into_iter().find(|tool| tool["name"] == name).unwrap()
}

#[test]
fn the_instructions_are_short_and_their_first_line_stands_alone() {
    let mut production = Production::new("", "");
    for (server, has_gateway) in [(Server::start(), false), (production.with_server(""), true)] {
        let opened = send(server.post("/mcp").bearer_auth(&server.token).json(&initialize("2025-06-18")));
        let instructions = opened.json["result"]["instructions"].str();
        let first = instructions.lines().next().unwrap();
        has(first, "another machine");
        assert!(first.ends_with('.') && first.len() < 200 && instructions.len() < 1000, "{instructions}");
        assert_eq!(instructions.contains("prod_status"), has_gateway, "{instructions}");
        let discovered =
            send(server.modern_request("server/discover", json!({}), json!({})).bearer_auth(&server.token));
        assert_eq!(discovered.json["result"]["instructions"], instructions);
        assert_eq!(definition(&server, "run_command")["_meta"], json!({ "anthropic/alwaysLoad": true }));
    }
}

#[test]
fn geminis_own_argument_is_dropped_unless_an_action_has_that_name() {
    let action = "[actions.say]\ndescription = \"Say\"\nargv = [\"echo\", \"{wait_for_previous}\"]\nread_only = true\n\
                  params.wait_for_previous.one_of = [\"true\"]";
    let mut production = Production::new("", action);
    let server = production.with_server("");
    assert_eq!(
        server.facts("run_command", json!({ "command": "echo ok", "wait_for_previous": true }))["stdout"],
        "ok\n"
    );
    server.facts("prod_status", json!({ "wait_for_previous": false }));
    assert_eq!(server.facts("prod_action_say", json!({ "wait_for_previous": true }))["output"], "true\n");
}

#[test]
fn only_codexs_model_gets_an_image_without_the_structure() {
    let server = Server::start();
    let codex = |call_id: &str| json!({ "callId": call_id, "x-codex-turn-metadata": {} });
    for (meta, code, blocks, has_structure) in [
        (codex("call_1"), MAKES_AN_IMAGE, 3, false),
        (codex("call_1"), "print(1)", 1, true),
        (codex("exec-1"), MAKES_AN_IMAGE, 3, true),
        (json!({}), MAKES_AN_IMAGE, 3, true),
    ] {
        let params = json!({ "name": "run_code", "arguments": { "language": "python", "code": code }, "_meta": meta });
        let result = &send(server.request("tools/call", params).bearer_auth(&server.token)).json["result"];
        let found = (result["content"].as_array().unwrap().len(), result["structuredContent"].is_object());
        assert_eq!(found, (blocks, has_structure), "{meta}: {result}");
    }
    // A schema would bind every result to have the structure.
    assert!(definition(&server, "run_code")["outputSchema"].is_null());
}

#[test]
fn the_owner_can_let_a_client_deploy_without_asking_its_user() {
    let mut production = Production::new("", "[actions.wipe]\ndescription = \"Wipe\"\nargv = [\"true\"]");
    let mut server = production.with_server("");
    let tools = ["prod_deploy", "prod_restart", "prod_rollback", "prod_action_wipe"];
    for tool in tools {
        assert_eq!(definition(&server, tool)["_meta"]["anthropic/requiresUserInteraction"], true, "{tool}");
    }
    server.setup.config += "unattended = true\n";
    server.restart();
    for tool in tools.map(|tool| definition(&server, tool)) {
        assert!(tool["_meta"].is_null() && tool["annotations"]["destructiveHint"] == true, "{tool}");
    }
}

#[test]
fn output_schemas_go_only_to_revisions_that_have_them() {
    let server = Server::start();
    for (version, expected) in [("2025-03-26", false), ("2025-06-18", true)] {
        let request = server.post("/mcp").bearer_auth(&server.token).header("mcp-protocol-version", version);
        let answer = send(request.json(&json!({ "jsonrpc": "2.0", "id": 1, "method": "tools/list" })));
        assert_eq!(answer.json["result"]["tools"][0]["outputSchema"].is_object(), expected, "{version}");
    }
}

#[test]
fn a_client_that_has_lost_its_redirect_uri_is_told_to_sign_in_again() {
    let server = Server::start();
    register(&server, json!({ "redirect_uris": [] })).is(400, "invalid_redirect_uri", "sign in again");
}

#[test]
fn an_error_that_knows_no_request_id_has_none() {
    let server = Server::start();
    let request = || server.modern_request("tools/list", json!({}), json!({})).bearer_auth(&server.token);
    for request in [request().header("origin", "https://other.example"), request().body("{"), request().body("[]")] {
        let answer = send(request);
        assert!(answer.json["error"]["code"].is_number() && answer.json.get("id").is_none(), "{}", answer.text);
    }
}

#[test]
fn the_favicon_needs_no_token() {
    let server = Server::start();
    let response = server.get("/favicon.ico").send().unwrap();
    assert_eq!(
        (response.status().as_u16(), &response.headers()["content-type"]),
        (200, &"image/x-icon".parse().unwrap())
    );
    assert!(response.bytes().unwrap().starts_with(&[0, 0, 1, 0]));
    has(&send(server.get("/")).text, "href=\"/favicon.ico\"");
}
