//! For a job's page: all that the job was given to run, beyond what its call's record has.

use maud::{Markup, html};

use super::state::Console;
use super::widgets::time;
use crate::base::text::visible_lines;
use crate::server::audit::activity::Activity;
use crate::server::audit::inputs::{self, Argument, MAX_BYTES};
use crate::server::audit::lookup;
use crate::server::call::events::Call;
use crate::server::names::JobName;

pub struct Given {
    /// The whole command or code, if the record has only its start.
    pub command: Option<String>,
    pub sections: Markup,
}

/// `skip` is how many of the texts that were typed into the job are left out, for a later page.
pub async fn load(console: &Console, job: &JobName, entry: Option<&Activity>, skip: u32) -> anyhow::Result<Given> {
    let call = entry.map(|entry| entry.id);
    let name = job.to_string();
    let query = move |db: &_| {
        let record = call.map(|call| lookup::by_number(db, call)).transpose()?.flatten();
        let hash = record.and_then(|record| record.event::<Call>()?.input);
        let input = hash.map(|hash| inputs::find(db, &hash)).transpose()?;
        Ok((input, inputs::typed_into(db, &name, skip)?, inputs::kept_since_ms(db)?))
    };
    let (input, (typed, has_more), kept_since_ms) = console.services.store.search(query).await?;
    let kept_since_ms = kept_since_ms.filter(|&since| entry.is_none_or(|entry| entry.time_ms < since));
    let is_lost = matches!(input, Some(None));
    let arguments = input.flatten().map(|input| input.arguments).unwrap_or_default();
    let (commands, others): (Vec<Argument>, Vec<Argument>) =
        arguments.into_iter().partition(|argument| ["command", "code"].contains(&argument.name.as_str()));
    let sections = html! {
        @if is_lost {
            p.notice { "This page does not show all that the job was given. The rest was too old to keep, or the disk was nearly full." }
        }
        @for command in &commands { (cut_notice(command)) }
        @for argument in &others {
            @let title = match argument.name.as_str() { "stdin" => "Standard input", "env" => "Variables", other => other };
            section aria-label=(title) { h2 { (title) } (whole(argument)) }
        }
        @if let Some(since) = kept_since_ms { p.quiet { "Anything that was typed into it before " (time(since / 1000)) " is no longer kept." } }
        @if !typed.is_empty() {
            section aria-label="Input" {
                h2 { "What the agent typed" }
                @for sent in &typed {
                    small { (time(sent.time_ms / 1000)) }
                    @match &sent.input {
                        Some(input) => @for argument in &input.arguments { (whole(argument)) },
                        None => p.notice { "This was not kept, because the disk was nearly full." },
                    }
                    @if let Some(failure) = &sent.failure { p.problem { "The call that sent this failed. " (failure) } }
                }
                @if has_more { p.more { a href={ "/admin/jobs/" (job) "?typed=" (skip as usize + typed.len()) } { "Later input" } } }
            }
        }
    };
    Ok(Given { command: commands.first().map(|command| visible_lines(&command.text)), sections })
}

fn whole(argument: &Argument) -> Markup {
    html! { pre.output { (visible_lines(&argument.text)) } (cut_notice(argument)) }
}

fn cut_notice(argument: &Argument) -> Markup {
    html! {
        @if argument.bytes > MAX_BYTES {
            p.problem { "Of " code { (argument.name) } ", only the first " (MAX_BYTES >> 20) " MiB is kept. It had " (argument.bytes) " bytes." }
        }
    }
}
