//! What the runner makes of sandboxes and of images.

#![allow(clippy::unwrap_used, clippy::indexing_slicing, clippy::panic, reason = "a panic is a finding")]

use std::os::unix::fs::{FileTypeExt, PermissionsExt};

use crate::base::proxy_request;
use crate::fuzz::{Target, archive, parts};
use crate::protocol::image::{Compression, Layer};
use crate::runner::helper::Unpack;

pub const TARGETS: &[Target] = &[PROXY, IMAGE_LAYERS];

const PROXY: Target = Target {
    name: "proxy",
    seeds: &[
        b"CONNECT example.com:443 HTTP/1.1\r\nHost: example.com\r\n\r\nearly bytes",
        b"GET http://[::1]:81/a/path?query HTTP/1.1\r\nProxy-Authorization: secret\r\nConnection: keep-alive\r\n\r\nbody",
    ],
    check: proxy_request,
};

const IMAGE_LAYERS: Target = Target {
    name: "image-layers",
    seeds: &[
        b"5 usr/bin\n2 bin usr/bin\n0 bin/a\n0 workspace/b\n3 null|1 usr/c bin/a\n0 bin/.wh.a\n0 usr/.wh..wh..opq",
        b"5 tmp\n2 proc /tmp\n2 etc /tmp|2 workspace ../..\n6 fifo",
    ],
    check: image_layers,
};

/// The name that is checked is a plain one, and a server gets one request, with nothing meant for the proxy.
fn proxy_request(input: &[u8]) -> bool {
    let Some(target) = proxy_request::Target::parse(input) else { return false };
    assert!(
        target
            .host
            .bytes()
            .all(|byte| byte.is_ascii_graphic() && !byte.is_ascii_uppercase() && !b"/@#?".contains(&byte))
    );
    if !target.tunnel {
        let mut headers = [httparse::EMPTY_HEADER; 101];
        let mut request = httparse::Request::new(&mut headers);
        assert!(request.parse(&target.first_bytes).unwrap().is_complete() && request.path.unwrap().starts_with('/'));
        let named =
            |start| request.headers.iter().filter(|header| header.name.to_lowercase().starts_with(start)).count();
        assert_eq!((named("proxy-"), request.headers.last().unwrap().value), (0, &b"close"[..]));
    }
    true
}

/// Two layers write nothing beside the image's root, and leave in it no device, no set-id bit, and no link where a
/// sandbox mounts something.
fn image_layers(input: &[u8]) -> bool {
    let [Some(lower), Some(upper)] = parts(input).map(archive) else { return false };
    let layer = |bytes: &[u8]| Layer { bytes: bytes.len() as u64, compression: Compression::None };
    let files = vec![("/etc/hosts".into(), "text".into())];
    let unpack = Unpack {
        layers: vec![layer(&lower), layer(&upper)],
        keeps_owners: false,
        max_mb: 1,
        floor: 0,
        files,
        links: Vec::new(),
    };
    // Unpacking ends by syncing the file system.
    let top = tempfile::tempdir_in("/dev/shm").unwrap();
    let directory = top.path().to_owned();
    let in_own_root = std::thread::spawn(move || {
        nix::sched::unshare(nix::sched::CloneFlags::CLONE_FS).unwrap();
        std::env::set_current_dir(directory).unwrap();
        unpack.run([lower, upper].concat().as_slice()).is_ok()
    });
    let is_unpacked = in_own_root.join().unwrap();

    let mut names = top.path().read_dir().unwrap().map(|entry| entry.unwrap().file_name());
    assert!(names.all(|name| name == "root" || name == "workspace"));
    for entry in ignore::WalkBuilder::new(top.path()).standard_filters(false).build().flatten() {
        let found = entry.metadata().unwrap();
        let is_device = found.file_type().is_char_device() || found.file_type().is_block_device();
        assert!(!is_device && found.permissions().mode() & 0o6000 == 0, "{entry:?}");
    }
    let is_directory = |name: &&str| top.path().join("root").join(name).symlink_metadata().unwrap().is_dir();
    assert!(!is_unpacked || ["dev", "proc", "run", "sys", "workspace"].iter().all(is_directory));
    is_unpacked
}
