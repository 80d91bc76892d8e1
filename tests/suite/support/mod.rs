//! Real parts for the tests: the built server, an sshd with the gate behind it, and a TLS site.

pub mod cluster;
pub mod flow;
pub mod git_host;
pub mod heavy;
pub mod images;
mod kernels;
pub mod mixed;
pub mod nginx;
pub mod owner;
pub mod passkey;
pub mod production;
pub mod registry;
pub mod server;
pub mod site;
pub mod soak;
pub mod usage;

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

pub use production::Production;
pub use serde_json::{Value, json};
pub use server::{Kind, PASSWORD, Server, Setup};

/// Ends its process when dropped.
pub struct Process(pub Child);

impl Process {
    /// Starts a helper whose output joins the test's own. It must not inherit that: Node makes a pipe non-blocking for
    /// all who share it, and leaves it so when it is killed. Their long writes then fail.
    pub fn start(command: &mut Command) -> Self {
        let (output, writer) = std::io::pipe().unwrap();
        command.stdin(Stdio::null()).stdout(writer.try_clone().unwrap()).stderr(writer);
        std::thread::spawn(move || {
            for line in BufReader::new(output).split(b'\n').map_while(Result::ok) {
                eprintln!("{}", String::from_utf8_lossy(&line));
            }
        });
        Self(command.spawn().unwrap_or_else(|error| panic!("{command:?}: {error}")))
    }

    pub fn signal(&self, name: &str) {
        signal(self.0.id(), name);
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

pub struct Ran {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!(self.code, 0, "{}\n{}", self.stdout, self.stderr);
        self.stdout.trim_end().to_owned()
    }

    #[track_caller]
    pub fn fails(self, reason: &str) {
        assert_ne!(self.code, 0, "{}", self.stdout);
        has(&(self.stdout + &self.stderr), reason);
    }
}

pub fn run(command: &mut Command) -> Ran {
    run_with(command, b"")
}

pub fn run_with(command: &mut Command, input: &[u8]) -> Ran {
    run_for(120, command, input)
}

/// Kills it after this many seconds.
pub fn run_for(seconds: u64, command: &mut Command, input: &[u8]) -> Ran {
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let _ = child.stdin.take().unwrap().write_all(input);
    let (pid, (_running, ended)) = (child.id(), std::sync::mpsc::channel::<()>());
    std::thread::spawn(move || {
        if ended.recv_timeout(Duration::from_secs(seconds)) == Err(std::sync::mpsc::RecvTimeoutError::Timeout) {
            signal(pid, "KILL");
        }
    });
    let output = child.wait_with_output().unwrap();
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    Ran { code: output.status.code().unwrap_or(-1), stdout: text(&output.stdout), stderr: text(&output.stderr) }
}

#[track_caller]
pub fn has(text: &str, part: &str) {
    assert!(text.contains(part), "expected {part:?} in:\n{}", text.chars().take(3000).collect::<String>());
}

/// Polls for up to 30 s.
#[track_caller]
pub fn eventually(what: &str, condition: impl FnMut() -> bool) {
    within(30, what, condition);
}

#[track_caller]
pub fn within(seconds: u64, what: &str, mut condition: impl FnMut() -> bool) {
    let began = Instant::now();
    while !condition() {
        assert!(began.elapsed() < Duration::from_secs(seconds), "never happened: {what}");
        sleep(0.025);
    }
}

pub fn sleep(seconds: f64) {
    std::thread::sleep(Duration::from_secs_f64(seconds));
}

/// Runs `work` on `count` threads at once.
pub fn parallel<T: Send>(count: usize, work: impl Fn(usize) -> T + Sync) -> Vec<T> {
    std::thread::scope(|scope| {
        let work = &work;
        let threads: Vec<_> = (0..count).map(|index| scope.spawn(move || work(index))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// From below the range that the kernel gives to outgoing connections, so that it stays free until it is used.
pub fn free_port() -> u16 {
    static NEXT: std::sync::atomic::AtomicU32 = std::sync::atomic::AtomicU32::new(0);
    let ports = std::iter::repeat_with(|| {
        12_000 + (std::process::id() * 499 + NEXT.fetch_add(1, std::sync::atomic::Ordering::Relaxed)) % 18_000
    });
    ports.map(|port| port as u16).find(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok()).unwrap()
}

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// The test runner keeps the causes of failures for the end of the run, and a log that is cut may lose them there.
pub fn print_panics_at_once() {
    static ONCE: std::sync::Once = std::sync::Once::new();
    ONCE.call_once(|| {
        let usual = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            let _ = writeln!(std::io::stderr(), "{:.600}", panic.to_string());
            usual(panic);
        }));
    });
}

/// Goes past the test runner's capture, so that a skip is never silent.
pub fn skipped(why: &str) {
    let _ = writeln!(std::io::stderr(), "SKIPPED {}: {why}", std::thread::current().name().unwrap());
}

pub fn signal(pid: u32, name: &str) {
    let _ = nix::sys::signal::kill(
        nix::unistd::Pid::from_raw(pid as i32),
        format!("SIG{name}").parse::<nix::sys::signal::Signal>().unwrap(),
    );
}

/// The living processes below `ancestor`, each with its command line.
pub fn descendants(ancestor: u32) -> Vec<(u32, String)> {
    let all = processes();
    let mut found = vec![(ancestor, String::new())];
    let mut index = 0;
    while let Some(&(parent, _)) = found.get(index) {
        found.extend(all.iter().filter(|process| process.1 == parent).map(|(pid, _, command)| (*pid, command.clone())));
        index += 1;
    }
    found.split_off(1)
}

/// Process id, parent and command line.
pub fn processes() -> Vec<(u32, u32, String)> {
    let read = |pid: u32| {
        let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
        let mut fields = stat.rsplit_once(") ")?.1.split(' ');
        let parent = fields.next().filter(|state| *state != "Z").and(fields.next())?.parse().ok()?;
        Some((
            pid,
            parent,
            String::from_utf8_lossy(&std::fs::read(format!("/proc/{pid}/cmdline")).ok()?).replace('\0', " "),
        ))
    };
    std::fs::read_dir("/proc")
        .unwrap()
        .filter_map(|entry| read(entry.ok()?.file_name().to_str()?.parse().ok()?))
        .collect()
}

pub fn write(path: impl AsRef<Path>, content: impl AsRef<[u8]>) -> PathBuf {
    std::fs::create_dir_all(path.as_ref().parent().unwrap()).unwrap();
    std::fs::write(&path, content).unwrap();
    path.as_ref().to_owned()
}

pub fn write_program(path: impl AsRef<Path>, script: &str) -> PathBuf {
    let path = write(path, script);
    set_mode(&path, 0o755);
    path
}

pub fn set_mode(path: impl AsRef<Path>, mode: u32) {
    std::fs::set_permissions(path, std::os::unix::fs::PermissionsExt::from_mode(mode)).unwrap();
}

/// Lets this process open as many descriptors as its hard limit allows, and returns that limit.
pub fn raise_descriptor_limit() -> u64 {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
    maximum.unwrap()
}

pub fn read(path: impl AsRef<Path>) -> String {
    std::fs::read_to_string(path).unwrap_or_default()
}

pub fn base64url(bytes: impl AsRef<[u8]>) -> String {
    base64::Engine::encode(&base64::engine::general_purpose::URL_SAFE_NO_PAD, bytes)
}

pub fn sha256(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    ring::digest::digest(&ring::digest::SHA256, bytes.as_ref()).as_ref().to_vec()
}

pub trait Text {
    fn str(&self) -> &str;
}

impl Text for Value {
    #[track_caller]
    fn str(&self) -> &str {
        self.as_str().unwrap_or_else(|| panic!("not a string: {self}"))
    }
}
