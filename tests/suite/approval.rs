//! Approval, which the gate itself enforces, and the owner's sign-in.

use std::os::unix::process::CommandExt;
use std::process::Command;

use crate::support::passkey::Passkey;
use crate::support::server::send;
use crate::support::*;

/// A protected project, the owner's passkey, and a deploy that waits.
fn pending(top: &str) -> (Production, Passkey, Value) {
    let passkey = Passkey::new("owner");
    let production = Production::new(&format!("approvers = [\"{}\"]\n{top}", passkey.line()), "approval = true");
    production.push("one");
    let job = production.ask("deploy project=app").ok();
    assert_eq!(job["status"], "pending_approval");
    (production, passkey, job)
}

fn status(production: &Production, job: &Value, wait: u32) -> Value {
    production.ask(&format!("job job={} wait_seconds={wait}", job["job"].str())).json["status"].clone()
}

#[track_caller]
fn is_refused(production: &Production, job: &Value, request: &str, reason: &str) {
    production.ask(request).refused(reason);
    assert_eq!((status(production, job, 0), production.runs()), (json!("pending_approval"), vec![]));
}

#[test]
fn the_commit_that_was_shown_is_deployed_though_the_ref_has_moved() {
    let (production, passkey, job) = pending("");
    assert_eq!(production.ask("deploy project=app").ok()["job"], job["job"]);
    production.push("sneaked-in");
    is_refused(&production, &job, "deploy project=app", "one job at a time");
    assert_eq!(production.ask(&passkey.approve(&job)).ok()["decided_by"], "passkey phone");
    assert_eq!(status(&production, &job, 20), "succeeded");
    assert_eq!((production.runs(), production.live()), (vec![job["revision"].str().to_owned()], "one".into()));
}

#[test]
fn a_replayed_approval_is_refused() {
    let (production, passkey, job) = pending("");
    let approval = passkey.approve(&job);
    assert_eq!(parallel(4, |_| production.ask(&approval).code).iter().filter(|&&code| code == 0).count(), 1);
    assert_eq!(status(&production, &job, 20), "succeeded");
    production.ask(&approval).refused("is not waiting for approval");
    assert_eq!(production.runs().len(), 1);
}

#[test]
fn an_approval_for_another_commit_job_or_decision_is_refused() {
    let (production, passkey, first) = pending("");
    is_refused(
        &production,
        &first,
        &passkey.sign(&first, "approve", &first["approval"]["deny"]),
        "for another job, commit or decision",
    );
    for version in ["", "two"] {
        let waiting = production.ask("deploy project=app").ok();
        assert_eq!(
            production.ask(&passkey.sign(&waiting, "deny", &waiting["approval"]["deny"])).json["status"],
            "denied"
        );
        if !version.is_empty() {
            production.push(version);
        }
        let next = production.ask("deploy project=app").ok();
        is_refused(
            &production,
            &next,
            &passkey.sign(&next, "approve", &first["approval"]["approve"]),
            "for another job, commit or decision",
        );
    }
}

#[test]
fn an_approval_from_another_origin_is_refused() {
    let (production, mut passkey, job) = pending("");
    passkey.origin = "https://preview.sandbox.example.com";
    is_refused(&production, &job, &passkey.approve(&job), "another origin");
    (passkey.origin, passkey.relying_party) = (passkey::ORIGIN, "example.com");
    is_refused(&production, &job, &passkey.approve(&job), "another origin");
}

#[test]
fn an_approval_from_an_unknown_key_is_refused() {
    let (production, _, job) = pending("");
    is_refused(&production, &job, &Passkey::new("stranger").approve(&job), "not in the gate's approvers");
    is_refused(&production, &job, &Passkey::new("owner").approve(&job), "not from the listed key");
}

#[test]
fn an_approval_without_user_verification_is_refused() {
    let (production, mut passkey, job) = pending("");
    passkey.flags = 0b001;
    is_refused(&production, &job, &passkey.approve(&job), "did not verify its user");
}

#[test]
fn an_expired_approval_is_refused() {
    let (production, passkey, job) = pending("approval_timeout_seconds = 2");
    sleep(2.1);
    production.ask(&passkey.approve(&job)).refused("its status is expired");
    assert!(production.runs().is_empty());
    assert_ne!(production.ask("deploy project=app").ok()["job"], job["job"]);
}

#[test]
fn without_approvers_only_root_on_production_decides() {
    let action = "[actions.wipe]\ndescription = \"\"\nargv = [\"echo\", \"{what}\"]\napproval = \
                  true\nparams.what.one_of = [\"cache\"]";
    let production = Production::new("", &format!("approval = true\n{action}"));
    let commit = production.push("one");
    let job = production.ask("deploy project=app").ok();
    let id = job["job"].str();
    is_refused(&production, &job, &Passkey::new("owner").approve(&job), "not in the gate's approvers");
    is_refused(&production, &job, &format!("approve {id}"), "is not an action");
    let mut not_root = production.gate(&["approve", id]);
    if is_root() {
        run(Command::new("chmod").arg("a+rx").arg(production.dir.path())).ok();
        run(Command::new("cp").arg(production::GATE).arg(production.path("gate"))).ok();
        not_root = Command::new(production.path("gate"));
        not_root.args(production.gate(&["approve", id]).get_args()).uid(1).gid(1);
    }
    run(&mut not_root).fails("only root");

    has(&production.as_root(&["pending"]).ok(), &format!("{id} deploy ref=\"refs/heads/main\" revision=\"{commit}\""));
    production.as_root(&["approve", id]).ok();
    assert_eq!(status(&production, &job, 20), "succeeded");

    // Whatever changes something waits, and looking does not.
    production.ask("logs project=app").ok();
    for request in ["restart project=app", "wipe what=cache"] {
        let job = production.ask(request).ok();
        assert_eq!(job["status"], "pending_approval");
        production.as_root(&["deny", job["job"].str()]).ok();
        assert_eq!(status(&production, &job, 0), "denied");
        production.as_root(&["approve", job["job"].str()]).fails("its status is denied");
    }
    assert!(!read(production.path("app.log")).contains("restarted"));
}

#[test]
fn the_admin_pages_need_the_password_the_origin_and_the_forms_token() {
    let mut production = Production::new("", "approval = true");
    let server = production.with_server("");
    production.git("echo x >version; git add -A; git commit -qm '<img src=x>'; git push -q origin main");
    let link = server.facts("prod_deploy", json!({ "project": "app" }))["approval_url"].str().replace(&server.url, "");
    // Neither loopback nor an agent's token counts for anything here.
    let anonymous = send(server.get(&link).bearer_auth(&server.token));
    assert!(anonymous.text.contains("Sign in as the owner") && !anonymous.text.contains("img src"));

    let sign_in = |password, next| send(server.post("/admin/sign-in").form(&[("password", password), ("next", next)]));
    assert_eq!(sign_in("wrong", "/admin").header("set-cookie"), "");
    let signed_in = sign_in(PASSWORD, "//evil.example/admin");
    assert_eq!(signed_in.header("location"), format!("{}/admin", server.url));
    let (cookie, attributes) = signed_in.header("set-cookie").split_once(';').unwrap();
    assert!(attributes.ends_with("Path=/; HttpOnly; SameSite=Lax"), "{attributes}");

    let page = send(server.get(&link).header("cookie", cookie));
    has(&page.text, "&lt;img src=x&gt;");
    has(page.header("content-security-policy"), "frame-ancestors 'none'");
    let token = page.text.split("name=\"token\" value=\"").nth(1).unwrap().split('"').next().unwrap();
    let sign_out = |origin: &str, token| {
        send(server.post("/admin/sign-out").header("cookie", cookie).header("origin", origin).form(&[("token", token)]))
            .status
    };
    assert_eq!(
        [sign_out("http://127.0.0.1:1", token), sign_out(&server.url, "guess"), sign_out(&server.url, token)],
        [403, 403, 303]
    );
    has(&send(server.get(&link).header("cookie", cookie)).text, "Sign in as the owner");
}

#[test]
fn a_request_can_be_cancelled_while_it_waits_and_only_then() {
    let (mut production, passkey, job) = pending("");
    let server = production.with_server("");
    let reader = server.new_token(&["--scope", "prod:read"]);
    assert_eq!(server.call_as(&reader, "prod_cancel", json!({ "job": job["job"] })).status, 403);
    assert_eq!(server.facts("prod_cancel", json!({ "job": job["job"] }))["status"], "denied");
    production.ask(&passkey.approve(&job)).refused("its status is denied");

    production.push("slow");
    let next = production.ask("deploy project=app").ok();
    production.ask(&passkey.approve(&next)).ok();
    production.ask(&format!("cancel job={}", next["job"].str())).refused("its status is running");
    write(production.path("go"), "");
    assert_eq!(status(&production, &next, 20), "succeeded");
}

#[test]
fn a_waiting_deploy_holds_up_no_incident_and_is_void_once_what_is_live_has_changed() {
    let (production, passkey, first) = pending("");
    let approved = |job: Value| production.finish(&production.ask(&passkey.approve(&job)).ok());
    approved(first.clone());
    production.push("two");
    approved(production.ask("deploy project=app").ok());
    production.push("three");
    let waiting = production.ask("deploy project=app").ok();

    assert_eq!(approved(production.ask("restart project=app").ok())["status"], "succeeded");
    assert_eq!(status(&production, &waiting, 0), "pending_approval");
    has(&production.ask("status").ok().to_string(), waiting["job"].str());
    assert_eq!(approved(production.ask("rollback project=app").ok())["live_revision"], first["revision"]);
    production.ask(&passkey.approve(&waiting)).refused("its approval is void");
    assert_eq!(production.live(), "one");
}

#[test]
fn a_ref_that_is_no_longer_allowed_cannot_be_approved() {
    let (production, passkey, job) = pending("");
    production.reconfigure("\"refs/heads/main\", ", "");
    is_refused(&production, &job, &passkey.approve(&job), "no longer allows refs/heads/main");
}

#[test]
fn the_cookie_is_secure_only_with_https_and_another_name_of_loopback_redirects() {
    let cookie = |server: &Server| {
        send(server.post("/admin/sign-in").form(&[("password", PASSWORD)])).header("set-cookie").to_owned()
    };
    let public = cookie(&Setup::new("public_url = \"https://mcp.example.com\"").start());
    assert!(public.starts_with("__Host-") && public.contains("; Secure"), "{public}");

    // Safari drops a secure cookie that comes over plain HTTP. Without a domain, no preview's host gets this one.
    let server = Server::start();
    let local = cookie(&server);
    assert!(["__Host-", "Secure", "Domain"].iter().all(|part| !local.contains(part)), "{local}");
    let planted = format!("{}=planted; {}", local.split('=').next().unwrap(), local.split(';').next().unwrap());
    has(&send(server.get("/admin").header("cookie", planted)).text, "Sign out");
    let elsewhere = send(server.get("/admin/activity?q=x").header("host", format!("localhost:{}", server.setup.port)));
    assert_eq!(elsewhere.header("location"), format!("{}/admin/activity?q=x", server.url));
}
