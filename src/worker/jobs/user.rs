//! The user of a job that is not to run as its worker does.
//!
//! The image's files are read directly, since the worker's C library is not the image's.

use std::io::{self, Read};

use rustix::process::{getgid, getuid};
use rustix::thread::{CapabilitySet, capabilities};

use crate::base::text::one_line;
use crate::protocol::error::{Error, Result};
use crate::worker::files;

const MAX_BYTES: u64 = 4 << 20;

pub struct User {
    pub uid: u32,
    pub gid: u32,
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
        let variables = [("HOME", field(5).unwrap_or("/".into())), ("USER", name.clone()), ("LOGNAME", name)];
        Ok(Some(Self { uid, gid, variables }))
    }
}

/// The fields of the line with this name or id, or none.
fn entry(file: &str, wanted: &str) -> Vec<String> {
    let opened = files::open(file.as_ref()).ok();
    let text = opened.and_then(|(file, _)| io::read_to_string(file.take(MAX_BYTES)).ok()).unwrap_or_default();
    let mut lines = text.lines().map(|line| line.split(':').map(String::from).collect::<Vec<_>>());
    lines
        .find(|fields| [0, 2].iter().any(|&index| fields.get(index).is_some_and(|field| field == wanted)))
        .unwrap_or_default()
}

fn id_of(given: &str, entry: &[String], kind: &str) -> Result<u32> {
    let id = entry.get(2).map_or(given, String::as_str).parse::<u16>();
    id.map(Into::into).map_err(|_| {
        let given = one_line(given, 64);
        Error::invalid(format!("There is no {kind} `{given}` here. Add it first, or give an id below 65536."))
    })
}
