//! The benchmarks. `scripts/bench` starts them, and `docs/performance.md` has their figures.

#![allow(dead_code, unused_imports, reason = "the tests' support has more than this needs")]
#![allow(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::indexing_slicing,
    clippy::panic,
    reason = "a benchmark may panic"
)]

mod cluster;
mod code;
mod compare;
mod console;
mod git;
mod links;
mod load;
mod many_pods;
mod network;
mod sandboxes;
mod scale;
mod soak;
#[path = "../../tests/suite/support/mod.rs"]
mod support;

fn main() {
    assert!(support::is_root(), "only root can see the server's memory and descriptors");
    let arguments: Vec<String> = std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [] | ["compare"] => {
            compare::main();
            sandboxes::main();
            network::main();
            code::main();
            git::main();
        }
        ["cluster"] => cluster::main(),
        ["code"] => code::main(),
        ["console"] => console::main(),
        ["git"] => git::main(),
        ["links"] => compare::links(&support::Server::start()),
        ["many-pods"] => many_pods::main(),
        ["network"] => network::main(),
        ["sandboxes"] => sandboxes::main(),
        ["scale"] => scale::main(),
        ["soak"] => soak::main(10, 50),
        ["soak", minutes] => soak::main(minutes.parse().unwrap(), 5 * minutes.parse::<usize>().unwrap()),
        ["soak", minutes, kills] => soak::main(minutes.parse().unwrap(), kills.parse().unwrap()),
        _ => panic!(
            "name one of: compare, cluster, code, console, git, links, many-pods, network, sandboxes, scale, soak [MINUTES [KILLS]]"
        ),
    }
}
