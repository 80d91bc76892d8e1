//! `run_code`: a program, its packages, and the files that it made.

use std::time::Duration;

use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::packages::Packages;
use super::{create, delete};
use crate::app::App;
use crate::common::{hex, now, one_line, random};
use crate::links::{self, Link, Target};
use crate::oauth::grant::Caller;
use crate::tools::{Reply, shell, wait_of};
use crate::wire::runner::{Network, Request};
use crate::wire::work::{Block, Content, JobReport, ReadFile, Run, Status, Work};
use crate::workspace::Place;

const MAX_FILES: usize = 20;
const MAX_IMAGES: usize = 4;
const LINK_SECONDS: i64 = 86_400;

/// The code arrives on standard input, and runs from a file in the workspace, so that relative
/// imports work. `require` is a global, so that one file can have both it and `import`.
const JAVASCRIPT: &str = r#"command -v node >/dev/null || { echo "node is not installed on this host. The owner can add it." >&2; exit 127; }
file=/workspace/.run-$ID.mjs; cat >"$file" || exit; trap 'rm -f "$file"' EXIT
node --import 'data:text/javascript,import{createRequire}from"node:module";Object.assign(globalThis,{require:createRequire("/workspace/"),__dirname:"/workspace"})' "$file""#;
const PYTHON: &str = r#"command -v python3 >/dev/null || { echo "python3 is not installed on this host. The owner can add it." >&2; exit 127; }
file=/workspace/.run-$ID.py; cat >"$file" || exit; trap 'rm -f "$file"' EXIT
MPLBACKEND=Agg python3 "$file""#;
/// File times are coarser than the clock, so the mark is set a tick before the code starts.
const MARK: &str = r#"touch -d '-0.011 seconds' "/tmp/.run-$ID""#;
const MADE: &str = r#"find . \( -name node_modules -o -name __pycache__ -o -name '.?*' \) -prune -o -type f -cnewer "/tmp/.run-$ID" -printf '%s %P\n' | sort -k 2 | head -n 21
rm -f "/tmp/.run-$ID""#;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Arguments {
    code: String,
    language: Option<String>,
    packages: Vec<String>,
    package_json: Option<String>,
    network: Option<Network>,
    domains: Vec<String>,
    timeout_seconds: Option<f64>,
}

pub async fn act(app: &App, caller: &Caller, place: Place, mut arguments: Arguments) -> Result<Reply, String> {
    let (began, python) = (Instant::now(), arguments.language.as_deref() == Some("python"));
    let deadline = began + wait_of(&app.config, Some(40.0));
    arguments.package_json.take_if(|text| text.trim().is_empty());
    let throwaway = place == Place::Host;
    if !throwaway && (arguments.network.is_some() || !arguments.domains.is_empty()) {
        return Err("A named sandbox has the network that it was created with. Leave out network and domains, or leave out sandbox.".into());
    }
    if python && arguments.package_json.is_some() {
        return Err("package_json is for JavaScript. For Python, use packages.".into());
    }
    let packages = if python {
        Packages::pip(&arguments.packages)
    } else {
        Packages::npm(&arguments.packages, arguments.package_json.as_deref())
    }?;

    let (name, mut notes) =
        (place.sandbox().map_or_else(|| format!("run-{}", hex(&random::<6>())), str::to_owned), Vec::new());
    let place = Place::Sandbox(name.clone());
    if throwaway {
        let new = create::Arguments {
            name: name.clone(),
            network: arguments.network,
            domains: arguments.domains,
            ..Default::default()
        };
        notes.extend(super::unenforced(&create::make(app, caller, &new, true).await?));
    } else {
        app.workspaces.work::<usize>(&place, &Work::Ping).await?;
    }

    let outcome = async {
        let install = futures_util::future::OptionFuture::from(packages.as_ref().map(|packages| packages.install(app, deadline - Instant::now()))).await.transpose()?;
        let script = format!("{}{MARK}\n{}", install.as_ref().map_or("", |install| install.script), if python { PYTHON } else { JAVASCRIPT });
        let (mut env, install_log) = install.map(|install| (install.env, install.log)).unwrap_or_default();
        env.insert("ID".into(), hex(&random::<6>()));
        let (label, stdin, timeout_ms) = (Some(format!("run_code: {}", one_line(&arguments.code, 150))), Some(arguments.code + "\n"), shell::timeout_ms(arguments.timeout_seconds));
        let run = Run { env: env.clone(), label, stdin, timeout_ms, ..Run::script(&script, deadline - Instant::now()) };
        let job = run.job;
        let report: JobReport = shell::start(app, caller, &place, run).await?;
        let running = report.ending.status == Status::Running || !report.background.is_empty();
        let made: JobReport = app.workspaces.work(&place, &Work::Run(Run { env, unlisted: true, ..Run::script(MADE, Duration::from_secs(3)) })).await?;
        let (files, images) = deliver(app, caller, &place, &made.stdout, &mut notes).await;
        if running {
            notes.push(format!("Files that it makes from now on are in the sandbox {name}."));
        }
        // Without links or a process, a throw-away sandbox is deleted at once, and its job's output with it.
        let keep = running || !files.is_empty() || report.omitted.is_some();
        let mut reply = shell::reply(app, &place, job, report, notes).await;
        let lines = files.iter().map(|file| format!("\nMade {file}"));
        let text = lines.fold(if install_log.is_empty() { String::new() } else { format!("[install log]\n{}", install_log.trim_end()) }, |text, line| text + &line);
        reply.content.extend(Some(text.trim_start()).filter(|text| !text.is_empty()).map(|text| Block::Text(text.into())).into_iter().chain(images));
        reply.extend(json!({ "sandbox": name, "install_log": install_log, "files": files, "elapsed_ms": began.elapsed().as_millis() as u64 }));
        Ok((reply, keep, running))
    }
    .await;
    let _ = match &outcome {
        _ if !throwaway => Ok(()),
        Ok((_, _, true)) => Ok(()),
        Ok((_, true, _)) => app.workspaces.ask(&Request::Stop { name, delete: false }, true).await,
        _ => delete(app, &name).await,
    };
    outcome.map(|(reply, ..)| reply)
}

/// A link for each file in `listing`, and the first images themselves.
async fn deliver(
    app: &App,
    caller: &Caller,
    place: &Place,
    listing: &str,
    notes: &mut Vec<String>,
) -> (Vec<Value>, Content) {
    let (mut files, mut images) = (Vec::new(), Vec::new());
    if listing.lines().count() > MAX_FILES {
        notes.push(format!("Only the first {MAX_FILES} files are listed."));
    }
    for (size, path) in
        listing.lines().take(MAX_FILES).filter_map(|line| line.split_once(' ')).filter(|(_, path)| path.len() < 200)
    {
        let is_image =
            [".png", ".jpg", ".jpeg", ".gif", ".webp"].iter().any(|ending| path.to_lowercase().ends_with(ending));
        if is_image && images.len() < MAX_IMAGES {
            let read =
                Work::ReadFile(ReadFile { path: format!("./{path}"), offset: None, limit: None, byte_offset: None });
            let content: Content = app.workspaces.work(place, &read).await.unwrap_or_default();
            images.extend(content.into_iter().find(|block| matches!(block, Block::Image { .. })));
        }
        let link =
            Link { client: caller.client.clone(), place: place.clone(), target: Target::Download(format!("./{path}")) };
        files.push(json!({ "path": path, "bytes": size.parse::<u64>().ok(), "url": links::create(app, link, now() + LINK_SECONDS).await.ok() }));
    }
    (files, images)
}
