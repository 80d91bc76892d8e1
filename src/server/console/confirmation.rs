//! The page that asks the owner to confirm an action, and says what it will do.

use axum::extract::Path;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Redirect, Response};
use maud::{Markup, html};

use super::actions::{Work, find_client, work_of};
use super::events::Action;
use super::layout::{Page, frame, problem};
use super::reader::Names;
use super::session::Owner;
use super::state::Console;
use super::widgets::{count, list};
use super::{entries, links};
use crate::base::text::one_line;
use crate::base::time::now;
use crate::protocol::names::SandboxName;
use crate::protocol::runner::Describe;
use crate::protocol::worker::{PeekJob, Peeked};
use crate::server::audit::activity::{Outcome, Tone};
use crate::server::audit::jobs::Job;
use crate::server::http::forms::Query;
use crate::server::http::page::Problem;
use crate::server::limits::deadline::Deadline;
use crate::server::links::table;
use crate::server::names::JobName;
use crate::server::oauth::rights;
use crate::server::oauth::scope::Scopes;

const MAX_LISTED_JOBS: usize = 20;

struct Question {
    title: String,
    /// Goes inside the form, and so may have fields of its own.
    explanation: Markup,
    button: &'static str,
}

pub async fn show(owner: Owner, Path(name): Path<String>, Query(params): Query) -> Response {
    let Ok(action) = name.parse::<Action>() else { return Redirect::to("/admin").into_response() };
    let id = params.first("id");
    let Question { title, explanation, button } = match question(&owner.console, action, id).await {
        Ok(question) => question,
        Err(failure) => return problem(&owner, failure),
    };
    let content = html! {
        form.question method="post" action={ "/admin/do/" (name) } {
            (owner.token_field())
            input type="hidden" name="id" value=(id);
            (explanation)
            .buttons { a.button href=(action.page(id)) { "Cancel" } button.primary.danger[action != Action::Resume] { (button) } }
        }
    };
    frame(&owner, Page { title: &title, content, ..Page::default() })
}

async fn question(console: &Console, action: Action, id: &str) -> Result<Question, Problem> {
    let services = &console.services;
    let deadline = Deadline::usual();
    let (title, explanation, button) = match action {
        Action::Pause => {
            let text = "This refuses every call, and ends all jobs and sandboxes. A deploy under way runs on.";
            ("Pause agent access?".into(), html! { p { (text) } }, "Pause all")
        }
        Action::Resume => {
            let text = "Clients can make calls again, and shared links work again. The jobs that were ended stay so.";
            ("Resume agent access?".into(), html! { p { (text) } }, "Resume")
        }
        Action::StopJob => {
            let job = JobName::parse(id)?;
            let Peeked { command, report } = console
                .workspaces
                .runner
                .work(&job.workspace, &PeekJob { job: job.id, cursor: None }, deadline)
                .await?;
            if !report.is_alive() {
                return Err(Problem(StatusCode::CONFLICT, "That job has ended already.".into()));
            }
            let explanation = html! {
                pre.command { (one_line(&command, 300)) }
                p { "This kills all its processes in " (job.workspace) ". The agent is told to ask you before it starts it again." }
            };
            ("Stop this job?".into(), explanation, "Stop the job")
        }
        Action::StopSandbox | Action::DeleteSandbox => {
            let info = console.workspaces.runner.ask(&Describe(SandboxName::parse(id)?), deadline).await?;
            let jobs =
                html! { @if info.running_jobs > 0 { "This ends its " (count(info.running_jobs, "job", "jobs")) ". " } };
            if action == Action::StopSandbox {
                let explanation = html! { p { (jobs) "Its files stay, and the agent's next call starts it again." } };
                (format!("Stop the sandbox {id}?"), explanation, "Stop the sandbox")
            } else {
                let explanation = html! {
                    input type="hidden" name="sandbox" value=(info.id);
                    p { (jobs) "Its files, its " (count(info.snapshots.len(), "snapshot", "snapshots")) " and its links go for good. Its forks stay." }
                };
                (format!("Delete the sandbox {id}?"), explanation, "Delete the sandbox")
            }
        }
        Action::EndLink => {
            let id = id.to_owned();
            let find = move |db: &_| {
                let listed = table::find_by_name(db, &id, now())?;
                Ok(listed.map(|listed| links::row(&listed, &Names::new(db).of(&listed.link.client), None)))
            };
            let gone = || Problem(StatusCode::NOT_FOUND, "That link has ended already.".into());
            let row = services.store.search(find).await?.ok_or_else(gone)?;
            let explanation =
                html! { (list(&[row], "")) p { "It stops working for everyone. The agent can share a new one." } };
            ("Revoke this link?".into(), explanation, "Revoke the link")
        }
        Action::Narrow => {
            let (client, held) = find_client(console, id)?;
            let held = Scopes::all().within(held);
            let explanation = html! {
                (rights::choices("It may still", held, held))
                p { "What you untick goes at once, and only a new sign-in brings it back. The links that needed it end, and its jobs run on." }
            };
            (format!("Narrow the permissions of “{}”", client.name), explanation, "Keep only these")
        }
        Action::Revoke => {
            let (client, _) = find_client(console, id)?;
            (format!("Revoke “{}”?", client.name), revocation(console, work_of(console, id).await?)?, "Revoke")
        }
        Action::RemoveClient => {
            let text = "It is removed from the list, and its links stop working. Its activity is kept, and it can ask for access again.";
            (format!("Remove “{}”?", find_client(console, id)?.0.name), html! { p { (text) } }, "Remove")
        }
    };
    Ok(Question { title, explanation, button })
}

fn revocation(console: &Console, Work { jobs, waiting, begun, is_complete }: Work) -> Result<Markup, Problem> {
    let rows = job_rows(console, jobs.iter().map(|(_, job)| job).chain(&waiting))?;
    let begun = job_rows(console, &begun)?;
    let has_work = !jobs.is_empty() || !waiting.is_empty();
    Ok(html! {
        p { "Its tokens and its links stop working at once. To come back, it must be authorized again." }
        @if !is_complete { p.problem { "A workspace did not answer, so it may have more jobs." } }
        @if has_work {
            p.notice { "By itself, that ends none of its jobs, and what it has asked for can still be approved." }
            (list(&rows, ""))
            label.choice {
                input type="checkbox" name="end" value="yes" checked;
                span {
                    "Also stop its " (count(jobs.len(), "job", "jobs")) ", and withdraw its "
                    (count(waiting.len(), "request", "requests")) " to production"
                }
            }
        } @else if is_complete && begun.is_empty() {
            p.quiet { "It has no job that runs, and nothing that waits for approval." }
        }
        @if !begun.is_empty() { p.notice { "What has begun on production runs to its end." } (list(&begun, "")) }
    })
}

fn job_rows<'a>(console: &Console, jobs: impl IntoIterator<Item = &'a Job>) -> Result<Vec<Markup>, Problem> {
    let mut rows = Vec::new();
    for job in jobs.into_iter().take(MAX_LISTED_JOBS) {
        let Some(mut entry) = entries::of_job(console, job)? else { continue };
        if !job.is_open() {
            entry.outcome = Outcome::new(Tone::Waiting, "Has processes left", "");
        }
        rows.push(entries::row(&entry, None));
    }
    Ok(rows)
}
