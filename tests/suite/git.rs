//! Plain git in a workspace, against real hosts on loopback.

use std::process::Command;

use crate::support::git_host::{GitHost, TOKEN, basic};
use crate::support::*;

/// Clones, pulls the owner's hotfix, and pushes on top of it.
fn works_with(host: &GitHost, server: &Server, sandbox: &str, url: &str) {
    host.owner.push("one");
    let two = host.owner.push("two");
    assert_eq!(
        server.git(sandbox, &format!("git clone -q {url} app; cd app; git log --format=%s")),
        "Release two\nRelease one"
    );
    assert_eq!(server.git(sandbox, "git -C app config remote.origin.url"), url);
    let hotfix = host.owner.push("hotfix");
    let pushed = server.git(
        sandbox,
        "cd app; git pull -q; git switch -qc agent/fix; echo x >fix; git add .; git commit -qm Fix; \
         git push -qu origin HEAD; git rev-parse @{u}",
    );
    assert_eq!(host.git("rev-parse agent/fix agent/fix^"), format!("{pushed}\n{hotfix}"));

    let fetches = server.git_trail("fetch");
    let fetched: Vec<_> = fetches.iter().map(|fetch| json!([fetch["refs"], fetch["commits"]])).collect();
    assert_eq!(fetched, [json!([["refs/heads/main"], [two]]), json!([["refs/heads/main"], [hotfix]])]);
    let push = server.git_trail("push").remove(0);
    assert_eq!(push["refs"], json!([{ "ref": "refs/heads/agent/fix", "old": "0".repeat(40), "new": pushed }]));
    assert_eq!((&push["commits"], &push["repository"]), (&json!([pushed]), &json!("app")));
    has(server.job(&push["job"])["stdout"].str(), &pushed);
    assert_eq!(server.git_trail("push result")[0]["ok"], true);
}

/// Searches all that the agent and the owner's records can show.
fn shows_nowhere(server: &Server, sandbox: &str, secrets: &[&str]) {
    let everything = "git -C app config --list; env; cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline; \
                      GIT_TRACE=1 GIT_TRACE_CURL=1 GIT_TRACE_REDACT=0 git -C app fetch";
    server.git(sandbox, &format!("({everything}) >dump 2>&1 || true; grep -q 'Send header' dump"));
    let told = json!(server.trail(&[])).to_string() + &server.log();
    for secret in secrets {
        let mut grep = Command::new("grep");
        grep.args(["-rlF", secret]).args([server.setup.path("workspace"), server.setup.path("state")]);
        assert_eq!(run(&mut grep).stdout, "");
        assert!(!told.contains(secret));
    }
    assert!(!told.contains("[redacted]"));
}

/// The command lines of all processes while `work` runs.
fn command_lines(work: impl FnOnce() + Send) -> String {
    let mut seen = std::collections::BTreeSet::new();
    std::thread::scope(|scope| {
        let working = scope.spawn(work);
        while !working.is_finished() {
            seen.extend(processes().into_iter().map(|(.., command)| command + "\n"));
        }
    });
    seen.into_iter().collect()
}

#[test]
fn clone_pull_and_push_work_over_https_and_the_token_shows_nowhere() {
    let host = GitHost::start();
    let server = host.setup("", "").start();
    let listed = server.facts("git_repositories", json!({}))["repositories"].clone();
    assert_eq!(
        listed,
        json!([{ "name": "app", "url": host.url("app.git"), "write_branches": ["agent/*"], "max_push_mb": 100 }])
    );
    let commands = command_lines(|| works_with(&host, &server, "", &host.url("app.git")));
    has(&commands, &format!("git-remote-https {}", host.url("app.git")));
    assert!(!commands.contains(TOKEN) && !commands.contains(&basic()[6..]));
    assert_eq!(run(Command::new("stat").arg("-c%a").arg(server.setup.path("state/git"))).ok(), "700");
    shows_nowhere(&server, "", &[TOKEN, &basic()[6..]]);
    has(&server.setup.cli(&["doctor"]).stdout, "ok    git app: it can be read and written, and has 2 branch(es)");
}

#[test]
fn they_work_over_ssh_from_a_sandbox_without_network_and_the_key_shows_nowhere() {
    let mut host = GitHost::start();
    let setup = host.ssh_setup();
    let key = read(setup.path("key"));
    // As an editor on Windows saves it, and with a mode that ssh itself would refuse.
    write(setup.path("key"), format!("\u{feff}{}", key.trim().replace('\n', "\r\n")));
    set_mode(setup.path("key"), 0o640);
    let server = setup.start();
    let created = server.facts("sandbox_create", json!({ "name": "a", "repositories": ["app"] }));
    assert_eq!((&created["network"], &created["repositories"]), (&json!("none"), &json!(["app"])));
    works_with(&host, &server, "a", &host.ssh_url());
    shows_nowhere(&server, "a", &[key.lines().nth(3).unwrap()]);
    has(&server.setup.cli(&["doctor"]).stdout, "ok    git app: it can be read and written");

    let web_url = format!("https://127.0.0.1{}", host.path("app.git").display());
    has(&server.git("a", &format!("git ls-remote {web_url}")), "refs/heads/agent/fix");
    write(host.path("authorized_keys"), "");
    server.git_fails("a", "git -C app fetch", "refuses the server's credential for app");
    host.owner.new_host_key();
    host.owner.start_sshd("");
    server.git_fails("a", "git -C app fetch", "shows another SSH key than the host_key of app");
    server.setup.cli(&["doctor"]).fails("FAIL  git app: 127.0.0.1 shows another SSH key");
}

#[test]
fn every_spelling_leads_there_and_a_longer_name_does_not() {
    let host = GitHost::start();
    let commit = host.owner.push("one");
    host.owner.git("git clone -q --bare . ../app-public.git; git -C ../app-public.git branch -m main other");
    host.owner.git("ln -s app-public.git ../app2-public.git");
    let server = host.setup("sandboxes.private_hosts = [\"localhost\"]", "").for_ordinary_user().start();
    for url in [
        &host.url("app"),
        &host.url("app.git/"),
        "https://localhost/app.git",
        "git@localhost:app.git",
        "git@localhost:app",
        "ssh://git@localhost/app.git",
    ] {
        for version in [0, 2] {
            assert_eq!(
                server.git("", &format!("git -c protocol.version={version} ls-remote {url} main")),
                format!("{commit}\trefs/heads/main")
            );
        }
    }
    for url in
        [&host.url("app-docs.git"), "git@localhost:app_v2", "https://localhost/app.github.io", "git@localhost:app.js"]
    {
        assert_eq!(server.git("", &format!("git ls-remote --get-url {url}")), url);
    }
    let longer =
        format!("git -c http.sslVerify=false clone -q {} other; git -C other branch", host.url("app2-public.git"));
    assert_eq!(server.git("", &longer), "* other");
    // It goes there by way of the job's proxy, as it must in a pod.
    let proxied =
        json!({ "http_proxy": "http://127.0.0.1:1", "https_proxy": "http://127.0.0.1:1", "no_proxy": "127.0.0.1" });
    let list = json!({ "env": proxied, "command": format!("git ls-remote {}", host.url("app2-public.git")) });
    has(server.facts("run_command", list)["stderr"].str(), "port 1 ");
    server.git_fails("", "git ls-remote git@localhost:app2.git", "run git with GIT_CONFIG_COUNT=0");
    assert_eq!(server.git_trail("fetch").len(), 0);

    let own = json!({ "GIT_CONFIG_COUNT": "1", "GIT_CONFIG_KEY_0": "a.b", "GIT_CONFIG_VALUE_0": "c", "http_proxy": "http://127.0.0.1:1" });
    let both = json!({ "env": own, "command": "git config a.b; git ls-remote git@localhost:app HEAD" });
    assert_eq!(server.facts("run_command", both)["stdout"], format!("c\n{commit}\tHEAD\n"));
    let over_stdio = json!({ "command": "git ls-remote git@localhost:app HEAD" });
    assert_eq!(server.setup.call_over_stdio("run_command", over_stdio.clone())["structuredContent"]["exit_code"], 0);
    let mut server = server;
    server.stop("TERM");
    assert_eq!(server.setup.call_over_stdio("run_command", over_stdio)["structuredContent"]["exit_code"], 0);
}

#[test]
fn shallow_and_partial_clones_and_listed_submodules_work() {
    let host = GitHost::start();
    let one = host.owner.push("one");
    host.owner.git(&format!(
        "git clone -q --bare . ../lib.git; for n in $(seq 60); do git commit -q --allow-empty -m $n; git branch b$n; done
         git push -q origin 'refs/heads/b*'
         git config -f .gitmodules submodule.a.path a; git config -f .gitmodules submodule.a.url ../lib.git
         git config -f .gitmodules submodule.b.path b; git config -f .gitmodules submodule.b.url git@localhost:lib.git
         mkdir a b; git update-index --add --cacheinfo 160000,{one},a --cacheinfo 160000,{one},b"
    ));
    host.owner.push("two");
    let server = host.setup("", &host.listing("lib")).start();
    let url = host.url("app.git");
    let commit = "echo $PWD >new; git add new; git commit -qm New; git push -q origin HEAD:agent/${PWD##*/}";
    let shallow = format!(
        "git clone -q --depth 1 {url} s; cd s; git rev-list --count HEAD; {commit}; git fetch -q --unshallow; git rev-list --count HEAD"
    );
    assert_eq!(server.git("", &shallow), "1\n63");
    let partial = format!(
        "git clone -q --filter=blob:none {url} p; cd p; git rev-list --objects --missing=print HEAD | grep -c '^?'; git show {one}:version; {commit}"
    );
    assert_eq!(server.git("", &partial), "1\none");
    assert_eq!(host.git("log --no-walk --format=%s agent/s agent/p"), "New\nNew");
    assert_eq!(
        server.git("", &format!("git clone -q --recurse-submodules {url} r; cat r/a/version r/b/version")),
        "one\none"
    );
    let large = server.git_trail("fetch").into_iter().find(|fetch| fetch["refs_in_all"].as_u64() > Some(60)).unwrap();
    assert_eq!(large["refs"].as_array().unwrap().len(), 50);

    server.facts("sandbox_create", json!({ "name": "a", "repositories": ["app"] }));
    server.git_fails("a", &format!("git clone -q {url} r; git -C r submodule update --init a"), "lib.git");
}

#[test]
fn git_lfs_works_both_ways_over_https_and_ssh() {
    for is_ssh in [false, true] {
        let mut host = GitHost::start();
        host.owner.push("one");
        let (setup, url) =
            if is_ssh { (host.ssh_setup(), host.ssh_url()) } else { (host.setup("", ""), host.url("app.git")) };
        let server = setup.start();
        server.facts("sandbox_create", json!({ "name": "a", "repositories": ["app"] }));
        server.git(
            "",
            &format!(
                "git clone -q {url}; cd app; git lfs track '*.bin'; head -c 3000000 /dev/urandom >large.bin
                 for n in $(seq 120); do echo $n >$n.bin; done; git add .; git commit -qm Large"
            ),
        );
        server.git_fails("", "git -C app push origin main", "only these branches");
        assert!(!host.path("lfs").exists());
        let hash = server.git("", "cd app; git push -q origin HEAD:agent/lfs >&2; cat *.bin | sha256sum");
        has(&host.git("show agent/lfs:large.bin"), "size 3000000");
        let clone = format!(
            "GIT_TRACE=1 GIT_CURL_VERBOSE=1 git clone -q -b agent/lfs {url} 2>trace; cat app/*.bin | sha256sum"
        );
        assert_eq!(server.git("a", &clone), hash);
        shows_nowhere(&server, "a", &[TOKEN, &basic()[6..], "signed-by-the-git-host"]);
        assert!(!server.git_trail("lfs upload").is_empty() && !server.git_trail("lfs download").is_empty());

        std::fs::remove_dir_all(host.path("lfs")).unwrap();
        server.git_fails("a", &format!("git clone -q -b agent/lfs {url} again"), "Object does not exist");
        assert_eq!(server.git_trail("lfs download").last().unwrap()["error"], "Object does not exist");
        server.git_fails("", "git -C app lfs lock large.bin", "without locks");
    }
}

#[test]
fn a_mistake_in_a_repositorys_table_is_named() {
    let ssh = "url = \"git@example.com:a.git\"";
    let https = "url = \"https://example.com/a.git\"";
    for (table, reason) in [
        (format!("{ssh}\nkey_file = \"k\""), "git.repos.a: an SSH URL needs host_key"),
        (format!("{ssh}\ntoken_file = \"t\""), "token_file and username are for https"),
        (format!("{https}\nkey_file = \"k\""), "key_file and host_key are for SSH"),
        (format!("{https}\nwrite_branches = [\"a\"]"), "need token_file"),
        (format!("{https}\ntoken_file = \"t\"\nwrite_branches = [\"refs/heads/a\"]"), "without refs/heads/"),
        (format!("{https}\ntoken_file = \"t\"\nwrite_branches = [\"*\", \"!main\"]"), "cannot exclude"),
        ("url = \"https://me:secret@example.com/a\"".into(), "`token_file`\n    url = \"https://example.com/a"),
        (format!("{https}\ntoken_file = \"absent\""), "cannot read"),
        (format!("{https}\nworkflow_paths = [\"ci/*\"]"), "with no *"),
        (format!("{https}\n[git.repos.b]\nurl = \"https://example.com/a\""), "a and b have the same URL"),
        ("url = \"http://example.com/a.git\"".into(), "config.toml:6: plain http"),
    ] {
        Setup::new(&format!("[git.repos.a]\n{table}\n")).cli(&["check-config"]).fails(reason);
    }
}
