//! Feeds libFuzzer's inputs to the target that `FUZZ_TARGET` names. `scripts/fuzz` runs it.

#![no_main]
#![allow(clippy::unwrap_used, reason = "a panic is a finding")]

use std::sync::LazyLock;

use mcp_sandbox::fuzz::{Target, targets};

static TARGET: LazyLock<&Target> = LazyLock::new(|| {
    let name = std::env::var("FUZZ_TARGET").unwrap_or_default();
    targets().into_iter().find(|target| target.name == name).unwrap_or_else(|| {
        targets().into_iter().for_each(|target| println!("{}", target.name));
        std::process::exit(2)
    })
});

/// Puts the seeds in the corpus, which is the first argument.
fn sow() {
    for (number, seed) in TARGET.seeds.iter().enumerate() {
        std::fs::write(format!("{}/seed-{number}", std::env::args().nth(1).unwrap()), seed).unwrap();
    }
}

libfuzzer_sys::fuzz_target!(init: sow(), |input: &[u8]| {
    (TARGET.check)(input);
});
