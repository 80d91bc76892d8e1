//! `doctor` passes on a sound setup, and names the cause and cure of each broken one.

use std::sync::atomic::{AtomicUsize, Ordering};

use crate::support::nginx::start_nginx;
use crate::support::site::{Request, Site, response, without_header};
use crate::support::*;

/// A server behind a TLS proxy, which `relay` plays.
fn behind(relay: impl Fn(Request, u16) -> Vec<u8> + Send + Sync + 'static) -> Server {
    let mut setup = Setup::new("");
    let port = setup.port;
    let site = Site::start(&["localhost"], move |request| relay(request, port));
    setup.config += &format!("public_url = \"https://localhost:{}\"", site.port);
    setup.env.push(("SSL_CERT_FILE".into(), write(setup.path("authority.pem"), &site.authority).display().to_string()));
    setup.start()
}

#[test]
fn a_sound_setup_passes_and_nothing_is_left_behind() {
    let mut production = Production::new("", "");
    production.push("one");
    write(production.path("app.log"), "");
    let server = production.with_server("");
    let db = rusqlite::Connection::open(server.setup.path("state/state.db")).unwrap();
    let query = "SELECT (SELECT count(*) FROM clients), (SELECT count(*) FROM grants), (SELECT count(*) FROM tokens), \
                 (SELECT count(*) FROM settings WHERE key LIKE 'once%')";
    let rows = || db.query_row(query, [], |row| <(i64, i64, i64, i64)>::try_from(row)).unwrap();
    let before = rows();
    let report = server.setup.cli(&["doctor"]).ok();
    let (warnings, passed): (Vec<&str>, Vec<&str>) = report.lines().partition(|line| line.starts_with("warn"));
    assert!(matches!(warnings[..], [only] if only.contains("Under `allow_gate_account`")), "{report}");
    let checks: Vec<&str> =
        passed.iter().map(|line| line.strip_prefix("ok    ").unwrap().split(':').next().unwrap()).collect();
    assert_eq!(
        checks,
        [
            "public URL",
            "connection",
            "401 challenge",
            "discovery documents",
            "registration",
            "token",
            "tool call",
            "isolation",
            "sandboxes",
            "disk",
            "network",
            "connections",
            "users",
            "gateway prod",
            "gateway prod, app",
            "gateway prod, app"
        ]
    );
    assert_eq!((rows(), server.sh("ls -A").as_str()), (before, ""));
}

#[test]
fn it_checks_tls() {
    let mut server = behind(|request, port| request.forward(port));
    has(&server.setup.cli(&["doctor"]).ok(), "TLS is valid");
    server.setup.env.clear();
    server.setup.cli(&["doctor"]).fails("Clients need a certificate for this name");
}

#[test]
fn it_passes_behind_the_nginx_of_the_manual() {
    let manual = include_str!("../../docs/configuration.md");
    let (block, _) = manual.split_once("```nginx").unwrap().1.split_once("```").unwrap();
    let mut setup = Setup::new("");
    let port = free_port();
    let block = block
        .replace("listen 443", &format!("listen 127.0.0.1:{port}"))
        .replace(":8750", &format!(":{}", setup.port))
        .replace("/etc/ssl/sandbox/fullchain.pem", "tls.pem")
        .replace("/etc/ssl/sandbox/key.pem", "tls.pem");
    let _nginx = start_nginx(&setup.path("nginx"), "localhost", port, &block);
    setup.config += &format!("public_url = \"https://localhost:{port}\"");
    setup.env.push(("SSL_CERT_FILE".into(), setup.path("nginx/tls.pem").display().to_string()));
    let report = setup.start().setup.cli(&["doctor"]).ok();
    has(&report, "TLS is valid");
    assert!(report.lines().all(|line| line.starts_with("ok")), "{report}");
}

#[test]
fn it_names_what_a_proxy_does_wrong() {
    type Relay = fn(Request, u16) -> Vec<u8>;
    let faults: [(Relay, &str); 6] = [
        (
            |request, port| {
                if request.head.contains("Claude-User") && request.path() == "/mcp" {
                    response(403, "", "bot")
                } else {
                    request.forward(port)
                }
            },
            "Allow the agent Claude-User",
        ),
        (
            |request, port| {
                Request {
                    head: String::from_utf8(without_header(request.head.as_bytes(), "authorization")).unwrap(),
                    ..request
                }
                .forward(port)
            },
            "drops the Authorization header",
        ),
        (|request, port| without_header(&request.forward(port), "www-authenticate"), "no WWW-Authenticate header"),
        (
            |request, port| {
                if request.path().starts_with("/.well-known") { response(404, "", "") } else { request.forward(port) }
            },
            "pass /.well-known/oauth-* on",
        ),
        (
            |request, port| {
                Request { head: request.head.replace("host: localhost", "host: upstream"), ..request }.forward(port)
            },
            "pass the Host header on",
        ),
        (|_, _| response(502, "", ""), "The proxy cannot reach the server"),
    ];
    for (relay, cure) in faults {
        behind(relay).setup.cli(&["doctor"]).fails(cure);
    }
}

/// The proxy answers as the server does when a pod fails after `sandbox_create` has returned. The sandbox's name goes
/// at once, and the reason is listed only when its claim has been removed.
#[test]
fn it_names_why_a_slow_sandbox_was_not_created() {
    let name = std::sync::OnceLock::new();
    let listings = AtomicUsize::new(0);
    let server = behind(move |request, port| {
        let call: Value = serde_json::from_slice(&request.body).unwrap_or_default();
        let result = match call["params"]["name"].as_str() {
            Some("sandbox_create") => {
                name.get_or_init(|| call["params"]["arguments"]["name"].clone());
                let starting = json!({ "name": name.get(), "state": "starting", "progress": "waiting for a node", "running_jobs": 0 });
                json!({ "structuredContent": starting })
            }
            Some("sandbox_list") if listings.fetch_add(1, Ordering::Relaxed) > 0 => {
                let failed = json!({ "name": name.get(), "reason": "the cluster cannot pull the image" });
                json!({ "structuredContent": { "sandboxes": [], "not_created": [failed] } })
            }
            _ => return request.forward(port),
        };
        response(200, "", &json!({ "result": result }).to_string())
    });
    server.setup.cli(&["doctor"]).fails("FAIL  sandboxes: the cluster cannot pull the image");
}

#[test]
fn it_names_a_wrong_public_url_and_a_port_other_than_443() {
    let mut server = Server::start();
    let base = server.setup.config.clone();
    for (url, cure) in [
        (format!("http://127.0.0.1:{}", free_port()), "that public_url is right"),
        (format!("http://localhost:{}", server.setup.port), "calls itself http://127.0.0.1"),
        // Loopback in a spelling that counts as a public host.
        (format!("https://[::ffff:127.0.0.1]:{}", free_port()), "claude.ai connects to port 443 only"),
    ] {
        server.setup.config = format!("{base}public_url = \"{url}\"");
        server.setup.cli(&["doctor"]).fails(cure);
    }
}

#[test]
fn it_notices_missing_isolation() {
    let mut setup = Setup::new("").for_ordinary_user();
    setup.args.push("--no-isolation".into());
    setup.start().setup.cli(&["doctor"]).fails("FAIL  isolation: the agent can read ");
}

#[test]
fn it_notices_a_key_with_too_many_rights_and_a_changed_host_key() {
    let mut production = Production::new("", "");
    let server = production.with_server("");
    let line = read(production.path("authorized_keys"));
    write(production.path("authorized_keys"), line.replace("restrict,", ""));
    server.setup.cli(&["doctor"]).fails("the key gets a terminal, port forwarding on production");
    write(production.path("authorized_keys"), format!("restrict {}", line.split_once("\" ").unwrap().1));
    server.setup.cli(&["doctor"]).fails("the key gets a shell on production");
    production.new_host_key();
    production.start_sshd("");
    server.setup.cli(&["doctor"]).fails("is not the pinned one");
}

#[test]
fn it_warns_of_a_proxy_that_refuses_large_requests() {
    let limited = |request: Request, port| {
        if request.body.len() > 1 << 20 { response(413, "", "") } else { request.forward(port) }
    };
    has(&behind(limited).setup.cli(&["doctor"]).ok(), "warn  large request: /mcp answered 413");
    assert!(!behind(|request, port| request.forward(port)).setup.cli(&["doctor"]).ok().contains("large request"));
}

#[test]
fn it_says_what_it_skips_without_a_configuration() {
    let server = Server::start();
    let mut doctor = std::process::Command::new(&server.setup.program);
    doctor.arg("--state-dir").arg(server.setup.path("state")).arg("doctor");
    has(&run(&mut doctor).ok(), "no configuration file");
}

#[test]
fn it_removes_its_client_when_its_output_is_closed() {
    let server = Server::start();
    let doctor = server.setup.command(&["doctor"]);
    let mut piped = std::process::Command::new("sh");
    piped.args(["-c", "\"$@\" | head -n 6", "-"]).arg(doctor.get_program()).args(doctor.get_args());
    assert_eq!(run(&mut piped).stderr, "");
    assert!(!server.setup.cli(&["clients", "list"]).ok().contains("doctor"));
}

#[test]
fn before_the_server_listens_it_says_to_start_it_and_wait() {
    let setup = Setup::new("");
    setup.cli(&["doctor"]).fails("no server has run with the state directory");
    // This makes the database, as the first moments of `serve` do.
    setup.cli(&["clients", "list"]).ok();
    setup.cli(&["doctor"]).fails("Run `mcp-sandbox serve`, and wait until it listens");
}
