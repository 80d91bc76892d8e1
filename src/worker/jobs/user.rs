//! The user of a job that is not to run as its worker does.
//!
//! The image's files are read directly, since the worker's C library is not the image's.

use std::io::{self, Read};
use std::panic::resume_unwind;
use std::thread;

use rustix::process::{DumpableBehavior, Gid, Uid, getgid, getuid, set_dumpable_behavior};
use rustix::thread::{CapabilitySet, capabilities, set_thread_groups, set_thread_res_gid, set_thread_res_uid};
use tokio::runtime::Handle;

use crate::base::text::one_line;
use crate::protocol::error::{Error, Result};
use crate::worker::files;

const MAX_BYTES: u64 = 4 << 20;

pub struct User {
    uid: u32,
    gid: u32,
    groups: Vec<Gid>,
    /// `HOME`, `USER` and `LOGNAME`.
    pub variables: [(&'static str, String); 3],
}

impl User {
    /// `None` if that is the worker's own. As with Docker, an id needs no entry, and then has root's group.
    pub fn find(given: &str) -> Result<Option<Self>> {
        let (user, group) =
            given.trim().split_once(':').map_or((given.trim(), None), |(user, group)| (user, Some(group)));
        let account = entry("/etc/passwd", user);
        let field = |index: usize| account.get(index).cloned();
        let uid = id_of(user, &account, "user")?;
        let gid = match group {
            Some(group) => id_of(group, &entry("/etc/group", group), "group")?,
            None => field(3).and_then(|id| id.parse().ok()).unwrap_or(0),
        };
        if (uid, gid) == (getuid().as_raw(), getgid().as_raw()) {
            return Ok(None);
        }
        if !capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::SETUID)) {
            return Err(Error::invalid("This workspace has only one user. Leave out user."));
        }
        let name = field(0).unwrap_or(user.into());
        let is_member = |fields: &Vec<String>| {
            group.is_none() && fields.get(3).is_some_and(|members| members.split(',').any(|member| member == name))
        };
        let groups = entries("/etc/group").into_iter().filter(is_member);
        let groups = groups.filter_map(|fields| id_of("", &fields, "group").ok()).map(Gid::from_raw).collect();
        let variables = [("HOME", field(5).unwrap_or("/".into())), ("USER", name.clone()), ("LOGNAME", name)];
        Ok(Some(Self { uid, gid, groups, variables }))
    }

    /// Runs `start` on a thread that has become the user, so that its child and the child's pipes are the user's. A
    /// `Command` cannot set groups, and servers log to /dev/stderr, which only the pipe's owner can open.
    pub fn start<T: Send>(&self, start: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
        let (uid, gid, runtime) = (Uid::from_raw(self.uid), Gid::from_raw(self.gid), Handle::current());
        let as_user = || {
            let _runtime = runtime.enter();
            set_thread_groups(&self.groups)?;
            set_thread_res_gid(gid, gid, gid)?;
            set_thread_res_uid(uid, uid, uid)?;
            // A change of user resets this to the host's default.
            set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
            start()
        };
        thread::scope(|scope| {
            thread::Builder::new().spawn_scoped(scope, as_user)?.join().unwrap_or_else(|panic| resume_unwind(panic))
        })
    }
}

/// The fields of each line.
fn entries(file: &str) -> Vec<Vec<String>> {
    let opened = files::open(file.as_ref()).ok();
    let text = opened.and_then(|(file, _)| io::read_to_string(file.take(MAX_BYTES)).ok()).unwrap_or_default();
    text.lines().map(|line| line.split(':').map(String::from).collect()).collect()
}

/// The fields of the line with this name or id, or none.
fn entry(file: &str, wanted: &str) -> Vec<String> {
    let is_wanted =
        |fields: &Vec<String>| [0, 2].iter().any(|&index| fields.get(index).is_some_and(|field| field == wanted));
    entries(file).into_iter().find(is_wanted).unwrap_or_default()
}

fn id_of(given: &str, entry: &[String], kind: &str) -> Result<u32> {
    let id = entry.get(2).map_or(given, String::as_str).parse::<u16>();
    id.map(Into::into).map_err(|_| {
        let given = one_line(given, 64);
        Error::invalid(format!("There is no {kind} `{given}` here. Add it first, or give an id below 65536."))
    })
}
