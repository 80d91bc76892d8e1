fn main() -> std::process::ExitCode {
    mcp_sandbox::cli::main()
}
