//! The same work at a usual size and at ten times that.

use std::process::{Command, Stdio};
use std::time::Instant;

use crate::load::*;
use crate::support::usage::{self, mib};
use crate::support::*;

enum Work {
    Tool(&'static str, Value),
    Audit(&'static [&'static str]),
}

/// Fills a server to a size, and returns the work to measure on it.
type Prepare = fn(&mut Server, usize) -> Vec<(&'static str, Work)>;

pub fn main() {
    println!("| At full size | Work | A tenth, ms | Full, ms | A tenth, MiB | Full, MiB |\n|---|---|---|---|---|---|");
    compare("A million audit records", 1_000_000, trail);
    compare("10,000 finished jobs", 10_000, jobs);
    compare("A directory of 100,000 files", 100_000, directory);
    compare("A 2 GB log", 2_000_000_000, log);
}

/// The two sizes take turns, since a shared machine's speed drifts by more than the difference that is looked for.
fn compare(mut what: &str, size: usize, prepare: Prepare) {
    let sizes = [size / 10, size].map(|size| {
        let mut server = Setup::new("limits.calls_per_minute = 0").start();
        let work = prepare(&mut server, size);
        (server, work)
    });
    run_for(300, &mut Command::new("sync"), b"").ok();
    for (row, (name, _)) in sizes[0].1.iter().enumerate() {
        let mut peaks = [0.0; 2];
        let [tenth_ms, ms] = alternately(5, |which| {
            let (server, work) = &sizes[which];
            let (ms, peak) = match &work[row].1 {
                Work::Tool(name, arguments) => tool(server, name, arguments),
                Work::Audit(arguments) => audit(server, arguments),
            };
            peaks[which] = peak.max(peaks[which]);
            ms
        });
        let (what, [tenth_mib, mib]) = (std::mem::take(&mut what), peaks);
        println!("| {what} | {name} | {tenth_ms:.1} | {ms:.1} | {tenth_mib:.0} | {mib:.0} |");
    }
}

fn trail(server: &mut Server, records: usize) -> Vec<(&'static str, Work)> {
    server.put("file", "text");
    let read = json!({ "path": "file" });
    repeat(&Target::new(server.setup.port, &server.token), &call("read_file", read.clone()), records / 2);
    server.restart();
    vec![
        ("A call", Work::Tool("read_file", read)),
        ("`audit tail`", Work::Audit(&["tail"])),
        ("`audit tail` of all", Work::Audit(&["tail", "-n", "2000000"])),
        ("A search that finds nothing", Work::Audit(&["tail", "--grep", "absent"])),
        ("`audit verify`", Work::Audit(&["verify"])),
    ]
}

fn jobs(server: &mut Server, count: usize) -> Vec<(&'static str, Work)> {
    let print = json!({ "command": "echo text" });
    repeat(&Target::new(server.setup.port, &server.token), &call("run_command", print.clone()), count);
    vec![("One more", Work::Tool("run_command", print)), ("List them", Work::Tool("read_job", json!({})))]
}

fn directory(server: &mut Server, files: usize) -> Vec<(&'static str, Work)> {
    (0..files).for_each(|number| drop(write(server.file(&format!("file-{number}.txt")), "")));
    vec![
        ("List it", Work::Tool("list_directory", json!({}))),
        ("Find one by `glob`", Work::Tool("list_directory", json!({ "glob": "file-7.txt" }))),
    ]
}

fn log(server: &mut Server, bytes: usize) -> Vec<(&'static str, Work)> {
    server.sh(&format!("yes $(printf %099d 0) | head -c {bytes} >log; sync log"));
    let lines = |offset: i64| Work::Tool("read_file", json!({ "path": "log", "offset": offset, "limit": 100 }));
    vec![
        ("Its first lines", lines(1)),
        ("Its last lines", lines(-100)),
        ("Its last line, by number", lines(bytes as i64 / 100)),
    ]
}

/// Returns the milliseconds, and the peak memory of server, runner and worker together.
fn tool(server: &Server, name: &str, arguments: &Value) -> (f64, f64) {
    let own = usage::own_processes(server);
    // This resets a process's peak.
    own.iter().for_each(|pid| drop(write(format!("/proc/{pid}/clear_refs"), "5")));
    let ms = latency_ms(&Target::new(server.setup.port, &server.token), 4, &call(name, arguments.clone()));
    (ms, own.iter().map(|&pid| mib(pid, "status", "VmHWM")).sum())
}

/// Returns the milliseconds, and the command's own peak memory.
fn audit(server: &Server, arguments: &[&str]) -> (f64, f64) {
    let began = Instant::now();
    let mut child = server.setup.command(&["audit"]).args(arguments).stdout(Stdio::null()).spawn().unwrap();
    let mut peak = 0.0;
    while child.try_wait().unwrap().is_none() {
        peak = mib(child.id(), "status", "VmHWM").max(peak);
        sleep(0.001);
    }
    assert!(child.wait().unwrap().success());
    (began.elapsed().as_secs_f64() * 1000.0, peak)
}
