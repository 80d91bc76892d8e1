//! Claude Code, Codex and Gemini CLI themselves, against a scripted model. The scripts are in `tests/agents`.

use std::path::Path;
use std::process::Command;

use crate::support::passkey::Passkey;
use crate::support::*;
use crate::tasks::{approve_latest, protected};

const TOKEN_SECONDS: &str = "15";

/// Runs the calling test again, in a network namespace that has only loopback.
fn with_loopback_alone(test: impl FnOnce()) {
    if std::env::var_os("LOOPBACK_ALONE").is_some() {
        return test();
    }
    let mut again = Command::new("bwrap");
    again.args(["--dev-bind", "/", "/", "--unshare-net", "--die-with-parent"]).arg(std::env::current_exe().unwrap());
    again.args(["--exact", std::thread::current().name().unwrap()]).env("LOOPBACK_ALONE", "1");
    let output = again.output().unwrap();
    let printed = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && printed.contains("1 passed"), "{printed}");
}

/// Runs a script with an empty environment and a scratch home.
fn script(server: &Server, args: &[&str]) {
    let scripts = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/agents");
    assert!(scripts.join("node_modules").exists(), "the agent programs are not installed: run scripts/test");
    let home = server.setup.path("home");
    std::fs::create_dir_all(&home).unwrap();
    let mut node = Command::new(which::which(std::env::var("NODE").unwrap_or("node".into())).unwrap());
    node.args(args).current_dir(scripts).env_clear().env("HOME", home);
    run(node.env("SERVER_URL", &server.url).env("PASSWORD", PASSWORD)).ok();
}

fn signs_in_refreshes_works_and_deploys(program: &str) {
    let mut production = Production::new("", "");
    let commit = production.push("shipped");
    let mut setup = production.setup(&format!("oauth.access_token_seconds = {TOKEN_SECONDS}"));
    setup.config += "unattended = true\n";
    let server = setup.start();
    script(&server, &["main-job.mjs", program, TOKEN_SECONDS]);
    assert_eq!(production.runs(), [commit]);
    assert_eq!(server.trail(&["--event", "consent"]).len(), 1);
    assert!(!server.trail(&["--event", "token", "--grep", "refresh_token"]).is_empty());
}

#[test]
fn claude_code() {
    with_loopback_alone(|| signs_in_refreshes_works_and_deploys("claude"));
}

#[test]
fn codex() {
    with_loopback_alone(|| signs_in_refreshes_works_and_deploys("codex"));
}

#[test]
fn gemini_cli() {
    with_loopback_alone(|| signs_in_refreshes_works_and_deploys("gemini"));
}

#[test]
fn codex_calls_tools_from_javascript() {
    with_loopback_alone(|| script(&Server::start(), &["codex-javascript.mjs"]));
}

#[test]
fn claude_codes_terminal_follows_a_long_command_and_an_approval_without_its_model() {
    with_loopback_alone(|| {
        let passkey = Passkey::new("phone");
        let mut production = protected(&passkey);
        let server = production.with_server("limits.max_wait_seconds = 1");
        std::thread::scope(|scope| {
            let user = scope.spawn(|| script(&server, &["claude-terminal.mjs"]));
            while !user.is_finished() && !server.setup.path("home/approve-now").exists() {
                sleep(0.1);
            }
            if !user.is_finished() {
                approve_latest(&production, &passkey);
            }
        });
        assert_eq!(production.live(), "one");
        assert_eq!(server.trail(&["--event", "call", "--grep", "prod_deploy"]).len(), 1);
    });
}
