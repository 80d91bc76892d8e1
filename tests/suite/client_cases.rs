//! The requests of real clients, replayed. Each is one that has broken a similar server.

use crate::support::flow::*;
use crate::support::server::send;
use crate::support::site::{Site, response};
use crate::support::*;

const CLAUDE: &str = "https://claude.ai/oauth/mcp-oauth-client-metadata";
const HOSTS: [&str; 4] = ["claude.ai", "chatgpt.com", "vscode.dev", "app.example"];

/// A server that fetches the documents of `HOSTS` from a stand-in.
fn with_documents(answer: impl Fn(&str) -> Vec<u8> + Send + Sync + 'static) -> (Server, Site) {
    let site = Site::start(&HOSTS, move |request| answer(request.path()));
    let pins: String = HOSTS.iter().map(|host| format!("\"{host}\" = \"127.0.0.1:{}\"\n", site.port)).collect();
    let mut setup = Setup::new(&format!("[oauth.document_hosts]\n{pins}"));
    setup.env.push(("SSL_CERT_FILE".into(), write(setup.path("authority.pem"), &site.authority).display().to_string()));
    (setup.start(), site)
}

fn serving(document: Value) -> (Server, Site) {
    with_documents(move |_| response(200, "", &document.to_string()))
}

#[test]
fn claude_registers_with_a_secret_and_posts_it() {
    let server = Server::start();
    let client =
        register(&server, json!({ "redirect_uris": [CALLBACK], "token_endpoint_auth_method": "client_secret_post" }));
    assert_eq!((client.status, &client.json["client_secret_expires_at"]), (201, &json!(0)));
    let flow = Flow::of(&server, client.json["client_id"].str(), CALLBACK);
    assert_eq!(flow.exchange(&flow.code(), &[("client_secret", client.json["client_secret"].str())]).status, 200);
}

#[test]
fn public_clients_register_and_get_no_secret_and_no_null() {
    let server = Server::start();
    let cursor = [
        "cursor://anysphere.cursor-mcp/oauth/callback",
        "https://www.cursor.com/agents/mcp/oauth/callback",
        "http://localhost:8787/callback",
    ];
    for uris in [
        &cursor[..],
        &cursor[1..2],
        &["http://127.0.0.1:33418/"],
        &["https://chatgpt.com/connector_platform_oauth_redirect"],
    ] {
        let metadata = json!({
            "redirect_uris": uris,
            "token_endpoint_auth_method": "none",
            "scope": "",
            "grant_types": ["authorization_code", "urn:ietf:params:oauth:grant-type:device_code"],
            "logo_uri": null,
        });
        let client = register(&server, metadata);
        assert_eq!(
            (client.status, &client.json["redirect_uris"], client.json.get("client_secret")),
            (201, &json!(uris), None)
        );
        let flow = Flow::of(&server, client.json["client_id"].str(), uris[0])
            .with("ui_locales", "de")
            .with("prompt", "consent");
        let tokens = flow.tokens();
        for reply in [&client.json, &tokens, &flow.refresh(&tokens, &[]).json] {
            assert!(
                reply.as_object().unwrap().values().all(|value| !value.is_null()) && reply.get("error").is_none(),
                "{reply}"
            );
        }
    }
}

#[test]
fn a_loopback_redirect_may_use_any_port_but_no_other_path_or_host() {
    let server = Server::start();
    for (registered, used) in [
        ("http://127.0.0.1:33418/", "http://127.0.0.1:50001/"),
        ("http://localhost/callback", "http://localhost:50002/callback"),
    ] {
        let flow = Flow::registered(&server, registered).with("redirect_uri", used);
        assert_eq!(flow.page().status, 200);
        assert!(flow.allow().header("location").starts_with(&format!("{used}?code=")));
    }
    for other in ["http://localhost:50002/other", "http://127.0.0.1:50002/callback"] {
        assert_eq!(
            Flow::registered(&server, "http://localhost/callback").with("redirect_uri", other).page().status,
            400
        );
    }
}

#[test]
fn claudes_document_may_list_a_grant_that_is_not_offered() {
    let bearer = "urn:ietf:params:oauth:grant-type:jwt-bearer";
    let (server, site) = serving(json!({
        "client_id": CLAUDE,
        "client_name": "Claude, fetched",
        "redirect_uris": [CALLBACK],
        "grant_types": ["authorization_code", bearer],
        "token_endpoint_auth_method": "none",
    }));
    let flow = Flow::of(&server, CLAUDE, CALLBACK);
    has(&flow.page().text, "Claude, fetched");
    assert_eq!(try_access(&server, &flow.tokens()).status, 200);
    flow.token(&[("grant_type", bearer)]).is(400, "unsupported_grant_type", "authorization_code");
    assert_eq!(site.seen.lock().unwrap().len(), 1, "the document is cached");
}

#[test]
fn chatgpts_document_prefers_a_signed_jwt_and_is_taken_as_public() {
    let id = "https://chatgpt.com/oauth/abc/client.json?v=2";
    let uri = "https://chatgpt.com/connector_platform_oauth_redirect";
    let (server, _site) = serving(json!({
        "client_id": id,
        "client_name": "Fetched",
        "redirect_uris": [uri],
        "token_endpoint_auth_method": "private_key_jwt",
        "token_endpoint_auth_methods_supported": ["none", "private_key_jwt"],
    }));
    let flow = Flow::of(&server, id, uri);
    has(&flow.page().text, "Fetched");
    assert_eq!(try_access(&server, &flow.tokens()).status, 200);
}

#[test]
fn the_vendors_get_in_while_their_documents_cannot_be_fetched() {
    let (server, _site) = with_documents(|_| response(403, "", "blocked"));
    for (id, uri) in [
        (CLAUDE, CALLBACK),
        (CLAUDE, "https://claude.com/api/mcp/auth_callback"),
        ("https://claude.ai/oauth/claude-code-client-metadata", "http://localhost:50002/callback"),
        ("https://chatgpt.com/oauth/client.json", "https://chatgpt.com/connector_platform_oauth_redirect"),
        ("https://chatgpt.com/oauth/codex/x1/client.json", "http://127.0.0.1:1455/callback/x1"),
        ("https://vscode.dev/oauth/client-metadata.json", "http://127.0.0.1:33418/"),
    ] {
        assert_eq!(try_access(&server, &Flow::of(&server, id, uri).tokens()).status, 200, "{id}");
        assert_eq!(Flow::of(&server, id, "https://evil.example/").page().status, 400);
    }
}

#[test]
fn a_document_fetch_is_bounded_and_checked() {
    let (server, site) = with_documents(|path| {
        let mut document = json!({
            "client_id": format!("https://app.example{path}"),
            "client_name": "App",
            "redirect_uris": [CALLBACK],
        });
        match path {
            "/moved" => return response(302, "location: /good\r\n", ""),
            "/html" => return response(200, "", "<html>"),
            "/slow" => sleep(8.0),
            "/huge" => document["padding"] = "x".repeat(20_000).into(),
            "/other" => document["client_id"] = "https://app.example/good".into(),
            "/nameless" => document["client_name"] = Value::Null,
            "/secret" => document["token_endpoint_auth_method"] = "client_secret_basic".into(),
            _ => {}
        }
        response(200, "", &document.to_string())
    });
    for (path, reason) in [
        ("moved", "answered 302"),
        ("html", "not JSON"),
        ("slow", "did not answer in 5 s"),
        ("huge", "over 16384 bytes"),
        ("other", "not its own URL"),
        ("nameless", "no client_name"),
        ("secret", "does not allow"),
    ] {
        let page = Flow::of(&server, &format!("https://app.example/{path}"), CALLBACK).page();
        assert_eq!(page.status, 400);
        has(&page.text, reason);
    }
    // The same stand-in, under names that the owner has not pinned.
    for host in ["127.0.0.1", "localhost"] {
        has(
            &Flow::of(&server, &format!("https://{host}:{}/good", site.port), CALLBACK).page().text,
            "has no public address",
        );
    }
    assert!(!site.seen.lock().unwrap().iter().any(|line| line.contains("/good")));
    has(&Flow::of(&server, "https://app.example/good", CALLBACK).page().text, "<strong>app.example</strong>");
}

#[test]
fn an_authorized_client_outlasts_a_restart_and_a_full_table() {
    let mut server = Server::start();
    let flow = Flow::new(&server);
    flow.tokens();
    let known = flow.id().to_owned();
    let stranger = Flow::new(&server).id().to_owned();
    server.restart();
    // Registration is throttled, so the bulk of the flood is put in directly.
    let db = rusqlite::Connection::open(server.setup.path("state/state.db")).unwrap();
    let flood = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 5000)
                 INSERT INTO clients (id, kind, name, redirect_uris, created) SELECT i, 'registered', 'x', '[]', unixepoch() FROM n";
    db.execute(flood, []).unwrap();
    let refused = (0..2000)
        .map(|_| register(&server, json!({ "redirect_uris": [CALLBACK] })))
        .find(|answer| answer.status != 201);
    refused.unwrap().is(429, "temporarily_unavailable", "Try again in");
    assert_eq!(
        db.query_row("SELECT count(*) FROM clients WHERE authorized IS NULL", [], |row| row.get::<_, i64>(0)),
        Ok(5000)
    );

    assert_eq!(Flow::of(&server, &known, CALLBACK).page().status, 200);
    let unknown = Flow::of(&server, &stranger, CALLBACK);
    has(&unknown.page().text, "Remove this server from the client, add it again");
    unknown.exchange("x", &[]).is(401, "invalid_client", "Register again");
}

#[test]
fn consent_and_denial_both_return_state_and_the_issuer() {
    let server = Server::start();
    let flow = Flow::new(&server);
    let issuer = send(server.get("/.well-known/oauth-authorization-server")).json;
    let allowed = returned(&flow.allow());
    let denied = returned(&flow.submit("", &[], "deny"));
    assert!(allowed.contains_key("code") && !denied.contains_key("code"));
    assert_eq!(denied["error"], "access_denied");
    for back in [allowed, denied] {
        assert_eq!((back["state"].as_str(), back["iss"].as_str()), ("st&te", issuer["issuer"].str()));
    }
    assert_eq!(issuer["authorization_response_iss_parameter_supported"], true);
}

#[test]
fn the_consent_pages_headers_let_popups_and_redirects_work() {
    let server = Server::start();
    let page = Flow::new(&server).page();
    assert!(!page.header("content-security-policy").contains("form-action"));
    assert_eq!((page.header("cross-origin-opener-policy"), page.header("referrer-policy")), ("", "same-origin"));
}

#[test]
fn resource_may_be_absent_repeated_or_loosely_written() {
    let server = Setup::new("public_url = \"https://mcp.example.com\"").start();
    for resource in [
        "",
        "https://mcp.example.com",
        "https://mcp.example.com/",
        "https://mcp.example.com/mcp/",
        "HTTPS://MCP.Example.com:443/mcp?v=2",
    ] {
        let flow = Flow::new(&server).with("resource", resource);
        let form = [
            ("grant_type", "authorization_code"),
            ("client_id", flow.id()),
            ("code", &flow.code()),
            ("code_verifier", VERIFIER),
            ("resource", resource),
            ("resource", resource),
        ];
        assert_eq!(try_access(&server, &send(server.post("/token").form(&form)).json).status, 200, "{resource}");
    }
}

#[test]
fn the_two_documents_agree_to_the_byte() {
    let server = Server::start();
    let issuer = send(server.get("/.well-known/oauth-authorization-server")).json;
    for path in ["/.well-known/oauth-protected-resource", "/.well-known/oauth-protected-resource/mcp"] {
        let resource = send(server.get(path));
        assert_eq!(
            (resource.json["resource"].str(), &resource.json["authorization_servers"][0]),
            (&*format!("{}/mcp", server.url), &issuer["issuer"])
        );
        assert!(!resource.text.contains("offline_access"));
    }
    has(&issuer["scopes_supported"].to_string(), "offline_access");
    assert_eq!(
        issuer["token_endpoint_auth_methods_supported"],
        json!(["none", "client_secret_post", "client_secret_basic"])
    );
}

#[test]
fn parallel_refreshes_all_work_and_a_late_one_revokes_the_grant() {
    let server = Setup::new("oauth.refresh_grace_seconds = 5").start();
    let flow = Flow::new(&server).with("scope", "host");
    let first = flow.tokens();
    assert_eq!(first["expires_in"], 3600);
    let mut results = parallel(5, |_| flow.refresh(&first, &[]).json);
    sleep(2.0);
    results.push(flow.refresh(&first, &[]).json);
    for tokens in results.iter().chain([&first]) {
        assert_eq!((try_access(&server, tokens).status, flow.refresh(tokens, &[]).status), (200, 200));
    }
    sleep(3.1);
    flow.refresh(&first, &[]).is(400, "invalid_grant", "already replaced");
    try_access(&server, &results[0]).is(401, "invalid_token", "revoked");
}

#[test]
fn the_401_comes_before_every_other_check() {
    let server = Server::start();
    let challenge = format!(
        "Bearer resource_metadata=\"{}/.well-known/oauth-protected-resource/mcp\", \
         scope=\"host sandbox git github prod:read prod:write\"",
        server.url
    );
    for request in [
        server.post("/mcp"),
        server.get("/mcp"),
        server.post("/mcp").header("content-type", "application/octet-stream").header("accept", "*/*"),
        server.post("/mcp").header("origin", "https://claude.ai").header("user-agent", "Claude-User"),
    ] {
        let answer = send(request);
        assert_eq!((answer.status, answer.header("www-authenticate")), (401, &*challenge));
    }
}
