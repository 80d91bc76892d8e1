//! What the gate fetches, and what a deploy gets of it.

use std::process::Command;

use crate::support::site::{Request, Site};
use crate::support::*;

const TOKEN: &str = "ghp_0123456789abcdef";

/// Copies what it is given to `$ROOT/seen`.
const COPY: &str = r#"rm -rf "$ROOT/seen"; cp -a . "$ROOT/seen"; cat version >"$ROOT/public/live""#;

/// git's own HTTP server, for whoever has `credentials`.
fn git_host(production: &Production, credentials: &str) -> Site {
    let root = production.dir.path().to_owned();
    let expected = base64::Engine::encode(&base64::prelude::BASE64_STANDARD, credentials);
    Site::start(&[], move |Request { head, body }| {
        let shown: String = processes().into_iter().map(|(.., command)| command + "\n").collect();
        write(root.join("processes"), read(root.join("processes")) + &shown);
        if !head.contains(&expected) {
            let text = format!("bad token {TOKEN}/");
            let headers = "www-authenticate: Basic realm=\"git\"\r\ncontent-type: text/plain";
            return format!("HTTP/1.1 401 No\r\n{headers}\r\ncontent-length: {}\r\n\r\n{text}", text.len()).into();
        }
        let words: Vec<&str> = head.split_whitespace().collect();
        let (path, query) = words[1].split_once('?').unwrap_or((words[1], ""));
        let mut backend = Command::new("git");
        backend.arg("http-backend").env("GIT_PROJECT_ROOT", &root).env("GIT_HTTP_EXPORT_ALL", "1");
        backend.envs([("REQUEST_METHOD", words[0]), ("PATH_INFO", path), ("QUERY_STRING", query)]);
        backend.env("CONTENT_TYPE", "application/x-git-upload-pack-request");
        let output =
            backend.stdin(std::fs::File::open(write(root.join("body"), body)).unwrap()).output().unwrap().stdout;
        let start = output.windows(4).position(|end| end == b"\r\n\r\n").unwrap() + 4;
        [format!("HTTP/1.1 200 OK\r\ncontent-length: {}\r\n", output.len() - start).into_bytes(), output].concat()
    })
}

#[test]
fn a_token_comes_from_its_file_and_shows_nowhere_and_one_in_the_url_is_refused() {
    for (username, accepted) in [("", format!("x-access-token:{TOKEN}")), ("username = \"me\"", format!("me:{TOKEN}"))]
    {
        let mut production = Production::new("", "");
        let commit = production.push("one");
        let server = production.with_server("");
        let host = git_host(&production, &accepted);
        let stranger = git_host(&production, "another:token");
        let url = |site: &Site| format!("http://127.0.0.1:{}/app.git", site.port);
        let local = production.path("app.git").display().to_string();
        production.reconfigure(&local, &url(&host).replace("//", &format!("//{TOKEN}@")));
        let refused = run(&mut production.gate(&["check"]));
        assert!(!refused.stderr.contains(TOKEN), "{}", refused.stderr);
        refused.fails("name that in `token_file`");

        let file = write(production.path("token"), format!("\u{feff}{TOKEN}\r\n"));
        set_mode(&file, 0o600);
        production.configure("", &format!("token_file = {file:?}\n{username}"));
        production.reconfigure(&local, &url(&stranger));
        let mut told =
            server.refuses("prod_deploy", json!({ "project": "app" }), Kind::Invalid, "The fetch failed").to_string();
        told +=
            &server.refuses("prod_changes", json!({ "project": "app" }), Kind::Invalid, "The fetch failed").to_string();
        told += &server.setup.cli(&["doctor"]).stdout;
        production.reconfigure(&url(&stranger), &url(&host));
        assert_eq!(server.facts("prod_deploy", json!({ "project": "app" }))["live_revision"], commit);

        production.rest();
        has(&read(production.path("processes")), "git-remote-http");
        told += &[json!(server.trail(&[])).to_string(), server.log(), read(production.path("processes"))].concat();
        assert!(!told.contains(TOKEN), "{:?}", told.lines().find(|line| line.contains(TOKEN)));
        assert_eq!(run(Command::new("grep").args(["-rl", TOKEN]).arg(production.path("state"))).stdout, "");
    }
}

#[test]
fn what_a_crash_left_in_the_repository_is_cleared() {
    let production = Production::new("", "");
    production.push("one");
    production.ask("deploy project=app").ok();
    production.rest();
    let commit = production.push("two");
    let left =
        ["refs/fetched.lock", "packed-refs.lock", &format!("refs/kept/{commit}.lock"), "objects/pack/tmp_pack_1"]
            .map(|name| write(production.path("state/ledgers/app/repository.git").join(name), "left"));
    assert_eq!(production.ask("deploy project=app").ok()["live_revision"], commit);
    // The tidying that follows a deploy may hold locks of the same names.
    assert!(left.iter().all(|file| read(file) != "left"));
}

#[test]
fn refs_with_the_punctuation_that_people_use_are_deployed() {
    let production = Production::new("", "");
    production.reconfigure("\"refs/tags/v*\"", "\"refs/heads/fix/*\", \"refs/tags/web@*\"");
    for (version, full, asked) in [
        ("a", "heads/fix/#12-login", "fix/%2312-login"),
        ("b", "tags/web@1.2.0", "web@1.2.0"),
        ("c", "heads/fix/größe", "fix/gr%C3%B6%C3%9Fe"),
    ] {
        let commit = production.push(version);
        production.git(&format!("git push -q origin 'HEAD:refs/{full}'"));
        assert_eq!(production.ask(&format!("deploy project=app ref={asked}")).ok()["live_revision"], commit);
    }
    production.ask("deploy project=app ref=fix/a%3Bb").refused("it has ';'");
}

#[test]
fn git_lfs_files_are_deployed_with_their_content_or_not_at_all() {
    let production = Production::new("", "");
    production.git("git lfs install --local; git lfs track '*.bin'; mkdir data; seq 5000 >'data/a b.bin'");
    production.git("git lfs pointer --file='data/a b.bin' >fixture.txt");
    let first = production.push_script("one", COPY);
    has(production.ask("deploy project=app").ok()["notes"][0].str(), "fixture.txt stays a Git LFS pointer");
    assert_eq!(read(production.path("seen/data/a b.bin")).lines().count(), 5000);

    production.git("seq 6000 >'data/a b.bin'; git commit -qam More; git push -q --no-verify origin main");
    production.ask("deploy project=app").refused("the Git LFS content of data/a b.bin is missing");
    production.git("git lfs push --all origin");
    production.ask("deploy project=app").ok();
    assert_eq!(read(production.path("seen/data/a b.bin")).lines().count(), 6000);

    production.rest();
    std::fs::remove_dir_all(production.path("app.git")).unwrap();
    assert_eq!(production.ask("rollback project=app").ok()["live_revision"], first);
    assert_eq!(read(production.path("seen/data/a b.bin")).lines().count(), 5000);
}

#[test]
fn submodules_come_only_from_where_the_owner_allows() {
    let production = Production::new("", "");
    let root = production.dir.path().display();
    production.reconfigure("refs = ", &format!("submodules = [\"{root}/lib-*\"]\nrefs = "));
    let add = "git -c protocol.file.allow=always submodule add -q";
    production.git(&format!(
        "for name in lib-a lib-b private; do
           git init -q ../$name; (cd ../$name; echo $name >file; git add -A; git commit -qm Start)
         done
         (cd ../lib-a; {add} ../lib-b inner; git commit -qm Inner)
         {add} ../lib-a vendor/a; {add} {root}/private secret"
    ));
    let first = production.push_script("one", COPY);
    let job = production.ask("deploy project=app").ok();
    has(job["notes"][0].str(), "The submodule secret is left out");
    let seen =
        || ["vendor/a/file", "vendor/a/inner/file", "secret/file"].map(|path| read(production.path("seen").join(path)));
    assert_eq!(seen(), ["lib-a\n", "lib-b\n", ""]);

    production.git("cd vendor/a; echo changed >file; git commit -qam Change");
    production.push("two");
    production.ask("deploy project=app").refused("the submodule vendor/a");
    production.git("cd vendor/a; git push -q origin HEAD:refs/heads/next");
    has(&production.ask("changes project=app").ok()["files"].to_string(), "vendor/a/file");
    production.ask("deploy project=app").ok();
    assert_eq!(seen()[0], "changed\n");

    production.rest();
    production.git("rm -rf ../lib-a ../lib-b");
    assert_eq!(production.ask("rollback project=app").ok()["live_revision"], first);
    assert_eq!(seen(), ["lib-a\n", "lib-b\n", ""]);
}

#[test]
fn a_deploy_gets_modes_links_long_names_and_line_endings_as_a_checkout_would() {
    let production = Production::new("", "");
    let long = format!("{}/{}", "d".repeat(150), "é".repeat(100));
    write(production.path("clone").join(&long), "long");
    production.git(&format!("ln -s {long} link; echo '*.bat eol=crlf' >.gitattributes; echo x >run.bat"));
    production.push_script("one", COPY);
    production.ask("deploy project=app").ok();
    production.git(
        "git clone -q ../app.git ../fresh; diff -r --no-dereference -x .git ../fresh ../seen; test -x ../seen/deploy",
    );
}

#[test]
fn a_tree_in_which_one_entry_hides_another_is_refused() {
    let production = Production::new("", "");
    production.push("one");
    production.git(
        r"link=$(printf . | git hash-object -w --stdin)
          inner=$(printf '100755 blob %s\tdeploy\n' $link | git mktree)
          tree=$({ git ls-tree HEAD; printf '120000 blob %s\tx\n040000 tree %s\tx\n' $link $inner; } | git mktree)
          git push -q origin $(git commit-tree -p HEAD -m Twice $tree):refs/heads/main",
    );
    production.ask("deploy project=app").refused("malformed at x");
}

#[test]
fn sources_and_the_repository_level_off() {
    let production = Production::new("", "");
    let size = || {
        production.rest();
        let printed = run(Command::new("du")
            .args(["-sb", "state/ledgers/app/repository.git"])
            .current_dir(production.dir.path()));
        printed.ok().split('\t').next().unwrap().parse::<u64>().unwrap()
    };
    let mut sizes = Vec::new();
    for round in 1..=60 {
        production.git("git update-ref -d HEAD; head -c 100000 /dev/urandom >asset");
        production
            .push_script(&round.to_string(), &format!("mkdir -p cache/a; chmod -R a-w cache; exit {}", round % 7 / 6));
        production.ask("deploy project=app");
        sizes.extend((round % 30 == 0).then(size));
    }
    assert!(sizes[1] < sizes[0] + 200_000 && sizes[1] < 2_500_000, "{sizes:?}");
    assert_eq!(std::fs::read_dir(production.path("state/work/app/sources")).unwrap().count(), 3);
}
