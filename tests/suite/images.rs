//! What it is like inside an image.

use crate::sandboxes::{inside, listed, sh};
use crate::support::images::*;
use crate::support::site::{Site, response};
use crate::support::*;

pub fn with_busybox(setup: Setup) -> (ImageRegistry, Server, String) {
    let registry = ImageRegistry::open();
    let image = registry.push("busybox", &[busybox()]);
    let server = registry.allow(setup).start();
    (registry, server, image)
}

#[track_caller]
pub fn create_from(server: &Server, name: &str, image: &str) -> Value {
    server.facts("sandbox_create", json!({ "name": name, "image": image }))
}

#[test]
fn the_agent_is_root_and_its_changes_outlast_a_stop_and_reach_no_other_sandbox() {
    for setup in [Setup::new(""), Setup::new("").for_ordinary_user(), without_overlays(Setup::new(""))] {
        let is_copied = setup.path("old").exists();
        let (_registry, mut server, image) = with_busybox(setup);
        let note = create_from(&server, "a", &image)["note"].take();
        has(note.str(), "You are root in it, and commands run in sh.");
        assert_eq!(note.str().contains("the files were copied"), is_copied, "{note}");
        assert_eq!(sh(&server, "a", "echo $(id -un) $HOME $PWD $(hostname)"), "root /root /workspace sandbox\n");
        let changes = "echo x >/etc/own; rm /bin/vi; chmod 0 /etc/own; chown 7:7 /etc/own; echo y >/tmp/t; echo z >w";
        sh(&server, "a", &format!("set -e; {changes}"));
        server.restart();
        assert_eq!(sh(&server, "a", "cat /etc/own /tmp/t w; test ! -e /bin/vi"), "x\ny\nz\n");
        create_from(&server, "b", &image);
        sh(&server, "b", "test -e /bin/vi -a ! -e /etc/own -a ! -e /tmp/t -a ! -e w");
    }
}

#[test]
fn root_in_an_image_is_as_confined_as_any_sandbox() {
    let site = Site::start(&[], |_| response(200, "", "reached"));
    let config = format!("agent.env.SECRET = \"x\"\nsandboxes.private_hosts = [\"allowed.test:{}\"]", site.port);
    let (_registry, server, image) = with_busybox(Setup::new(&config).with_test_hosts());
    create_from(&server, "a", &image);
    let state = server.setup.path("state").display().to_string();
    for (command, reason) in [
        (format!("ls {state}").as_str(), "No such file"),
        ("ls /packages", "No such file"),
        ("mount -t tmpfs x /tmp", "denied"),
        ("unshare -U true", "not permitted"),
        ("chroot /tmp", "not permitted"),
        ("mknod /tmp/disk b 8 0", "not permitted"),
        ("hostname other", "not permitted"),
        ("echo 1 >/proc/sys/vm/drop_caches", "can't create"),
        ("cat /proc/1/environ", "Permission denied"),
        ("echo >>/run/mcp-sandbox/worker/mcp-sandbox", "Read-only"),
        ("mv /workspace /elsewhere", "busy"),
        ("mv /run /elsewhere", "busy"),
        (&format!("nc 127.0.0.1 {}", server.setup.port), "refused"),
    ] {
        server.denied("a", command, reason);
    }
    // CAP_DAC_OVERRIDE and CAP_FOWNER.
    assert_eq!(
        sh(&server, "a", "kill -9 1; grep CapEff /proc/self/status; echo ${SECRET-unset}"),
        "CapEff:\t000000000000000a\nunset\n"
    );
    assert_eq!(sh(&server, "a", "echo hi >index.html; httpd -p 8080; wget -Y off -qO- 127.0.0.1:8080"), "hi\n");

    let fetch = format!("wget -qO- http://allowed.test:{}", site.port);
    has(inside(&server, "a", &fetch)["note"].str(), "this sandbox has no network");
    server.facts("sandbox_update", json!({ "sandbox": "a", "domains": ["allowed.test"] }));
    assert_eq!(sh(&server, "a", &fetch), "reached");
}

#[test]
fn an_images_links_redirect_no_mount_and_its_variables_are_for_jobs() {
    let (registry, server, _) = with_busybox(Setup::new(""));
    let links = ["workspace", "run", "proc", "dev", "sys", "template"].into_iter();
    let links = links.fold(Archive::new(), |all, name| all.link(name, "/etc")).link("etc/hosts", "/etc/passwd");
    let env = ["PATH=/opt/app:/bin", "GREETING=a b=c", "LD_PRELOAD=/missing.so", "HOME=/home/app", "PYTHONPATH=/app"];
    registry.push_with("odd", &[busybox(), links.layer()], ARCHITECTURE, &env);
    create_from(&server, "a", &registry.name("odd"));
    assert_eq!(sh(&server, "a", "touch new; pwd -P; ls /etc/new 2>&-; head -c 6 /etc/passwd"), "/workspace\nroot:x");
    for tty in [false, true] {
        let command = "echo $GREETING $LD_PRELOAD $HOME ${PATH##*.bin:} ${PYTHONPATH%%:*}";
        let job = server.facts("run_command", json!({ "sandbox": "a", "command": command, "tty": tty }));
        assert_eq!(job["stdout"], "a b=c /missing.so /root /opt/app:/bin /app\n");
    }

    let files = Archive::new().file("workspace/given", "from the image");
    create_from(&server, "b", &registry.push("no-shell", &[files.layer()]));
    assert_eq!(server.texts("read_file", json!({ "sandbox": "b", "path": "given" })), ["from the image"]);
    server.refuses("run_command", json!({ "sandbox": "b", "command": "true" }), Kind::Invalid, "neither bash nor sh");
}

#[test]
fn what_root_cannot_do_in_an_image_is_explained() {
    let (_registry, server, image) = with_busybox(Setup::new(""));
    create_from(&server, "a", &image);
    has(inside(&server, "a", "sudo id")["note"].str(), "leave out sudo");
    server.refuses("sandbox_create", json!({ "name": "b", "from": "a:one" }), Kind::Invalid, "SANDBOX@SNAPSHOT");
}

#[test]
fn an_owners_template_names_an_image_that_no_client_could() {
    let registry = ImageRegistry::open();
    let image = registry.push("busybox", &[busybox()]);
    let config = format!("[sandboxes.templates.own]\ndirectory = \"own\"\nimage = \"{image}\"");
    let setup = Setup::new(&config);
    write(setup.path("own/start"), "hello");
    let server = setup.for_ordinary_user().start();
    server.refuses("sandbox_create", json!({ "name": "a", "image": image }), Kind::Invalid, "docker.io/library/*");
    server.facts("sandbox_create", json!({ "name": "a", "template": "own" }));
    assert_eq!(sh(&server, "a", "cat start; test -e /bin/busybox -a ! -e /bin/bash"), "hello");
    assert_eq!(listed(&server)[0]["image"], format!("{image}:latest"));
}

#[test]
fn code_runs_in_the_images_own_interpreter_with_packages_made_for_it_and_no_network() {
    let Some(debian) = debian() else { return };
    let registry = ImageRegistry::open();
    let image = registry.push("debian:13", &[debian]);
    let server = registry.allow(Setup::new("")).start();
    create_from(&server, "a", &image);
    eventually("it runs", || listed(&server)[0]["state"] == "running");

    let code = "import sys, markupsafe._speedups as c; print(sys.version_info[:2], c.__file__.split('.')[-2][:11])";
    let python = json!({ "image": image, "language": "python", "code": code, "packages": ["markupsafe"] });
    let job = server.finished("run_code", python);
    assert_eq!(job["stdout"], "(3, 13) cpython-313\n", "{job}");

    let code = "console.log(require('fs').existsSync('/etc/from-image'), require('@sindresorhus/is').default(1))";
    sh(&server, "a", "touch /etc/from-image");
    let job = server.finished("run_code", json!({ "sandbox": "a", "code": code, "packages": ["@sindresorhus/is@4"] }));
    assert_eq!(job["stdout"], "true number\n", "{job}");
    let cell =
        |code| json!({ "sandbox": "a", "session": true, "language": "python", "code": code, "packages": ["six"] });
    server.finished("run_code", cell("import six; x = 6"));
    assert_eq!(server.facts("run_code", cell("x * 7"))["value"], "42");
    sh(&server, "a", "python3 -c 'import six' && node -e 'require(\"@sindresorhus/is\")'");
    let missing = json!({ "sandbox": "a", "code": "1", "packages": ["no-such-package-4b1d7"] });
    server.refuses("run_code", missing, Kind::Invalid, "404");
    server.refuses(
        "run_code",
        json!({ "sandbox": "a", "code": "1", "image": "python" }),
        Kind::Invalid,
        "Leave out image",
    );
}
