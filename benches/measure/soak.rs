//! Mixed work from 64 clients. Any wrong answer ends the run.

use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

use crate::load::CLIENTS;
use crate::support::mixed::{Client, KINDS};

use crate::support::*;

pub fn main(minutes: u64) {
    let mut production = Production::new("", "");
    // With the default of a million records, the trail would still be growing at the end.
    let server = production.with_server(&format!("{}\naudit.keep_records = 20000", mixed::CONFIG));
    let clients = Client::many(&server, CLIENTS);
    let (steps, failed) = (AtomicUsize::new(0), AtomicBool::new(false));
    let began = Instant::now();
    let goes_on = |until| began.elapsed().as_secs() < until * 60 && !failed.load(Relaxed);

    println!("| Minute | Steps | Memory, MiB | Descriptors | Disk, MiB |\n|---|---|---|---|---|");
    parallel(CLIENTS + 1, |role| match clients.get(role) {
        Some(client) => {
            let _alarm = Alarm(&failed);
            for step in (role..).take_while(|_| goes_on(minutes)) {
                client.step(step % KINDS);
                steps.fetch_add(1, Relaxed);
            }
        }
        None => {
            for minute in (1..=minutes).take_while(|_| !failed.load(Relaxed)) {
                let samples = std::iter::repeat_with(|| (sleep(2.0), sample(&server)).1);
                let samples: Vec<[f64; 3]> = samples.take_while(|_| goes_on(minute)).collect();
                let [memory, descriptors, disk] = [0, 1, 2]
                    .map(|index| samples.iter().map(|sample| sample[index]).sum::<f64>() / samples.len() as f64);
                println!("| {minute} | {} | {memory:.0} | {descriptors:.0} | {disk:.0} |", steps.swap(0, Relaxed));
            }
        }
    });
    println!("\nNo step failed. {}", server.setup.cli(&["audit", "verify"]).ok());
}

fn sample(server: &Server) -> [f64; 3] {
    let own = usage::own_processes(server);
    [
        own.iter().map(|&pid| usage::mib(pid, "smaps_rollup", "Pss")).sum(),
        own.iter().map(|&pid| usage::descriptors(pid)).sum::<usize>() as f64,
        disk_mib(server.setup.dir.path()),
    ]
}

/// Tells the other threads that this one has panicked.
struct Alarm<'a>(&'a AtomicBool);

impl Drop for Alarm<'_> {
    fn drop(&mut self) {
        self.0.fetch_or(std::thread::panicking(), Relaxed);
    }
}

fn disk_mib(directory: &Path) -> f64 {
    // Files come and go meanwhile, so its status says nothing.
    let printed = run(Command::new("du").arg("-sk").arg(directory)).stdout;
    printed.split_whitespace().next().unwrap().parse::<f64>().unwrap() / 1024.0
}
