//! What a client tells its model about this server, before the model has seen any tool's description.

use crate::base::text::list;
use crate::server::config::Config;

/// Codex shows only the first line at the start. claude.ai shows none, so the descriptions never depend on them.
const WORKSPACE: &str = "\
A shell, files and sandboxes on another machine, a Linux host: its files and processes are not your local ones.
Work there with run_command, read_file, write_file and edit_file. Files and jobs outlast this conversation.
Run untrusted code in a sandbox: run_code makes a throw-away one, and sandbox_create one that lasts, from any container image too.
The user cannot open that machine's paths or localhost. Give them a link from share.";

pub fn text(config: &Config) -> String {
    let mut text = WORKSPACE.to_owned();
    if config.has_repositories() {
        text += "\nPlain git there can clone and push to the repositories in git_repositories, without a credential.";
    }
    if !config.gateways.is_empty() {
        let tools = list(config.gateways.keys().map(|name| format!("{}_status", name.0)));
        text += &format!(
            "\nProduction is a third machine, with no shell. To inspect it or deploy there, start with {tools}."
        );
    }
    text
}
