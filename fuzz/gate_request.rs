//! Feeds the gate's request parser. `scripts/fuzz` runs it.

#![no_main]
#![allow(clippy::unwrap_used, clippy::indexing_slicing, clippy::panic, reason = "a panic is a finding")]

use std::sync::LazyLock;

mod request_oracle;
use request_oracle as oracle;

static CONFIG: LazyLock<mcp_sandbox::gate::config::Config> = LazyLock::new(oracle::config);

libfuzzer_sys::fuzz_target!(|line: &[u8]| {
    oracle::check(&CONFIG, line);
});
