//! Turns the record of a tool call into an entry.

use serde_json::Value;

use super::entry::{Entry, Kind};
use crate::base::json::{text, unquoted};
use crate::base::text::{is_name, list, one_line};
use crate::protocol::names::SandboxName;
use crate::server::workspace::{JobName, Workspace};

/// The tools that act in the host workspace unless they name a sandbox.
const ON_HOST: [&str; 7] =
    ["run_command", "read_file", "write_file", "edit_file", "list_directory", "share", "checkout_github_repo"];

/// `call` has `tool` and `arguments`. Unless `was_done`, the title starts with "Tried to".
pub fn describe(call: &Value, was_done: bool) -> Entry {
    let (tool, arguments) = (text(call, "/tool"), call.get("arguments").unwrap_or(&Value::Null));
    let given = |name: &str| arguments.get(name).filter(|value| !value.is_null()).map(unquoted).unwrap_or_default();
    let is_set = |name: &str| given(name) == "true";
    // The trail keeps a long list as text.
    let paths = |name: &str| match arguments.get(name) {
        Some(Value::Array(items)) => items.iter().map(path_or_value).collect::<Vec<_>>().join("\n"),
        _ => given(name),
    };
    let pull_request = || format!("a pull request of {}", given("repo_id"));
    let (kind, done, tried, what, subject) = match tool {
        "run_command" => (Kind::Command, "Ran", "run", "a command".into(), given("command")),
        "run_code" => (Kind::Command, "Ran", "run", language(&given("language")).into(), given("code")),
        "read_job" if given("job").is_empty() => (Kind::Read, "Listed", "list", "the jobs".into(), String::new()),
        "read_job" => (Kind::Read, "Read", "read", "a job's output".into(), String::new()),
        "control_job" if given("signal").is_empty() => {
            (Kind::Other, "Typed", "type", "into a job".into(), String::new())
        }
        "control_job" => (Kind::Other, "Sent", "send", format!("{} to a job", given("signal")), String::new()),
        "read_file" => (Kind::Read, "Read", "read", "a file".into(), given("path")),
        "write_file" if is_set("append") => (Kind::Files, "Added", "add", "to a file".into(), given("path")),
        "write_file" => (Kind::Files, "Wrote", "write", "a file".into(), given("path")),
        "edit_file" => (Kind::Files, "Edited", "edit", "a file".into(), given("path")),
        "list_directory" => (Kind::Read, "Listed", "list", "a directory".into(), given("path")),
        "copy_files" => (Kind::Files, "Copied", "copy", "files".into(), format!("{} → {}", given("from"), given("to"))),
        "sandbox_create" if given("from").trim().is_empty() => {
            (Kind::Other, "Created", "create", "a sandbox".into(), settings(arguments))
        }
        "sandbox_create" => (Kind::Other, "Forked", "fork", "a sandbox".into(), given("from")),
        "sandbox_update" => (Kind::Other, "Changed", "change", "a sandbox".into(), settings(arguments)),
        "sandbox_list" | "sandbox_status" => (Kind::Read, "Looked", "look", "at the sandboxes".into(), String::new()),
        "sandbox_stop" if is_set("delete") => (Kind::Other, "Deleted", "delete", "a sandbox".into(), String::new()),
        "sandbox_stop" => (Kind::Other, "Stopped", "stop", "a sandbox".into(), String::new()),
        "sandbox_snapshot" if is_set("delete") => {
            (Kind::Other, "Deleted", "delete", "a snapshot".into(), given("name"))
        }
        "sandbox_snapshot" => (Kind::Other, "Saved", "save", "a snapshot".into(), given("name")),
        "sandbox_restore" => (Kind::Other, "Restored", "restore", "a snapshot".into(), given("name")),
        "sandbox_browse" => (Kind::Other, "Used", "use", "the browser".into(), given("url")),
        "share" if given("path").is_empty() => {
            (Kind::Other, "Shared", "share", "a preview".into(), format!("port {}", given("port")))
        }
        "share" if is_set("upload") => (Kind::Other, "Shared", "share", "a link for an upload".into(), given("path")),
        "share" => (Kind::Other, "Shared", "share", "a download".into(), given("path")),
        "git_repositories" => (Kind::Read, "Listed", "list", "the repositories".into(), String::new()),
        "read_github_file" => {
            (Kind::Read, "Read", "read", format!("a file of {}", given("repo_id")), given("file_path"))
        }
        "checkout_github_repo" => (Kind::Other, "Cloned", "clone", given("repo_id"), String::new()),
        "commit_and_push_to_github" => {
            let what = format!("to {} of {}", given("branch"), given("repo_id"));
            let parts = [given("commit_message"), paths("files"), paths("paths")];
            (Kind::Files, "Committed", "commit", what, parts.join("\n").replace("\n\n", "\n"))
        }
        "read_github_pull_request" => (Kind::Read, "Read", "read", pull_request(), settings(arguments)),
        // As in the tool: a model that fills in every field sends `false` to leave it out.
        "write_github_pull_request" if !["", "false"].contains(&given("merge").trim()) => {
            (Kind::Other, "Merged", "merge", pull_request(), settings(arguments))
        }
        "write_github_pull_request" => (Kind::Other, "Wrote", "write", pull_request(), settings(arguments)),
        _ => return on_production(tool, arguments),
    };
    let title = if was_done { format!("{done} {what}") } else { format!("Tried to {tried} {what}") };
    let running_title = (was_done && kind == Kind::Command).then(|| format!("Runs {what}"));
    let job = JobName::parse(&given("job")).ok();
    let named = match tool {
        "copy_files" => vec![given("from_sandbox"), given("to_sandbox")],
        "sandbox_create" => vec![given("name")],
        _ if given("sandbox").is_empty() && !ON_HOST.contains(&tool) => Vec::new(),
        _ => vec![given("sandbox")],
    };
    let mut workspaces: Vec<Workspace> =
        named.iter().filter_map(|name| Workspace::sandbox_or_host(name).ok()).collect();
    workspaces.extend(job.iter().map(|job| job.workspace.clone()));
    if tool == "sandbox_create" {
        workspaces.extend(given("from").trim().split('@').next().and_then(sandbox));
    }
    workspaces.dedup();
    let inputs = if kind == Kind::Command { inputs(arguments) } else { String::new() };
    Entry { running_title, workspaces, inputs, job: job.map(|job| job.to_string()), ..Entry::new(kind, title, subject) }
}

/// The arguments beside the command itself that affect what it does.
fn inputs(arguments: &Value) -> String {
    let input = |(name, label): (&str, &str)| {
        let value = match arguments.get(name)? {
            Value::Object(sizes) if name == "env" => list(sizes.keys()),
            Value::Object(size) => format!("{} bytes", size.get("bytes")?),
            Value::Array(items) => list(items.iter().map(unquoted)),
            Value::Null => return None,
            value => unquoted(value),
        };
        (!value.is_empty()).then(|| one_line(&format!("{label}: {value}"), 300))
    };
    let labels = [
        ("cwd", "Directory"),
        ("env", "Variables"),
        ("stdin", "Standard input"),
        ("image", "Image"),
        ("packages", "Packages"),
        ("package_json", "package.json"),
        ("network", "Network"),
        ("domains", "Domains"),
    ];
    labels.into_iter().filter_map(input).collect::<Vec<_>>().join(" · ")
}

/// A gateway's tools are named `GATEWAY_VERB` and `GATEWAY_action_NAME`.
fn on_production(tool: &str, arguments: &Value) -> Entry {
    let project = text(arguments, "/project");
    let tools = [
        ("_deploy", Kind::Deploy, format!("Deploy of {project}")),
        ("_restart", Kind::Deploy, format!("Restart of {project}")),
        ("_rollback", Kind::Deploy, format!("Rollback of {project}")),
        ("_cancel", Kind::Other, "Withdrawal of a job".into()),
        ("_status", Kind::Read, "Read the status".into()),
        ("_logs", Kind::Read, format!("Read the log of {project}")),
        ("_read_file", Kind::Read, format!("Read a file of {project}")),
        ("_changes", Kind::Read, format!("Compared {project} with what is live")),
        ("_job", Kind::Read, "Followed a job".into()),
    ];
    let action =
        tool.split_once("_action_").map(|(gateway, name)| (gateway, Kind::Other, format!("The action {name}")));
    let standard = || tools.into_iter().find_map(|(verb, kind, title)| Some((tool.strip_suffix(verb)?, kind, title)));
    match action.or_else(standard).filter(|(gateway, ..)| is_name(gateway, 64)) {
        Some((gateway, kind, title)) => Entry {
            gateway: Some(gateway.into()),
            ..Entry::new(kind, format!("{title} on {gateway}"), settings(arguments))
        },
        None => Entry::new(Kind::Other, "Called an unknown tool", tool),
    }
}

/// The arguments that no other part of the entry shows.
fn settings(arguments: &Value) -> String {
    let elsewhere = ["name", "sandbox", "project", "repo_id", "job", "wait_seconds", "cursor"];
    let shown = arguments.as_object().into_iter().flatten().filter(|(name, _)| !elsewhere.contains(&name.as_str()));
    let settings = shown.filter_map(|(name, value)| {
        let value = match value {
            Value::Array(items) if items.is_empty() => return None,
            Value::Array(items) => list(items.iter().map(path_or_value)),
            Value::Null => return None,
            value => unquoted(value),
        };
        (!value.is_empty()).then(|| format!("{name}: {value}"))
    });
    settings.collect::<Vec<_>>().join(" · ")
}

/// An item of a list. A file that was given with its content is shown by its path.
fn path_or_value(item: &Value) -> String {
    unquoted(item.get("path").unwrap_or(item))
}

fn language(name: &str) -> &'static str {
    match name {
        "python" => "Python",
        "typescript" => "TypeScript",
        _ => "JavaScript",
    }
}

fn sandbox(name: &str) -> Option<Workspace> {
    SandboxName::parse(name).ok().map(Workspace::Sandbox)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_argument_that_its_tool_ignores_does_not_change_the_title() {
        for (tool, arguments, title) in [
            ("write_github_pull_request", json!({ "repo_id": "o/r", "merge": "false" }), "Wrote a pull request of o/r"),
            ("write_github_pull_request", json!({ "repo_id": "o/r", "merge": " " }), "Wrote a pull request of o/r"),
            ("write_github_pull_request", json!({ "repo_id": "o/r", "merge": "true" }), "Merged a pull request of o/r"),
            ("sandbox_create", json!({ "name": "a", "from": " " }), "Created a sandbox"),
            ("sandbox_create", json!({ "name": "a", "from": "b" }), "Forked a sandbox"),
        ] {
            assert_eq!(describe(&json!({ "tool": tool, "arguments": arguments }), true).title(), title, "{arguments}");
        }
    }
}
