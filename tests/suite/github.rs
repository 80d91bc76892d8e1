//! The GitHub tools for files, against a stand-in that serves a real repository and checks GitHub's API description.

use crate::sandboxes::create;
use crate::support::git_host::{TOKEN, node};
use crate::support::*;

const COMMIT: &str = "commit_and_push_to_github";

pub struct GitHub {
    pub server: Server,
    /// Only its repository and its clone are used.
    pub remote: Production,
    _stand_in: Process,
}

impl GitHub {
    pub fn start(rules: &str) -> Self {
        let remote = Production::new("", "");
        let port = free_port();
        let setup = Setup::new(&format!(
            "[github]\napi_url = \"http://127.0.0.1:{port}\"\n[github.repos.\"owner/repo\"]\ntoken_file = \
             \"token\"\nwrite_branches = [\"agent/*\"]\n{rules}"
        ));
        write(setup.path("token"), format!("{TOKEN}\n"));
        remote.git("mkdir ../owner; ln -s ../app.git ../owner/repo.git");
        let mut stand_in = node("github-stand-in.mjs", &remote.path(""), port);
        let stand_in = Process::start(stand_in.env("GIT_DIR", remote.path("app.git")).env("GITHUB_TOKEN", TOKEN));
        eventually("the stand-in listens", || std::net::TcpStream::connect(("127.0.0.1", port)).is_ok());
        Self { server: setup.start(), remote, _stand_in: stand_in }
    }

    pub fn git(&self, arguments: &str) -> String {
        self.remote.git(&format!("git -C ../app.git {arguments}"))
    }

    fn read(&self, path: &str, branch: &str) -> Vec<String> {
        self.server.texts("read_github_file", json!({ "repo_id": "Owner/Repo", "file_path": path, "branch": branch }))
    }

    fn check_out(&self) {
        self.server.facts("checkout_github_repo", json!({ "repo_id": "owner/repo" }));
    }
}

impl Drop for GitHub {
    fn drop(&mut self) {
        let violations = read(self.remote.path("app.git/violations"));
        eprint!("{violations}");
        assert!(std::thread::panicking() || violations.is_empty());
    }
}

pub fn commit(branch: &str, path: &str, content: &str) -> Value {
    json!({
        "repo_id": "owner/repo",
        "branch": branch,
        "commit_message": "Change\n\nWhy.",
        "files": [{ "path": path, "content": content }],
    })
}

fn from_checkout(branch: &str, paths: impl Into<Value>) -> Value {
    json!({ "repo_id": "owner/repo", "branch": branch, "commit_message": "Change", "cwd": "repo", "paths": paths.into() })
}

pub fn with(mut arguments: Value, name: &str, value: impl Into<Value>) -> Value {
    arguments[name] = value.into();
    arguments
}

#[test]
fn files_directories_and_large_files_are_read() {
    let github = GitHub::start("");
    github.remote.git(
        "mkdir docs many; printf 'é %0100d' 0 >'docs/a #?.md'; seq 300000 >big; ln -s version link; ln -s /etc/passwd out
         cd many; touch $(seq 1200)",
    );
    let one = github.remote.push("one");
    github.git("tag v1");
    github.remote.push("two");
    assert_eq!(github.read("docs/a #?.md", ""), [format!("é {:0100}", 0)]);
    assert_eq!(github.read("docs", ""), ["file\t103\ta #?.md\n"]);
    assert_eq!(github.read("many", "")[0].lines().count(), 1200);
    has(&github.read("", "")[0], "dir\t0\tdocs\nsymlink\t7\tlink\n");
    let big = github.read("big", "");
    assert!(big[0].starts_with("1\n2\n") && big[1].contains("of 1988895. Read on with byte_offset=28000"));
    for (path, revision, content) in [("link", "main", "two\n"), ("version", "v1", "one\n"), ("version", &one, "one\n")]
    {
        assert_eq!(github.read(path, revision), [content]);
    }
    for (path, branch, kind, reason) in [
        ("version", "other", Kind::NotFound, ": other"),
        ("absent", "", Kind::NotFound, "path: absent"),
        ("out", "", Kind::Invalid, "a link"),
    ] {
        let arguments = json!({ "repo_id": "owner/repo", "file_path": path, "branch": branch });
        github.server.refuses("read_github_file", arguments, kind, reason);
    }
    let doctor = github.server.setup.cli(&["doctor"]).ok();
    has(&doctor, "github owner/repo: the token works");
    has(&doctor, "git owner/repo: it can be read and written");
}

#[test]
fn a_checkout_is_changed_and_pushed_as_one_commit_with_one_pull_request() {
    let github = GitHub::start("");
    let server = &github.server;
    let base = github.remote.push("one");
    create(server, "a");
    let checkout = json!({ "repo_id": "owner/repo", "sandbox": "a" });
    let checked_out = server.facts("checkout_github_repo", checkout.clone());
    assert_eq!(checked_out["commit"], base);
    has(checked_out["note"].str(), "git there cannot pull or push");
    server.git_fails("a", "git -C repo fetch", "unable to access");
    server.refuses("checkout_github_repo", checkout.clone(), Kind::Invalid, "not empty");
    server.refuses("checkout_github_repo", with(checkout.clone(), "branch", "other"), Kind::NotFound, "branch other");
    server.facts("checkout_github_repo", with(checkout, "path", "~/copy"));
    assert_eq!(server.git("a", "cat /home/agent/copy/version"), "one");
    let change =
        "cd repo; test -x deploy; rm version; printf '\\0\\377' >blob; echo x >tool; chmod +x tool; git status --short";
    assert_eq!(server.git("a", change), " D version\n?? blob\n?? tool");
    let search = format!("grep -rl '{}[j]' /workspace /tmp ~ /proc/self/environ || true", &TOKEN[..TOKEN.len() - 1]);
    assert_eq!(server.git("a", &search), "");

    let push = with(from_checkout("agent/x", ["version", "blob", "tool"]), "sandbox", "a");
    for wrong in ["typo", "."] {
        server.refuses(COMMIT, with(push.clone(), "cwd", wrong), Kind::NotFound, &format!("{wrong}/version"));
    }
    let first = server.facts(COMMIT, with(push.clone(), "create_pr", true));
    assert_eq!(github.git("rev-parse agent/x agent/x^ main"), format!("{}\n{base}\n{base}", first["commit"].str()));
    assert_eq!(
        github.git("ls-tree '--format=%(objectmode) %(objectsize) %(path)' agent/x blob tool version"),
        "100644 2 blob\n100755 2 tool"
    );
    assert_eq!(github.git("log -1 '--format=%an %ae' agent/x"), "owner 5+owner@users.noreply.127.0.0.1");
    assert_eq!((&first["deleted"], &first["pull_request"]["already_open"]), (&json!(["version"]), &json!(false)));
    assert_eq!(server.git_trail("push")[0]["commits"], json!([first["commit"]]));
    assert_eq!(server.facts(COMMIT, push)["changed"], false);

    let inline = with(commit("agent/x", "tool", "y"), "create_pr", true);
    let second = server.facts(COMMIT, inline.clone());
    let repeated = server.facts(COMMIT, inline);
    assert_eq!((&second["pull_request"]["number"], &second["pull_request"]["already_open"]), (&json!(1), &json!(true)));
    assert_eq!((&repeated["commit"], &repeated["changed"]), (&second["commit"], &json!(false)));
    has(&github.git("ls-tree agent/x tool"), "100755");
}

#[test]
fn a_commit_from_a_checkout_does_not_undo_the_owners_fix() {
    let mut github = GitHub::start("");
    github.remote.git("echo v1 >app.py");
    github.remote.push("one");
    github.remote.git("git push -q origin main:agent/x");
    github.check_out();
    github.remote.git("echo hotfix >app.py; git commit -qam 'Mend the login'; git push -q origin main main:agent/x");
    github.server.git("", "cd repo; echo mine >app.py; echo mine >other");
    for branch in ["agent/x", "agent/new"] {
        github.server.refuses(COMMIT, from_checkout(branch, ["other", "app.py"]), Kind::Invalid, "to: app.py (");
    }
    github.server.refuses(COMMIT, commit("agent/x", "app.py", "mine"), Kind::Invalid, "by test, \"Mend the login\"");
    assert_eq!(github.git("show agent/x:app.py"), "hotfix");

    // Its own earlier commits are no obstacle, even after a restart. The owner's revert of one is.
    github.server.facts(COMMIT, from_checkout("agent/x", ["other"]));
    github.server.restart();
    github.server.git("", "echo again >repo/other");
    github.server.facts(COMMIT, from_checkout("agent/x", ["other"]));
    github.remote.git("git pull -q origin agent/x; git revert --no-edit HEAD; git push -q origin main:agent/x");
    github.server.refuses(COMMIT, from_checkout("agent/x", ["other"]), Kind::Invalid, "to: other");

    github
        .server
        .git("", "cd repo; git stash -qu; git pull -q origin agent/x; echo mine >>app.py; git commit -qam Local");
    github.server.facts(COMMIT, from_checkout("agent/x", ["app.py"]));
    assert_eq!(github.git("show agent/x:app.py"), "hotfix\nmine");
}

#[test]
fn nor_does_one_from_a_later_clone_in_the_same_place_or_one_that_changes_only_a_mode() {
    let github = GitHub::start("");
    github.remote.push("one");
    github.remote.git("echo hotfix >version; git commit -qam Hotfix; git push -q origin main:agent/x");
    github.check_out();
    github.server.git("", "cd repo; git pull -q origin agent/x; echo mine >>version");
    github.server.facts(COMMIT, from_checkout("agent/x", ["version"]));
    github.server.git("", "rm -rf repo");
    github.check_out();
    github.server.git("", "echo other >>repo/version");
    github.server.refuses(COMMIT, from_checkout("agent/x", ["version"]), Kind::Invalid, "to: version");

    github
        .remote
        .git("git pull -q origin agent/x; chmod -x deploy; git commit -qam Mode; git push -q origin main:agent/x");
    github.server.refuses(COMMIT, from_checkout("agent/x", ["deploy"]), Kind::Invalid, "to: deploy");
}

#[test]
fn nor_does_one_from_a_file_that_was_read_or_from_a_checkout_without_history() {
    let github = GitHub::start("");
    let one = github.remote.push("one");
    has(github.server.facts(COMMIT, commit("agent/blind", "version", "x"))["note"].str(), "without having been read");
    github.read("version", "");
    github.remote.push("two");
    github.server.refuses(COMMIT, commit("agent/a", "version", "mine"), Kind::Invalid, "to: version");
    github.read("version", "");
    for (branch, content) in [("agent/a", "mine"), ("agent/a", "again"), ("agent/b", "elsewhere")] {
        github.server.facts(COMMIT, commit(branch, "version", content));
    }

    github.remote.git("git rm -q version; git commit -qm Remove; git push -q origin main");
    github.server.refuses(COMMIT, commit("agent/d", "version", "mine"), Kind::Invalid, "to: version");
    github.server.refuses(
        "read_github_file",
        json!({ "repo_id": "owner/repo", "file_path": "version" }),
        Kind::NotFound,
        "path: version",
    );
    github.server.facts(COMMIT, commit("agent/d", "version", "mine"));

    // As an early 0.1.0 made them.
    github.server.git(
        "",
        &format!("git init -q repo; cd repo; echo one >version; git add .; git commit -qm {one}; echo mine >version"),
    );
    github.server.refuses(COMMIT, from_checkout("agent/c", ["version"]), Kind::Invalid, "to: version");
}

#[test]
fn a_checkout_is_the_commit_itself_and_its_files_go_back_as_git_stores_them() {
    let github = GitHub::start("");
    github.remote.push("one");
    github.remote.git(
        "printf 'tests export-ignore\\nstamp export-subst\\n*.bat eol=crlf\\n*.bin filter=lfs\\n' >.gitattributes
         echo x >tests; echo '$Format:%H$' >stamp; echo a >run.bat",
    );
    let two = github.remote.push("two");
    github.check_out();
    let seen =
        github.server.git("", "cd repo; git status --short; git log --format=%s; git rev-parse HEAD; cat tests stamp");
    assert_eq!(seen, format!("Release two\nRelease one\n{two}\nx\n$Format:%H$"));

    github.server.git("", "cd repo; printf 'b\\r\\n' >>run.bat; echo x >a.bin");
    github.server.facts(COMMIT, from_checkout("agent/x", ["run.bat"]));
    assert_eq!(github.git("show agent/x:run.bat"), "a\nb");
    github.server.refuses(COMMIT, from_checkout("agent/x", ["a.bin"]), Kind::Invalid, "a.bin is a Git LFS");
    github.server.refuses(COMMIT, commit("agent/x", "new.bin", "x"), Kind::Invalid, "new.bin is a Git LFS file");
    assert_eq!(github.server.git("", "ls /tmp"), "");

    github.server.git("", "cd repo; git add a.bin; git commit -qm Large; git push -q origin HEAD:agent/lfs >&2");
    has(&github.read("a.bin", "agent/lfs")[1], "points to a Git LFS file");
    create(&github.server, "a");
    github
        .server
        .facts("checkout_github_repo", json!({ "repo_id": "owner/repo", "branch": "agent/lfs", "sandbox": "a" }));
    assert_eq!(
        github.server.git("a", "cd repo; touch a.bin; GIT_CONFIG_NOSYSTEM=1 git status --short; cat a.bin"),
        "x"
    );
}

#[test]
fn many_files_are_one_commit_even_in_an_empty_repository() {
    let github = GitHub::start("allow_workflows = true\nmax_push_mb = 1");
    assert_eq!(github.server.facts("checkout_github_repo", json!({ "repo_id": "owner/repo" }))["commit"], Value::Null);
    let file = |number| json!({ "path": format!(".github/workflows/{number}"), "content": format!("\0{number}") });
    let files: Vec<Value> = (100..400).map(file).collect();
    github.server.facts(COMMIT, with(commit("agent/x", "", ""), "files", files));
    assert_eq!(github.git("ls-tree -r agent/x").lines().count(), 300);
    assert_eq!(read(github.remote.path("app.git/requests")), "GET /user\n");
    github.server.refuses(COMMIT, commit("agent/x", ".github", "x"), Kind::Invalid, "is a directory");
    github.server.refuses(
        COMMIT,
        commit("agent/x", ".github/workflows/100/a", "x"),
        Kind::Invalid,
        "is not a directory",
    );
    let two = |first: &str, content: &str| {
        with(
            commit("agent/x", "", ""),
            "files",
            json!([{ "path": first, "content": content }, { "path": "b", "content": content }]),
        )
    };
    github.server.refuses(COMMIT, two(".git:x", "x"), Kind::Internal, ".git:x");
    github.server.refuses(COMMIT, two("a", &"x".repeat(600_000)), Kind::Limit, "max_push_mb");
}

#[test]
fn a_large_checkout_becomes_a_job() {
    let mut github = GitHub::start("[limits]\nmax_wait_seconds = 1");
    github.remote.git("head -c 2000000 /dev/urandom >large");
    let commit = github.remote.push("one");
    write(github.remote.path("git-fault"), "stall");
    let begun = github.server.facts("checkout_github_repo", json!({ "repo_id": "owner/repo" }));
    assert_eq!(begun["commit"], commit);
    write(github.remote.path("git-fault"), "");
    eventually("the clone ends", || github.server.job(&begun["job"])["exit_code"] == 0);
    github.server.stop("TERM");
    assert_eq!(read(github.server.file("repo/version")), "one\n");
}

#[test]
fn what_is_not_allowed_is_refused_before_any_request() {
    let github = GitHub::start("");
    for (arguments, kind, reason) in [
        (with(commit("agent/x", "a", ""), "repo_id", "owner/other"), Kind::NotFound, "`owner/other`"),
        (commit("main", "a", ""), Kind::Invalid, "agent/*"),
        (commit("agent/../main", "a", ""), Kind::Invalid, "`agent/../main`"),
        (commit("agent/x", "../a", ""), Kind::Invalid, "is not a path"),
        (commit("agent/x", "sub/.GIT/config", ""), Kind::Invalid, "is not a path"),
        (commit("agent/x", "./.github/Workflows/ci.yml", ""), Kind::Invalid, "allow_workflows"),
        (commit("agent/x", ".github", ""), Kind::Invalid, "allow_workflows"),
        (commit("agent/x", "a", &"x".repeat(11 << 20)), Kind::Limit, "10 MiB"),
    ] {
        github.server.refuses(COMMIT, arguments, kind, reason);
    }
    github.server.refuses(
        "read_github_file",
        json!({ "repo_id": "owner/repo", "file_path": "../../other/contents/a" }),
        Kind::Invalid,
        "is not a path",
    );
    let only_github = github.server.new_token(&["--scope", "github"]);
    let with_sandboxes = github.server.new_token(&["--scope", "github", "sandbox"]);
    for (tool, arguments) in [
        (COMMIT, with(commit("agent/x", "a", ""), "paths", json!(["b"]))),
        ("checkout_github_repo", json!({ "repo_id": "owner/repo" })),
    ] {
        assert_eq!(github.server.call_as(&only_github, tool, arguments.clone()).status, 403, "{tool}");
        let result = &github.server.call_as(&with_sandboxes, tool, arguments).json["result"];
        assert_eq!(result["isError"], true, "{tool}");
        has(result["content"][0]["text"].str(), "Name one in `sandbox`");
    }
    let only_git = github.server.new_token(&["--scope", "git"]);
    assert_eq!(github.server.call_as(&only_git, COMMIT, commit("agent/x", "a", "")).status, 403);
    assert!(!github.remote.path("app.git/requests").exists() && !github.remote.path("git-requests").exists());
}
