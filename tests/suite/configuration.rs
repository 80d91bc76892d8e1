//! Bad configurations name their file, line and cure. Files as people save them work like clean ones.

use std::process::Command;

use crate::support::flow::Flow;
use crate::support::production::GATE;
use crate::support::*;

#[test]
fn a_bad_server_configuration_names_the_file_the_line_and_the_cure() {
    let gateway = "[gateways.prod]\naddress = \"prod.example.com\"\n";
    for (config, line, cure) in [
        ("\npublic_ulr = \"x\"".into(), 2, "unknown field `public_ulr`, expected one of `public_url`"),
        ("public_url = \"http://example.com\"".into(), 1, "OAuth needs https"),
        ("public_url = \"https://example.com/sub\"".into(), 1, "no path"),
        ("public_url = 'https://example.com\"'".into(), 1, "is not a host name"),
        ("listen = \"8750\"".into(), 1, "Write it like 127.0.0.1:8750"),
        ("listen = 127".into(), 1, "expected a string"),
        ("admin_password = \"hunter22\"".into(), 1, "admin_password_file"),
        ("[limits]\nmax_wait_seconds = 300".into(), 2, "Use 1 to 45"),
        (format!("\n{gateway}"), 2, "missing field `host_key`"),
        (format!("{gateway}host_key = \"SHA256:abc\""), 3, "Paste the line from"),
        ("[gateways.\"my prod\"]".into(), 1, "cannot start a tool's name"),
        ("[gateways.read]".into(), 1, "would clash"),
        ("sandboxes.private_hosts = [\"http://db.lan:80\"]".into(), 1, "with no scheme"),
        ("sandboxes.private_hosts = [\"db.lan:54e2\"]".into(), 1, "Write host or host:port"),
        ("sandboxes.private_hosts = [\"10.0.0.0/8\"]".into(), 1, "wildcard or range"),
        ("sandboxes.private_hosts = [\"5432\"]".into(), 1, "Write host or host:port"),
        ("a = [".to_owned(), 1, "expected"),
    ] {
        let setup = Setup { config, ..Setup::new("") };
        for command in [&["check-config", "--static"][..], &["serve"]] {
            let ran = setup.cli(command);
            has(&ran.stderr, &format!("config.toml:{line}: "));
            ran.fails(cure);
        }
    }
}

#[test]
fn only_the_static_check_passes_without_the_secrets() {
    let setup = Setup::new("public_url = \"https://mcp.example.com:8443\"");
    has(&setup.cli(&["check-config"]).stderr, "port 443 only");
    write(setup.path("password"), "\n");
    setup.cli(&["check-config"]).fails("must hold the admin password alone");
    std::fs::remove_file(setup.path("password")).unwrap();
    setup.cli(&["check-config"]).fails("cannot read");
    setup.cli(&["check-config", "--static"]).ok();
    assert!(!setup.path("state").exists());
}

#[test]
fn start_up_warns_of_a_port_that_claude_cannot_reach_and_stops_at_a_taken_one() {
    let server = Setup::new("public_url = \"https://mcp.example.com:8443\"").start();
    has(&server.log(), "claude.ai connects to port 443 only");
    server.setup.cli(&["serve"]).fails("choose another address with --listen");
}

#[test]
fn state_from_a_newer_release_is_refused_untouched() {
    let setup = Setup::new("");
    setup.cli(&["clients", "list"]).ok();
    rusqlite::Connection::open(setup.path("state/state.db")).unwrap().pragma_update(None, "user_version", 999).unwrap();
    setup.cli(&["serve"]).fails("a newer mcp-sandbox wrote it");
}

#[test]
fn files_as_people_save_them_work_like_clean_ones() {
    let mut production = Production::new("", "");
    let mut setup = production.setup("");
    let scanned = run(Command::new("ssh-keyscan").args(["-H", "-p", &production.port.to_string(), "127.0.0.1"]));
    let windows = |text: &str| format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let before_key = setup.config.split("host_key").next().unwrap();
    setup.config =
        windows(&format!("{before_key}key_file = 'key'\nhost_key = '''\n{}{}'''\n", scanned.stderr, scanned.stdout));
    write(setup.path("key"), windows(&read(setup.path("state/gateway_key"))));
    write(
        setup.path("password"),
        windows(&format!("{PASSWORD}\n\n")).encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<u8>>(),
    );
    write(production.path("gate.toml"), windows(&read(production.path("gate.toml"))));
    let server = setup.start();
    assert_eq!(server.facts("prod_status", json!({ "project": "app" }))["state"], "nothing");
    assert_eq!(Flow::new(&server).allow().status, 303);
}

#[test]
fn a_bad_gate_configuration_names_the_file_the_line_and_the_cure() {
    let directory = tempfile::tempdir().unwrap();
    let action = "[actions.a]\ndescription = \"x\"\nargv = [\"echo\", \"{p}\"]\n";
    for (config, line, cure) in [
        ("[projects.a]\nunti = \"a\"".into(), 2, "unknown field `unti`"),
        ("[projects.a]\nlogs = \"tail log\"".into(), 2, "expected a sequence"),
        ("[projects.a]\nlogs = []".into(), 2, "needs a program"),
        ("[projects.\"../a\"]".into(), 1, "cannot be a name"),
        ("\n[projects.a]\ndeploy = [\"x\"]".into(), 2, "`deploy` and `refs` go together"),
        ("[projects.a]\nrefs = [\"v*\"]\ndeploy = [\"x\", \"{revison}\"]".into(), 1, "the placeholder {revison}"),
        ("[projects.a]\nrepository = \"/r\"\nrefs = [\"main\"]\ndeploy = [\"x\"]".into(), 1, "like refs/heads/main"),
        ("approvers = [\"ssh-ed25519 AAAA\"]".into(), 1, "/admin/passkeys"),
        (action.to_owned(), 1, "the placeholder {p}"),
        (format!("{action}params.p = {{ min = 1 }}"), 4, "exactly one of"),
        (format!("{action}params.p = {{ pattern = \"a)|(b\" }}"), 4, "regex parse error"),
        (format!("{action}params.p = {{ min = 1, max = 2, default = 3 }}"), 4, "the default must be"),
    ] {
        let file = write(directory.path().join("gate.toml"), config);
        let ran = run(Command::new(GATE).arg("--config").arg(&file).arg("check"));
        has(&ran.stderr, &format!("gate.toml:{line}: "));
        ran.fails(cure);
        // The key's holder learns that it is broken, and not what is in it.
        let asked = run(Command::new(GATE).arg("--config").arg(&file));
        assert!(asked.code == 1 && asked.stdout.contains("configuration is broken") && !asked.stdout.contains(cure));
    }
}
