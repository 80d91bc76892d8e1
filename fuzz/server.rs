//! What the server makes of clients, workers, git hosts and previewed applications.

#![allow(clippy::unwrap_used, clippy::indexing_slicing, clippy::panic, reason = "a panic is a finding")]

use std::sync::LazyLock;

use serde_json::Value;
use url::Url;

use crate::base::json::{self, to_json};
use crate::base::text::{one_line, wildcard};
use crate::fuzz::{Target, texts};
use crate::protocol::error::Error;
use crate::protocol::packages::Ecosystem;
use crate::server::app::features::AllSettings;
use crate::server::app::server::Server;
use crate::server::audit::chain::Record;
use crate::server::call::params;
use crate::server::call::reply::Reply;
use crate::server::call::summary::{restore, summarize};
use crate::server::config::file::ConfigFile;
use crate::server::config::values::{Origin, PublicUrl, is_loopback};
use crate::server::console::reader::{Describers, Reader};
use crate::server::git::repository::{Refs, check_branch, check_path, is_id};
use crate::server::git::service::packets;
use crate::server::git::settings::RepositoryName;
use crate::server::git::url::GitUrl;
use crate::server::http::forms::Params;
use crate::server::links::site::origins::{Origins, Translator};
use crate::server::names::JobName;
use crate::server::oauth::authorize::{Callback, Request};
use crate::server::oauth::client::Client;
use crate::server::oauth::document;
use crate::server::production::settings::Address;
use crate::server::sandboxes::settings::image_name::{ImageName, ImagePattern, RegistryName};
use crate::server::sandboxes::tools::packages::{npm, pip};
use crate::server::services::{Services, Transport};
use crate::server::workspaces::jobs::AllJobs;
use crate::server::workspaces::tools::job_text;

pub const TARGETS: &[Target] =
    &[ARGUMENTS, GIT, JSON, NAMES, OAUTH, PACKAGES, REPLIES, GIT_REFS, IMAGE_NAMES, PREVIEW, ACTIVITY];

const ARGUMENTS: Target = Target {
    name: "arguments",
    seeds: &[
        br#"{"command":"a long enough command","env":"{\"A\":1}","tty":"True","wait_seconds":"1.5","cwd":null}"#,
        br#"{"path":"a/long/enough/path","edits":[{"old":"some words","new":2,"all":"false"}],"sandbox":"box"}"#,
        br#"{"name":"box","size":"small","domains":"[\"example.com\"]","auto_stop_minutes":5.0}"#,
    ],
    check: arguments,
};

const GIT: Target = Target {
    name: "git",
    seeds: &[
        b"00720000000000000000000000000000000000000000 1111111111111111111111111111111111111111 refs/heads/a\0 side-band-64k\n0000PACK",
        b"0012command=fetch\n00010032want 1111111111111111111111111111111111111111\n0009done\n0000",
        b"ssh://git@example.com:2222/me/site.git",
        b"git@example.com:me/site",
    ],
    check: git,
};

const JSON: Target = Target {
    name: "json",
    seeds: &[
        br#"{"some key":["with, \"quotes\" \\",{"[":[]},1e3],"more words":null}"#,
        br#"{"$serde_json::private::RawValuE":"[0,0,0,0]"}"#,
    ],
    check: count,
};

const NAMES: Target = Target {
    name: "names",
    seeds: &[b"a*b*|agent/b-1.x", b"*|https://a.example:8443/mcp", b"v*|box.0123456789ab", b"|[::1]:22"],
    check: names,
};

const OAUTH: Target = Target {
    name: "oauth",
    seeds: &[
        b"http://localhost/back|redirect_uri=http://localhost:9/back&response_type=code&code_challenge_method=S256&\
          code_challenge=E9Melhoa2OwvFrEMTJguCHaoeK1t8URWbuGJSstw-cM&resource=https://a.example/mcp&scope=host&state=a%26b",
        b"https://claude.ai/oauth/claude-code-client-metadata?x=1|state=some-state",
    ],
    check: oauth,
};

const PACKAGES: Target = Target {
    name: "packages",
    seeds: &[
        b"lodash@^4.1|",
        b"@scope/name|{\"dependencies\":{\"a\":\">=1 <2\"}}",
        b"numpy[extra]>=2.1,<3|",
        b"six@1|",
    ],
    check: packages,
};

const REPLIES: Target = Target {
    name: "replies",
    seeds: &[
        br#"{"Ok":{"ending":{"status":"killed","exit_code":1,"reason":"signal","signal":"TERM"},"elapsed_ms":1,
            "started_ms":1,"has_lost_packets":false,"has_used_network":true,
            "outcome":{"value":"a value","made":{"files":[["a name",1]]}},
            "stdout":"what it printed","stderr":"and more","cursor":[1,2],"remaining":3,"omitted":[4,[5,6]],
            "matched":true,"background":[{"pid":7,"command":"a command line"}]}}"#,
        br#"{"Ok":[{"job":1,"command":"a command line","started_ms":-2,"ending":{"status":"running"},"background":[]}]}"#,
    ],
    check: replies,
};

const GIT_REFS: Target = Target {
    name: "git-refs",
    seeds: &[b"ref: refs/heads/main\tHEAD\n1111111111111111111111111111111111111111\trefs/heads/main\n"],
    check: git_refs,
};

const IMAGE_NAMES: Target = Target {
    name: "image-names",
    seeds: &[b"python|python:3.12-slim", b"registry.example.com:5000/team/*|registry.example.com:5000/team/app:1"],
    check: image_names,
};

const PREVIEW: Target = Target {
    name: "preview",
    seeds: &[b"\x03<a href=\"http://localhost:8000/a\">http://localhost:8000</a> url(ws://localhost:8000) 'http://localhost:80001"],
    check: preview,
};

const ACTIVITY: Target = Target {
    name: "activity",
    seeds: &[
        br#"call|{"tool":"run_command","arguments":{"command":"a command\nof two lines","sandbox":"box","env":{"A":{}}}}"#,
        br#"call|{"tool":"prod_deploy","arguments":{"project":"a project","ref":"a branch"}}"#,
        br#"git|{"operation":"push","repository":"a name","refs":[{"ref":"refs/heads/a","old":"","new":""}],"refused":"a reason"}"#,
        br#"refusal|{"call":{"tool":"sandbox_create","arguments":{"name":"box","files":[{"path":"a"}]}},"reason":"why"}"#,
    ],
    check: activity,
};

/// The tools and events of a server with the default settings.
static DESCRIBERS: LazyLock<Describers> = LazyLock::new(|| {
    let directory = tempfile::tempdir().unwrap();
    let mut settings = AllSettings::read(&mut ConfigFile::default()).unwrap();
    settings.config.state_dir = Some(directory.path().into());
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    let server = runtime.block_on(Server::open(settings, Transport::Stdio)).unwrap();
    Describers { dispatcher: server.dispatcher, events: server.parts.events }
});

/// Checked arguments stay as they are when they are checked again, and the trail keeps little of any.
fn arguments(input: &[u8]) -> bool {
    let Ok(Value::Object(arguments)) = serde_json::from_slice(input) else { return false };
    let mut accepted = false;
    for tool in &DESCRIBERS.dispatcher.tools.fixed {
        let summary = summarize(&tool.params, &arguments);
        assert!(to_json(&summary).len() < 250_000);
        // However wrong the arguments, the tool can describe the call.
        assert!((tool.describe)(restore(&tool.params, &summary)).is_some(), "{}", tool.name);
        if let Ok(checked) = params::check(&tool.params, arguments.clone()) {
            assert_eq!(params::check(&tool.params, checked.clone()).as_ref(), Ok(&checked));
            // What the schema lets through fits the tool's type.
            assert!(!tool.check(checked).is_err_and(|error| error.message.starts_with("The arguments do not fit")));
            accepted = true;
        }
    }
    accepted
}

fn count(input: &[u8]) -> bool {
    fn values(value: &Value) -> usize {
        match value {
            Value::Array(items) => 1 + items.iter().map(values).sum::<usize>(),
            Value::Object(members) => 1 + members.values().map(|member| 1 + values(member)).sum::<usize>(),
            _ => 1,
        }
    }

    json::parse(input).inspect(|value| assert!(values(value) <= json::count_values(input).unwrap())).is_ok()
}

fn names(input: &[u8]) -> bool {
    fn matches(pattern: &[u8], text: &[u8]) -> bool {
        // `reached[n]`: the pattern so far matches the first n bytes.
        let mut reached: Vec<bool> = (0..=text.len()).map(|length| length == 0).collect();
        for &wanted in pattern {
            let step = |n: usize| match wanted {
                b'*' => reached[..=n].contains(&true),
                _ => n > 0 && reached[n - 1] && text[n - 1] == wanted,
            };
            reached = (0..=text.len()).map(step).collect();
        }
        reached[text.len()]
    }
    let [pattern, text] = texts(&input[..input.len().min(120)]);
    assert_eq!(wildcard(&pattern, &text), matches(pattern.as_bytes(), text.as_bytes()));
    assert!(!one_line(&text, 20).contains(char::is_control));

    let climbs = text.split('/').any(|part| ["", ".", ".."].contains(&part));
    let goes_into_a_path =
        [check_branch(&text).is_ok(), check_path(&text).is_ok(), RepositoryName::try_from(text.clone()).is_ok()];
    assert!(!climbs || !goes_into_a_path.contains(&true));
    if let Ok(job) = JobName::parse(&text) {
        assert_eq!(JobName::parse(&job.to_string()), Ok(job));
    }
    if let Ok(public) = text.parse::<PublicUrl>() {
        assert!((public.url.scheme() == "https" || public.is_local()) && !public.origin.contains(['"', '\\', ' ']));
    }
    if let Ok(address) = Address::try_from(text.clone()) {
        assert_eq!(Address::try_from(address.to_string()).unwrap().to_string(), address.to_string());
    }
    // Only a panic would be a finding.
    let _ = text.parse::<Origin>();
    true
}

/// Only ids reach git's command line, and a URL cannot end its line or its quotes in git's configuration.
fn git(input: &[u8]) -> bool {
    let mut commands = packets::Commands::default();
    let is_push = commands.parse_more(input) == Ok(true);
    if is_push {
        assert!(input[..commands.length].ends_with(b"0000"));
        assert!(
            commands
                .updates
                .iter()
                .all(|update| is_id(&update.old) && is_id(&update.new) && !update.name.contains('\n'))
        );
        let mut in_two = packets::Commands::default();
        assert_eq!(in_two.parse_more(&input[..commands.length - 1]), Ok(false));
        assert_eq!(in_two.parse_more(input), Ok(true));
        assert_eq!((in_two.length, in_two.updates.len()), (commands.length, commands.updates.len()));
    }
    let wants = packets::wants(input).ok();
    assert!(wants.iter().flatten().all(|id| is_id(id)));
    let url = GitUrl::try_from(String::from_utf8_lossy(input).into_owned()).ok();
    for text in url.iter().flat_map(|url| [url.spellings(), vec![url.address(), url.text.clone()]].concat()) {
        assert!(
            !text.starts_with('-') && text.bytes().all(|byte| byte.is_ascii_graphic() && !b"\"'\\$;`".contains(&byte))
        );
    }
    is_push || wants.is_some() || url.is_some()
}

/// An answer goes only where the client registered, and carries the state as it came.
fn oauth(input: &[u8]) -> bool {
    let [uri, query] = texts(input);
    // Only a panic would be a finding.
    let _ = document::url_of(&uri).and_then(|url| document::built_in(&url));
    let Ok(client) = Client::from_metadata("registered", &serde_json::json!({ "redirect_uris": [uri] })) else {
        return false;
    };
    let params = Params::parse(query.as_bytes());
    let Ok(callback) = Callback::of(&client, &params) else { return false };
    let public = "https://a.example".parse().unwrap();
    let request = Request::of(&params, &public);
    let back = callback.with(request.as_ref().map(|_| "code"), &public);

    let registered = Url::parse(&uri).unwrap();
    assert_eq!((back.scheme(), back.host(), back.path()), (registered.scheme(), registered.host(), registered.path()));
    assert!(is_loopback(&back) || (back.port() == registered.port() && back.scheme() != "http"));
    assert!(back.username().is_empty() && back.fragment().is_none());
    if let Some(state) = params.all("state").next() {
        assert!(back.query_pairs().any(|(name, value)| name == "state" && value == state));
    }
    if let Err(error) = request {
        assert!(error.description.bytes().all(|byte| matches!(byte, b' '..=b'~') && !b"\"\\".contains(&byte)));
    }
    true
}

/// The installer gets no URL, path or option.
fn packages(input: &[u8]) -> bool {
    let [specification, manifest] = texts(input);
    let is_tame = |text: &str| !text.starts_with(['-', '.']) && !text.contains(['/', ':', '\\', '@', '#', ';', '\n']);
    let specifications = [specification];
    let npm = npm(&specifications, Some(&*manifest).filter(|text| !text.is_empty())).ok();
    for package in npm.iter().flatten() {
        let (name, version) = Ecosystem::Node.split(package);
        let (scope, name) = name.strip_prefix('@').map_or(("", name), |name| name.split_once('/').unwrap());
        assert!([scope, name, version.strip_prefix('@').unwrap_or(version)].into_iter().all(is_tame), "{package}");
    }
    let pip = pip(&specifications).ok();
    assert!(pip.iter().flatten().all(|package| is_tame(package)));
    npm.is_some() || pip.is_some()
}

/// Whatever a worker answers can be shown.
fn replies(input: &[u8]) -> bool {
    let name = JobName::parse("0123456789ab").unwrap();
    let reply = if let Ok(report) = serde_json::from_slice::<Result<_, Error>>(input) {
        report.map(|report| job_text::report(&name, report, Vec::new()))
    } else if let Ok(jobs) = serde_json::from_slice::<Result<Vec<_>, Error>>(input) {
        let named = |jobs: Vec<_>| jobs.into_iter().map(|job| (name.clone(), job)).collect();
        jobs.map(|jobs| job_text::list(AllJobs { jobs: named(jobs), ..AllJobs::default() }, 0))
    } else {
        return false;
    };
    assert!(to_json(&reply.unwrap_or_else(Reply::from).outcome()).len() < 2000);
    true
}

/// Only ids and names below `refs/` are taken from a git host's listing.
fn git_refs(input: &[u8]) -> bool {
    let refs = Refs::parse(input).unwrap_or_default();
    assert!(refs.ids.iter().all(|(name, id)| name.starts_with("refs/") && !name.contains('\n') && is_id(id)));
    assert!(refs.head.is_none_or(|head| head.starts_with("refs/heads/")));
    !refs.ids.is_empty()
}

/// A name that a pattern covers cannot lead a pull to another registry or path, and means the same once it is stored.
fn image_names(input: &[u8]) -> bool {
    let [pattern, name] = texts(input);
    // Only a panic would be a finding.
    let _ = RegistryName::try_from(name.clone());
    let Ok(image) = ImageName::try_from(name) else { return false };
    let registry = image.0.registry();
    let repository = image.0.repository();
    assert!(!registry.contains(['/', '@', '?', '#', '\\']), "{image}");
    assert!(
        !repository.contains(['?', '#', '%']) && repository.split('/').all(|step| !["", ".", ".."].contains(&step))
    );
    if ImagePattern::official().covers(&image) {
        assert!(registry == "docker.io" && repository.starts_with("library/"), "{image}");
    }
    let (Ok(pattern), Ok(stored)) = (ImagePattern::try_from(pattern), ImageName::try_from(image.to_string())) else {
        return false;
    };
    assert_eq!((stored.0.registry(), stored.0.repository()), (registry, repository));
    assert_eq!(pattern.covers(&stored), pattern.covers(&image));
    pattern.covers(&image)
}

/// A page comes out the same however it is cut into pieces, and only the application's origin changes in it.
fn preview(input: &[u8]) -> bool {
    let Some((&size, page)) = input.split_first() else { return false };
    let translate = |size: usize| {
        let mut translator = Translator::new(Origins { is_https: false, host: "preview.example".into(), port: 8000 });
        let passed: Vec<u8> = page.chunks(size.max(1)).flat_map(|piece| translator.push(piece)).collect();
        [passed, translator.finish()].concat()
    };
    let whole = translate(page.len());
    assert_eq!(whole.escape_ascii().to_string(), translate(size.into()).escape_ascii().to_string());
    let as_local = |page: &[u8]| page.escape_ascii().to_string().replace("preview.example", "localhost:8000");
    assert_eq!(as_local(&whole), as_local(page));
    whole != page
}

/// Whatever a record holds, its entry has a title of one short line, and no control character in its subject.
fn activity(input: &[u8]) -> bool {
    let [event, detail] = texts(input);
    let Services { store, jobs, .. } = &*DESCRIBERS.dispatcher.services;
    let record = Record { id: 1, time_ms: 0, client: "client".into(), event, detail, hash: Vec::new() };
    let Some(entry) = store.read(|db| Reader::new(db, jobs, &DESCRIBERS).entry_of(&record, None)).unwrap() else {
        return false;
    };
    assert!(entry.title().len() < 2000 && !entry.title().contains(char::is_control));
    assert!(!entry.subject.contains(|c: char| c.is_control() && c != '\n'));
    true
}
