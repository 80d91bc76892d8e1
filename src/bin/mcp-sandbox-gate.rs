//! The program for a production host.

fn main() -> std::process::ExitCode {
    mcp_sandbox::gate::main()
}
