//! What must hold for any request that the gate accepts. The property test and the fuzz target share it.

use std::path::Path;

use mcp_sandbox::gate::config::Config;
use mcp_sandbox::gate::request::{Change, Request, parse};
use mcp_sandbox::gate::step::Step;

const LIST: &str = r#"
[projects.app]
repository = "/srv/app.git"
refs = ["refs/heads/main", "refs/tags/v*"]
deploy = ["deploy", "{revision}"]
logs = ["tail", "-n", "{lines}"]
restart = ["restart"]
readable = "/srv/app"

[projects.image]
refs = ["*"]
deploy = ["pull", "{revision}"]

[actions.grep]
description = "Its pattern is as loose as an owner could make it"
argv = ["grep", "--max={count}", "{word}", "{where}"]
read_only = true
params.word = { pattern = "(?s).*" }
params.count = { min = 1, max = 9 }
params.where = { one_of = ["a", "b"] }
"#;

pub fn config() -> Config {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, LIST).unwrap();
    Config::load(file.path()).unwrap()
}

/// Panics if `line` could run anything unlisted. Says whether the gate accepted it.
pub fn check(config: &Config, line: &[u8]) -> bool {
    let Ok(request) = parse(config, line) else { return false };
    let climbs = |text: &str| text.split('/').any(|part| part == "..");
    let is_tame = |name: &str| {
        !name.starts_with(['-', '/'])
            && !name.contains("..")
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_./+".contains(c))
    };
    let (target, step) = match request {
        Request::Look { step: Step::ReadFile { path, .. }, target } => {
            assert!(target == "app" && !path.starts_with('/') && !climbs(&path), "{path:?}");
            return true;
        }
        Request::Change { target, change: Change::Deploy { refs }, .. } if target == "app" => {
            assert!(
                refs.iter().all(|name| is_tame(name) && (name == "refs/heads/main" || name.starts_with("refs/tags/v"))),
                "{refs:?}"
            );
            return true;
        }
        Request::Change { target, change: Change::Deploy { refs }, .. } => {
            (target, Step::Deploy { revision: refs.concat() })
        }
        Request::Change { target, change: Change::Restart, .. } => (target, Step::Restart),
        Request::Change { change: Change::Action { .. }, .. } => panic!("no listed action is a job"),
        Request::Look { target, step } => (target, step),
        _ => return true,
    };
    let argv = step.plan(config, &target, Path::new("/source")).unwrap().argv;
    let is_number = |text: &str, max: u32| (1..=max).any(|number| number.to_string() == text);
    let listed = match argv.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["restart"] => true,
        ["tail", "-n", lines] => {
            lines.parse::<u32>().is_ok_and(|number| (1..=5000).contains(&number) && number.to_string() == lines)
        }
        ["pull", revision] => is_tame(revision) && !revision.is_empty(),
        ["grep", count, word, "a" | "b"] => {
            count.strip_prefix("--max=").is_some_and(|count| is_number(count, 9))
                && !word.starts_with('-')
                && !climbs(word)
                && !word.contains(char::is_control)
        }
        _ => false,
    };
    assert!(listed, "{:?} would run {argv:?}", line.escape_ascii().to_string());
    true
}
