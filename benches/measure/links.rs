//! Downloads and previews through a link, each beside the same from a Node server directly.

use std::net::TcpStream;
use std::process::{Command, Stdio};

use crate::load::*;
use crate::support::*;

const FILE_BYTES: u64 = 256 << 20;

/// The milliseconds for a download and for a small request: through a link, and directly.
pub fn measure(server: &Server) -> [[f64; 2]; 2] {
    let script = include_str!("../baseline/site.mjs");
    let files = json!([{ "path": "site.mjs", "content": script }]);
    server.facts("sandbox_create", json!({ "name": "links", "files": files }));
    let command = format!("head -c {FILE_BYTES} /dev/urandom >file; sync; node site.mjs 8000 file");
    server.facts("run_command", json!({ "sandbox": "links", "command": command, "wait_for": "listening" }));
    let link = |what: &str, value: Value| {
        server.facts("share", json!({ "sandbox": "links", what: value }))["url"].str().to_owned()
    };

    let port = free_port();
    let mut node = Command::new("node");
    node.args(["site.mjs", &port.to_string(), "file"]).stdout(Stdio::null());
    let _node = Process(node.current_dir(server.setup.path("state/runner/sandboxes/links/workspace")).spawn().unwrap());
    eventually("Node listens", || TcpStream::connect(("127.0.0.1", port)).is_ok());

    let urls = [link("path", "file".into()), format!("http://127.0.0.1:{port}/file")];
    let download = alternately(7, |which| {
        let mut curl = Command::new("curl");
        curl.args(["-fsS", "--noproxy", "*", "-o", "/dev/null", "-w", "%{size_download} %{time_total}", &urls[which]]);
        let printed = run(&mut curl).ok();
        printed.strip_prefix(&format!("{FILE_BYTES} ")).unwrap().parse::<f64>().unwrap() * 1000.0
    });
    let urls = [link("port", 8000.into()), format!("http://127.0.0.1:{port}/")];
    let visitor = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/baseline/visitor.mjs");
    let small = alternately(9, |which| run(Command::new("node").args([visitor, &urls[which]])).ok().parse().unwrap());
    server.facts("sandbox_stop", json!({ "sandbox": "links", "delete": true }));
    [download, small]
}
