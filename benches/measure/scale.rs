//! The same work at a usual size and at ten times that.

use std::process::Stdio;
use std::time::Instant;

use crate::load::*;
use crate::support::usage::{self, mib};
use crate::support::*;

/// What was done, its milliseconds, and its peak memory in MiB.
type Row = (&'static str, f64, f64);

pub fn main() {
    println!("| At full size | Work | A tenth, ms | Full, ms | A tenth, MiB | Full, MiB |\n|---|---|---|---|---|---|");
    compare("A million audit records", 1_000_000, trail);
    compare("10,000 finished jobs", 10_000, jobs);
    compare("A directory of 100,000 files", 100_000, directory);
    compare("A 2 GB log", 2_000_000_000, log);
}

fn compare(mut what: &str, size: usize, measure: fn(&mut Server, usize) -> Vec<Row>) {
    let [tenth, full] =
        [size / 10, size].map(|size| measure(&mut Setup::new("limits.calls_per_minute = 0").start(), size));
    for ((work, tenth_ms, tenth_mib), (_, ms, mib)) in tenth.into_iter().zip(full) {
        let what = std::mem::take(&mut what);
        println!("| {what} | {work} | {tenth_ms:.1} | {ms:.1} | {tenth_mib:.0} | {mib:.0} |");
    }
}

fn trail(server: &mut Server, records: usize) -> Vec<Row> {
    server.put("file", "text");
    let read = json!({ "path": "file" });
    repeat(&Target::new(server.setup.port, &server.token), &call("read_file", read.clone()), records / 2);
    server.restart();
    vec![
        tool(server, "A call", "read_file", read),
        command(server, "`audit tail`", &["tail"]),
        command(server, "`audit tail` of all", &["tail", "-n", "2000000"]),
        command(server, "A search that finds nothing", &["tail", "--grep", "absent"]),
        command(server, "`audit verify`", &["verify"]),
    ]
}

fn jobs(server: &mut Server, count: usize) -> Vec<Row> {
    let print = json!({ "command": "echo text" });
    repeat(&Target::new(server.setup.port, &server.token), &call("run_command", print.clone()), count);
    vec![tool(server, "One more", "run_command", print), tool(server, "List them", "read_job", json!({}))]
}

fn directory(server: &mut Server, files: usize) -> Vec<Row> {
    (0..files).for_each(|number| drop(write(server.file(&format!("file-{number}.txt")), "")));
    vec![
        tool(server, "List it", "list_directory", json!({})),
        tool(server, "Find one by `glob`", "list_directory", json!({ "glob": "file-7.txt" })),
    ]
}

fn log(server: &mut Server, bytes: usize) -> Vec<Row> {
    server.sh(&format!("yes $(printf %099d 0) | head -c {bytes} >log; sync log"));
    let lines = |offset: i64| json!({ "path": "log", "offset": offset, "limit": 100 });
    vec![
        tool(server, "Its first lines", "read_file", lines(1)),
        tool(server, "Its last lines", "read_file", lines(-100)),
        tool(server, "Its last line, by number", "read_file", lines(bytes as i64 / 100)),
    ]
}

/// The memory is that of server, runner and worker together.
fn tool(server: &Server, work: &'static str, name: &str, arguments: Value) -> Row {
    let own = usage::own_processes(server);
    // This resets a process's peak.
    own.iter().for_each(|pid| drop(write(format!("/proc/{pid}/clear_refs"), "5")));
    let ms = latency_ms(&Target::new(server.setup.port, &server.token), 10, &call(name, arguments));
    (work, ms, own.iter().map(|&pid| mib(pid, "status", "VmHWM")).sum())
}

/// The memory is the command's own.
fn command(server: &Server, work: &'static str, arguments: &[&str]) -> Row {
    let began = Instant::now();
    let mut child = server.setup.command(&["audit"]).args(arguments).stdout(Stdio::null()).spawn().unwrap();
    let mut peak = 0.0;
    while child.try_wait().unwrap().is_none() {
        peak = mib(child.id(), "status", "VmHWM").max(peak);
        sleep(0.001);
    }
    assert!(child.wait().unwrap().success());
    (work, began.elapsed().as_secs_f64() * 1000.0, peak)
}
