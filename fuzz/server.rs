//! What the server and the runner make of clients, of sandboxes and of workers.

use std::sync::LazyLock;

use serde_json::Value;
use url::Url;

use super::{Target, texts};
use crate::common::{one_line, wildcard};
use crate::config::{Address, Config, Origin, PublicUrl, RepositoryName, is_loopback};
use crate::github::{check_branch, check_path};
use crate::oauth::authorize::{Callback, Request};
use crate::oauth::client::Client;
use crate::oauth::{Params, document};
use crate::runner::sandbox::proxy;
use crate::tools::sandbox::packages::Packages;
use crate::tools::{Toolbox, job_text};
use crate::workspace::Place;
use crate::{audit, json, wire};

pub const ARGUMENTS: Target = Target {
    name: "arguments",
    seeds: &[
        br#"{"command":"a long enough command","env":"{\"A\":1}","tty":"True","wait_seconds":"1.5","cwd":null}"#,
        br#"{"path":"a/long/enough/path","edits":[{"old":"some words","new":2,"all":"false"}],"sandbox":"box"}"#,
        br#"{"name":"box","size":"small","domains":"[\"example.com\"]","auto_stop_minutes":5.0}"#,
    ],
    check: arguments,
};

pub const JSON: Target = Target {
    name: "json",
    seeds: &[
        br#"{"some key":["with, \"quotes\" \\",{"[":[]},1e3],"more words":null}"#,
        br#"{"$serde_json::private::RawValuE":"[0,0,0,0]"}"#,
    ],
    check: count,
};

pub const NAMES: Target = Target {
    name: "names",
    seeds: &[b"a*b*|agent/b-1.x", b"*|https://a.example:8443/mcp", b"v*|box.0123456789ab", b"|[::1]:22"],
    check: names,
};

pub const OAUTH: Target = Target {
    name: "oauth",
    seeds: &[
        b"http://localhost/back|redirect_uri=http://localhost:9/back&response_type=code&code_challenge_method=S256&\
          code_challenge=E9Melhoa2OwvFrEMTJguCHaoeK1t8URWbuGJSstw-cM&resource=https://a.example/mcp&scope=host&state=a%26b",
        b"https://claude.ai/oauth/claude-code-client-metadata?x=1|state=some-state",
    ],
    check: oauth,
};

pub const PACKAGES: Target = Target {
    name: "packages",
    seeds: &[
        b"lodash@^4.1|",
        b"@scope/name|{\"dependencies\":{\"a\":\">=1 <2\"}}",
        b"numpy[extra]>=2.1,<3|",
        b"six@1|",
    ],
    check: packages,
};

pub const PROXY: Target = Target {
    name: "proxy",
    seeds: &[
        b"CONNECT example.com:443 HTTP/1.1\r\nHost: example.com\r\n\r\nearly bytes",
        b"GET http://[::1]:81/a/path?query HTTP/1.1\r\nProxy-Authorization: secret\r\nConnection: keep-alive\r\n\r\nbody",
    ],
    check: proxy_request,
};

pub const REPLIES: Target = Target {
    name: "replies",
    seeds: &[
        br#"{"Ok":{"ending":{"status":"killed","exit_code":1,"reason":"signal","signal":"TERM"},"elapsed_ms":1,
            "stdout":"what it printed","stderr":"and more","cursor":[1,2],"remaining":3,"omitted":[4,[5,6]],
            "matched":true,"background":[{"pid":7,"command":"a command line"}]}}"#,
        br#"{"Ok":[{"job":1,"command":"a command line","started_ms":-2,"ending":{"status":"running"},"background":[]}]}"#,
    ],
    check: replies,
};

/// Checked arguments stay as they are when they are checked again, and the trail keeps little of any.
fn arguments(input: &[u8]) -> bool {
    static TOOLS: LazyLock<Toolbox> = LazyLock::new(|| Toolbox::new(&Config::default()));
    let Ok(Value::Object(arguments)) = serde_json::from_slice(input) else { return false };
    assert!(audit::summarize(&arguments).to_string().len() < 250_000);
    let mut accepted = false;
    for tool in &TOOLS.fixed {
        if let Ok(checked) = tool.check(arguments.clone()) {
            assert!(tool.needs(Some(&checked)).next().is_some());
            assert_eq!(tool.check(checked.clone()), Ok(checked));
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
        [check_branch(&text).is_ok(), check_path(&text).is_ok(), text.parse::<RepositoryName>().is_ok()];
    assert!(!climbs || !goes_into_a_path.contains(&true));
    if let Some((place, job)) = Place::of_job(&text) {
        assert!(Place::of_job(&place.job_name(job)) == Some((place, job)));
    }
    if let Ok(public) = text.parse::<PublicUrl>() {
        assert!((public.url.scheme() == "https" || public.is_local()) && !public.origin.contains(['"', '\\', ' ']));
    }
    if let Ok(address) = text.parse::<Address>() {
        assert_eq!(address.to_string().parse::<Address>().unwrap().to_string(), address.to_string());
    }
    let _ = text.parse::<Origin>();
    true
}

/// An answer goes only where the client registered, and carries the state as it came.
fn oauth(input: &[u8]) -> bool {
    let [uri, query] = texts(input);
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
    let npm = Packages::npm(&specifications, Some(&*manifest).filter(|text| !text.is_empty())).ok().flatten();
    if let Some(npm) = &npm {
        for (name, version) in json::parse(&npm.wanted).unwrap()["dependencies"].as_object().unwrap() {
            let (scope, name) = name.strip_prefix('@').map_or(("", &**name), |name| name.split_once('/').unwrap());
            assert!([scope, name, version.as_str().unwrap()].into_iter().all(is_tame), "{}", npm.wanted);
        }
    }
    let pip = Packages::pip(&specifications).ok().flatten();
    assert!(pip.iter().all(|pip| is_tame(&pip.wanted)));
    npm.is_some() || pip.is_some()
}

/// The name that is checked is a plain one, and a server gets one request, with nothing meant for the proxy.
fn proxy_request(input: &[u8]) -> bool {
    let Some(target) = proxy::Target::parse(input) else { return false };
    assert!(
        target
            .host
            .bytes()
            .all(|byte| byte.is_ascii_graphic() && !byte.is_ascii_uppercase() && !b"/@#?".contains(&byte))
    );
    if !target.tunnel {
        let mut headers = [httparse::EMPTY_HEADER; 101];
        let mut request = httparse::Request::new(&mut headers);
        assert!(request.parse(&target.first_bytes).unwrap().is_complete() && request.path.unwrap().starts_with('/'));
        let named =
            |start| request.headers.iter().filter(|header| header.name.to_lowercase().starts_with(start)).count();
        assert_eq!((named("proxy-"), request.headers.last().unwrap().value), (0, &b"close"[..]));
    }
    true
}

/// Whatever a worker answers can be shown.
fn replies(input: &[u8]) -> bool {
    let report = wire::decode(input).map(|report| job_text::report("job", report, Vec::new()));
    let named = |jobs: Vec<_>| job_text::list(jobs.into_iter().map(|job| ("job".to_owned(), job)).collect());
    let reply = report.or_else(|_| wire::decode(input).map(named));
    reply.inspect(|reply| assert!(reply.outcome().to_string().len() < 2000)).is_ok()
}
