//! The GitHub tools, against a stand-in that keeps a real repository and checks GitHub's API description.

use crate::official_clients::client;
use crate::sandboxes::{create, sh};
use crate::support::*;

const TOKEN: &str = "not-a-real-token-0123456789abcdefghij";

struct GitHub {
    server: Server,
    /// Only its repository and its clone are used.
    remote: Production,
    _stand_in: Process,
}

impl GitHub {
    fn start(rules: &str) -> Self {
        let (remote, port) = (Production::new("", ""), free_port());
        let setup = Setup::new(&format!(
            "[github]\napi_url = \"http://127.0.0.1:{port}\"\n[github.repos.\"owner/repo\"]\ntoken_file = \
             \"token\"\nwrite_branches = [\"agent/*\"]\n{rules}"
        ));
        write(setup.path("token"), format!("{TOKEN}\n"));
        let server = setup.start();
        let mut stand_in = client("node", &server, &["github-stand-in.mjs"]);
        let stand_in = Process(
            stand_in
                .env("GIT_DIR", remote.path("app.git"))
                .env("GITHUB_TOKEN", TOKEN)
                .env("FREE_PORT", port.to_string())
                .spawn()
                .unwrap(),
        );
        eventually("the stand-in listens", || std::net::TcpStream::connect(("127.0.0.1", port)).is_ok());
        Self { server, remote, _stand_in: stand_in }
    }

    fn git(&self, arguments: &str) -> String {
        self.remote.git(&format!("git -C ../app.git {arguments}"))
    }
}

impl Drop for GitHub {
    fn drop(&mut self) {
        let violations = read(self.remote.path("app.git/violations"));
        eprint!("{violations}");
        assert!(std::thread::panicking() || violations.is_empty());
    }
}

fn commit(branch: &str, path: &str, content: &str) -> Value {
    json!({
        "repo_id": "owner/repo",
        "branch": branch,
        "commit_message": "Change\n\nWhy.",
        "files": [{ "path": path, "content": content }],
    })
}

fn with(mut arguments: Value, name: &str, value: impl Into<Value>) -> Value {
    arguments[name] = value.into();
    arguments
}

#[test]
fn files_directories_and_large_files_are_read() {
    let github = GitHub::start("");
    github.remote.git("mkdir docs; printf 'é %0100d' 0 >'docs/a #?.md'; seq 300000 >big");
    github.remote.push("one");
    let read =
        |path: &str| github.server.texts("read_github_file", json!({ "repo_id": "Owner/Repo", "file_path": path }));
    assert_eq!(
        (read("docs/a #?.md"), read("docs")),
        (vec![format!("é {:0100}", 0)], vec!["file\t103\ta #?.md\n".to_owned()])
    );
    assert!(
        read("big")[0].starts_with("1\n2\n") && read("big")[1].contains("of 1988895. Read on with byte_offset=28000")
    );
    github.server.refuses(
        "read_github_file",
        json!({ "repo_id": "owner/repo", "file_path": "version", "branch": "other" }),
        "no such path or branch",
    );
    has(&github.server.setup.cli(&["doctor"]).ok(), "github owner/repo: the token works");
}

#[test]
fn a_checkout_is_changed_and_pushed_as_one_commit_with_one_pull_request() {
    let github = GitHub::start("");
    let (server, base) = (&github.server, github.remote.push("one"));
    create(server, "a");
    let checkout = json!({ "repo_id": "owner/repo", "sandbox": "a" });
    assert_eq!(server.facts("checkout_github_repo", checkout.clone())["commit"], base);
    server.refuses("checkout_github_repo", checkout.clone(), "is not empty");
    server.facts("checkout_github_repo", with(checkout, "path", "~/copy"));
    assert_eq!(sh(server, "a", "cat /home/agent/copy/version"), "one\n");
    assert_eq!(
        sh(
            server,
            "a",
            "cd repo; test -x deploy; rm version; printf '\\0\\377' >blob; echo x >tool; chmod +x tool; \
             git status --short"
        ),
        " D version\n?? blob\n?? tool\n"
    );
    assert_eq!(
        sh(
            server,
            "a",
            &format!("grep -rl '{}[j]' /workspace /tmp ~ /proc/self/environ; true", &TOKEN[..TOKEN.len() - 1])
        ),
        ""
    );

    let push = json!({
        "repo_id": "owner/repo",
        "branch": "agent/x",
        "commit_message": "Change",
        "sandbox": "a",
        "cwd": "repo",
        "paths": ["version", "blob", "tool"],
        "create_pr": true,
    });
    for wrong in ["typo", "."] {
        server.refuses(
            "commit_and_push_to_github",
            with(push.clone(), "cwd", wrong),
            "cwd must be the checkout's directory",
        );
    }
    let first = server.facts("commit_and_push_to_github", push);
    assert_eq!(github.git("rev-parse agent/x agent/x^ main"), format!("{}\n{base}\n{base}", first["commit"].str()));
    assert_eq!(
        github.git("ls-tree '--format=%(objectmode) %(objectsize) %(path)' agent/x blob tool version"),
        "100644 2 blob\n100755 2 tool"
    );
    assert_eq!((&first["deleted"], &first["pull_request"]["already_open"]), (&json!(["version"]), &json!(false)));

    let inline = with(commit("agent/x", "tool", "y"), "create_pr", true);
    let (second, repeated) =
        (server.facts("commit_and_push_to_github", inline.clone()), server.facts("commit_and_push_to_github", inline));
    assert_eq!((&second["pull_request"]["number"], &second["pull_request"]["already_open"]), (&json!(1), &json!(true)));
    assert_eq!((&repeated["commit"], &repeated["changed"]), (&second["commit"], &json!(false)));
    has(&github.git("ls-tree agent/x tool"), "100755");
}

#[test]
fn what_is_not_allowed_is_refused_before_any_request() {
    let github = GitHub::start("");
    for (arguments, reason) in [
        (with(commit("agent/x", "a", ""), "repo_id", "owner/other"), "not one of the owner's listed repositories"),
        (commit("main", "a", ""), "only these branches"),
        (commit("agent/../main", "a", ""), "is not a branch's name"),
        (commit("agent/x", "../a", ""), "is not a path"),
        (commit("agent/x", "sub/.GIT/config", ""), "is not a path"),
        (commit("agent/x", "./.github/Workflows/ci.yml", ""), "allow_workflows"),
        (commit("agent/x", ".github", ""), "allow_workflows"),
        (commit("agent/x", "a", &"x".repeat(11 << 20)), "too large"),
    ] {
        github.server.refuses("commit_and_push_to_github", arguments, reason);
    }
    github.server.refuses(
        "read_github_file",
        json!({ "repo_id": "owner/repo", "file_path": "../../other/contents/a" }),
        "is not a path",
    );
    let only_github = github.server.new_token(&["--scope", "github"]);
    let with_sandboxes = github.server.new_token(&["--scope", "github", "sandbox"]);
    for (tool, arguments) in [
        ("commit_and_push_to_github", with(commit("agent/x", "a", ""), "paths", json!(["b"]))),
        ("checkout_github_repo", json!({ "repo_id": "owner/repo" })),
    ] {
        assert_eq!(github.server.call_as(&only_github, tool, arguments.clone()).status, 403, "{tool}");
        let result = &github.server.call_as(&with_sandboxes, tool, arguments).json["result"];
        assert_eq!(result["isError"], true, "{tool}");
        has(result["content"][0]["text"].str(), "Name one in `sandbox`");
    }
    assert!(!github.remote.path("app.git/requests").exists());
}

#[test]
fn githubs_failures_are_named_and_leave_the_branch_as_it_was() {
    let github = GitHub::start("allow_workflows = true");
    let (server, tool) = (&github.server, "commit_and_push_to_github");
    let two_files = with(
        commit("agent/x", "a", ""),
        "files",
        json!([{ "path": "a", "content": "" }, { "path": "b", "content": "" }]),
    );
    server.refuses(tool, two_files, "The repository is empty");
    server.facts(tool, commit("agent/x", "README", "first"));
    let tip = server.facts(tool, commit("agent/x", ".github/workflows/ci.yml", "on: push"))["commit"].clone();
    for (fault, reason) in [
        ("expired", "it has expired or was revoked"),
        ("secondary", "Try again in 42 s"),
        ("primary", "rate limit is reached"),
        ("echo", "Broken by [redacted]"),
    ] {
        write(github.remote.path("app.git/fault"), fault);
        server.refuses(tool, commit("agent/x", "a", "x"), reason);
        assert_eq!(github.git("rev-parse agent/x"), tip.str());
    }
    let doctor = server.setup.cli(&["doctor"]);
    assert!(!(server.setup.cli(&["audit", "tail"]).ok() + &server.log() + &doctor.stdout).contains(TOKEN));
    doctor.fails("FAIL  github owner/repo");
    write(github.remote.path("app.git/fault"), "move refs/heads/agent/x");
    server.refuses(tool, commit("agent/x", "a", "x"), "The branch has moved");
    assert_eq!(github.git("log -1 --format=%s agent/x"), "Somebody else's");
}
