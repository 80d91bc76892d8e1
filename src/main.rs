//! The program `mcp-sandbox`. Its first argument says whether it is the runner, a worker or the server.

use std::process::ExitCode;

use mcp_sandbox::{runner, server, worker};

fn main() -> ExitCode {
    let result = match std::env::args_os().nth(1) {
        Some(part) if part == "runner" => runner::main(),
        Some(part) if part == "worker" => worker::main(),
        _ => server::main(),
    };
    let Err(error) = result else { return ExitCode::SUCCESS };
    // Whoever read the output, such as `head`, has seen enough.
    if error.downcast_ref::<std::io::Error>().is_some_and(|error| error.kind() == std::io::ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    eprintln!("mcp-sandbox: {error:#}");
    ExitCode::FAILURE
}
