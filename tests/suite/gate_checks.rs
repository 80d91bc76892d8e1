//! `check`, and what `setup` refuses. The VM test `debian` runs `setup` in full.

use crate::support::*;

#[test]
fn each_fault_is_named_with_its_cure_by_check_and_by_doctor() {
    let mut production = Production::new("", "");
    production.push("one");
    let server = production.with_server("");
    has(&run(&mut production.gate(&["check"])).ok(), "warn  app: Under `allow_gate_account`");
    has(&run(&mut production.gate(&["check", "--live"])).ok(), "ok    app: It has fetched refs/heads/main");
    let windows = write_program(production.path("windows"), "#!/bin/sh\r\n").display().to_string();
    let bare = write_program(production.path("bare"), "echo\n").display().to_string();
    let plain = write(production.path("plain"), "").display().to_string();
    for (old, new, reason) in [
        (
            "{source}/deploy",
            "/srv/missing",
            "cannot start /srv/missing: No such file or directory (os error 2). Install it",
        ),
        ("{source}/deploy", "{source}/missing", "refs/heads/main has no missing. Commit it"),
        ("{source}/deploy", "./version", "git update-index --chmod=+x version"),
        ("{source}/deploy", &windows, "has Windows line endings"),
        ("{source}/deploy", &plain, "chmod 755"),
        ("{source}/deploy", &bare, "does not start with a line such as #!/bin/sh"),
        ("{source}/deploy", "sh\", \"/srv/missing.sh", "cannot read /srv/missing.sh"),
        ("{source}/deploy", "bash\", \"{source}/missing.sh", "has no missing.sh"),
        ("\"grep\"", "\"gerp\"", "`health`: there is no gerp in"),
        ("/app.git", "/typo.git", "check `repository`"),
        ("/public\"\n", "/typo\"\n", "`readable`"),
        ("env.ROOT", "socket = \"/run/missing.sock\"\nenv.ROOT", "Run `mcp-sandbox-gate setup`"),
        ("env.ROOT", "env_file = \"/missing.env\"\nenv.ROOT", "/missing.env does not exist"),
    ] {
        production.reconfigure(old, new);
        run(&mut production.gate(&["check", "--live"])).fails(reason);
        server.setup.cli(&["doctor"]).fails(reason);
        production.configure("", "");
    }
    assert!(production.runs().is_empty());

    let secrets = write(production.path("app.env"), "export KEY=value\n");
    production.configure("", &format!("unit = \"basic.target\"\nenv_file = \"{}\"", secrets.display()));
    production.reconfigure("{lines}", "200");
    let warned = run(&mut production.gate(&["check", "--live"])).ok();
    for part in ["which systemd ignores", "a search finds nothing older", "Every user can read"] {
        has(&warned, part);
    }
}

#[test]
fn setup_takes_only_one_bare_public_key() {
    let production = Production::new("", "user = \"gate-test-user\"");
    production.new_host_key();
    let key = read(production.path("host_key.pub"));
    let setup = |key: &str| run(&mut production.gate(&["setup", "--dry-run", &format!("--key={key}")]));
    for bad in [
        &format!("command=\"sh\" {key}"),
        &key.repeat(2),
        &key[..60],
        "ssh-ed25519 AAAA...",
        &read(production.path("host_key")),
    ] {
        setup(bad).fails("not one bare public key");
    }
    if !std::path::Path::new("/etc/systemd/system").exists() || std::path::Path::new("/etc/NIXOS").exists() {
        return skipped("the dry run needs a host with systemd's directories that is not NixOS");
    }
    let plan = setup(&format!(" {}\r\n", key.trim())).ok();
    for part in ["User=gate-test-user", "restrict,command=", &key[..60], "[gateways.prod]", "Nothing was changed"] {
        has(&plan, part);
    }
    assert!(!production.path("state").exists());
}

#[test]
fn on_a_terminal_too_an_unknown_git_host_fails_at_once() {
    let mut production =
        Production::new("", "git_env.GIT_SSH_COMMAND = \"ssh -F none -o UserKnownHostsFile=/dev/null\"");
    production.new_host_key();
    production.start_sshd("");
    production.reconfigure("repository = \"", &format!("repository = \"ssh://127.0.0.1:{}", production.port));
    let check = format!("{} --config {} check --live", production.program[0], production.path("gate.toml").display());
    run(std::process::Command::new("script").args(["-qec", &check, "/dev/null"])).fails("Host key verification failed");
}
