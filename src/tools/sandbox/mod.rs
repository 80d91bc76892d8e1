//! The tools that make, list, stop and use sandboxes, and `share`.

mod create;
pub mod packages;
mod run_code;
mod templates;

use serde::Deserialize;
use serde_json::{Map, Value, json};
use url::Url;

use super::params::Type::{Boolean, Integer, List, Seconds, Text};
use super::params::{choice, optional, required};
use super::{Effect, Reply, Tool, files, typed};
use crate::app::App;
use crate::common::{clip, list, now, timestamp};
use crate::config::Config;
use crate::json::{with, without_nulls};
use crate::links::{self, Link, Target};
use crate::oauth::grant::Caller;
use crate::wire::runner::{Request, SandboxInfo};
use crate::wire::work::{Browse, JobReport, JobSummary, ReadJob, Source, Wait, Work};
use crate::workspace::{Place, Stream};

#[derive(Clone, Copy, PartialEq)]
pub enum Action {
    Create,
    List,
    /// Left out of the tool list: it serves the resource and the route.
    Status,
    Stop,
    Browse,
    RunCode,
    Share,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Arguments {
    delete: bool,
    url: String,
    wait_seconds: Option<f64>,
    path: String,
    port: Option<u16>,
    upload: bool,
    minutes: Option<i64>,
}

pub fn tools(config: &Config) -> [Tool; 7] {
    let tool = |name, title, effect, action, description: &str, params| {
        Tool::new(name, title, effect, super::Action::Sandbox(action), description, params)
    };
    let sandbox = || required("sandbox", Text, "Its name");
    let network = || {
        optional("network", choice(&["none", "public", "domains"]), "Default: none. Traffic goes through an HTTP proxy")
    };
    let domains =
        || optional("domains", List(Box::new(Text), 100), "For network=domains, such as example.com or *.example.com");
    [
        tool(
            "sandbox_create",
            "Create a sandbox",
            Effect::Adds,
            Action::Create,
            "Create an isolated place for untrusted code or an experiment. Then pass its name as sandbox to the \
             shell and file tools. It has the host's programs, but none of its files.",
            vec![
                required("name", Text, ""),
                optional(
                    "template",
                    Text,
                    &format!("A starter that runs, with its packages installed: {}", template_names(config)),
                ),
                optional("size", choice(&["small", "medium", "large"]), "Default: medium"),
                network(),
                domains(),
                optional("files", files::list_type(), "Its first files"),
                optional(
                    "auto_stop_minutes",
                    Integer(1, 1440),
                    &format!("Stop after this long without a call. Default: {}", config.sandboxes.auto_stop_minutes.0),
                ),
            ],
        ),
        tool(
            "sandbox_list",
            "List sandboxes",
            Effect::Reads,
            Action::List,
            "List the sandboxes, with state, size, uptime, memory, CPU and running jobs.",
            vec![],
        ),
        tool("sandbox_status", "Show a sandbox", Effect::Reads, Action::Status, "", vec![sandbox()]),
        tool(
            "sandbox_stop",
            "Stop or delete a sandbox",
            Effect::Changes,
            Action::Stop,
            "End all of a sandbox's processes. Its files stay, and the next use starts it again.",
            vec![sandbox(), optional("delete", Boolean, "Remove it and its files")],
        ),
        tool(
            "sandbox_browse",
            "Open a page in a sandbox",
            Effect::Runs,
            Action::Browse,
            "Open a URL in headless Chromium inside a sandbox, where localhost is the sandbox's own. \
             Returns title, text, console errors and a screenshot.",
            vec![
                sandbox(),
                required("url", Text, ""),
                optional("wait_seconds", Seconds, "Extra time after it has loaded. Default: 1. Most: 15"),
            ],
        ),
        tool(
            "run_code",
            "Run code",
            Effect::Runs,
            Action::RunCode,
            "Run JavaScript (import and require both work) or Python in a sandbox. Packages are installed on the \
             fly, even without network. Returns the output and the files that it wrote to its working directory: \
             images inline, and all as links. Code that keeps running becomes a job.",
            vec![
                required("code", Text, ""),
                optional("language", choice(&["javascript", "python"]), "Default: javascript"),
                optional("packages", List(Box::new(Text), 200), "From npm or PyPI, such as lodash@4 or numpy==2.1.0"),
                optional("package_json", Text, "A package.json whose dependencies to install"),
                optional("sandbox", Text, "Default: a throw-away one"),
                network(),
                domains(),
                optional("timeout_seconds", Seconds, "Kill it after this long. Default: never"),
            ],
        ),
        tool(
            "share",
            "Share a file or a port",
            Effect::Runs,
            Action::Share,
            "Make an expiring link for the user: to download a file, to upload one, \
             or to see a running web server. Anyone who has the link can use it.",
            vec![
                optional("path", Text, "The file. Give this or port"),
                optional("port", Integer(1, 65_535), "A port on localhost"),
                optional("upload", Boolean, "The link takes one file, and stores it at path"),
                optional("minutes", Integer(1, 10_080), "Default: 60"),
                super::sandbox_param(),
            ],
        ),
    ]
}

pub async fn act(
    app: &App,
    caller: &Caller,
    action: Action,
    place: Place,
    arguments: Map<String, Value>,
) -> Result<Reply, String> {
    let name = place.sandbox().ok_or("sandbox is empty. Name one from sandbox_list.").map(str::to_owned);
    match action {
        Action::Create => create::act(app, caller, typed(arguments)?).await,
        Action::RunCode => run_code::act(app, caller, place, typed(arguments)?).await,
        Action::Share => share(app, caller, place, typed(arguments)?).await,
        Action::Status => status(app, &name?).await,
        Action::List => list_all(app).await,
        Action::Stop => stop(app, &name?, typed(arguments)?).await,
        Action::Browse => browse(app, &name?, typed(arguments)?).await,
    }
}

async fn list_all(app: &App) -> Result<Reply, String> {
    let mut all = app.workspaces.sandboxes().await?;
    all.retain(|info| !info.spec.throwaway || info.running_jobs > 0);
    let facts: Vec<Value> = all.iter().map(describe).collect();
    let lines: Vec<String> = facts.iter().map(Value::to_string).chain(all.first().and_then(unenforced)).collect();
    let text = if all.is_empty() { "There are no sandboxes.".into() } else { lines.join("\n") };
    Ok(Reply::both(text, json!({ "sandboxes": facts })))
}

async fn stop(app: &App, name: &str, arguments: Arguments) -> Result<Reply, String> {
    let state = if arguments.delete {
        delete(app, name).await?;
        "deleted"
    } else {
        app.workspaces.stop(name).await?;
        "stopped"
    };
    Ok(Reply::both(format!("The sandbox {name} is {state}."), json!({ "name": name, "state": state })))
}

async fn browse(app: &App, name: &str, Arguments { url, wait_seconds, .. }: Arguments) -> Result<Reply, String> {
    let url = if url.contains("://") || url.starts_with("data:") { url } else { format!("http://{url}") };
    let parsed =
        Url::parse(&url).map_err(|error| format!("url is not a URL: {error}. Write it like http://localhost:3000"))?;
    let wait_ms = (wait_seconds.unwrap_or(1.0).min(15.0) * 1000.0) as u64;
    let browsed = app.workspaces.work(&Place::Sandbox(name.into()), &Work::Browse(Browse { url, wait_ms })).await;
    // Chromium also tries sites of its own. Only a refusal of the page's host is news.
    let is_news = |notice: &String| parsed.host_str().is_some_and(|host| notice.contains(&format!(" {host}:")));
    match app.workspaces.notices(name).await.into_iter().find(is_news) {
        Some(refusal) => Err(refusal),
        None => Ok(Reply { content: browsed?, ..Reply::default() }),
    }
}

async fn share(
    app: &App,
    caller: &Caller,
    place: Place,
    Arguments { path, port, upload, minutes, .. }: Arguments,
) -> Result<Reply, String> {
    let (target, source, how) = match (port, path.is_empty(), upload) {
        (Some(port), true, false) => (Target::Preview(port), Source::Port(port), "It shows that port."),
        (None, false, false) => {
            (Target::Download(path.clone()), Source::File(path), "It downloads the file as it is at that moment.")
        }
        (None, false, true) => (
            Target::Upload(path.clone()),
            Source::NewFile(path),
            "It takes one file, from a browser or from curl -T FILE URL.",
        ),
        _ => return Err("Give either port, or path with or without upload.".into()),
    };
    // A link that could not work is refused now, not when the user clicks it.
    Stream::open(&app.workspaces, &place, source).await?.close().await;
    let expires = now() + 60 * minutes.unwrap_or(60);
    let url = links::create(app, Link { client: caller.client.clone(), place, target }, expires).await?;
    Ok(Reply::both(
        format!("{url}\nGive this link to the user. {how} It expires at {}.", timestamp(expires)),
        json!({ "url": url, "expires": timestamp(expires), "note": how }),
    ))
}

/// A stopped sandbox is not started for this, so it has no recent output to show.
async fn status(app: &App, name: &str) -> Result<Reply, String> {
    let info = app.workspaces.sandbox(name).await?.ok_or_else(|| format!("There is no sandbox `{name}`."))?;
    let place = Place::Sandbox(name.into());
    let jobs: Vec<JobSummary> =
        if info.uptime_seconds.is_some() { app.workspaces.work(&place, &Work::ListJobs).await? } else { Vec::new() };
    let mut output = String::new();
    if let Some(latest) = jobs.first() {
        let read = Work::ReadJob(ReadJob { job: latest.job, cursor: None, wait: Wait::default() });
        let report: JobReport = app.workspaces.work(&place, &read).await?;
        output = clip(&(report.stdout + &report.stderr), 25_000);
    }
    let facts = with(describe(&info), json!({ "recent_output": output }));
    Ok(Reply::both(facts.to_string(), facts))
}

async fn delete(app: &App, name: &str) -> Result<(), String> {
    links::forget(app, name).await?;
    app.workspaces.ask(&Request::Stop { name: name.into(), delete: true }, false).await
}

fn describe(info: &SandboxInfo) -> Value {
    without_nulls(json!({
        "name": info.name,
        "state": if info.uptime_seconds.is_some() { "running" } else { "stopped" },
        "size": info.spec.size,
        "network": info.spec.network,
        "domains": Some(&info.spec.domains).filter(|domains| !domains.is_empty()),
        "template": info.spec.template,
        "uptime_seconds": info.uptime_seconds,
        "memory_bytes": info.memory_bytes,
        "cpu_seconds": info.cpu_seconds,
        "running_jobs": info.running_jobs,
        "unenforced_limits": Some(&info.unenforced).filter(|limits| !limits.is_empty()),
    }))
}

fn unenforced(info: &SandboxInfo) -> Option<String> {
    (!info.unenforced.is_empty()).then(|| format!("This host cannot enforce the limits on {}.", list(&info.unenforced)))
}

fn template_names(config: &Config) -> String {
    list(
        templates::STARTERS
            .iter()
            .map(|starter| starter.name)
            .chain(config.sandboxes.templates.keys().map(String::as_str)),
    )
}
