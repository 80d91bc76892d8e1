fn main() -> std::process::ExitCode {
    mcp_sandbox::gate::main()
}
