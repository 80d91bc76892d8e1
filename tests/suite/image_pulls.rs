//! Pulling images: from a real registry, and through stand-ins in front of it that misbehave.

use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use base64::Engine;
use ring::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair};
use tar::EntryType;

use crate::images::{create_from, with_busybox};
use crate::sandboxes::{listed, sh};
use crate::support::images::*;
use crate::support::site::{Request, Site, response};
use crate::support::*;

#[track_caller]
fn is_refused(server: &Server, image: &str, kind: Kind, reason: &str) {
    let before = stored_layers(server);
    server.refuses("sandbox_create", json!({ "name": "new", "image": image }), kind, reason);
    assert_eq!(stored_layers(server), before);
    assert!(!server.setup.path("state/runner/sandboxes/new").exists());
}

/// A server that may pull from this site, and that site's name for an image.
fn behind(site: &Site, config: &str) -> (Server, impl Fn(&str) -> String + use<>) {
    let port = site.port;
    let server = Setup::new(&format!("sandboxes.images = [\"localhost:{port}/*\"]\n{config}")).start();
    (server, move |image: &str| format!("localhost:{port}/{image}"))
}

/// In front of a registry. It holds back each image's last layer until the flag is set.
fn slow(registry: &ImageRegistry, last: &Layer) -> (Site, Arc<AtomicBool>) {
    let port = registry.port;
    let last = digest(&last.0);
    let is_open = Arc::new(AtomicBool::new(false));
    let flag = is_open.clone();
    let site = Site::start(&[], move |request| {
        if request.path().ends_with(&last) {
            eventually("the layer is let through", || flag.load(Relaxed));
        }
        request.forward(port)
    });
    (site, is_open)
}

#[test]
fn layers_are_applied_in_order_with_their_whiteouts_whatever_their_compression() {
    let (registry, server, _) = with_busybox(Setup::new(""));
    let first = Archive::new()
        .file("app/gone", "")
        .file("app/kept", "old")
        .file("app/tree/gone", "")
        .file("cache/old", "")
        .file("cache/sub/old", "")
        .file("becomes-file/inner", "")
        .file("usr/lib/real", "")
        .link("lib", "/usr/lib")
        .add(EntryType::Directory, "locked", 0o000, "", b"")
        .add(EntryType::Regular, "set-id", 0o6755, "", b"")
        .add(EntryType::Char, "app/device", 0o666, "", b"");
    let second = Archive::new()
        .file("app/.wh.gone", "")
        .file("app/.wh.tree", "")
        .file("./app/kept", "new")
        .file("cache/sub/new", "")
        .file("cache/.wh..wh..opq", "")
        .file("becomes-file", "file")
        .file("/lib/through-link", "")
        .file("locked/inner", "")
        .add(EntryType::Link, "app/same", 0o644, "app/kept", b"");
    create_from(&server, "a", &registry.push("app", &[busybox(), first.layer().gzip(), second.layer().zstd()]));
    let seen = sh(
        &server,
        "a",
        "cd /; find app cache locked usr/lib -type f -o -type c | sort; cat app/same becomes-file; stat -c %a set-id",
    );
    let files = "app/kept app/same cache/sub/new locked/inner usr/lib/real usr/lib/through-link newfile755";
    assert_eq!(seen.split_whitespace().collect::<Vec<_>>().join(" "), files);
}

#[test]
fn an_index_gives_this_hosts_image_which_is_stored_once_and_kept_when_its_tag_moves() {
    let (registry, mut server, _) = with_busybox(Setup::new(""));
    let version = |text: &str| [busybox(), Archive::new().file("version", text).layer()];
    let other = registry.push_with("app:other", &version("other"), "s390x", &[]);
    let own = registry.push_with("app:own", &version("1"), ARCHITECTURE, &[]);
    let index = registry.push_index("app:1", &[other.clone(), own]);
    let image = registry.name("app:1");
    let names = [image.clone(), image.clone(), registry.name("app:own")];
    let made = parallel(3, |number| create_from(&server, &format!("s{number}"), &names[number]));
    assert_eq!(made[0]["digest"], index);
    assert_eq!(stored_layers(&server).iter().filter(|name| name.len() == 64).count(), 1);

    registry.push("app:1", &version("2"));
    assert_eq!(create_from(&server, "soon", &image)["digest"], index);
    has(&read(server.setup.path("state/runner/sandboxes/.layers/images.json")), &names[2]);
    server.setup.config += "sandboxes.image_check_seconds = 0";
    server.restart();
    assert_ne!(create_from(&server, "later", &image)["digest"], index);
    create_from(&server, "pinned", &registry.name(&format!("app@{}", index.str())));
    for (sandbox, version) in [("s0", "1"), ("later", "2"), ("pinned", "1")] {
        assert_eq!(sh(&server, sandbox, "cat /version"), version);
    }
    registry.push_index("app:none", &[other]);
    for tag in ["app:none", "app:other"] {
        is_refused(&server, &registry.name(tag), Kind::Invalid, "linux/s390x");
    }

    let never_pulled = registry.name("busybox");
    drop(registry);
    has(create_from(&server, "offline", &image)["note"].str(), "stored copy of its image, which may be out of date");
    is_refused(&server, &never_pulled, Kind::Unavailable, "Connection refused");
}

#[test]
fn a_bad_image_is_refused_with_its_cause_and_leaves_nothing() {
    let (registry, server, image) = with_busybox(Setup::new("sandboxes.max_image_mb = 20"));
    let outside = server.setup.path("state/runner/outside");
    std::fs::create_dir(&outside).unwrap();
    set_mode(&outside, 0o777);
    is_refused(&server, "someone/python", Kind::Invalid, "docker.io/someone/python:latest");
    is_refused(&server, "https://example.com/a", Kind::Invalid, "`https://example.com/a`");
    is_refused(&server, &registry.name("busybox:missing"), Kind::NotFound, "has no such image");
    is_refused(&server, &format!("{image}@{}", digest(b"other")), Kind::NotFound, "has no such image");
    server.refuses("run_code", json!({ "code": "1", "image": "python" }), Kind::Invalid, "docker.io/library/python");

    let escape = "would write outside the image's root";
    let many = (0..6000).fold(Archive::new(), |all, number| all.file(&number.to_string(), ""));
    for (layer, kind, reason) in [
        (Archive::new().file("../../../../outside/file", "").layer(), Kind::Invalid, escape),
        (Archive::new().link("out", outside.to_str().unwrap()).file("out/file", "").layer(), Kind::Invalid, escape),
        (Archive::new().link("out", "../../../../outside").file("out/file", "").layer(), Kind::Invalid, escape),
        (
            Archive::new().add(EntryType::Link, "a", 0o644, "../../../../../state.db", b"").layer(),
            Kind::Invalid,
            escape,
        ),
        (Archive::new().file("bin/.wh...", "").layer(), Kind::Invalid, escape),
        (Archive::new().file("zeros", vec![0; 30 << 20]).layer().gzip(), Kind::Limit, "unpacks to over 20 MB"),
        (many.layer().zstd(), Kind::Limit, "unpacks to over 20 MB"),
        (Archive::new().file("zeros", vec![0; 30 << 20]).layer(), Kind::Limit, "It is over 20 MB"),
        (Layer(vec![b'x'; 5000], "+gzip"), Kind::Invalid, "invalid gzip header"),
        (Layer(vec![0; 1024], "+gzip+encrypted"), Kind::Invalid, "+encrypted"),
    ] {
        is_refused(&server, &registry.push("bad", &[busybox(), layer]), kind, reason);
    }
    assert_eq!(std::fs::read_dir(outside).unwrap().count(), 0);

    // One of these still unpacks after the change, and one does not.
    let noise: Vec<u8> = std::iter::repeat_with(|| fastrand::u8(..)).take(8 << 20).collect();
    for (layer, at) in
        [(Archive::new().file("a", "1").layer(), 512), (Archive::new().file("a", noise).layer().gzip(), 0)]
    {
        let image = registry.push("changed", &[busybox(), layer.clone()]);
        let mut changed = layer.0.clone();
        changed[at] ^= 1;
        write(registry.file(&digest(&layer.0)), changed);
        is_refused(&server, &image, Kind::Invalid, "digest");
    }
}

#[test]
fn a_private_registrys_password_stays_in_the_server() {
    let registry = ImageRegistry::private();
    let image = registry.push("busybox", &[busybox()]);
    let mut server = registry.allow(Setup::new("")).start();
    create_from(&server, "a", &image);
    let secrets =
        [REGISTRY_PASSWORD.into(), base64::prelude::BASE64_STANDARD.encode(format!("me:{REGISTRY_PASSWORD}"))];
    let mut search = Command::new("grep");
    search.args(["-rlF", "-e", &secrets[0], "-e", &secrets[1], "state", "log"]).current_dir(server.setup.dir.path());
    assert_eq!((run(&mut search).code, sh(&server, "a", "env | grep -c password || true")), (1, "0\n".into()));

    registry.push("other", &[busybox()]);
    write(server.setup.path("registry-password"), "me:wrong");
    server.restart();
    is_refused(&server, &registry.name("other"), Kind::NotFound, "refuses the server's password");
    write(server.setup.path("registry-password"), "a token alone");
    server.setup.cli(&["check-config"]).fails("must hold user:password");
    server.setup.config = server.setup.config.replace("auth_file = \"registry-password\"", "private_hosts = []");
    server.restart();
    is_refused(&server, &registry.name("other"), Kind::NotFound, "wants a password for it");
    server.setup.env.clear();
    server.restart();
    is_refused(&server, &registry.name("other"), Kind::Unavailable, "UnknownIssuer");
}

/// Signs what the registry's `token` authentication takes, for anyone.
fn token_server(storage: &ImageRegistry) -> (Site, ImageRegistry) {
    let signing_key = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
    let cert = rcgen::CertificateParams::default().self_signed(&signing_key).unwrap();
    let bundle = write(storage.dir.path().join("issuer"), cert.pem());
    let random = ring::rand::SystemRandom::new();
    let key =
        EcdsaKeyPair::from_pkcs8(&ECDSA_P256_SHA256_FIXED_SIGNING, &signing_key.serialize_der(), &random).unwrap();
    let header = json!({ "alg": "ES256", "typ": "JWT", "x5c": [base64::prelude::BASE64_STANDARD.encode(cert.der())] });
    let site = Site::start(&[], move |request| {
        has(request.path(), "scope=repository%3Abusybox%3Apull&service=test");
        let access = json!([{ "type": "repository", "name": "busybox", "actions": ["pull"] }]);
        let claims = json!({ "iss": "issuer", "aud": "test", "exp": 4_000_000_000_u64, "nbf": 0, "access": access });
        let signed = format!("{}.{}", base64url(header.to_string()), base64url(claims.to_string()));
        let token = format!("{signed}.{}", base64url(key.sign(&random, signed.as_bytes()).unwrap()));
        response(200, "", &json!({ "token": token }).to_string())
    });
    let realm = format!("http://127.0.0.1:{}/token", site.port);
    let token = json!({ "realm": realm, "service": "test", "issuer": "issuer", "rootcertbundle": bundle });
    (site, storage.beside(json!({ "auth": { "token": token } })))
}

#[test]
fn a_registry_sends_a_pull_to_a_private_address_only_if_the_owner_has_listed_that() {
    let storage = ImageRegistry::open();
    storage.push("busybox", &[busybox()]);
    let (tokens, with_tokens) = token_server(&storage);
    let port = storage.port;
    let store = Site::start(&[], move |request| request.forward(port));
    let elsewhere = store.port;
    let redirecting = Site::start(&[], move |request: Request| match request.path().contains("/blobs/") {
        true => response(307, &format!("location: http://127.0.0.1:{elsewhere}{}\r\n", request.path()), ""),
        false => request.forward(port),
    });
    for (port, second) in [(with_tokens.port, &tokens), (redirecting.port, &store)] {
        let mut server = Setup::new(&format!("sandboxes.images = [\"localhost:{port}/*\"]\n")).start();
        let image = format!("localhost:{port}/busybox");
        is_refused(
            &server,
            &image,
            Kind::Invalid,
            &format!("it leads to 127.0.0.1:{}, which is a private address", second.port),
        );
        assert!(second.seen.lock().unwrap().is_empty());
        server.setup.config +=
            &format!("sandboxes.registries.\"localhost:{port}\".private_hosts = [\"127.0.0.1:{}\"]", second.port);
        server.restart();
        create_from(&server, "a", &image);
    }

    // A pattern that covers every registry names none.
    let server = Setup::new("sandboxes.images = [\"*\"]").start();
    store.seen.lock().unwrap().clear();
    is_refused(&server, &format!("localhost:{elsewhere}/busybox"), Kind::Invalid, "private address");
    assert!(store.seen.lock().unwrap().is_empty());
}

#[test]
fn a_registry_that_sends_a_huge_document_or_limits_pulls_is_named() {
    let site = Site::start(&[], |request| match request.path() {
        "/v2/" => response(200, "", "{}"),
        "/v2/huge/manifests/latest" => response(200, "", &" ".repeat(40 << 20)),
        "/v2/page/manifests/latest" => response(200, "", "<html>"),
        _ => response(429, "", "slow down"),
    });
    let (server, name) = behind(&site, "");
    is_refused(&server, &name("huge"), Kind::Invalid, "16 MB");
    is_refused(&server, &name("page"), Kind::Invalid, "OCI or Docker");
    is_refused(&server, &name("busy"), Kind::Limit, "600 s");
}

#[test]
fn a_slow_pull_shows_its_progress_and_goes_on_after_the_call() {
    let registry = ImageRegistry::open();
    let last = Archive::new().file("a", vec![1; 1 << 20]).layer();
    registry.push("good", &[busybox(), last.clone()]);
    registry.push("bad", &[last.clone(), Archive::new().file("../a", "").layer()]);
    let (site, is_open) = slow(&registry, &last);
    let (server, name) = behind(&site, "limits.max_wait_seconds = 1");
    let files = json!([{ "path": "given", "content": "x" }]);
    let made = server.facts("sandbox_create", json!({ "name": "a", "image": name("good"), "files": files }));
    assert_eq!(made["state"], "starting");
    create_from(&server, "b", &name("bad"));
    let size = busybox().0.len() as f64 / f64::from(1 << 20);
    let progress = format!("pulling {}:latest: {size:.1} of {:.1} MB", name("good"), size + 1.0);
    eventually("the first layer has come", || listed(&server)[0]["progress"] == progress);
    server.refuses("run_command", json!({ "sandbox": "a", "command": "true" }), Kind::Unavailable, &progress);
    server.refuses("run_code", json!({ "code": "1", "image": name("good") }), Kind::Unavailable, &progress);

    is_open.store(true, Relaxed);
    eventually("one runs, and one has failed", || {
        let list = server.facts("sandbox_list", json!({}));
        list["sandboxes"][0]["state"] == "running" && list["not_created"][0]["name"] == "b"
    });
    assert_eq!(sh(&server, "a", "cat given"), "x");
    server.refuses("run_command", json!({ "sandbox": "b", "command": "true" }), Kind::NotFound, "would write outside");
    let good = format!("GET /v2/good/blobs/{}", digest(&last.0));
    assert_eq!(site.seen.lock().unwrap().iter().filter(|line| line.starts_with(&good)).count(), 1);
}

#[test]
fn a_kill_or_a_pause_in_mid_pull_leaves_nothing() {
    let registry = ImageRegistry::open();
    let last = Archive::new().file("a", "1").layer();
    registry.push("app", &[busybox(), last.clone()]);
    for victim in ["server", "runner", "pause"] {
        let (site, is_open) = slow(&registry, &last);
        let (mut server, name) = behind(&site, "limits.max_wait_seconds = 1");
        create_from(&server, "a", &name("app"));
        eventually("a part is unpacked", || stored_layers(&server).len() == 1);
        match victim {
            "server" => {
                server.stop("KILL");
                server.launch();
            }
            "runner" => signal(server.pids("mcp-sandbox runner")[0], "KILL"),
            _ => ["pause", "resume"].into_iter().for_each(|button| server.press(button, "")),
        }
        eventually("nothing is left", || listed(&server).is_empty() && stored_layers(&server).is_empty());
        // The pull that was cut off must not be taken for the next one.
        create_from(&server, "a", &name("app"));
        is_open.store(true, Relaxed);
        eventually("it runs", || listed(&server).first().is_some_and(|sandbox| sandbox["state"] == "running"));
        assert_eq!(sh(&server, "a", "cat /a"), "1");
    }
}

#[test]
fn an_image_is_removed_once_no_sandbox_has_used_it_for_a_while() {
    let (_registry, mut server, image) = with_busybox(Setup::new("sandboxes.unused_image_seconds = 3"));
    create_from(&server, "a", &image);
    server.facts("sandbox_create", json!({ "name": "fork", "from": "a" }));
    server.facts("sandbox_stop", json!({ "sandbox": "a", "delete": true }));
    server.restart();
    sleep(5.0);
    sh(&server, "fork", "test -e /bin/busybox");
    server.facts("sandbox_stop", json!({ "sandbox": "fork", "delete": true }));
    eventually("it has gone", || stored_layers(&server).is_empty());
}

#[test]
fn a_token_service_that_is_down_or_busy_is_no_denial() {
    let storage = ImageRegistry::open();
    storage.push("busybox", &[busybox()]);
    let status = Arc::new(std::sync::atomic::AtomicU16::new(200));
    let port = storage.port;
    let answers = status.clone();
    let registry = Site::start(&[], move |request| {
        let host = request.head.lines().find_map(|line| line.strip_prefix("host: ")).unwrap();
        if request.path().starts_with("/token") {
            response(answers.load(Relaxed), "", &json!({ "token": "pass" }).to_string())
        } else if request.head.contains("Bearer pass") {
            request.forward(port)
        } else {
            response(401, &format!("www-authenticate: Bearer realm=\"http://{host}/token\",service=\"test\"\r\n"), "")
        }
    });
    let (server, name) = behind(&registry, "sandboxes.image_check_seconds = 0");
    create_from(&server, "first", &name("busybox"));
    for code in [503, 429] {
        status.store(code, Relaxed);
        has(create_from(&server, &format!("s{code}"), &name("busybox"))["note"].str(), "stored copy of its image");
    }
    status.store(403, Relaxed);
    is_refused(&server, &name("busybox"), Kind::NotFound, "o such image");
}

#[test]
fn a_layer_that_fails_once_is_asked_for_again() {
    let storage = ImageRegistry::open();
    let layer = Archive::new().file("a", "1").layer();
    storage.push("app", &[busybox(), layer.clone()]);
    let port = storage.port;
    let wanted = digest(&layer.0);
    let has_failed = AtomicBool::new(false);
    let registry =
        Site::start(&[], move |request| match request.path().ends_with(&wanted) && !has_failed.swap(true, Relaxed) {
            true => response(503, "", ""),
            false => request.forward(port),
        });
    let (server, name) = behind(&registry, "");
    create_from(&server, "a", &name("app"));
    assert_eq!(sh(&server, "a", "cat /a"), "1");
}
