//! The server's SSH client, against a real sshd, and what the gateway key is worth without the server.

use std::process::Command;

use crate::support::*;

const ACTIONS: &str = r#"
[actions.say]
description = "Print words"
argv = ["printf", "[%s]", "{word}", "n={count}"]
read_only = true
params.word = { pattern = "[a-z $();{}]+" }
params.count = { min = 1, max = 9, default = 2 }

[actions.flood]
description = "Print a lot"
argv = ["seq", "100000"]
read_only = true

[actions.nap]
description = "Take a while"
argv = ["sh", "-c", "touch $0/napping; sleep 3", "@ROOT@"]
read_only = true

[actions.purge]
description = "Change something"
argv = ["echo", "purged", "{what}"]
params.what = { one_of = ["cache", "all"] }
"#;

fn with_actions() -> (Production, Server) {
    let mut production = Production::new("", "");
    production.configure("", &ACTIONS.replace("@ROOT@", production.dir.path().to_str().unwrap()));
    let server = production.with_server("");
    (production, server)
}

fn logins(production: &Production) -> usize {
    production.sshd_log().matches("Accepted publickey").count()
}

#[test]
fn the_key_gives_no_shell_command_terminal_forwarding_or_sftp() {
    let (production, server) = with_actions();
    let ssh = |options: &[&str]| production.ssh("ssh", &server, options);
    let marker = production.path("marker");
    has(&run(ssh(&[]).arg("status project=app")).ok(), "\"state\":\"nothing\"");

    has(&run_with(&mut ssh(&["-T"]), format!("touch {}\n", marker.display()).as_bytes()).ok(), "\"protocol\":2");
    for command in [
        format!("touch {}", marker.display()),
        format!("status; touch {}", marker.display()),
        format!("scp -t {}", marker.display()),
    ] {
        assert_eq!(run(ssh(&[]).arg(command)).code, 77);
    }
    run(&mut ssh(&["-tt"])).fails("PTY allocation request failed");
    run(&mut ssh(&["-W", &format!("127.0.0.1:{}", production.port)])).fails("administratively prohibited");
    run(&mut ssh(&[
        "-N",
        "-oExitOnForwardFailure=yes",
        "-R",
        &format!("{}:127.0.0.1:{}", free_port(), production.port),
    ]))
    .fails("remote port forwarding failed");
    let upload = format!("put {} {}\n", production.path("gate.toml").display(), marker.display());
    // The gate's JSON refusal is all that sftp gets, and it takes the first four bytes of that for a length.
    run_with(&mut production.ssh("sftp", &server, &["-b", "-"]), upload.as_bytes()).fails("Received message too long");
    assert!(!marker.exists());
}

#[test]
fn the_owners_actions_become_tools_with_their_scopes() {
    let (_production, server) = with_actions();
    assert_eq!(
        server.facts("prod_action_say", json!({ "word": "a $(id); {count}" }))["output"],
        "[a $(id); {count}][n=2]"
    );
    assert_eq!(server.facts("prod_action_purge", json!({ "what": "cache" }))["output"], "purged cache\n");
    server.refuses("prod_action_say", json!({ "word": "UPPER" }), Kind::Invalid, "`word`");
    server.refuses("prod_action_say", json!({ "word": "a", "count": 10 }), Kind::Invalid, "from 1 to 9");

    let reader = server.new_token(&["--scope", "prod:read"]);
    let names: Vec<String> = server.tools(&reader).iter().map(|tool| tool["name"].str().replace("prod_", "")).collect();
    assert_eq!(names, ["status", "logs", "read_file", "job", "changes", "action_flood", "action_nap", "action_say"]);
    for (tool, arguments) in
        [("prod_deploy", json!({ "project": "app" })), ("prod_action_purge", json!({ "what": "all" }))]
    {
        assert_eq!(server.call_as(&reader, tool, arguments).status, 403);
    }
    assert_eq!(server.call_as(&server.new_token(&["--scope", "host"]), "prod_status", json!({})).status, 403);
}

#[test]
fn a_new_project_works_at_once_and_changes_no_schema() {
    let mut production = Production::new("", "");
    let server = production.with_server("");
    let tools = server.tools(&server.token);
    server.refuses("prod_status", json!({ "project": "new" }), Kind::Invalid, "app.");
    production.configure("", "[projects.new]\nstatus = [\"echo\", \"fine\"]");
    assert_eq!(server.facts("prod_status", json!({ "project": "new" }))["state"], "fine");
    assert_eq!(server.facts("prod_status", json!({}))["projects"][1]["project"], "new");
    assert_eq!(server.tools(&server.token), tools);
}

#[test]
fn it_connects_with_the_macs_that_nixos_allows() {
    let (mut production, server) = with_actions();
    production.start_sshd("Macs hmac-sha2-512-etm@openssh.com,hmac-sha2-256-etm@openssh.com,umac-128-etm@openssh.com");
    server.facts("prod_status", json!({}));
}

#[test]
fn far_more_than_ten_actions_share_one_connection() {
    let (production, server) = with_actions();
    (0..15).for_each(|_| drop(server.facts("prod_status", json!({}))));
    parallel(30, |_| server.facts("prod_status", json!({})));
    assert_eq!(logins(&production), 1);
}

#[test]
fn a_rekey_loses_no_output_and_keeps_the_connection() {
    let (mut production, server) = with_actions();
    match std::env::var("NEW_SSHD") {
        Ok(newer) => production.sshd_program = newer,
        Err(_) => skipped("the run against OpenSSH 10.5, as NEW_SSHD is not set; the system's sshd is used"),
    }
    production.start_sshd("RekeyLimit 16K\nLogLevel DEBUG1");
    for _ in 0..8 {
        let output = server.facts("prod_action_flood", json!({}))["output"].str().to_owned();
        assert!(
            output.starts_with("[… earlier output is cut …]\n")
                && output.ends_with("\n99999\n100000\n")
                && (23_000..25_000).contains(&output.len())
        );
    }
    assert!(production.sshd_log().matches("SSH2_MSG_NEWKEYS received").count() > 3);
    // One connection has the reads, and the other has brought the catalogue.
    assert_eq!(logins(&production), 2);
}

#[test]
fn with_production_down_the_server_starts_says_so_and_reconnects() {
    let (mut production, mut server) = with_actions();
    let tools = server.tools(&server.token);
    production.stop_sshd();
    server.refuses("prod_status", json!({}), Kind::Unsent, "Connection refused");
    server.restart();
    assert_eq!((server.sh("echo ok").as_str(), server.tools(&server.token)), ("ok\n", tools));
    server.refuses("prod_deploy", json!({ "project": "app" }), Kind::Unsent, "Nothing was sent");
    for _ in 0..2 {
        production.start_sshd("");
        server.facts("prod_status", json!({}));
    }
}

#[test]
fn a_connection_that_has_gone_silent_is_replaced() {
    let (production, server) = with_actions();
    server.facts("prod_status", json!({}));
    production.signal_connections("STOP");
    server.facts("prod_status", json!({}));
    assert_eq!(logins(&production), 2);
}

#[test]
fn a_connection_that_dies_before_the_reply_means_an_unknown_outcome() {
    let (production, server) = with_actions();
    parallel(2, |role| match role {
        0 => drop(server.refuses(
            "prod_action_nap",
            json!({}),
            Kind::OutcomeUnknown,
            "the outcome is unknown. A job that had started runs on: prod_status",
        )),
        _ => {
            eventually("the action runs", || production.path("napping").exists());
            production.signal_connections("KILL");
        }
    });
    server.facts("prod_status", json!({}));
}

#[test]
fn a_changed_host_key_or_an_unauthorized_key_is_named() {
    let (mut production, server) = with_actions();
    write(production.path("authorized_keys"), "");
    server.refuses("prod_status", json!({}), Kind::Unsent, "gateway key");
    production.new_host_key();
    production.start_sshd("");
    server.refuses("prod_status", json!({}), Kind::Unsent, "host key (SHA256:");
    assert_eq!(logins(&production), 0);
}

#[test]
fn rsa_and_ecdsa_keys_work_on_both_sides() {
    for kind in ["rsa", "ecdsa"] {
        let mut production = Production::new("", "");
        let mut setup = production.setup("");
        let key = production.path("other_key");
        run(Command::new("ssh-keygen").args(["-q", "-t", kind, "-N", "", "-f"]).arg(&key)).ok();
        let public = read(key.with_extension("pub"));
        setup.config = format!(
            "{}host_key = \"{}\"\nkey_file = \"{}\"",
            setup.config.split("host_key").next().unwrap(),
            public.trim(),
            key.display()
        );
        write(
            production.path("authorized_keys"),
            format!("{} {public}", read(production.path("authorized_keys")).split(" ssh-").next().unwrap()),
        );
        production.start_sshd(&format!("HostKey {}", key.display()));
        setup.start().facts("prod_status", json!({}));
    }
}

#[test]
fn a_server_and_a_gate_of_different_protocols_say_which_to_upgrade() {
    for (protocol, cure) in [(1, "upgrade mcp-sandbox-gate on prod"), (3, "upgrade this server")] {
        let mut production = Production::new("", "");
        let spoken = write(production.path("protocol"), protocol.to_string());
        let script = format!(
            "#!/bin/bash\nset -o pipefail\n{} \"$@\" | sed \"s/\\\"protocol\\\":2/\\\"protocol\\\":$(cat {})/\"\n",
            production::GATE,
            spoken.display()
        );
        production.program = vec![write_program(production.path("other-gate"), &script).display().to_string()];
        let server = production.with_server("");
        has(&server.setup.cli(&["doctor"]).stdout, cure);
        server.tools(&server.token);
        let unknown = || json!({ "project": "unknown" });
        has(server.refuses("prod_status", unknown(), Kind::Invalid, "`unknown`")["note"].str(), cure);
        // What both sides understand still works, so that a rollback never waits for an upgrade.
        assert_eq!(server.facts("prod_restart", json!({ "project": "app" }))["status"], "succeeded");

        write(spoken, "2");
        assert_eq!(server.refuses("prod_status", unknown(), Kind::Invalid, "`unknown`")["note"], Value::Null);
    }
}
