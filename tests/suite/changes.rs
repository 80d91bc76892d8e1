//! What a deploy would change: a list for the agent, and the diff itself for the owner.

use crate::support::server::send;
use crate::support::*;

/// Has one version live. Later deploys wait for approval.
fn protected() -> Production {
    let production = Production::new("", "approval = false");
    write(production.path("clone/schema.sql"), "CREATE TABLE users;\n");
    production.push("one");
    production.ask("deploy project=app").ok();
    production.reconfigure("approval = false", "approval = true");
    production
}

fn pending(production: &Production) -> String {
    production.git("git add -A; git commit -qm 'Fix typo'; git push -q origin main");
    production.ask("deploy project=app").ok();
    production.as_root(&["pending"]).ok()
}

#[test]
fn changes_has_the_commits_the_files_and_what_would_be_dropped_but_no_content() {
    let mut production = Production::new("", "");
    let server = production.with_server("");
    let reader = server.new_token(&["--scope", "prod:read"]);
    let changes = || {
        server.call_as(&reader, "prod_changes", json!({ "project": "app" })).json["result"]["structuredContent"].take()
    };
    production.git("echo old >gone");
    production.push("one");
    has(changes()["message"].str(), "no live commit");
    let live = production.push("hotfix");
    production.ask("deploy project=app").ok();
    assert_eq!(production.ask("status project=app").ok()["live_subject"], "Release hotfix");
    assert_eq!([&changes()["commits"], &changes()["files"]], [&json!([]); 2]);

    production.git("git reset -q --hard HEAD~; rm gone; echo confidential >'new file'");
    let next = production.push("two");
    let commit = |id: &str, subject| json!([{ "id": id, "subject": subject, "author": "test" }]);
    let files = [("gone", "deleted"), ("new file", "added"), ("version", "modified")]
        .map(|(path, status)| json!({ "path": path, "status": status }));
    assert_eq!(
        changes(),
        json!({ "project": "app", "live_revision": live, "revision": next, "ref": "refs/heads/main",
                "commits": commit(&next, "Release two"), "dropped": commit(&live, "Release hotfix"), "files": files })
    );
    assert_eq!(production.runs().len(), 1);
    production.ask("changes project=app ref=other").refused("may not be deployed");
}

#[test]
fn the_owner_sees_the_diff_of_the_exact_commit_and_no_token_does() {
    let mut production = protected();
    let server = production.with_server("");
    production.git("echo 'DROP TABLE users;' >>schema.sql; echo '* -diff' >.gitattributes");
    let shown = pending(&production);
    has(&shown, "  modified: schema.sql\n    @@ line 1 @@\n     CREATE TABLE users;\n    +DROP TABLE users;");
    has(&shown, "WARNING: This file can change the encoding");
    let job = server.facts("prod_deploy", json!({ "project": "app" }));
    production.git("git revert --no-edit HEAD; git push -q origin main");

    let signed_in = send(server.post("/admin/sign-in").form(&[("password", PASSWORD)]));
    let cookie = signed_in.header("set-cookie").split(';').next().unwrap();
    let page = send(server.http.get(job["approval_url"].str()).header("cookie", cookie)).text;
    has(&page, "<div class=\"added\">+DROP TABLE users;</div>");
    let told = [job.clone(), server.facts("prod_job", json!({ "job": job["job"], "wait_seconds": 0 }))];
    assert!(!json!(told).to_string().contains("DROP"));

    let command = page.split("id=\"command\">").nth(1).unwrap().split('<').next().unwrap();
    let shell: &[&str] = if is_root() { &["sh", "-c"] } else { &["unshare", "--map-root-user", "sh", "-c"] };
    run(std::process::Command::new(shell[0]).args(&shell[1..]).arg(command)).ok();
    assert_eq!(production.finish(&job)["live_revision"], job["revision"]);
}

#[test]
fn nothing_in_a_commit_hides_a_change_without_a_warning() {
    let production = protected();
    let file = |name: &str, content: &[u8]| write(production.path("clone").join(name), content);
    file("bidi.py", "admin = False # \u{202e}\x1b[2K\rx\n".as_bytes());
    file("lookalike.py", "is_\u{430}dmin = True\n".as_bytes());
    file("nul.sh", b"rm -rf data\n\0");
    file("long.js", format!("{}evil()\n", "a;".repeat(50_000)).as_bytes());
    file("many.txt", format!("{}evil()\n", "padding\n".repeat(20_000)).as_bytes());
    file("huge.txt", "x\n".repeat(1_500_000).as_bytes());
    file("new\n  added: line", b"x\n");
    file("z-small.sql", b"DROP TABLE users;\n");
    production.git("ln -s /etc/passwd link; chmod +x version; git mv schema.sql moved.sql");
    let shown = pending(&production);
    for part in [
        "bidi.py\n  WARNING: It has invisible",
        "+admin = False # ⟨U+202E⟩⟨U+001B⟩[2K⟨U+000D⟩x",
        "lookalike.py\n  WARNING: It has words with letters",
        "nul.sh\n  WARNING: Not shown: it is binary",
        "long.js\n  WARNING: It is cut short",
        "many.txt\n  WARNING: It is cut short",
        "huge.txt\n  WARNING: Not shown: it has 3000000 bytes",
        "new⟨U+000A⟩  added: line\n  WARNING: Its name",
        "link\n  WARNING: It is a symbolic link",
        "version\n  WARNING: It becomes executable",
        "moved.sql\n    @@ line 1 @@\n    +CREATE TABLE users;",
        "+DROP TABLE users;",
        "WARNING: 4 changed file(s) are not shown in full",
    ] {
        assert!(shown.contains(part), "{part}");
    }
    assert!(!shown.contains(['\x1b', '\r', '\u{202e}']) && !shown.contains("evil()"));
    assert_eq!(production.as_root(&["pending", "--full"]).ok().matches("evil()").count(), 2);
}

#[test]
fn a_flood_of_files_is_bounded_and_says_so() {
    let production = protected();
    for number in 0..600 {
        write(production.path(&format!("clone/vendor/{number}")), format!("{number} \"\\\n").repeat(400));
    }
    write(production.path("clone/zz.sql"), "DROP TABLE users;\n");
    let shown = pending(&production);
    for part in ["101 of the 601 changed files are not even listed", "the whole change is too large", "+DROP TABLE"] {
        assert!(shown.contains(part), "{part}");
    }
    let id = shown.split(' ').next().unwrap();
    assert!(production.ask(&format!("gate.diff job={id}")).ok().to_string().len() < 1 << 20);
    has(production.ask("changes project=app").ok()["message"].str(), "Only 200 of the 601 files");
}

#[test]
fn an_owners_action_with_the_name_of_a_newer_request_still_works() {
    let action = |name| format!("[actions.{name}]\ndescription = \"\"\nargv = [\"echo\", \"own\"]\nread_only = true\n");
    let mut production = Production::new("", &["changes", "cancel", "diff", "check"].map(action).concat());
    let commit = production.push("one");
    let server = production.with_server("");
    for name in ["changes", "cancel", "diff", "check"] {
        assert_eq!(server.facts(&format!("prod_action_{name}"), json!({}))["output"], "own\n");
    }
    assert_eq!(server.facts("prod_changes", json!({ "project": "app" }))["revision"], commit);
}

#[test]
fn the_counts_of_lines_are_true_for_diffs_that_are_too_long_to_show() {
    let mut production = protected();
    production.reconfigure("approval = true", "approval = false");
    production.git("seq -f %060g 2100 >lock");
    production.push("two");
    production.ask("deploy project=app").ok();
    production.reconfigure("approval = false", "approval = true");
    production.git("seq -f %060g 5001 7100 >lock; seq 500000 >large");
    production.push("three");
    let server = production.with_server("");
    let link = server.facts("prod_deploy", json!({ "project": "app" }))["approval_url"].str().replace(&server.url, "");
    let page = server.owner().text(&link);
    has(&page, "+2100 −2100");
    has(&page, "+500000 −0");
}
