//! `copy_files`, and directories behind a link.

use std::process::Command;

use crate::sandboxes::{create, sh};
use crate::support::*;

/// Has what a careless copy would lose or follow.
const TREE: &str = "mkdir -p tree/{empty,locked} tree/$(printf 'long%.0s' {1..40}) && cd tree && \
                    echo run >run && chmod 751 run && echo secret >locked/key && chmod 400 locked/key && chmod 555 locked && \
                    head -c 3000000 /dev/urandom >$'new\\nline \\xff' && echo hidden >.hidden && touch -d 2001-02-03 run && \
                    ln -s run inner && ln -s /etc outer && ln -s $(printf 'gone%.0s' {1..40}) dangling";
const LISTING: &str =
    "find . -mindepth 1 -printf '%P %y %m %l\\n' -type f -exec sha1sum {} ';' | sort | cat -v; stat -c %Y run";

fn copy(from: (&str, &str), to: (&str, &str)) -> Value {
    json!({ "from_sandbox": from.0, "from": from.1, "to_sandbox": to.0, "to": to.1 })
}

fn with_two_sandboxes() -> Server {
    let server = Server::start();
    create(&server, "a");
    create(&server, "b");
    server
}

#[test]
pub fn a_tree_travels_between_any_two_workspaces_with_its_modes_and_links() {
    let server = with_two_sandboxes();
    let original = sh(&server, "a", &format!("{TREE} && {{ {LISTING}; }} && mkfifo pipe"));
    let route = [("a", "tree"), ("", "deep/er"), ("b", "."), ("b", "/tmp/again/"), ("a", "back")];
    for (index, [from, to]) in route.array_windows().enumerate() {
        let copied = server.facts("copy_files", copy(*from, *to));
        assert_eq!(sh(&server, to.0, &format!("cd {}; {LISTING}", to.1)), original, "{to:?}");
        assert_eq!((&copied["files"], copied["note"].str().contains("left out")), (&json!(4), index == 0));
    }
    server.facts("copy_files", copy(("a", "back"), ("a", "back/empty/self")));
    assert_eq!(sh(&server, "a", &format!("cd back/empty/self; {LISTING}")), original);

    let link = server.facts("share", json!({ "sandbox": "b", "path": "/tmp/again" }));
    let download = server.http.get(link["url"].str()).send().unwrap();
    has(download.headers()["content-disposition"].to_str().unwrap(), "filename=\"again.tar.gz\"");
    server.put("again.tar.gz", download.bytes().unwrap());
    assert_eq!(server.sh(&format!("tar -xzpf again.tar.gz && cd again && {LISTING}")), original);
    run(Command::new("chmod").args(["-R", "u+w"]).arg(server.setup.dir.path())).ok();
}

#[test]
fn a_file_goes_to_its_path_or_into_a_directory_and_a_tree_is_merged() {
    let server = with_two_sandboxes();
    sh(&server, "a", "mkdir d; echo new >d/same; echo a >d/only-a");
    sh(&server, "b", "mkdir d; echo old >d/same; echo b >d/only-b");
    for (from, to, path) in [
        ("d/same", "named", "named"),
        ("d/same", "made/", "made/same"),
        ("d/only-a", "made", "made/only-a"),
        ("d", "d", "d"),
    ] {
        assert_eq!(server.facts("copy_files", copy(("a", from), ("b", to)))["path"], format!("/workspace/{path}"));
    }
    assert_eq!(
        sh(&server, "b", "cat named made/* d/*; ls -A . d"),
        "new\na\nnew\na\nb\nnew\n.:\nd\nmade\nnamed\n\nd:\nonly-a\nonly-b\nsame\n"
    );
}

#[test]
fn no_link_at_the_destination_is_followed_and_a_refusal_leaves_nothing() {
    let server = with_two_sandboxes();
    sh(
        &server,
        "a",
        "mkdir -p d/sub; echo new | tee d/file d/other >d/sub/file; mkdir shut; touch shut/x; chmod 0 shut/x",
    );
    server.sh("mkdir d outside; echo old >outside/file; ln -s ../outside d/sub; ln -s ../outside/file d/file; ln -s outside top");
    let before = server.sh("find . | sort");
    for (from, to, kind, reason) in [
        ("d", "d", Kind::Invalid, "d/sub is a link"),
        ("d", "top", Kind::Invalid, "top is a link"),
        ("d/file", "top", Kind::Invalid, "end the path with /"),
        ("d", "outside/file", Kind::Invalid, "outside/file is a file"),
        ("d", "/usr/d", Kind::Invalid, "Read-only file system"),
        ("shut", "new/shut", Kind::Invalid, "shut/x: Permission denied"),
        ("missing", "new/x", Kind::NotFound, "/missing"),
        ("/dev/null", "x", Kind::Invalid, "/dev/null"),
    ] {
        server.refuses("copy_files", copy(("a", from), ("", to)), kind, reason);
        assert_eq!(server.sh("find . | sort"), before);
    }
    server.sh("rm d/sub; mkdir -m 555 d/sub");
    server.refuses("copy_files", copy(("a", "d"), ("", "d")), Kind::Invalid, "Nothing was copied");
    assert_eq!(server.sh("ls d; rmdir d/sub"), "file\nsub\n");
    server.facts("copy_files", copy(("a", "d"), ("", "d")));
    assert_eq!(server.sh("cat d/file outside/file"), "new\nold\n");
}

#[test]
fn it_needs_the_scope_of_both() {
    let server = with_two_sandboxes();
    sh(&server, "a", "touch x");
    server.sh("touch y");
    let token = server.new_token(&["--scope", "sandbox"]);
    for arguments in [copy(("a", "x"), ("", "x")), copy(("", "y"), ("a", "y"))] {
        has(
            &server.call_as(&token, "copy_files", arguments).text,
            "lacks the scope `host`. Name one in `from_sandbox` and `to_sandbox`",
        );
    }
    for name in ["c", "d"] {
        server.call_as(&token, "sandbox_create", json!({ "name": name, "files": [{ "path": name, "content": "" }] }));
    }
    assert_eq!(server.call_as(&token, "copy_files", copy(("c", "c"), ("d", "c"))).json["result"]["isError"], false);
    assert_eq!([server.sh("ls"), sh(&server, "a", "ls"), sh(&server, "d", "ls")], ["y\n", "x\n", "c\nd\n"]);
}

#[test]
fn a_long_copy_is_a_job_and_one_that_is_cut_off_leaves_nothing() {
    let server = Setup::new("limits.max_wait_seconds = 1").start();
    create(&server, "a");
    sh(&server, "a", "mkdir d; echo small >d/small; truncate -s 2G d/big");
    for status in ["killed", "exited"] {
        let job = server.facts("copy_files", copy(("a", "d"), ("", "d")))["job"].take();
        match status {
            "killed" => server.facts("control_job", json!({ "job": job, "signal": "TERM" })),
            _ => server.facts("sandbox_stop", json!({ "sandbox": "a" })),
        };
        eventually("it ends", || server.job(&job)["status"] == status);
        assert_ne!(server.job(&job)["exit_code"], 0);
        assert_eq!(std::fs::read_dir(server.file("")).unwrap().count(), 0);
    }
    sh(&server, "a", "truncate -s $(($(df --output=size -B 1 . | tail -n 1) + 1)) d/big");
    server.refuses("copy_files", copy(("a", "d"), ("", "d")), Kind::Limit, "free. Nothing was copied");
}
