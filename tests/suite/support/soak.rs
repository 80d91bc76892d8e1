//! Mixed work, during which the server, the runner and workers are killed.
//!
//! A step may fail only if a kill fell into it, and may never give a wrong result. After each kill, every client checks
//! all that the server had acknowledged to it.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use super::heavy::{HEAVY, Outside};
use super::mixed::{self, Client, Fact, Failure, KINDS, Step};
use super::*;

/// The kind of each step that is not [`HEAVY`].
pub const SMALL_TASKS: &str = "small tasks";

pub struct Soak {
    pub server: Server,
    outside: Outside,
    /// Rises before each kill and after its recovery, so it is odd in between.
    epoch: AtomicUsize,
    is_over: AtomicBool,
    /// The steps that passed, by kind.
    pub passed: Mutex<BTreeMap<&'static str, usize>>,
    /// The steps that a kill interrupted, by what the client was told.
    pub interrupted: Mutex<BTreeMap<Failure, usize>>,
    pub facts_checked: AtomicUsize,
}

/// Ends the run when it is dropped, as it is by a panic.
struct End<'a>(&'a AtomicBool);

impl Drop for End<'_> {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}

impl Soak {
    pub fn start() -> Self {
        let mut outside = Outside::start();
        // With their defaults, the trail and the unused images would still be growing at the end.
        let limits = "audit.keep_records = 20000\nsandboxes.unused_image_seconds = 20";
        Self {
            server: outside.setup(&format!("{}\n{limits}", mixed::CONFIG)).start(),
            outside,
            epoch: AtomicUsize::new(0),
            is_over: AtomicBool::new(false),
            passed: Mutex::default(),
            interrupted: Mutex::default(),
            facts_checked: AtomicUsize::new(0),
        }
    }

    /// The clients work until `conduct` returns. One of them has each of the [`HEAVY`] kinds of step.
    pub fn run(&self, clients: usize, conduct: impl Fn() + Sync) {
        let clients = Client::many(&self.server, clients);
        parallel(clients.len() + 1, |role| {
            let _end = End(&self.is_over);
            match clients.get(role) {
                Some(client) => self.work(client, role),
                None => conduct(),
            }
        });
        self.server.setup.cli(&["audit", "verify"]).ok();
    }

    pub fn is_over(&self) -> bool {
        self.is_over.load(SeqCst)
    }

    /// Kills the server, the runner, the host's worker or a sandbox's, in turn. Returns once the server is healthy.
    pub fn kill(&self, number: usize) {
        self.epoch.fetch_add(1, SeqCst);
        let workers = |is_hosts: bool| {
            let all = descendants(self.server.pid()).into_iter();
            let all = all.filter(|(_, command)| command.contains(" worker /") && !command.contains("bwrap"));
            all.filter(|(_, command)| command.contains(" worker /workspace") != is_hosts).map(|(pid, _)| pid).collect()
        };
        let candidates = || -> Vec<u32> {
            match number % 4 {
                1 => self.server.pids("mcp-sandbox runner"),
                turn => workers(turn == 2),
            }
        };
        // What dies with the victim. Until all of it has gone, a call can still meet a job that is being killed.
        let doomed = if number.is_multiple_of(4) {
            let doomed = descendants(self.server.pid());
            // A server that starts before the old runner has noticed the kill joins that runner, which then lives on.
            eventually("the server has a runner of its own", || {
                self.server.crash();
                !self.server.pids("mcp-sandbox runner --data").is_empty()
            });
            doomed
        } else {
            let mut victim = None;
            eventually("there is one to kill", || {
                victim = fastrand::choice(candidates());
                victim.is_some()
            });
            let doomed = [descendants(victim.unwrap()), vec![(victim.unwrap(), String::new())]].concat();
            signal(victim.unwrap(), "KILL");
            doomed
        };
        let survivors = || {
            let all = processes().into_iter();
            all.filter(|(pid, ..)| doomed.iter().any(|(doomed, _)| doomed == pid)).collect::<Vec<_>>()
        };
        // Shorter than the clients' wait for the recovery, so that this failure, which names the cause, comes first.
        let began = std::time::Instant::now();
        while !survivors().is_empty() {
            assert!(began.elapsed().as_secs() < 20, "these outlived kill {number}: {:?}", survivors());
            sleep(0.025);
        }
        eventually("the server is healthy", || self.server.get("/health").send().is_ok_and(|it| it.status() == 200));
        self.epoch.fetch_add(1, SeqCst);
    }

    fn work(&self, client: &Client, role: usize) {
        let mut checked = 0;
        for step in role.. {
            let epoch = self.epoch.load(SeqCst);
            let is_over = self.is_over();
            if epoch != checked || is_over {
                let facts: Vec<Fact> = client.facts.lock().unwrap().values().cloned().collect();
                for fact in &facts {
                    while self.attempt(|| self.outside.check(client, fact)).is_err() {}
                }
                self.facts_checked.fetch_add(facts.len(), SeqCst);
                checked = epoch;
            }
            if is_over {
                return;
            }
            let (kind, outcome) = match HEAVY.get(role) {
                Some(&kind) => (kind, self.attempt(|| self.outside.step(client, kind))),
                None => (SMALL_TASKS, self.attempt(|| client.step(step % KINDS))),
            };
            match outcome {
                Ok(()) => *self.passed.lock().unwrap().entry(kind).or_default() += 1,
                Err(failure) => *self.interrupted.lock().unwrap().entry(failure).or_default() += 1,
            }
        }
    }

    /// Panics at a failure that no kill explains. After any other, it waits for the recovery.
    fn attempt(&self, step: impl FnOnce() -> Step) -> Step {
        let before = self.epoch.load(SeqCst);
        step().inspect_err(|failure| {
            assert!(before % 2 == 1 || self.epoch.load(SeqCst) != before, "with no kill: {failure}");
            eventually("the recovery", || self.epoch.load(SeqCst).is_multiple_of(2));
        })
    }
}
