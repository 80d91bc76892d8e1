//! What the server lets a push do, whatever the client sends.

use crate::support::git_host::GitHost;
use crate::support::*;

const WORKFLOW: &str = ".github/workflows/ci.yml";

/// With a clone in `app`, whose branch `agent/a` is upstream too.
fn start(rules: &str) -> (GitHost, Server) {
    let host = GitHost::start();
    host.owner.git(&format!("mkdir -p .github/workflows; echo old >{WORKFLOW}"));
    host.owner.push("one");
    let server = host.setup("", rules).start();
    let clone = format!("git clone -q {}; cd app; git switch -qc agent/a", host.url("app.git"));
    server.git("", &format!("{clone}; git commit -q --allow-empty -m Mine; git push -qu origin HEAD"));
    (host, server)
}

/// Runs `script` from upstream's `agent/a`, and sees that upstream stays as it was.
#[track_caller]
fn refused(host: &GitHost, server: &Server, script: &str, reason: &str) {
    let state = || host.git("for-each-ref") + &host.git("count-objects -v");
    let before = state();
    server.git_fails("", &format!("cd app; git reset -q --hard origin/agent/a; {script}"), reason);
    assert_eq!(state(), before);
    has(server.git_trail("push").last().unwrap()["refused"].str(), reason);
}

#[track_caller]
fn allowed(host: &GitHost, server: &Server, script: &str) {
    let pushed = server.git(
        "",
        &format!("cd app; git reset -q --hard origin/agent/a; ({script}) >&2; git push -q; git rev-parse HEAD"),
    );
    assert_eq!(host.git("rev-parse agent/a"), pushed);
}

fn change(path: &str) -> String {
    format!("mkdir -p \"$(dirname {path})\"; echo $RANDOM$RANDOM >{path}; git add -A; git commit -qm Change")
}

#[test]
fn only_listed_branches_move_and_only_forward() {
    let (host, server) = start("");
    let commit = change("file");
    for (script, reason) in [
        (format!("{commit}; git push origin HEAD:main"), "only these branches of app be written: agent/*"),
        (format!("{commit}; git push origin HEAD:agent/a HEAD:agent/b HEAD:other"), "other cannot be written"),
        ("git commit -q --amend --allow-empty -m Other; git push --force".into(), "a force-push is not allowed"),
        ("git push --force origin HEAD^:agent/a HEAD:agent/b".into(), "a force-push is not allowed"),
        ("git push origin :agent/a".into(), "cannot be deleted"),
        ("git tag agent/v1; git push origin agent/v1".into(), "Tags and other refs cannot be pushed"),
        ("git push origin $(seq -f HEAD:refs/heads/agent/%g 101)".into(), "A push can have 100 branches"),
        ("git push origin HEAD:refs/notes/agent/a".into(), "is not a branch"),
        ("git tag -am Tag t; git push origin t:refs/heads/agent/t".into(), "must be set to a commit"),
        (
            "tree=$(printf '40000 .git\\0' | cat - <(git rev-parse HEAD: | sed 's/../\\\\x&/g' | xargs -0 printf | head -c 20) | \
             git hash-object -w -t tree --literally --stdin); git push origin $(git commit-tree -p HEAD -m x $tree):agent/a"
                .into(),
            "damaged or unsafe object",
        ),
    ] {
        refused(&host, &server, &script, reason);
    }
    allowed(&host, &server, &commit);
    server.git("", "git -C app push origin HEAD:agent/b HEAD:agent/c");
    assert_eq!(host.git("rev-parse agent/b"), host.git("rev-parse agent/c"));

    host.owner
        .git("git fetch -q; git switch -q agent/a; echo fix >hotfix; git add .; git commit -qm Hotfix; git push -q");
    server.git_fails("", &format!("cd app; {commit}; git push"), "fetch first");
    refused(&host, &server, &format!("{commit}; git push --force"), "a force-push is not allowed");
}

#[test]
fn no_commit_of_a_push_changes_a_workflow_but_the_owners_changes_can_be_merged() {
    let (host, server) = start("");
    let reason = "which is a CI workflow";
    for path in [
        WORKFLOW,
        ".GitHub/Workflows/new.yml",
        ".github/actions/x/action.yml",
        ".gitlab-ci.yml",
        ".drone.yaml",
        ".forgejo/workflows/a.yml",
        ".gitea",
    ] {
        refused(&host, &server, &format!("{}; git push", change(path)), &format!("changes {path}, {reason}"));
    }
    for script in [
        format!("{}; git revert --no-edit HEAD; {}", change(WORKFLOW), change("file")),
        "git rm -qr .github; git commit -qm Remove".into(),
        format!("chmod +x {WORKFLOW}; git commit -qam Mode"),
        format!("git mv {WORKFLOW} elsewhere; git commit -qm Move"),
        "git merge -q --allow-unrelated-histories -m Root $(git commit-tree -m Root HEAD:)".into(),
    ] {
        refused(&host, &server, &format!("{script}; git push"), reason);
    }
    allowed(&host, &server, &format!("{}; {}", change(".github/CODEOWNERS"), change("docs/.gitlab-ci.yml")));

    host.owner.git(&format!("echo mended >{WORKFLOW}"));
    host.owner.push("two");
    for merge in [
        "git merge -q -s ours --no-edit origin/main".to_owned(),
        format!("git merge -q --no-commit origin/main; {}", change(WORKFLOW)),
        format!("git merge -q --no-commit origin/main; {}", change(".github/workflows/new.yml")),
    ] {
        refused(&host, &server, &format!("git fetch -q; {merge}; git push"), reason);
    }
    allowed(&host, &server, "git pull -q --no-rebase --no-edit origin main");
    assert_eq!(host.git(&format!("show agent/a:{WORKFLOW}")), "mended");
}

#[test]
fn what_a_workflow_links_to_is_a_workflow_too() {
    let (host, server) = start("");
    host.owner.git("mkdir ci; echo old >ci/real.yml; ln -s real.yml ci/main.yml; ln -s ci/main.yml .gitlab-ci.yml");
    host.owner.push("two");
    allowed(&host, &server, "git pull -q --no-rebase --no-edit origin main");
    refused(&host, &server, &format!("{}; git push", change("ci/real.yml")), "ci/real.yml, which is a CI workflow");
    allowed(&host, &server, &change("ci/notes.md"));
}

#[test]
fn a_merge_is_judged_by_what_git_itself_would_have_merged() {
    let (host, server) = start("");
    let reason = "which is a CI workflow";
    let owner = |script: &str, version: &str| {
        host.owner.git(script);
        host.owner.push(version)
    };
    // A third parent must not bring back what the owner has deleted.
    owner("echo x >.github/workflows/x.yml", "two");
    owner("rm .github/workflows/x.yml; seq 50 >draft.yml", "three");
    let octopus = "git commit-tree -m Back -p origin/main -p origin/main^ -p origin/main^^ origin/main^:";
    refused(&host, &server, &format!("git fetch -q; git push origin $({octopus}):refs/heads/agent/b"), reason);

    // Each side has merged the other, so there are two bases.
    let mended = owner(&format!("echo mended >{WORKFLOW}"), "four");
    host.owner.git("git pull -q --no-rebase --no-edit origin agent/a");
    allowed(&host, &server, &format!("git fetch -q; git merge --no-edit {mended}"));
    owner(&format!("echo newer >{WORKFLOW}"), "five");
    allowed(&host, &server, "git pull --no-rebase --no-edit origin main");

    // git would carry an edit along into a file that the owner has since made a workflow.
    owner("git mv draft.yml .github/workflows/", "six");
    let carried = "echo 51 >>draft.yml; git commit -qam Edit; git pull -q --no-rebase --no-edit origin main; git push";
    refused(&host, &server, carried, reason);
}

#[test]
fn the_commit_that_was_checked_is_pushed_even_if_a_branch_has_its_id_for_a_name() {
    let (host, server) = start("");
    let id = server.git("", &format!("cd app; {}; git rev-parse HEAD", change("file")));
    host.git(&format!("branch {id} agent/a 2>&1"));
    server.git("", "git -C app push -q");
    assert_eq!(host.git("rev-parse agent/a"), id);
}

#[test]
fn the_owner_can_allow_workflows_or_name_them() {
    let (host, server) = start("allow_workflows = true");
    allowed(&host, &server, &change(WORKFLOW));
    let (host, server) = start("workflow_paths = [\"./ci/\", \"Ärger\"]");
    refused(&host, &server, &format!("{}; git push", change("Ärger/run")), "changes Ärger/run");
    allowed(&host, &server, &change(WORKFLOW));
    refused(&host, &server, &format!("{}; git push", change("ci/run")), "changes ci/run");
}

#[test]
fn a_push_and_each_of_its_files_have_a_size_limit() {
    let (host, server) = start("max_push_mb = 2");
    let add = |source: &str, bytes: u64, name: &str| {
        format!("head -c {bytes} /dev/{source} >{name}; git add -A; git commit -qm Large")
    };
    let two = format!("{}; {}; git push", add("urandom", 1_500_000, "a"), add("urandom", 20_000_000, "b"));
    refused(&host, &server, &two, "The push is over 2 MiB");
    for (bytes, reason) in [(3_000_000, "a.dat is over 2 MiB"), (100_000_000, " is over 2 MiB")] {
        refused(&host, &server, &format!("{}; git push", add("zero", bytes, "a.dat")), reason);
    }
    allowed(&host, &server, &add("urandom", 1_900_000, "a"));
    let lfs = format!("cd app; git lfs track '*.bin'; {}; git push", add("zero", 3_000_000, "a.bin"));
    server.git_fails("", &lfs, "names, is over 2 MiB");
    assert_eq!(std::fs::read_dir(server.setup.path("state/git/tmp")).unwrap().count(), 0);
}

#[test]
fn a_client_that_is_not_git_gets_no_further() {
    let (host, server) = start("");
    let curl =
        "cd app; url=$(git remote get-url origin); ask() { curl -sS -H \"$GIT_CONFIG_VALUE_1\" \"$@\" | tr -d '\\0'; }";
    let push = |commands: &str, revisions: &str| {
        let packets =
            format!("for line in {commands}; do printf '%04x%s' $((${{#line}} + 4)) \"$line\"; done; printf 0000");
        let body = format!("({packets}; printf '{revisions}' | git pack-objects -q --stdout) >../body");
        server.git("", &format!("{curl}; old=$(git rev-parse origin/agent/a) new=$(git rev-parse HEAD); {body}; ask --data-binary @../body $url/git-receive-pack"))
    };
    server.git("", &format!("cd app; {}", change("file")));
    let before = host.git("for-each-ref");
    let only_the_commit = format!("{}\\n", server.git("", "git -C app rev-parse HEAD"));
    for (commands, objects, reason) in [
        ("\"$old $new refs/heads/agent/a\"", "", "must be set to a commit that is in the push"),
        ("\"$old $new refs/heads/agent/a\"", &only_the_commit, "lacks one"),
        ("\"$new $old refs/heads/agent/a\"", "", "has moved meanwhile"),
        ("\"$old $old refs/heads/agent/../main\"", "", "is not a branch's name"),
        ("\"$old $old refs/heads/agent/a:refs/heads/main\"", "", "is not a branch's name"),
        ("\"$old $old refs/heads/agent/a\" \"$old $old refs/heads/agent/a\"", "", "in the push twice"),
        ("\"$old +$new refs/heads/agent/a\"", "", "not a request of git's protocol"),
    ] {
        has(&push(commands, objects), reason);
    }
    assert_eq!(host.git("for-each-ref"), before);

    let oid = "a".repeat(64);
    has(
        &server.git("", &format!("{curl}; ask -X PUT -d other $url/info/lfs/objects/{oid}/5")),
        "does not have the object's hash",
    );
    assert!(!host.path("poisoned").exists());
    has(&server.git("", &format!("{curl}; ask $url/config")), "serves only git");
}

#[test]
fn a_read_only_repository_and_upstreams_own_refusal_show_in_gits_output() {
    let (host, mut server) = start("");
    write_program(
        host.path("app.git/hooks/update"),
        "#!/bin/sh\necho \"Ask the release manager\"\n[ $1 != refs/heads/agent/frozen ]",
    );
    let said =
        server.git_fails("", "git -C app push origin HEAD:agent/frozen HEAD:agent/b", "localhost refuses the push");
    has(&said, "Ask the release manager");
    assert_eq!(host.git("branch --format='%(refname:short)'"), "agent/a\nmain");
    assert_eq!(server.git_trail("push result")[1]["ok"], false);
    has(&server.git("", "git -C app push origin HEAD:agent/b 2>&1"), "remote: Ask the release manager");

    server.setup.config = server.setup.config.replace("write_branches = [\"agent/*\"]", "");
    server.restart();
    refused(&host, &server, "git push origin HEAD:agent/c", "app is read-only. The owner can list write_branches");
    server.git("", "git -C app fetch");
}
