//! Other people's clients against the built server. The scripts are in `tests/clients`.

use std::net::TcpStream;
use std::path::Path;
use std::process::Command;

use crate::support::*;

/// A program with the server's details in its environment, and a home of its own.
pub fn client(program: &str, server: &Server, args: &[&str]) -> Command {
    let scripts = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/clients");
    assert!(scripts.join("node_modules").exists(), "the clients are not installed: run scripts/test");
    let home = server.setup.path("home");
    std::fs::create_dir_all(&home).unwrap();
    let mut command = Command::new(std::env::var(program.to_uppercase()).unwrap_or(program.into()));
    command.args(args).current_dir(scripts).env("HOME", home).env("FREE_PORT", free_port().to_string());
    command.env("SERVER_URL", &server.url).env("TOKEN", &server.token).env("PASSWORD", PASSWORD);
    command
}

#[test]
fn the_main_job_runs_from_sign_in_to_deploy() {
    let mut production = Production::new("", "");
    let port = free_port();
    production.push("first");
    let mut daemon = Command::new(format!("{}/git-daemon", production.git("git --exec-path")));
    daemon.args(["--export-all", "--enable=receive-pack", "--listen=127.0.0.1", &format!("--port={port}")]);
    let _daemon = Process::start(daemon.arg(format!("--base-path={}", production.dir.path().display())));
    eventually("the git server listens", || TcpStream::connect(("127.0.0.1", port)).is_ok());
    let url = format!("git://127.0.0.1:{port}/app.git");
    let config = production.path("gate.toml");
    write(&config, read(&config).replace(production.path("app.git").to_str().unwrap(), &url));

    let server = production.with_server(&format!("sandboxes.private_hosts = [\"127.0.0.1:{port}\"]"));
    let commit = run(client("node", &server, &["main-job.mjs"])
        .env("REPOSITORY", url)
        .env("PRODUCTION_DIR", production.dir.path()))
    .ok();
    assert_eq!((production.live().as_str(), production.runs()), ("answer-42", vec![commit]));
}

#[test]
fn chromiums_authenticator_approves_a_deploy() {
    let mut production = Production::new("", "approval = true");
    let far = format!("SELECT 1;{}DELETE FROM {};", " ".repeat(300), "x".repeat(200));
    write(production.path("clone/migrations/002.sql"), format!("{far}\nDROP TABLE users; -- \u{202e}<b>\n"));
    let commit = production.push("approved");
    let mut setup = production.setup("");
    // Passkeys need a host name.
    let url = format!("http://localhost:{}", setup.port);
    setup.args = vec!["--public-url".into(), url.clone()];
    let server = setup.start();
    run(client("node", &server, &["passkey.mjs"])
        .env("SERVER_URL", url)
        .env("GATE_CONFIG", production.path("gate.toml")))
    .ok();
    assert_eq!(production.runs(), [commit]);
    assert_eq!(server.trail(&["--event", "approval"]).len(), 3);
}

#[test]
fn the_typescript_client_of_the_2026_era() {
    assert_eq!(run(&mut client("node", &Server::start(), &["modern.mjs"])).ok(), "modern");
}

#[test]
fn the_typescript_client_finds_results_true_to_their_schemas() {
    let mut production = Production::new("", "approval = true");
    production.push("one");
    let declared = run(&mut client("node", &production.with_server(""), &["output-schemas.mjs"])).ok();
    assert_eq!(declared, "run_command read_job control_job prod_job prod_deploy");
}

#[test]
fn the_python_client_in_both_eras() {
    let printed = run(&mut client("python", &Server::start(), &["python_client.py"])).ok();
    assert_eq!(printed, "2026-07-28 python\n2025-11-25 python");
}

#[test]
fn mcp_remote() {
    assert_eq!(run(&mut client("node", &Server::start(), &["mcp-remote.mjs"])).ok(), "remote");
}

#[test]
fn the_inspector_in_strict_mode_in_both_eras() {
    let mut production = Production::new(
        "",
        "[actions.a]\ndescription = \"A\"\nargv = [\"echo\", \"{n}\"]\nparams.n = { min = 1, max = 2 }",
    );
    let server = production.with_server("");
    let url = format!("{}/mcp", server.url);
    let header = format!("Authorization: Bearer {}", server.token);
    for era in ["legacy", "modern"] {
        let args = [
            "node_modules/.bin/mcp-inspector",
            "--cli",
            &url,
            "--header",
            &header,
            "--protocol-era",
            era,
            "--method",
            "tools/list",
            "--strict",
        ];
        let ran = run(&mut client("node", &server, &args));
        assert_eq!(ran.stderr, "");
        has(&ran.ok(), "prod_action_a");
    }
}

#[test]
fn the_conformance_suite() {
    let printed = run(&mut client("node", &Server::start(), &["conformance.mjs"])).ok();
    println!("{printed}");
    assert_eq!(printed.lines().count(), 12);
}

#[test]
fn a_react_app_is_made_browsed_edited_and_shared() {
    run(&mut client("node", &Server::start(), &["sandbox-job.mjs"])).ok();
}

fn work(job: &str) {
    run_for(400, &mut client("node", &Server::start(), &["real-work.mjs", job]), b"").ok();
}

#[test]
fn the_agent_logs_in_to_django_and_checks_the_next_page() {
    work("login");
}

#[test]
fn the_agent_analyses_a_csv_over_four_cells_and_gets_the_chart() {
    work("analysis");
}

#[test]
fn the_agent_runs_a_projects_tests_from_its_source_distribution() {
    work("suite");
}
