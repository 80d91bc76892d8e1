//! Links that hand a file or a port to a person.

use std::io::Write;

use crate::sandboxes::{create, sh};
use crate::support::server::send;
use crate::support::*;

#[test]
pub fn twenty_megabytes_travel_each_way() {
    let server = Server::start();
    create(&server, "a");
    let mut rng = fastrand::Rng::with_seed(1);
    let zip: Vec<u8> = (0..20_000_000 / 8).flat_map(|_| rng.u64(..).to_le_bytes()).collect();
    for sandbox in ["", "a"] {
        let link = |upload| {
            server.facts("share", json!({ "sandbox": sandbox, "path": "in/\"é\".zip", "upload": upload }))["url"]
                .str()
                .to_owned()
        };
        let upload = link(true);
        assert_eq!(send(server.http.put(&upload).body(zip.clone())).text, "Uploaded 20000000 bytes.\n");
        assert_eq!(send(server.http.put(&upload).body("again")).status, 404);
        let download = server.http.get(link(false)).send().unwrap();
        let headers = ["content-disposition", "content-security-policy", "content-type"]
            .map(|name| download.headers()[name].to_str().unwrap().to_owned());
        assert_eq!(
            headers,
            [
                "attachment; filename=\"___.zip\"; filename*=UTF-8''%22%C3%A9%22%2Ezip",
                "sandbox",
                "application/octet-stream"
            ]
        );
        assert!(download.bytes().unwrap() == zip);
    }
}

#[test]
fn a_broken_upload_stores_nothing_and_the_link_still_works() {
    let server = Server::start();
    server.put("file", "before");
    let url = server.facts("share", json!({ "path": "file", "upload": true }))["url"].str().to_owned();
    let mut raw = std::net::TcpStream::connect(("127.0.0.1", server.setup.port)).unwrap();
    write!(raw, "PUT {} HTTP/1.1\r\nhost: localhost\r\ncontent-length: 100\r\n\r\nhalf", url.replace(&server.url, ""))
        .unwrap();
    eventually("it has begun", || server.sh("ls -A") != "file\n");
    drop(raw);
    eventually("it is cleared away", || server.sh("ls -A") == "file\n");
    assert_eq!(read(server.file("file")), "before");
    assert_eq!(send(server.http.put(&url).body("after")).status, 200);
}

#[test]
fn the_next_worker_removes_the_temporary_file_of_a_killed_write() {
    let server = Server::start();
    create(&server, "a");
    for sandbox in ["", "a"] {
        sh(&server, sandbox, "echo before >file; touch .write-mine");
        let link = server.facts("share", json!({ "sandbox": sandbox, "path": "file", "upload": true }));
        let path = link["url"].str().replace(&server.url, "");
        let mut raw = std::net::TcpStream::connect(("127.0.0.1", server.setup.port)).unwrap();
        write!(raw, "PUT {path} HTTP/1.1\r\nhost: localhost\r\ncontent-length: 100\r\n\r\nhalf").unwrap();
        eventually("it has begun", || sh(&server, sandbox, "ls -A").lines().count() == 3);
        let workers = || server.pids("/proc/self/fd/");
        let killed = workers();
        killed.iter().for_each(|&pid| signal(pid, "KILL"));
        eventually("a new worker answers", || {
            workers().iter().all(|pid| !killed.contains(pid))
                && server.call("run_command", json!({ "sandbox": sandbox, "command": "true" }))["isError"] != true
        });
        assert_eq!(sh(&server, sandbox, "ls -A | LC_ALL=C sort; cat file"), ".write-mine\nfile\nbefore\n");
    }
}

#[test]
fn a_temporary_file_that_cannot_be_removed_is_left_for_a_later_worker() {
    let server = Server::start();
    create(&server, "a");
    let link = "ln -s /workspace/locked/.write-left /run/mcp-sandbox/jobs/left.write";
    sh(&server, "a", &format!("mkdir locked; touch locked/.write-left; chmod 555 locked; {link}"));
    for left in [".write-left\n", ""] {
        server.facts("sandbox_stop", json!({ "sandbox": "a" }));
        assert_eq!(sh(&server, "a", "ls -A locked; chmod 755 locked"), left);
    }
}

#[test]
fn a_link_ends_when_it_expires_or_its_sandbox_or_client_goes() {
    let server = Server::start();
    let link = || {
        sh(&server, "a", "echo x >file");
        server.facts("share", json!({ "sandbox": "a", "path": "file", "minutes": 1 }))["url"].str().to_owned()
    };
    let status = |url: &str| send(server.http.get(url)).status;
    create(&server, "a");
    let first = link();
    assert_eq!((status(&first), status(&format!("{first}0")), send(server.http.put(&first)).status), (200, 404, 404));
    rusqlite::Connection::open(server.setup.path("state/state.db"))
        .unwrap()
        .execute("UPDATE links SET expires = expires - 60", [])
        .unwrap();
    assert_eq!(status(&first), 404);

    let second = link();
    server.facts("sandbox_stop", json!({ "sandbox": "a", "delete": true }));
    create(&server, "a");
    let third = link();
    assert_eq!((status(&second), status(&third)), (404, 200));
    // A link in the sandbox leads nowhere on the host.
    sh(&server, "a", &format!("ln -sf {} file", server.setup.path("password").display()));
    assert_eq!(status(&third), 404);
    server.refuses("share", json!({ "sandbox": "a", "path": "file" }), Kind::NotFound, "/file");

    sh(&server, "a", "rm file; echo x >file");
    server.setup.cli(&["clients", "revoke", server.trail(&["--event", "call"])[0]["client"].str()]).ok();
    assert_eq!(status(&third), 404);
}

#[test]
fn an_open_download_does_not_start_a_stopped_sandbox_again() {
    let server = Server::start();
    create(&server, "a");
    sh(&server, "a", "truncate -s 1G big");
    let download =
        server.http.get(server.facts("share", json!({ "sandbox": "a", "path": "big" }))["url"].str()).send().unwrap();
    server.facts("sandbox_stop", json!({ "sandbox": "a" }));
    has(&format!("{:?}", download.bytes().unwrap_err()), "IncompleteBody");
    sleep(0.5);
    assert_eq!(server.facts("sandbox_list", json!({}))["sandboxes"][0]["state"], "stopped");
}

#[test]
fn a_preview_has_a_host_name_of_its_own_or_is_refused() {
    for domain in ["", "preview_domain = \"preview.example.net\""] {
        let server = Setup::new(&format!("public_url = \"https://mcp.example.com\"\n{domain}")).start();
        server
            .facts("sandbox_create", json!({ "name": "a", "files": [{ "path": "admin", "content": "the agent's" }] }));
        let share = json!({ "sandbox": "a", "port": 8000 });
        server.refuses("share", share.clone(), Kind::NotFound, "port 8000");
        server.facts(
            "run_command",
            json!({ "sandbox": "a", "command": "python3 -m http.server", "wait_for": "Serving" }),
        );
        if domain.is_empty() {
            server.refuses("share", share, Kind::Unavailable, "preview_domain");
            continue;
        }
        let host = server.facts("share", share)["url"].str().replace("https://", "").replace('/', "");
        assert!(host.ends_with(".preview.example.net"));
        assert_eq!(send(server.get("/admin").header("host", &host)).text, "the agent's");
        has(&send(server.get("/admin").header("host", "guess.preview.example.net")).text, "This link has expired");
        assert_eq!(
            send(
                server
                    .post("/admin/sign-in")
                    .header("origin", format!("https://{host}"))
                    .form(&[("password", PASSWORD)])
            )
            .status,
            403
        );
    }
}

#[test]
fn pause_ends_transfers_that_are_under_way() {
    let server = Server::start();
    server.sh("truncate -s 200M big");
    let link = |arguments| server.facts("share", arguments)["url"].str().to_owned();
    let mut download = server.http.get(link(json!({ "path": "big" }))).send().unwrap();
    let upload = link(json!({ "path": "new", "upload": true })).replace(&server.url, "");
    let mut uploader = std::net::TcpStream::connect(("127.0.0.1", server.setup.port)).unwrap();
    write!(uploader, "PUT {upload} HTTP/1.1\r\nhost: localhost\r\ncontent-length: 8\r\n\r\nhalf").unwrap();
    let files = || std::fs::read_dir(server.file("")).unwrap().count();
    eventually("the upload has begun", || files() == 2);

    server.press("pause", "");
    let cut = download.copy_to(&mut std::io::sink());
    assert!(cut.as_ref().is_err_and(|error| !error.is_timeout()), "{cut:?}");
    eventually("the upload is cleared away", || files() == 1);
}

#[test]
fn a_link_whose_runner_is_down_says_503() {
    let server = Server::start();
    server.put("file", "text");
    let link = server.facts("share", json!({ "path": "file" }));
    let data = server.setup.path("state/runner");
    let aside = server.setup.path("state/aside");
    std::fs::rename(&data, &aside).unwrap();
    write(&data, "With a file here, no runner can start.");
    signal(server.pids("mcp-sandbox runner")[0], "KILL");
    let refused = send(server.http.get(link["url"].str()));
    std::fs::remove_file(&data).unwrap();
    std::fs::rename(&aside, &data).unwrap();
    assert_eq!(refused.status, 503, "{}", refused.text);
    assert_eq!(send(server.http.get(link["url"].str())).text, "text");
}

/// Answers as HTTP/1.1, which lets a client keep the connection, and hangs up on a second request.
const ONE_REQUEST_EACH: &str = r#"python3 -c '
import socket, threading
def serve(connection):
    with connection:
        connection.recv(9000)
        connection.sendall(b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok")
        connection.recv(9000)
server = socket.create_server(("127.0.0.1", 8000))
print("listening")
while True:
    threading.Thread(target=serve, args=[server.accept()[0]]).start()'"#;

#[test]
pub fn a_preview_works_when_the_application_closes_a_kept_connection() {
    let server = Server::start();
    create(&server, "a");
    server.facts("run_command", json!({ "sandbox": "a", "command": ONE_REQUEST_EACH, "wait_for": "listening" }));
    let url = url::Url::parse(server.facts("share", json!({ "sandbox": "a", "port": 8000 }))["url"].str()).unwrap();
    for request in [server.get("/"), server.get("/"), server.get("/"), server.post("/"), server.post("/")] {
        assert_eq!(send(request.header("host", url.authority())).text, "ok");
    }
}

#[test]
fn an_upload_that_is_cut_off_or_too_large_says_why() {
    let server = Server::start();
    create(&server, "a");
    let link = server.facts("share", json!({ "sandbox": "a", "path": "new", "upload": true }));
    let begin = |length: u64| {
        let mut uploader = std::net::TcpStream::connect(("127.0.0.1", server.setup.port)).unwrap();
        let path = link["url"].str().replace(&server.url, "");
        let head = format!("PUT {path} HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\ncontent-length: {length}");
        write!(uploader, "{head}\r\n\r\n").unwrap();
        uploader
    };
    let reply = std::io::read_to_string(begin(2 << 30)).unwrap();
    assert!(reply.starts_with("HTTP/1.1 413") && reply.contains("over 1 GiB"), "{reply}");

    let mut uploader = begin(4);
    eventually("it has begun", || !sh(&server, "a", "ls -A").is_empty());
    server.facts("sandbox_stop", json!({ "sandbox": "a" }));
    uploader.write_all(b"rest").unwrap();
    let reply = std::io::read_to_string(uploader).unwrap();
    assert!(reply.starts_with("HTTP/1.1 503") && reply.contains("Nothing was stored"), "{reply}");
}

#[test]
fn a_download_can_be_resumed_unless_the_file_has_changed() {
    let server = Server::start();
    server.put("file", "0123456789");
    let url = server.facts("share", json!({ "path": "file" }))["url"].take();
    let get = |range| server.http.get(url.str()).header("range", range);
    for (range, status, content_range, text) in [
        ("bytes=3-", 206, "bytes 3-9/10", "3456789"),
        ("bytes=2-3", 206, "bytes 2-3/10", "23"),
        ("bytes=8-99", 206, "bytes 8-9/10", "89"),
        ("bytes=-2", 206, "bytes 8-9/10", "89"),
        ("bytes=-99", 206, "bytes 0-9/10", "0123456789"),
        ("bytes=10-", 416, "bytes */10", ""),
        ("bytes=0-1,4-5", 200, "", "0123456789"),
        ("lines=1-", 200, "", "0123456789"),
    ] {
        let answer = send(get(range));
        assert_eq!(
            (answer.status, answer.header("content-range"), &*answer.text),
            (status, content_range, text),
            "{range}"
        );
    }
    let version = send(get("")).header("etag").to_owned();
    assert_eq!(send(get("bytes=8-").header("if-range", &version)).text, "89");
    server.sh("echo another >new; mv new file");
    assert_eq!(send(get("bytes=3-").header("if-range", &version)).text, "another\n");
    server.sh("mv file File");
    let gone = send(get(""));
    assert!(gone.status == 404 && !gone.text.contains("File"), "{}", gone.text);
}

#[test]
fn over_stdio_a_link_is_made_only_while_the_server_runs() {
    let mut server = Server::start();
    server.put("file", "text");
    let share = |setup: &Setup| setup.call_over_stdio("share", json!({ "path": "file" }));
    assert_eq!(send(server.http.get(share(&server.setup)["structuredContent"]["url"].str())).text, "text");
    server.stop("TERM");
    has(share(&server.setup)["content"][0]["text"].str(), "which is not running. The owner can start it");
}
