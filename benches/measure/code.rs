//! `run_code`: what cached packages cost, and a session's cell beside a command.

use crate::compare::row;
use crate::load::*;
use crate::support::*;

pub fn main() {
    let server = Setup::new("[limits]\ncalls_per_minute = 0\nsandboxes_per_hour = 0").start();
    let with = |packages: &[&str]| json!({ "language": "python", "code": "print(1)", "packages": packages });
    let runs = [with(&["pandas"]), with(&[])];
    assert_eq!(server.finished("run_code", runs[0].clone())["stdout"], "1\n");
    let times = alternately(21, |which| {
        timed(|| assert_eq!(server.facts("run_code", runs[which].clone())["stdout"], "1\n")).as_secs_f64() * 1000.0
    });
    row("A throw-away `run_code` with cached pandas, ms", "without packages", times);

    server.facts("sandbox_create", json!({ "name": "a" }));
    let target = Target::new(server.setup.port, &server.token);
    let command = json!({ "sandbox": "a", "command": "true" });
    for (language, name) in [("python", "Python"), ("javascript", "JavaScript")] {
        let cell = json!({ "sandbox": "a", "session": true, "language": language, "code": "1 + 1" });
        assert_eq!(server.facts("run_code", cell.clone())["value"], "2");
        let calls = [call("run_code", cell), call("run_command", command.clone())];
        let latency = alternately(9, |which| latency_ms(&target, 100, &calls[which]));
        row(&format!("A warm cell of {name}, median ms"), "`run_command(\"true\")`", latency);
    }
}
