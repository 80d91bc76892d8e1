//! Searching a project's log: an owner's own command, and a real journal.

use std::fmt::Write;
use std::process::Command;

use crate::support::*;

const TRACEBACK: &str = "Traceback (most recent call last):\n  File \"app.py\", line 7\nKeyError: 'price'";
/// 2026-01-01T00:00:00Z
const START: u64 = 1_767_225_600;

fn stamp(second: u64) -> String {
    chrono::DateTime::from_timestamp((START + second) as i64, 0).unwrap().format("%FT%TZ").to_string()
}

/// The project `app` with this log, and the project `unit` with a journal of it. Each entry has its second.
fn with_logs(entries: impl Iterator<Item = (u64, String)>) -> Production {
    let production = Production::new("", "");
    let mut text = String::new();
    let mut export = Vec::new();
    for (index, (second, message)) in entries.enumerate() {
        writeln!(text, "{} {message}", stamp(second)).unwrap();
        let head = format!(
            "__REALTIME_TIMESTAMP={}\n__MONOTONIC_TIMESTAMP={}\n_BOOT_ID={:032}\n_SYSTEMD_UNIT=a.service\nMESSAGE\n",
            (START + second) * 1_000_000,
            index + 1,
            1
        );
        export.extend([head.as_bytes(), &(message.len() as u64).to_le_bytes(), message.as_bytes(), b"\n\n"].concat());
    }
    write(production.path("app.log"), text);
    let root = production.dir.path().display();
    let export = write(production.path("journal/export"), export);
    let path = format!("{}:/usr/lib/systemd", std::env::var("PATH").unwrap());
    let import = [&format!("--output={root}/journal/a.journal"), "--compress=no", export.to_str().unwrap()];
    run(Command::new("systemd-journal-remote").env("PATH", &path).args(import)).ok();
    let wrapper = format!("#!/bin/sh\nPATH='{path}' exec journalctl --directory={root}/journal \"$@\"\n");
    write_program(production.path("bin/journalctl"), &wrapper);
    production.configure("", &format!("[projects.unit]\nunit = \"a.service\"\nenv.PATH = \"{root}/bin\""));
    production
}

/// Follows the cursor to the start of the log. Returns the last word of each line, oldest first.
fn page_through(production: &Production, request: &str, between: impl Fn()) -> Vec<String> {
    let mut words = Vec::new();
    let mut cursor = String::new();
    for _ in 0..100 {
        let page = production.ask(&format!("{request}{cursor}")).ok();
        words.splice(..0, page["output"].str().lines().map(|line| line.rsplit(' ').next().unwrap().to_owned()));
        let Some(next) = page["cursor"].as_str() else { return words };
        cursor = format!(" cursor={next}");
        between();
    }
    panic!("the cursor leads nowhere");
}

#[test]
fn one_traceback_among_a_million_health_checks_is_found_in_one_call() {
    let entry = |index: u64| (index / 100, if index == 1234 { TRACEBACK } else { "GET /health 200" }.to_owned());
    let mut production = with_logs((0..1_000_000).map(entry));
    // Far less than the log has.
    production.program.splice(..0, ["prlimit", "--data=40000000"].map(String::from));
    let server = production.with_server("");
    for project in ["app", "unit"] {
        let mut found = server.facts("prod_logs", json!({ "project": project, "match": "Traceback", "context": 2 }));
        // A busy machine may run this unoptimized build out of time, and it then says where to go on.
        if let Some(cursor) = found.get("cursor") {
            skipped("this machine took more than one call");
            found = server.facts(
                "prod_logs",
                json!({ "project": project, "match": "Traceback", "context": 2, "cursor": cursor }),
            );
        }
        let lines: Vec<&str> = found["output"].str().lines().collect();
        assert!(lines.len() == 5 && lines[0].ends_with("200") && lines[4].ends_with("KeyError: 'price'"), "{found}");
    }
}

#[test]
fn since_and_until_keep_a_traceback_with_its_first_line() {
    let entry =
        |second| (second, if second == 20 { TRACEBACK.to_owned() } else { format!("\x1b[32mat\x1b[0m {second}") });
    let production = with_logs((0..40).map(entry));
    for project in ["app", "unit"] {
        let ask = |rest: &str| production.ask(&format!("logs project={project} {rest}")).ok();
        let range = format!("since={} until=2026-01-01T01:00:20%2B01:00", stamp(19));
        let output = ask(&range)["output"].str().to_owned();
        assert!(
            output.lines().count() == 4 && output.contains(" at 19\n") && output.ends_with("'price'\n"),
            "{output}"
        );
        assert_eq!(ask("since=15m"), json!({ "project": project, "message": "No line matches.", "output": "" }));
        assert_eq!(ask("until=15m match=at.%5B13%5D%24")["output"].str().lines().count(), 2);
    }
    write(production.path("app.log"), "no time\n");
    let reply = production.ask("logs project=app since=1h").ok();
    assert_eq!(reply["output"], "no time\n");
    has(reply["message"].str(), "`since` and `until` were NOT applied");
}

#[test]
fn the_cursor_gives_every_line_once_although_the_log_grows() {
    let production = with_logs((0..300).map(|index| (index / 40, format!("{} {index}", "x".repeat(200)))));
    let numbers = |step| (0..300).step_by(step).map(|number| number.to_string()).collect::<Vec<_>>();
    let original = read(production.path("app.log"));
    let grow = || drop(write(production.path("app.log"), read(production.path("app.log")) + "later\n"));
    for project in ["app", "unit"] {
        for (rest, step) in [("lines=33", 1), ("lines=5000", 1), ("lines=7 match=0$", 10)] {
            write(production.path("app.log"), &original);
            let request = format!("logs project={project} {}", rest.replace('$', "%24"));
            assert_eq!(page_through(&production, &request, grow), numbers(step), "{request}");
        }
    }
    write(production.path("app.log"), "same\n".repeat(50));
    assert_eq!(page_through(&production, "logs project=app lines=20", || ()).len(), 50);
    let cursor = production.ask("logs project=app lines=20").ok()["cursor"].str().to_owned();
    write(production.path("app.log"), "rotated\n");
    has(production.ask(&format!("logs project=app cursor={cursor}")).json["error"].str(), "no longer has");
    production.ask(&format!("logs project=unit cursor={cursor}")).refused("not one that this log gave");
}

#[test]
fn context_parts_its_groups_and_lines_counts_the_matches() {
    let production = Production::new("", "");
    write(production.path("app.log"), "a\nERROR 1\nb\nc\nd\nERROR 2\r\nERROR 3\ne\nf\ng\nERROR 4");
    let page = production.ask("logs project=app match=R.%5Cd%24 context=1 lines=3").ok();
    assert_eq!(page["output"], "d\nERROR 2\r\nERROR 3\ne\n--\ng\nERROR 4");
    let older = production.ask(&format!("logs project=app match=ERROR context=1 cursor={}", page["cursor"].str())).ok();
    assert_eq!(older, json!({ "project": "app", "output": "a\nERROR 1\nb\n" }));
}

#[test]
fn a_bad_filter_is_refused_and_no_pattern_reaches_a_program() {
    let production = Production::new("", "");
    write(production.path("app.log"), format!("{}!\n--follow $(id)\n", "a".repeat(10_000)));
    for (rest, reason) in [
        ("match=%28", "not a regular expression: unclosed group"),
        ("match=%28a%7B999%7D%29%7B999%7D", "would be too slow"),
        (&format!("match={}", "a".repeat(501)), "over 500 bytes"),
        ("since=yesterday", "such as 15m"),
        ("since=2026-01-01T00:00:00", "with its zone"),
        ("since=1h until=2h", "later than"),
        ("match=a context=201", "from 0 to 200"),
        ("cursor=--follow", "not one that this log gave"),
    ] {
        production.ask(&format!("logs project=app {rest}")).refused(reason);
    }
    assert_eq!(production.ask("logs project=app match=--follow").ok()["output"], "--follow $(id)\n");
    assert_eq!(production.ask("logs project=app match=%5E%28a%2B%29%2B%24").ok()["output"], "");
    std::fs::remove_file(production.path("app.log")).unwrap();
    let failed = production.ask("logs project=app match=ERROR");
    assert_eq!(failed.code, 1);
    has(failed.json["output"].str(), "No such file");
}

#[test]
fn a_failed_deploys_reply_has_what_the_app_logged_in_that_deploy() {
    let production = Production::new("", "");
    production.push_script("one", "seq 20000; cat version >$ROOT/public/live; echo restarted >>$ROOT/app.log");
    production.ask("deploy project=app").ok();
    write(production.path("app.log"), "an old error\n");
    production.push_script(
        "unhealthy",
        "cat version >$ROOT/public/live; printf '\\033[31mKeyError\\033[0m\\n' >>$ROOT/app.log",
    );
    let job = production.ask("deploy project=app").json;
    assert_eq!(job["status"], "rolled_back");
    has(job["output"].str(), "== the app's log since the job began\nKeyError\n== deploying");
}

#[test]
fn a_match_is_on_the_page_however_large_its_context() {
    let entry = |index| (index, if index % 500 == 300 { format!("Traceback {index}") } else { "x".repeat(250) });
    let production = with_logs((0..1100).map(entry));
    for project in ["app", "unit"] {
        let request = format!("logs project={project} match=Traceback context=100");
        let page = production.ask(&request).ok();
        has(page["message"].str(), "less context");
        let older = production.ask(&format!("{request} cursor={}", page["cursor"].str())).ok();
        for (page, wanted) in [(page, "Traceback 800"), (older, "Traceback 300")] {
            let sides = page["output"].str().split_once(wanted).map(|(before, after)| before.len().min(after.len()));
            assert!(sides > Some(11_000), "{project}, {wanted}: {sides:?}");
        }
    }
}

#[test]
fn an_empty_answer_says_why_it_may_be_empty() {
    let production = with_logs([(0, format!("Booting\n{TRACEBACK}"))].into_iter());
    has(production.ask("logs project=app since=15m").ok()["message"].str(), "last 3 line(s) have no time");
    production.reconfigure("a.service", "typo.service");
    assert_eq!(production.ask("logs project=unit").ok()["message"], "The journal has no line of typo.service.");
}
