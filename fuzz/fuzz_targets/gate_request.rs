#![no_main]

use std::sync::LazyLock;

#[path = "../request_oracle.rs"]
mod oracle;

static CONFIG: LazyLock<mcp_sandbox::gate::config::Config> = LazyLock::new(oracle::config);

libfuzzer_sys::fuzz_target!(|line: &[u8]| {
    oracle::check(&CONFIG, line);
});
