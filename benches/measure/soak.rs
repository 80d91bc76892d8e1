//! Mixed work from 64 clients, with kills. It prints what the product takes up, minute by minute.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use crate::load::CLIENTS;
use crate::support::soak::Soak;
use crate::support::*;

/// What the product calls a file or directory that it is still writing or removing.
const TEMPORARY: [&str; 8] =
    [".write-*", ".tmp*", "tmp_*", "*.new", "scratch-*", ".deleted-*", ".trash-*", ".mcp-sandbox-copy-*"];

pub fn main(minutes: usize, kills: usize) {
    let soak = Soak::start();
    println!("| Minute | Kills | Steps | Memory, MiB | Descriptors | Mounts | Disk, MiB | Temporary files |");
    println!("|---|---|---|---|---|---|---|---|");
    soak.run(CLIENTS, || {
        let began = Instant::now();
        let elapsed = || began.elapsed().as_secs_f64() / 60.0;
        let mut killed = 0;
        let mut steps_before = 0;
        for minute in 1..=minutes {
            let mut samples = Vec::new();
            while elapsed() < minute as f64 && !soak.is_over() {
                sleep(1.0 + fastrand::f64());
                samples.push(sample(&soak));
                if killed < kills && elapsed() / minutes as f64 > (killed as f64 + 0.5) / kills as f64 {
                    soak.kill(killed);
                    killed += 1;
                }
            }
            if soak.is_over() {
                return;
            }
            let steps: usize = soak.passed.lock().unwrap().values().sum();
            let mean = |index: usize| samples.iter().map(|sample| sample[index]).sum::<f64>() / samples.len() as f64;
            let figures = [0, 1, 2, 3, 4].map(|index| format!("{:.0}", mean(index))).join(" | ");
            println!("| {minute} | {killed} | {} | {figures} |", steps - steps_before);
            steps_before = steps;
        }
    });
    sleep(5.0);
    println!("\nSteps that passed: {:?}", soak.passed.lock().unwrap());
    println!("Acknowledged facts that were checked, and held: {}", soak.facts_checked.load(SeqCst));
    println!(
        "Temporary files at rest: {:#?}\nSteps that a kill interrupted:",
        temporary_files(soak.server.setup.dir.path())
    );
    let numbers = regex::Regex::new("[0-9a-f]*[0-9][0-9a-f]*").unwrap();
    let mut kinds = BTreeMap::new();
    for (failure, count) in soak.interrupted.lock().unwrap().iter() {
        *kinds.entry(numbers.replace_all(failure, "N").into_owned()).or_insert(0) += count;
    }
    kinds.iter().for_each(|(failure, count)| println!("{count:6} {failure}"));
}

fn sample(soak: &Soak) -> [f64; 5] {
    let own = usage::own_processes(&soak.server);
    // A sandbox's mounts go with its namespace, so only these two namespaces could collect any.
    let outer = [vec![soak.server.pid()], soak.server.pids("mcp-sandbox runner --data")].concat();
    [
        own.iter().map(|&pid| usage::mib(pid, "smaps_rollup", "Pss")).sum(),
        own.iter().map(|&pid| usage::descriptors(pid)).sum::<usize>() as f64,
        outer.iter().map(|pid| read(format!("/proc/{pid}/mountinfo")).lines().count()).sum::<usize>() as f64,
        disk_mib(soak.server.setup.dir.path()),
        temporary_files(soak.server.setup.dir.path()).len() as f64,
    ]
}

fn disk_mib(directory: &Path) -> f64 {
    // Files come and go meanwhile, so its status says nothing.
    let printed = run(Command::new("du").arg("-sk").arg(directory)).stdout;
    printed.split_whitespace().next().unwrap().parse::<f64>().unwrap() / 1024.0
}

fn temporary_files(directory: &Path) -> Vec<String> {
    let names = TEMPORARY.map(|name| format!("-name {name}")).join(" -o ");
    let mut find = Command::new("find");
    find.arg(directory).args(format!("-mindepth 1 ( {names} ) -print -prune").split(' '));
    // Files come and go meanwhile, so its status says nothing.
    let found = run(&mut find).stdout;
    // The host workspace has a mount point that is named after the directory of this run.
    found.lines().filter(|path| Path::new(path).file_name() != directory.file_name()).map(Into::into).collect()
}
