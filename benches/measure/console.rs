//! The owner's pages, with a short trail and with a long one.

use crate::compare::row;
use crate::load::*;
use crate::support::*;

pub fn main() {
    let servers = [1_000_000, 1000].map(|records| {
        let server = Setup::new("limits.calls_per_minute = 0").start();
        server.put("file", "text");
        repeat(
            &Target::new(server.setup.port, &server.token),
            &call("read_file", json!({ "path": "file" })),
            records / 2,
        );
        server
    });
    let owners = servers.each_ref().map(Server::owner);
    for (what, path) in [
        ("The first page of activity", "/admin/activity"),
        ("The overview", "/admin"),
        ("A search that finds nothing", "/admin/activity?q=absent"),
    ] {
        let times = alternately(15, |which| median_ms(5, || timed(|| owners[which].html(path))));
        row(&format!("{what}, with a million records, ms"), "with a thousand", times);
    }
}
