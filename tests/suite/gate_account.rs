//! The gate's account can write the ledgers, so it runs no project's code unless the owner says so.

use crate::support::*;

const ACTION: &str = "[actions.flush]\ndescription = \"Flush.\"\nargv = [\"touch\", \"ROOT/flushed\"]";

fn without_users() -> Production {
    let production = Production::new("", "");
    production.configure("", &ACTION.replace("ROOT", production.dir.path().to_str().unwrap()));
    production.require_helpers();
    production
}

#[test]
fn without_a_helper_nothing_runs_and_the_refusal_names_the_step_to_take() {
    let production = without_users();
    production.push("one");
    for request in ["deploy project=app", "restart project=app", "logs project=app", "flush"] {
        let reply = production.ask(request);
        assert_ne!(reply.code, 0, "{request}: {}", reply.json);
        has(&reply.json.to_string(), "must run `mcp-sandbox-gate setup`");
    }
    assert!(!production.ask("status project=app").json.to_string().contains("nothing\""));
    assert!(["runs", "app.log", "flushed"].iter().all(|file| !production.path(file).exists()));
    run(&mut production.gate(&["check"])).fails("mcp-sandbox-gate setup");

    production.reconfigure("state_dir", "allow_gate_account = true\nstate_dir");
    production.reconfigure("deploy = [", "deploy = [\"sudo\", ");
    has(&run(&mut production.gate(&["check"])).ok(), "warn  app: ");
}

#[test]
fn setup_gives_each_project_and_action_a_user_of_its_own() {
    if !std::path::Path::new("/etc/systemd/system").exists() || std::path::Path::new("/etc/NIXOS").exists() {
        return skipped("the dry run needs a host with systemd's directories that is not NixOS");
    }
    let production = without_users();
    production.new_host_key();
    let key = format!("--key={}", read(production.path("host_key.pub")));
    let plan = run(&mut production.gate(&["setup", "--dry-run", &key])).ok();
    has(&plan, "User=gate-app");
    has(&plan, "User=gate-flush");
}
