//! What the owner takes away is gone at once, and stays gone.

use std::io::{Read, Write};
use std::net::TcpStream;

use crate::support::flow::Flow;
use crate::support::server::send;
use crate::support::*;

/// Revokes the only link, or the client that has made it.
fn revoke(server: &Server, what: &str) {
    if what == "links" {
        let listed = server.setup.cli(&["links", "list"]).ok();
        server.setup.cli(&["links", "revoke", listed.lines().last().unwrap().split(' ').next().unwrap()]).ok();
    } else {
        server.setup.cli(&["clients", "revoke", server.trail(&["--event", "call"])[0]["client"].str()]).ok();
    }
}

fn connect(server: &Server, request: &str) -> TcpStream {
    let mut stream = TcpStream::connect(("127.0.0.1", server.setup.port)).unwrap();
    stream.set_read_timeout(Some(std::time::Duration::from_secs(3))).unwrap();
    stream.write_all(request.as_bytes()).unwrap();
    stream
}

#[test]
fn a_download_is_cut_off() {
    for what in ["links", "clients"] {
        let server = Server::start();
        server.sh("truncate -s 200M big");
        let link = server.facts("share", json!({ "path": "big" }));
        let mut download = server.http.get(link["url"].str()).send().unwrap();
        download.read_exact(&mut [0; 1000]).unwrap();
        revoke(&server, what);
        sleep(1.0);
        let mut rest = Vec::new();
        assert!(download.read_to_end(&mut rest).is_err(), "{what}");
        // What the sockets had buffered still arrives.
        assert!(rest.len() < 30 << 20, "{} bytes", rest.len());
        let activity = server.owner().text("/admin/activity");
        ["A visitor began a download", "A download was cut off"].iter().for_each(|title| has(&activity, title));
        let sent = server.trail(&["--event", "download cut"])[0]["detail"]["bytes"].as_u64().unwrap();
        assert!((rest.len() as u64 + 1000..30 << 20).contains(&sent), "{sent} bytes");
    }
}

#[test]
fn an_upload_and_a_preview_are_cut_off() {
    for what in ["links", "clients"] {
        let server = Server::start();
        let link = server.facts("share", json!({ "path": "file", "upload": true }));
        let path = link["url"].str().replace(&server.url, "");
        let mut upload =
            connect(&server, &format!("PUT {path} HTTP/1.1\r\nhost: localhost\r\ncontent-length: 9\r\n\r\nhalf"));
        let files = || std::fs::read_dir(server.file("")).unwrap().count();
        eventually("it has begun", || files() == 1);
        revoke(&server, what);
        let mut status = [0; 12];
        upload.read_exact(&mut status).unwrap();
        assert_eq!(&status, b"HTTP/1.1 404");
        eventually("nothing is stored", || files() == 0);

        let server = Server::start();
        crate::sandboxes::create(&server, "a");
        let silent = "import socket, time\nserver = socket.create_server((\"\", 8000)); print(\"Serving\", flush=True)\n\
                      for peer, _ in iter(server.accept, 0):\n  if peer.recv(999): peer.send(b\"HTTP/1.1 200 OK\\r\\n\\r\\nfirst\"); time.sleep(99)";
        server.facts(
            "run_command",
            json!({ "sandbox": "a", "command": format!("python3 -c '{silent}'"), "wait_for": "Serving" }),
        );
        let link = server.facts("share", json!({ "sandbox": "a", "port": 8000 }));
        let host = link["url"].str().replace("http://", "").replace('/', "");
        let mut preview = connect(&server, &format!("GET / HTTP/1.1\r\nhost: {host}\r\n\r\n"));
        preview.read_exact(&mut status).unwrap();
        assert_eq!(&status, b"HTTP/1.1 200");
        revoke(&server, what);
        preview.read_to_end(&mut Vec::new()).unwrap();
    }
}

#[test]
fn a_link_ends_with_its_token_and_an_oauth_clients_lasts_as_long_as_its_grant() {
    let server = Server::start();
    server.put("file", "shared");
    let link = |token: &str| {
        let made = server.call_as(token, "share", json!({ "path": "file" }));
        made.json["result"]["structuredContent"]["url"].str().to_owned()
    };
    let flow = Flow::new(&server);
    let of_token = link(&server.token);
    let of_grant = link(flow.tokens()["access_token"].str());
    let statuses = || [&of_token, &of_grant].map(|url| send(server.http.get(url)).status);
    assert_eq!(statuses(), [200, 200]);
    let db = rusqlite::Connection::open(server.setup.path("state/state.db")).unwrap();
    // An access token lasts an hour, and the script's token was made first.
    let expire = "UPDATE tokens SET expires = unixepoch() - 1 WHERE expires < unixepoch() + 7200 \
                  OR grant_id = (SELECT min(id) FROM grants)";
    db.execute(expire, []).unwrap();
    assert_eq!(statuses(), [404, 200]);
    db.execute("UPDATE tokens SET expires = unixepoch() - 1", []).unwrap();
    assert_eq!(statuses(), [404, 404]);
}

#[test]
fn the_rights_that_the_owner_took_away_start_unticked_at_the_next_sign_in() {
    let mut server = Server::start();
    let id = {
        let flow = Flow::new(&server);
        flow.tokens();
        has(&flow.page().text, "value=\"host\" checked");
        server.owner().press("narrow", &[("id", flow.id()), ("grant", "sandbox")]);
        flow.id().to_owned()
    };
    server.restart();
    let page = Flow::of(&server, &id, flow::CALLBACK).page().text;
    has(&page, "value=\"sandbox\" checked");
    has(&page, "value=\"host\">");
}
