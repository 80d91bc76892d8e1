//! The OAuth server: the allowed flow, and each abuse with its reason.

use crate::support::flow::*;
use crate::support::server::send;
use crate::support::*;

#[test]
fn tokens_survive_a_restart_and_are_stored_only_as_hashes() {
    let mut server = Server::start();
    let (id, tokens) = {
        let flow = Flow::new(&server);
        (flow.id().to_owned(), flow.tokens())
    };
    server.restart();
    assert_eq!(try_access(&server, &tokens).status, 200);
    let renewed = Flow::of(&server, &id, CALLBACK).refresh(&tokens, &[]);
    assert_eq!(renewed.header("cache-control"), "no-store");
    assert_ne!(renewed.json["refresh_token"], tokens["refresh_token"]);
    for secret in [tokens["access_token"].str(), tokens["refresh_token"].str(), &server.token] {
        assert_eq!(run(std::process::Command::new("grep").args(["-rqF", secret]).arg(server.setup.dir.path())).code, 1);
    }
}

#[test]
fn a_wrong_or_missing_verifier_is_refused() {
    let server = Server::start();
    let flow = Flow::new(&server);
    let code = flow.code();
    for verifier in [&"x".repeat(43), "short", &"é".repeat(200), &flow.params["code_challenge"]] {
        flow.exchange(&code, &[("code_verifier", verifier)]).is(400, "invalid_grant", "code_verifier does not match");
    }
    flow.exchange(&code, &[("code_verifier", "")]).is(400, "invalid_request", "code_verifier is missing");
    assert_eq!(flow.exchange(&code, &[]).status, 200);
}

#[test]
fn pkce_cannot_be_plain_or_absent() {
    let server = Server::start();
    for (name, value, reason) in [
        ("code_challenge_method", "plain", "must be S256"),
        ("code_challenge_method", "", "must be S256"),
        ("code_challenge", "", "code_challenge is missing"),
        ("code_challenge", "x", "SHA-256"),
    ] {
        let flow = Flow::new(&server).with(name, value);
        for back in [returned(&flow.page()), returned(&flow.allow())] {
            assert_eq!((back["error"].as_str(), back.get("code")), ("invalid_request", None));
            has(&back["error_description"], reason);
        }
    }
}

#[test]
fn a_replayed_code_revokes_what_it_gave() {
    let server = Server::start();
    let flow = Flow::new(&server);
    let code = flow.code();
    let tokens = flow.exchange(&code, &[]).json;
    assert_eq!(try_access(&server, &tokens).status, 200);
    flow.exchange(&code, &[]).is(400, "invalid_grant", "already used");
    try_access(&server, &tokens).is(401, "invalid_token", "its code was used twice");
}

#[test]
fn a_code_raced_by_eight_requests_is_exchanged_once() {
    let server = Server::start();
    let flow = Flow::new(&server);
    let code = flow.code();
    assert_eq!(parallel(8, |_| flow.exchange(&code, &[]).status).iter().filter(|&&status| status == 200).count(), 1);
}

#[test]
fn a_changed_redirect_is_refused_and_never_followed() {
    let server = Server::start();
    let flow = Flow::new(&server);
    flow.exchange(&flow.code(), &[("redirect_uri", "https://claude.ai/other")]).is(
        400,
        "invalid_grant",
        "redirect_uri differs",
    );
    let flow = flow.with("redirect_uri", "https://evil.example/callback");
    for answer in [flow.page(), flow.allow()] {
        assert_eq!((answer.status, answer.header("location")), (400, ""));
        has(&answer.text, "not one that the client registered");
    }
}

#[test]
fn a_strangers_uri_gets_no_automatic_redirect() {
    let server = Server::start();
    let answer = Flow::registered(&server, "https://evil.example/cb").with("response_type", "token").page();
    assert_eq!((answer.status, answer.header("location")), (400, ""));
    has(&answer.text, "unsupported_response_type");
}

#[test]
fn another_clients_code_or_token_is_refused() {
    let server = Server::start();
    let flow = Flow::new(&server);
    let other = Flow::new(&server);
    other.exchange(&flow.code(), &[]).is(400, "invalid_grant", "another client");
    let tokens = flow.tokens();
    other.refresh(&tokens, &[]).is(400, "invalid_grant", "another client");
    assert_eq!(
        send(server.post("/revoke").form(&[("client_id", other.id()), ("token", tokens["access_token"].str())])).status,
        200
    );
    assert_eq!(try_access(&server, &tokens).status, 200);
}

#[test]
fn one_kind_of_token_is_no_other() {
    let server = Server::start();
    let flow = Flow::new(&server);
    let tokens = flow.tokens();
    for wrong in [tokens["refresh_token"].str(), &flow.code()] {
        try_access(&server, &json!({ "access_token": wrong })).is(401, "invalid_token", "not known");
    }
    flow.refresh(&json!({ "refresh_token": tokens["access_token"] }), &[]).is(400, "invalid_grant", "not known");
    assert_eq!(send(server.post(&format!("/mcp?access_token={}", server.token))).status, 401);
}

#[test]
fn a_scope_cannot_be_widened() {
    let server = Server::start();
    let flow = Flow::new(&server).with("scope", "prod:read");
    let tokens = flow.exchange(&flow.code(), &[("scope", "host")]).json;
    assert_eq!(tokens["scope"], "prod:read");
    for wider in ["host", "prod:read prod:write"] {
        flow.refresh(&tokens, &[("scope", wider)]).is(400, "invalid_scope", "cannot widen");
    }
    assert_eq!(flow.refresh(&tokens, &[]).json["scope"], "prod:read");
}

#[test]
fn an_unticked_scope_stays_out_however_the_client_asks() {
    let server = Server::start();
    let flow = Flow::new(&server).with("scope", "host prod:read offline_access");
    let tokens = flow.exchange(&returned(&flow.submit(PASSWORD, &["prod:read"], "allow"))["code"], &[]).json;
    assert_eq!(tokens["scope"], "prod:read");
    flow.refresh(&tokens, &[("scope", "host")]).is(400, "invalid_scope", "cannot widen");
    assert_eq!(flow.refresh(&tokens, &[("scope", "host prod:read offline_access")]).json["scope"], "prod:read");

    assert!(server.tools(tokens["access_token"].str()).is_empty());
    let answer = server.call_as(tokens["access_token"].str(), "run_command", json!({ "command": "touch ran" }));
    assert_eq!((answer.status, &answer.json["result"]["isError"]), (403, &json!(true)));
    has(answer.header("www-authenticate"), "error=\"insufficient_scope\"");
    has(answer.header("www-authenticate"), "scope=\"host prod:read\"");
    assert!(!server.file("ran").exists());
    has(&flow.submit(PASSWORD, &[], "allow").text, "Tick at least one");
}

#[test]
fn a_revoked_token_is_refused() {
    let server = Server::start();
    let flow = Flow::new(&server);
    let tokens = flow.tokens();
    assert_eq!(
        send(server.post("/revoke").form(&[("client_id", flow.id()), ("token", tokens["refresh_token"].str())])).status,
        200
    );
    try_access(&server, &tokens).is(401, "invalid_token", "the client revoked it");
    flow.refresh(&tokens, &[]).is(400, "invalid_grant", "revoked");

    let tokens = flow.tokens();
    has(&server.setup.cli(&["clients", "list"]).ok(), flow.id());
    server.setup.cli(&["clients", "revoke", flow.id()]).ok();
    try_access(&server, &tokens).is(401, "invalid_token", "the owner revoked");
    has(&server.setup.cli(&["clients", "list"]).ok(), "(no access)");
    server.setup.cli(&["clients", "revoke", "nobody"]).fails("there is no client nobody");
}

#[test]
fn an_expired_token_is_refused_and_its_job_survives() {
    let server = Setup::new("oauth.access_token_seconds = 3").start();
    let flow = Flow::new(&server);
    let tokens = flow.tokens();
    let started = server.call_as(
        tokens["access_token"].str(),
        "run_command",
        json!({ "command": "until [ -e go ]; do sleep 0.05; done; echo ok", "wait_seconds": 0 }),
    );
    eventually("the token expires", || try_access(&server, &tokens).status != 200);
    let refused = try_access(&server, &tokens);
    refused.is(401, "invalid_token", "has expired");
    has(refused.header("www-authenticate"), "error=\"invalid_token\"");
    server.put("go", "");
    let renewed = flow.refresh(&tokens, &[]).json;
    let job = &started.json["result"]["structuredContent"]["job"];
    assert_eq!(
        server.call_as(renewed["access_token"].str(), "read_job", json!({ "job": job })).json["result"]["structuredContent"]
            ["stdout"],
        "ok\n"
    );
}

#[test]
fn a_foreign_resource_is_refused() {
    let server = Server::start();
    assert_eq!(
        returned(&Flow::new(&server).with("resource", "https://other.example/mcp").page())["error"],
        "invalid_target"
    );
    let flow = Flow::new(&server);
    flow.exchange(&flow.code(), &[("resource", "https://other.example/mcp")]).is(
        400,
        "invalid_target",
        "issues tokens for",
    );
}

#[test]
fn guessing_is_throttled_and_the_owner_still_gets_in() {
    let server = Server::start();
    let flow = Flow::new(&server);
    let statuses: Vec<u16> = (0..12).map(|_| flow.submit("a guess", &["host"], "allow").status).collect();
    assert_eq!(statuses, [[401; 10].as_slice(), &[429; 2]].concat());
    // Over TCP, a forwarded address is only a claim.
    let claimed =
        server.post("/admin/sign-in").header("x-forwarded-for", "203.0.113.9").form(&[("password", PASSWORD)]);
    has(&send(claimed).text, "too many wrong guesses");
    let once = server.setup.cli(&["password", "once"]).ok();
    assert!(returned(&flow.submit(&once, &["host"], "allow")).contains_key("code"));
    assert_eq!(flow.submit(&once, &["host"], "allow").status, 429);
}

#[test]
fn a_generated_password_is_shown_once_and_can_be_changed_while_the_server_runs() {
    let mut setup = Setup::new("");
    setup.config = setup.config.replace("admin_password_file = \"password\"", "");
    let mut server = setup.start();
    let generated =
        server.log().lines().find_map(|line| line.strip_prefix("Admin password: ").map(str::to_owned)).unwrap();
    server.restart();
    assert!(!server.log().contains(&generated));
    let flow = Flow::new(&server);
    assert_eq!(flow.submit(&generated, &["host"], "allow").status, 303);

    run_with(&mut server.setup.command(&["password", "set"]), b"short\n").fails("at least 8");
    run_with(&mut server.setup.command(&["password", "set"]), "a new pässword\r\n".as_bytes()).ok();
    assert_eq!(flow.submit(&generated, &["host"], "allow").status, 401);
    assert_eq!(flow.submit("a new pässword", &["host"], "allow").status, 303);
    let db = rusqlite::Connection::open(server.setup.path("state/state.db")).unwrap();
    has(
        &db.query_row("SELECT value FROM settings WHERE key = 'admin_password'", [], |row| row.get::<_, String>(0))
            .unwrap(),
        "$argon2id$",
    );
}

#[test]
fn the_consent_page_shows_a_clients_words_as_text() {
    let server = Server::start();
    let client = register(
        &server,
        json!({ "client_name": "<script>x</script>\u{202e}", "redirect_uris": ["https://app.example/cb"] }),
    );
    let page =
        Flow::of(&server, client.json["client_id"].str(), "https://app.example/cb").with("state", "\"><b>").page();
    for part in
        ["&lt;script&gt;x&lt;/script&gt;\\u{202e}", "Unverified", "<strong>app.example</strong>", "&quot;&gt;&lt;b&gt;"]
    {
        has(&page.text, part);
    }
    has(page.header("content-security-policy"), "frame-ancestors 'none'");
    has(&Flow::registered(&server, "http://localhost/cb").page().text, "any program there can claim this name");
}

#[test]
fn consent_from_another_origin_is_refused() {
    let server = Server::start();
    for origin in ["https://evil.example", "http://127.0.0.1:1", "null"] {
        let answer = send(
            server
                .post("/authorize")
                .header("origin", origin)
                .form(&Flow::new(&server).with("password", PASSWORD).with("grant", "host").params),
        );
        assert_eq!(answer.status, 403);
        has(&answer.text, "was not sent from");
    }
}

#[test]
fn a_confidential_client_needs_its_secret() {
    let server = Server::start();
    let added = server.setup.cli(&["clients", "add", "--name", "By hand", "--redirect-uri", CALLBACK]).ok();
    let [id, secret] = [1, 3].map(|word| added.split_whitespace().nth(word).unwrap());
    let flow = Flow::of(&server, id, CALLBACK);
    let code = flow.code();
    for wrong in ["", "wrong"] {
        flow.exchange(&code, &[("client_secret", wrong)]).is(401, "invalid_client", "secret is wrong or missing");
    }
    let form = [("grant_type", "authorization_code"), ("code", &code), ("code_verifier", VERIFIER)];
    assert_eq!(send(server.post("/token").basic_auth(id, Some(secret)).form(&form)).status, 200);
}

#[test]
fn bad_registrations_are_refused() {
    let server = Server::start();
    for uris in [
        json!(["http://app.example/cb"]),
        json!(["javascript:alert(1)"]),
        json!([]),
        json!("x"),
        json!(vec![CALLBACK; 11]),
    ] {
        register(&server, json!({ "redirect_uris": uris })).is(400, "invalid_redirect_uri", "redirect_uris needs");
    }
    for body in ["", "[]", "{", &"[".repeat(20_000)] {
        send(server.post("/register").body(body.to_owned())).is(400, "invalid_client_metadata", "JSON object");
    }
    register(&server, json!({ "client_name": "x".repeat(40_000) })).is(413, "invalid_request", "over 32768 bytes");
}
