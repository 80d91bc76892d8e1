//! The gate refuses whatever is not on its list, with status 77 and a reason, and runs nothing.

use std::os::unix::fs::symlink;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::support::*;

#[test]
fn what_is_not_on_the_list_is_refused() {
    let production = Production::new("", "[projects.bare]");
    production.push("one");
    for (request, reason) in [
        ("bash", "is not an action"),
        ("approve app-1", "is not an action"),
        ("deny job=app-1", "is not an action"),
        ("run app-1", "is not an action"),
        ("--config /etc/passwd", "is not an action"),
        ("deploy project=other", "is not a project"),
        ("deploy project=../app", "is not a project"),
        ("deploy project=bare", "has not set up deploy"),
        ("deploy", "`project` is missing"),
        ("deploy app", "is not NAME=VALUE"),
        ("deploy project=app force=1", "is not a parameter of deploy"),
        ("deploy project=app project=app", "is given twice"),
        ("deploy project=app; id", "not a shell"),
        ("deploy project=app ref=$(id)", "not a shell"),
        ("deploy project=app\nid", "not a shell"),
        ("deploy project=app ref=v1%3Bid", "may not be deployed"),
        ("deploy project=app ref=-v1", "may not be deployed"),
        ("deploy project=app ref=--upload-pack%3Did", "may not be deployed"),
        ("deploy project=app ref=v1/../../heads/x", "may not be deployed"),
        ("deploy project=app ref=main~1", "may not be deployed"),
        ("deploy project=app ref=v%2A", "may not be deployed"),
        ("deploy project=app ref=%ff", "not percent-encoded UTF-8"),
        ("deploy project=app ref=%2", "not percent-encoded UTF-8"),
        ("logs project=app lines=0", "from 1 to 5000"),
        ("logs project=app lines=-f", "from 1 to 5000"),
        ("job job=../ledger", "not a job's id"),
        ("job job=app-000000000000", "There is no job"),
        ("read_file project=app path=../gate.toml", "no `..`"),
        ("read_file project=app path=%2e%2e%2fgate.toml", "no `..`"),
        ("read_file project=app path=/etc/passwd", "must be relative"),
        (&format!("deploy project=app ref={}", "v".repeat(9000)), "over 8192 bytes"),
    ] {
        production.ask(request).refused(reason);
    }
    assert!(production.runs().is_empty() && !production.path("state/work").exists());
    production.ask("deploy  project=%61pp ref=refs/heads/main ").ok();
}

#[test]
fn every_request_is_recorded_refusals_too() {
    if std::path::Path::new("/run/systemd/journal/socket").exists() {
        return skipped("this host has a journal, which the VM tests cover");
    }
    let production = Production::new("", "");
    production.push("one");
    production.ask("deploy project=app").ok();
    production.ask("rm\n-rf").refused("not a shell");
    let record = read(production.path("state/requests.log"));
    for part in [": deploy project=app", "succeeded", ": rm\\n-rf", "refused This is not a shell"] {
        has(&record, part);
    }
}

#[test]
fn commands_get_nothing_of_the_clients_environment() {
    let production =
        Production::new("", "[actions.env]\ndescription = \"\"\nargv = [\"env\"]\nread_only = true\nenv.OWN = \"1\"");
    let printed = run(production.gate(&[]).env("SSH_ORIGINAL_COMMAND", "env").env("LC_EVIL", "1")).ok();
    assert!(printed.contains("OWN=1") && !printed.contains("LC_EVIL") && !printed.contains("SSH_"), "{printed}");
}

#[test]
fn read_file_stays_below_its_directory() {
    let production = Production::new("", "");
    write(production.path("secret"), "secret");
    write(production.path("public/sub/long"), "é".repeat(20_000));
    symlink("../live", production.path("public/sub/inside")).unwrap();
    symlink("../secret", production.path("public/relative")).unwrap();
    symlink(production.dir.path(), production.path("public/absolute")).unwrap();
    production.git("mkfifo ../public/pipe");
    let read_file = |rest: &str| production.ask(&format!("read_file project=app path={rest}"));
    assert_eq!(read_file("sub/inside").ok()["output"], "nothing\n");
    assert_eq!(read_file("sub").ok()["output"], "inside\nlong\n");
    let first = read_file("sub/long").ok();
    assert_eq!(
        first["output"].str().to_owned()
            + read_file(&format!("sub/long byte_offset={}", first["next_byte_offset"])).ok()["output"].str(),
        "é".repeat(20_000)
    );
    for (path, reason) in [
        ("relative", "leads out"),
        ("absolute/secret", "leads out"),
        ("pipe", "not a regular file"),
        ("missing", "No such file"),
    ] {
        read_file(path).refused(reason);
    }
}

#[test]
fn read_file_cannot_be_raced_out_of_its_directory() {
    let production = Production::new("", "");
    write(production.path("outside/file"), "secret");
    write(production.path("public/dir/file"), "public");
    symlink(production.path("outside"), production.path("public/link")).unwrap();
    write(production.path("public/steady/file"), "steady");
    symlink("../steady/".repeat(3) + "file", production.path("public/steady/link")).unwrap();
    let done = AtomicBool::new(false);
    let seen = parallel(2, |role| {
        let dir = production.path("public/dir");
        let link = production.path("public/link");
        if role == 0 {
            let swap = |_| {
                rustix::fs::renameat_with(
                    rustix::fs::CWD,
                    &dir,
                    rustix::fs::CWD,
                    &link,
                    rustix::fs::RenameFlags::EXCHANGE,
                )
                .unwrap()
            };
            (0..20_000_000).take_while(|_| !done.load(Ordering::Relaxed)).for_each(swap);
            return String::new();
        }
        let ask = |path| production.ask(&format!("read_file project=app path={path}")).json.to_string();
        let replies: String = (0..200).flat_map(|_| ["dir/file", "steady/link"]).map(ask).collect();
        done.store(true, Ordering::Relaxed);
        replies
    });
    assert!(seen[1].contains("\"public\"") && seen[1].contains("leads out") && !seen[1].contains("secret"));
    assert_eq!(seen[1].matches("\"steady\"").count(), 200, "renames elsewhere make no read fail");
}
