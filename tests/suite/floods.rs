//! Stalled clients, huge bodies and floods, against a server whose memory is capped.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit, setrlimit};

use crate::support::flow::{CALLBACK, Flow, register};
use crate::support::heavy::HEAVY;
use crate::support::mixed::{self, Client, KINDS};
use crate::support::server::send;
use crate::support::soak::{SMALL_TASKS, Soak};
use crate::support::*;

/// A server that aborts if its heap and stacks grow past `mib`. Its password is an Argon2 hash.
fn capped(mib: u64) -> Server {
    capped_with(mib, "")
}

fn capped_with(mib: u64, config: &str) -> Server {
    let descriptors = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: descriptors.maximum, ..descriptors }).unwrap();
    let mut setup = Setup::new(&format!("limits.calls_per_minute = 0\n{config}"));
    setup.config = setup.config.replace("admin_password_file", "#");
    // Each thread's stack counts, so the cap must not depend on the number of cores.
    setup.env.push(("TOKIO_WORKER_THREADS".into(), "2".into()));
    run_with(&mut setup.command(&["password", "set"]), PASSWORD.as_bytes()).ok();
    let server = setup.start();
    let cap = Rlimit { current: Some(mib << 20), maximum: Some(mib << 20) };
    prlimit(Pid::from_raw(server.pid() as i32), Resource::Data, cap).unwrap();
    server
}

/// Runs `abuse` while a signed-in client works on, and every one of its calls must succeed.
fn beside_a_client<T: Send>(server: &Server, abuse: impl FnOnce() -> T + Send) -> T {
    let over = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !over.load(Relaxed) {
                assert_eq!(server.sh("echo ok"), "ok\n");
                sleep(0.02);
            }
        });
        let outcome = scope.spawn(abuse).join();
        over.store(true, Relaxed);
        assert_eq!(server.sh("echo ok"), "ok\n");
        outcome.unwrap()
    })
}

fn open(server: &Server, bytes: &str) -> TcpStream {
    let mut stream = TcpStream::connect(("127.0.0.1", server.setup.port)).unwrap();
    stream.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
    stream.write_all(bytes.as_bytes()).unwrap();
    stream
}

fn post(path: &str, headers: &str, length: usize) -> String {
    format!("POST {path} HTTP/1.1\r\nhost: localhost\r\n{headers}content-length: {length}\r\n\r\n")
}

fn answers(mut stream: &TcpStream, status: u16) -> bool {
    let mut line = [0; 12];
    stream.read_exact(&mut line).is_ok() && line.ends_with(status.to_string().as_bytes())
}

/// Sends a request on a kept connection, and reads all of the reply, which is short.
fn answers_again(mut stream: &TcpStream, request: &str, status: u16) -> bool {
    stream.write_all(request.as_bytes()).is_ok() && answers(stream, status) && {
        sleep(0.2);
        stream.read(&mut [0; 4096]).is_ok()
    }
}

/// Reads what is left, and says whether the server has closed the connection.
fn is_closed(mut stream: &TcpStream) -> bool {
    !stream.read_to_end(&mut Vec::new()).is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock)
}

/// Whether the server still has a descriptor for its end. Without one, a socket's inode is listed as 0.
fn is_held(server: &Server, stream: &TcpStream) -> bool {
    let ends = format!(":{:04X} 0100007F:{:04X} ", server.setup.port, stream.local_addr().unwrap().port());
    read("/proc/net/tcp").lines().any(|line| line.contains(&ends) && line.split_whitespace().nth(9) != Some("0"))
}

#[test]
fn strangers_who_stall_are_closed_oldest_first() {
    let server = capped(128);
    beside_a_client(&server, || {
        let endless_header = format!("POST /mcp HTTP/1.1\r\nx-padding: {}", "x".repeat(60_000));
        let stalled: Vec<TcpStream> =
            (0..3000).map(|number| open(&server, ["", &endless_header][number % 2])).collect();
        assert!(stalled[..2000].iter().all(is_closed));
        let half_a_form = open(&server, &(post("/token", "", 100) + "grant_type="));
        assert!(answers(&half_a_form, 408));
    });
}

#[test]
fn whoever_holds_a_link_cannot_use_up_the_connections() {
    let server = capped(128);
    server.put("file", "text");
    let link = server.facts("share", json!({ "path": "file" }))["url"].str().replace(&server.url, "");
    let download = |_| {
        let stream = open(&server, &format!("GET {link} HTTP/1.1\r\nhost: localhost\r\n\r\n"));
        assert!(answers(&stream, 200));
        stream
    };
    let guest = open(&server, "");
    let again = format!("GET {link} HTTP/1.1\r\nhost: localhost\r\n\r\n");
    assert!(answers_again(&guest, &again, 200));
    let strangers: Vec<TcpStream> = (0..600).map(|_| open(&server, "")).collect();
    assert!(is_closed(&strangers[0]) && answers_again(&guest, &again, 200));

    let kept: Vec<TcpStream> = beside_a_client(&server, || (0..2100).map(download).collect());
    assert!(kept[..1500].iter().all(is_closed));
    assert!(answers(&open(&server, "GET /health HTTP/1.1\r\nhost: localhost\r\n\r\n"), 200));
}

#[test]
fn a_flood_of_sign_ins_is_refused_and_the_owner_gets_in() {
    let server = capped(128);
    let flow = Flow::new(&server);
    let statuses = beside_a_client(&server, || {
        // Guessers who hang up while their guess is being hashed.
        for _ in 0..9 {
            let _guess = open(&server, &(post("/admin/sign-in", "", 14) + "password=guess"));
            sleep(0.01);
        }
        let attempt = |number: usize| match number % 4 {
            0 => flow.submit("guess", &["host"], "allow").status,
            1 => flow.refresh(&json!({ "refresh_token": "guess" }), &[]).status,
            2 => send(server.post("/mcp").bearer_auth("guess")).status,
            _ => register(&server, json!({ "redirect_uris": [CALLBACK] })).status,
        };
        parallel(48, |role| (0..100).map(|_| attempt(role)).collect::<Vec<u16>>())
    });
    let count = |kind: usize, status: u16| {
        statuses.iter().skip(kind).step_by(4).flatten().filter(|seen| **seen == status).count()
    };
    assert!(count(0, 401) < 20 && count(0, 401) + count(0, 429) == 1200);
    assert_eq!((count(1, 400), count(2, 401), count(3, 201) + count(3, 429)), (1200, 1200, 1200));
    assert_eq!(flow.submit(&server.setup.cli(&["password", "once"]).ok(), &["host"], "allow").status, 303);
    assert!(server.trail(&["--event", "refusal"]).len() <= 60);
}

#[test]
fn bodies_that_would_parse_into_gigabytes_are_refused() {
    let server = capped(256);
    let wide = format!("[{}0]", "0,".repeat(4 << 20));
    let call = |arguments: &str| {
        let params = format!(r#"{{"name":"edit_file","arguments":{arguments}}}"#);
        let body = format!(r#"{{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{params}}}"#);
        send(server.post("/mcp").bearer_auth(&server.token).header("content-type", "application/json").body(body))
    };
    beside_a_client(&server, || {
        parallel(4, |_| {
            let answer = call(&format!(r#"{{"edits":{wide}}}"#));
            assert_eq!(answer.status, 413);
            has(&answer.text, "over 100000 values");
            assert_eq!(call(&("{\"a\":".repeat(40_000) + "0" + &"}".repeat(40_000))).status, 400);
            assert_eq!(send(server.post("/sandbox/create").bearer_auth(&server.token).body(wide.clone())).status, 413);
            has(&call(&json!({ "$serde_json::private::RawValue": wide }).to_string()).text, "it has the key");
            assert_eq!(register(&server, json!({ "client_name": "x".repeat(40_000) })).status, 413);
            server.refuses("edit_file", json!({ "path": "a", "edits": wide }), Kind::Invalid, "1 to 200");
            server.refuses("run_code", json!({ "code": "", "package_json": wide }), Kind::Invalid, "100000");
        })
    });
}

fn upload(server: &Server, token: &str, bytes: usize) -> server::Answer {
    server.call_as(token, "write_file", json!({ "path": "big", "content": "x".repeat(bytes) }))
}

#[test]
fn large_requests_take_turns() {
    let server = capped(448);
    let tokens: Vec<String> = (0..24).map(|_| server.new_token(&["--all-scopes"])).collect();
    // One that is refused may still be sending, and then sees only that its connection was closed.
    let write = |role: usize| {
        let arguments = json!({ "path": "big", "content": "x".repeat(15 << 20) });
        let request = server.request("tools/call", json!({ "name": "write_file", "arguments": arguments }));
        request.bearer_auth(&tokens[role]).send().map_or(429, |response| response.status().as_u16())
    };
    let statuses = beside_a_client(&server, || parallel(tokens.len(), write));
    assert!(statuses.contains(&200) && statuses.iter().all(|status| [200, 429].contains(status)), "{statuses:?}");
    assert_eq!(upload(&server, &server.token, 15 << 20).json["result"]["isError"], false);
}

#[test]
fn a_client_that_stalls_in_large_requests_holds_up_only_its_own_large_ones() {
    let server = capped(128);
    let other = server.new_token(&["--all-scopes"]);
    let begun = post("/mcp", &format!("authorization: Bearer {}\r\n", server.token), 16 << 20) + &" ".repeat(40_000);
    beside_a_client(&server, || {
        let stalled: Vec<TcpStream> = (0..8).map(|_| open(&server, &begun)).collect();
        sleep(1.0);
        assert_eq!(upload(&server, &other, 1 << 20).json["result"]["isError"], false);
        let refused: usize = parallel(8, |role| usize::from(answers(&stalled[role], 429))).iter().sum();
        assert_eq!(refused, 7);
        drop(stalled);
        assert_eq!(upload(&server, &server.token, 1 << 20).json["result"]["isError"], false);
    });
}

#[test]
fn replies_that_echo_a_large_request_count_against_its_client_until_they_are_read() {
    let server = capped(256);
    let ping = json!({ "jsonrpc": "2.0", "id": "x".repeat(15 << 20), "method": "ping" }).to_string();
    let headers = format!("authorization: Bearer {}\r\ncontent-type: application/json\r\n", server.token);
    let unread = open(&server, &(post("/mcp", &headers, ping.len()) + &ping));
    assert!(answers(&unread, 200));
    let next = open(&server, &(post("/mcp", &headers, ping.len()) + &ping[..40_000]));
    assert!(answers(&next, 429));
    drop(unread);
    assert_eq!(upload(&server, &server.token, 15 << 20).json["result"]["isError"], false);
}

#[test]
fn bodies_of_unknown_length_pass_beside_a_large_call_and_beside_each_other() {
    let server = capped(256);
    let write_chunked = |path: &str, bytes: usize| {
        let params = json!({ "name": "write_file", "arguments": { "path": path, "content": "x".repeat(bytes) } });
        let body = json!({ "jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params }).to_string();
        let request = server.post("/mcp").bearer_auth(&server.token).header("content-type", "application/json");
        let answer = send(request.body(reqwest::blocking::Body::new(std::io::Cursor::new(body))));
        assert_eq!(answer.json["result"]["isError"], false, "{}", answer.text);
    };
    let command = "touch began; until [ -e go ]; do sleep 0.05; done";
    let large = json!({ "command": command, "stdin": "x".repeat(5 << 20) });
    parallel(2, |role| match role {
        0 => assert_eq!(server.facts("run_command", large.clone())["exit_code"], 0),
        _ => {
            eventually("the large call runs", || server.file("began").exists());
            write_chunked("go", 100 << 10);
        }
    });
    parallel(40, |_| write_chunked("file", 1 << 20));
}

#[test]
fn a_client_with_too_many_connections_loses_only_its_own() {
    let server = capped(256);
    let request = |token: &str| post("/mcp", &format!("authorization: Bearer {token}\r\n"), 0);
    let other = request(&server.new_token(&["--all-scopes"]));
    let modest = open(&server, "");
    let connect = |number: usize| {
        if number.is_multiple_of(100) {
            assert!(answers_again(&modest, &other, 415));
        }
        let stream = open(&server, &request(&server.token));
        assert!(answers(&stream, 415));
        stream
    };
    let greedy: Vec<TcpStream> = (0..=2200).map(connect).collect();
    assert!(greedy[..100].iter().all(is_closed));
}

#[test]
fn one_link_cannot_hold_all_of_a_workspaces_transfers() {
    let server = capped(128);
    let link = |arguments| server.facts("share", arguments)["url"].str().replace(&server.url, "");
    let upload = link(json!({ "path": "new", "upload": true }));
    let begun = format!("PUT {upload} HTTP/1.1\r\nhost: localhost\r\ncontent-length: 9\r\n\r\nhalf");
    let stalled: Vec<TcpStream> = (0..300).map(|_| open(&server, &begun)).collect();
    assert!(answers(&stalled[299], 429));
    server.put("file", "text");
    assert_eq!(send(server.get(&link(json!({ "path": "file" })))).text, "text");
}

#[test]
fn a_preview_socket_ends_with_its_application_even_if_the_visitor_stays() {
    let server = capped_with(128, "agent.network = \"host\"");
    let application = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let link = server.facts("share", json!({ "port": application.local_addr().unwrap().port() }));
    // Making the link tried the port.
    drop(application.accept());
    let host = link["url"].str().trim_start_matches("http://").trim_end_matches('/');
    let upgrade = "connection: upgrade\r\nupgrade: websocket\r\n\r\n";
    let visitor = open(&server, &format!("GET / HTTP/1.1\r\nhost: {host}\r\n{upgrade}"));
    let (mut socket, _) = application.accept().unwrap();
    assert!(socket.read(&mut [0; 4096]).unwrap() > 0);
    write!(socket, "HTTP/1.1 101 Switching Protocols\r\n{upgrade}").unwrap();
    assert!(answers(&visitor, 101) && is_held(&server, &visitor));
    drop(socket);
    eventually("the server lets go", || !is_held(&server, &visitor));
}

#[test]
fn mixed_work_from_64_clients_is_all_answered_and_leaves_nothing_open() {
    let mut production = Production::new("", "");
    let server = production.with_server(mixed::CONFIG);
    let clients = Client::many(&server, 64);
    if !is_root() {
        skipped("the count of descriptors: only root can see them");
    }
    // The server's own descriptors follow the connections that the clients keep.
    let descriptors = || usage::own_processes(&server)[1..].iter().map(|&pid| usage::descriptors(pid)).sum::<usize>();
    parallel(4, |role| (0..KINDS).for_each(|kind| clients[role].step(kind).unwrap()));
    let before = (descendants(server.pid()).len(), descriptors());
    parallel(64, |role| (role..role + KINDS).for_each(|step| clients[role].step(step % KINDS).unwrap()));
    eventually("all is closed again", || descendants(server.pid()).len() <= before.0 && descriptors() <= before.1);
    server.setup.cli(&["audit", "verify"]).ok();
}

#[test]
fn nothing_that_was_acknowledged_is_lost_when_server_runner_and_workers_are_killed() {
    let soak = Soak::start();
    let every_kind_passes = || {
        soak.passed.lock().unwrap().clear();
        for kind in HEAVY.into_iter().chain([SMALL_TASKS]) {
            // The floods of the tests beside this one can leave it little of a small machine.
            let has_passed = || soak.is_over() || soak.passed.lock().unwrap().contains_key(kind);
            within(180, &format!("a step of {kind} passes"), has_passed);
        }
    };
    soak.run(HEAVY.len() + 3, || {
        for number in 0..4 {
            every_kind_passes();
            soak.kill(number);
        }
        every_kind_passes();
    });
    assert!(!soak.interrupted.lock().unwrap().is_empty());
}
