//! The user and the host name of a workspace that has namespaces of its own.

use std::path::Path;

pub const NAME: &str = "agent";
pub const HOSTNAME: &str = "sandbox";
/// In a user namespace, all other users' files seem to have this id.
const OVERFLOW_ID: u32 = 65_534;

/// ssh and Java take the home directory from `/etc/passwd`, and not from `$HOME`.
pub struct User {
    pub uid: u32,
    pub gid: u32,
}

impl User {
    /// The runner's own ids, as the workspace sees them.
    pub fn current() -> Self {
        let inside = |id| if id == OVERFLOW_ID { 1000 } else { id };
        Self { uid: inside(rustix::process::getuid().as_raw()), gid: inside(rustix::process::getgid().as_raw()) }
    }

    /// Each file's path and content.
    pub fn files(&self, home: &Path, shell: &str) -> [(&'static str, String); 2] {
        let (Self { uid, gid }, home) = (self, home.display());
        let users = format!(
            "root:x:0:0:root:/root:/bin/sh\n\
             {NAME}:x:{uid}:{gid}:Agent:{home}:{shell}\n\
             nobody:x:{OVERFLOW_ID}:{OVERFLOW_ID}:nobody:/nonexistent:/bin/false\n"
        );
        [("/etc/passwd", users), ("/etc/group", format!("root:x:0:\n{NAME}:x:{gid}:\nnogroup:x:{OVERFLOW_ID}:\n"))]
    }
}

/// For a workspace with a network of its own, whose worker is its name server. Many programs ask for their own name.
pub fn network_files() -> [(&'static str, String); 3] {
    [
        ("/etc/resolv.conf", "nameserver 127.0.0.1\n".into()),
        ("/etc/hosts", format!("127.0.0.1 localhost {HOSTNAME}\n::1 localhost ip6-localhost ip6-loopback\n")),
        ("/etc/hostname", format!("{HOSTNAME}\n")),
    ]
}
