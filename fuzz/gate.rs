//! What the gate makes of requests, its configuration, commits and logs.

#![allow(clippy::unwrap_used, clippy::indexing_slicing, clippy::panic, reason = "a panic is a finding")]

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::LazyLock;

use crate::fuzz::{Target, parts, texts};
use crate::gate::config::Config;
use crate::gate::git::{lfs, submodules, tree, visible};
use crate::gate::logs::Cursor;
use crate::gate::logs::times::TimeReader;
use crate::gate::passkey::{Approver, Assertion};
use crate::gate::policy::{Change, Task, allow};
use crate::gate::secrets::{Mask, Scrubber, env_file};
use crate::gate::step::Step;
use crate::gate::template::Template;

pub const TARGETS: &[Target] = &[REQUEST, VALUES, COMMIT, ENV_FILE, MASK, LOG_TIMES];

const REQUEST: Target = Target {
    name: "gate-request",
    seeds: &[
        b"logs project=app lines=5",
        b"logs project=app until=2h since=2001-01-01T00:00:00Z match=a.%2Bb%7B2%7D context=3 cursor=i-5-2-ab",
        b"logs project=unit since=15m match=-f cursor=j-64a1b2c3d4e5f-1",
        b"changes project=app ref=v1#2@3",
        b"cancel job=app-1",
        b"rollback project=app from=abcdef0",
        b"deploy project=app ref=v1 wait_seconds=0",
        b"deploy project=image ref=v1.2",
        b"restart project=app",
        b"read_file project=app byte_offset=1 path=a%2fb",
        b"grep where=b count=3 word=abc",
        b"passkey job=app-1 decision=deny credential=AA authenticator_data=AA client_data=AA signature=AA",
    ],
    check: request,
};

const VALUES: Target = Target {
    name: "gate-values",
    seeds: &[
        b"--in={a}/{b}{c|{b}|passkey https://a.example AA MCowBQYDK2VwAyEAGb9ECWmEzf6FQbrBZ9w7lshQhqowtrbLDFw4rXAxZuE mine|{}",
    ],
    check: values,
};

const COMMIT: Target = Target {
    name: "gate-commit",
    seeds: &[
        b"../library.git",
        b"https://git.example.com/me/library",
        b"100644 blob 1111111111111111111111111111111111111111 12\ta/p\xd0\xb0th \xe2\x80\xae\xff",
        b"version https://git-lfs.github.com/spec/v1\n\
          oid sha256:1111111111111111111111111111111111111111111111111111111111111111\nsize 1\n",
    ],
    check: commit,
};

const ENV_FILE: Target = Target {
    name: "gate-env-file",
    seeds: &[b"# A comment\nA=plain value\r\nexport B='two\nlines'\nC=\"a \\\" and a \\$\"\n"],
    check: variables,
};

const MASK: Target = Target {
    name: "gate-mask",
    seeds: &[b"sk_live 1/2|some \x1b[1moutput\n|and more", b"postgres://me:pass%20word@db/|\r|"],
    check: mask,
};

const LOG_TIMES: Target = Target {
    name: "gate-log-times",
    seeds: &[
        b"2026-01-02T03:04:05.678+01:00 started\n2026/01/02 03:04:05 CEST again",
        b"::1 - - [02/Jan/2026:03:04:05 +0000] \"GET /\"\n{\"ts\": 1767323045}",
        b"Jan  2 03:04:05 host app: text\n[Fri Jan  2 03:04:05.6 2026] more",
    ],
    check: log_times,
};

const LIST: &str = r#"
[projects.app]
repository = "/srv/app.git"
refs = ["refs/heads/main", "refs/tags/v*"]
deploy = ["deploy", "{revision}"]
logs = ["tail", "-n", "{lines}"]
restart = ["restart"]
readable = "/srv/app"

[projects.unit]
unit = "a.service"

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

static CONFIG: LazyLock<Config> = LazyLock::new(|| {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, LIST).unwrap();
    Config::load(file.path()).unwrap()
});

/// Whatever the request, only a listed argv with checked values can run.
fn request(line: &[u8]) -> bool {
    let Ok(request) = allow(&CONFIG, line) else { return false };
    let climbs = |text: &str| text.split('/').any(|part| part == "..");
    let is_tame = |name: &str| {
        !name.starts_with(['-', '/'])
            && !name.contains("..")
            && name.chars().all(|c| c.is_alphanumeric() || "-_./+#@=,".contains(c))
    };
    let (target, step) = match request {
        Task::Inspect { step: Step::ReadFile { path, .. }, target } => {
            assert!(target == "app" && !path.starts_with('/') && !climbs(&path), "{path:?}");
            return true;
        }
        Task::Logs { target, query } => {
            assert!(query.context <= 200 && query.since.iter().chain(&query.until).all(|&time| time >= 0));
            assert!(query.cursor.is_none_or(|cursor| Cursor::parse(&cursor.to_string()) == Some(cursor)));
            assert!(query.pattern.as_ref().is_none_or(|pattern| pattern.as_str().len() <= 500));
            let [since, until] = [query.since, query.until].map(|time| time.map(|time| time as u64));
            let step = if target == "app" { Step::Logs { lines: query.lines } } else { Step::Journal { since, until } };
            (target, step)
        }
        Task::Changes { target, refs } | Task::Change { target, change: Change::Deploy { refs }, .. }
            if target == "app" =>
        {
            assert!(
                refs.iter().all(|name| is_tame(name) && (name == "refs/heads/main" || name.starts_with("refs/tags/v"))),
                "{refs:?}"
            );
            return true;
        }
        Task::Change { target, change: Change::Deploy { refs }, .. } => {
            (target, Step::Deploy { revision: refs.concat() })
        }
        Task::Change { target, change: Change::Restart, .. } => (target, Step::Restart),
        Task::Change { change: Change::Action { .. }, .. } => panic!("no listed action is a job"),
        Task::Inspect { target, step } => (target, step),
        _ => return true,
    };
    let argv = step.plan(&CONFIG, &target, Path::new("/source")).unwrap().argv;
    let is_number = |text: &str, max: u32| (1..=max).any(|number| number.to_string() == text);
    let listed = match argv.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["restart"] | ["systemctl", "--no-ask-password", "restart", "a.service"] => true,
        ["journalctl", "--no-pager", "--quiet", "--all", "--reverse", _, ref times @ .., "--unit", "a.service"] => {
            times.iter().all(|time| time.split_once("=@").is_some_and(|(_, seconds)| seconds.parse::<u64>().is_ok()))
        }
        ["tail", "-n", lines] => {
            lines.parse::<u32>().is_ok_and(|number| (1..=5000).contains(&number) && number.to_string() == lines)
        }
        ["pull", revision] => {
            is_tame(revision) && revision.is_ascii() && !revision.is_empty() && !revision.starts_with(['@', '#'])
        }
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

/// A value is filled in once, whatever it holds, and no made-up signature passes for a listed key.
fn values(input: &[u8]) -> bool {
    let [argument, value, approver, _] = texts(input);
    let template = Template::of(&["program", &argument]);
    // Only a panic would be a finding.
    let _ = template.check("argv", &["a"]);
    let filled = template.fill(&BTreeMap::from([("a".to_owned(), value.clone())]));
    assert_eq!(filled, ["program", &argument.replace("{a}", &value)]);

    let Ok(approver) = Approver::try_from(approver) else { return false };
    let [authenticator_data, signature, _, client_data] = parts(input).map(<[u8]>::to_vec);
    let assertion = Assertion { credential: approver.credential.clone(), authenticator_data, client_data, signature };
    assert!(assertion.verify(&[approver], "challenge").is_err());
    true
}

/// Whatever a commit holds, the approval page hides none of it, and its submodules come only from an allowed place.
fn commit(input: &[u8]) -> bool {
    let (shown, has_hidden) = visible::visible(input);
    assert!(!shown.contains(|c: char| (c.is_control() && c != '\t') || ('\u{202a}'..='\u{202e}').contains(&c)));
    assert!(has_hidden || shown.as_bytes() == input);
    assert!(visible::lookalike(&shown).is_none_or(|word| !word.is_ascii()));

    let pointer = lfs::parse(input);
    assert!(pointer.is_none_or(|id| base16ct::mixed::decode_vec(id).is_ok_and(|bytes| bytes.len() == 32)));
    let entry = tree::parse(input);
    assert!(entry.as_ref().is_none_or(|(path, _)| input.ends_with(&[b"\t", *path].concat())));

    let url = submodules::resolve("https://git.example.com/me/app.git", &String::from_utf8_lossy(input));
    let url = url.filter(|url| submodules::is_allowed(&["https://git.example.com/me/*".into()], url));
    if let Some(url) = &url {
        let url = url::Url::parse(url).unwrap();
        assert!(url.as_str().starts_with("https://git.example.com/me/") && url.query().is_none(), "{url}");
    }
    pointer.is_some() || entry.is_some() || url.is_some()
}

/// A file's variables come back the same when they are written out in quotes, and an error names one of its lines.
fn variables(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input);
    match env_file::parse(&text) {
        Ok(variables) => {
            let quoted = |value: &str| value.replace('\\', "\\\\").replace('"', "\\\"");
            let written: String =
                variables.iter().map(|(name, value)| format!("{name}=\"{}\"\n", quoted(value))).collect();
            assert_eq!(env_file::parse(&written), Ok(variables));
            true
        }
        Err(bad_line) => {
            assert!((1..=text.split('\n').count()).contains(&bad_line.number));
            false
        }
    }
}

/// A secret is masked wherever it stands in the output, and however that is cut into pieces.
fn mask(input: &[u8]) -> bool {
    let [secret, before, after] = texts(&input[..input.len().min(200)]);
    let mask = Mask::new([&secret]).unwrap();
    let output = format!("{before}\n{secret} {after}");
    let [whole, in_pieces] = [output.len(), 1].map(|size| {
        let mut scrubber = Scrubber::new(&mask);
        let passed: Vec<u8> = output.as_bytes().chunks(size).flat_map(|piece| scrubber.push(piece)).collect();
        String::from_utf8_lossy(&[passed, scrubber.finish()].concat()).into_owned()
    });
    assert_eq!(whole, in_pieces);
    let is_masked = secret.trim().chars().count() >= 4 && !secret.contains(char::is_control);
    assert!(!is_masked || whole.split("[redacted]").all(|text| !text.contains(secret.trim())), "{whole:?}");
    is_masked
}

/// A line's time does not depend on the lines before it, nor on the message after it.
fn log_times(input: &[u8]) -> bool {
    let mut reader = TimeReader::default();
    let mut has_time = false;
    for line in input.split(|&byte| byte == b'\n') {
        let time = reader.read(line);
        assert_eq!(time, TimeReader::default().read(line));
        assert_eq!(reader.read(&[b"2001-09-09T01:46:40Z ", line].concat()), Some(1_000_000_000));
        has_time |= time.is_some();
    }
    has_time
}
