//! The helper's side. It runs one step, and only if the configuration gives that step to it.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Command;

use rustix::net::{RecvFlags, recv};

use super::order::{ENDED, ENDING, MAX_FRAME, OUTPUT, Order};
use super::probe;
use super::sources::Source;
use crate::base::text::clip;
use crate::gate::command::{self, Ending};
use crate::gate::config::Config;
use crate::gate::leftovers::{self, Family};
use crate::gate::read_file;
use crate::gate::secrets::env_file::{self, Variables};
use crate::gate::secrets::{Mask, Scrubber};
use crate::gate::step::Step;

const UNLISTED: &str = "is not on this helper's list";

/// Standard input is the socket.
pub fn serve(config: anyhow::Result<Config>, serves: &str, directory: &Path) -> anyhow::Result<()> {
    // It fails under systemd, which has made a session already.
    let _ = rustix::process::setsid();
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let mut input = BufReader::new(socket.try_clone()?);
    let mut line = String::new();
    input.by_ref().take(MAX_FRAME.into()).read_line(&mut line)?;
    let frame =
        |kind: u8, body: &[u8]| (&socket).write_all(&[&[kind][..], &(body.len() as u32).to_be_bytes(), body].concat());
    let mut output = |bytes: &[u8]| {
        // If the gate has gone, `command::run` sees the socket close, and kills the command.
        let _ = bytes.chunks(MAX_FRAME as usize).try_for_each(|piece| frame(OUTPUT, piece));
    };
    let ending = match (config, serde_json::from_str::<Order>(&line)) {
        (Err(error), _) => Ending::not_started(unreadable(&error)),
        (_, Err(_)) => Ending::not_started("its helper is of another version of the gate"),
        (Ok(config), Ok(order)) if order.step.helper(&config, &order.target).name != serves => {
            Ending::NotStarted(UNLISTED.into())
        }
        (Ok(config), Ok(order)) => {
            let helper = Helper { config: &config, serves, directory, order: &order };
            let ending = helper.perform(input, &mut output).unwrap_or_else(|ending| ending);
            if let (Ending::Succeeded, Some(family)) = (&ending, &order.family)
                && let Some(ended) = leftovers::ending_with_unit(family)
            {
                frame(ENDED, ended.as_bytes())?;
            }
            ending
        }
    };
    Ok(frame(ENDING, &serde_json::to_vec(&ending)?)?)
}

/// Says why the configuration cannot be used. It quotes nothing of the file, since the agent sees the reply.
fn unreadable(error: &anyhow::Error) -> String {
    eprintln!("mcp-sandbox-gate: {error:#}");
    match error.downcast_ref::<io::Error>() {
        Some(_) => format!("the user {} {error:#}. Let that user read it, as with chmod 644", probe::user()),
        None => "its helper's configuration is broken".into(),
    }
}

struct Helper<'a> {
    config: &'a Config,
    serves: &'a str,
    directory: &'a Path,
    order: &'a Order,
}

impl Helper<'_> {
    /// Returns an error if the step ends before its command has run.
    fn perform(&self, input: BufReader<UnixStream>, output: &mut dyn FnMut(&[u8])) -> Result<Ending, Ending> {
        let (config, Order { target, step, .. }) = (self.config, self.order);
        let project = config.project(target);
        match step {
            Step::Sweep { families } => {
                return Ok(leftovers::end(families).map_or_else(Ending::Failed, |()| Ending::Succeeded));
            }
            Step::Probe => {
                output(serde_json::json!(probe::probe(config, target, self.directory)).to_string().as_bytes());
                return Ok(Ending::Succeeded);
            }
            Step::Secrets => {
                let file = project.and_then(|project| project.env_file.as_deref());
                let values = file.map(env_file::values).transpose().map_err(Ending::not_started)?;
                output(serde_json::json!(values.unwrap_or_default()).to_string().as_bytes());
                return Ok(Ending::Succeeded);
            }
            _ => {}
        }
        // Without the values, nothing could be masked. So nothing runs, and nothing is shown.
        let secrets = match project.and_then(|project| project.env_file.as_deref()) {
            // The journal's helper cannot read the file. The gate masks that output afterwards.
            Some(file) if self.serves != "journal" => env_file::read(file).map_err(Ending::not_started)?,
            _ => Variables::new(),
        };
        let mask = Mask::new(secrets.values()).map_err(Ending::not_started)?;
        let mut scrubber = Scrubber::new(&mask);
        let ending = match step {
            Step::ReadFile { path, offset } => {
                let readable = project.and_then(|project| project.readable.as_deref());
                let page = read_file::read(readable.ok_or(Ending::NotStarted(UNLISTED.into()))?, path, *offset, &mask);
                output(serde_json::json!(page).to_string().as_bytes());
                Ending::Succeeded
            }
            Step::Action { .. } => self.run(input, &secrets, output)?,
            _ => self.run(input, &secrets, &mut |bytes| output(&scrubber.push(bytes)))?,
        };
        output(&scrubber.finish());
        Ok(ending)
    }

    fn run(
        &self,
        mut input: BufReader<UnixStream>,
        secrets: &Variables,
        output: &mut dyn FnMut(&[u8]),
    ) -> Result<Ending, Ending> {
        let unlisted = || Ending::NotStarted(UNLISTED.into());
        let Order { target, step, archive_bytes, family, source } = self.order;
        let mut source = Source::new(self.directory, source.clone()).ok_or_else(unlisted)?;
        let plan = step.plan(self.config, target, &source.path).ok_or_else(unlisted)?;
        let (program, arguments) = plan.argv.split_first().ok_or_else(unlisted)?;
        let family = family.clone().unwrap_or_else(|| Family::new(None));
        family.join().map_err(Ending::not_started)?;

        let mut command = Command::new(program);
        command.args(arguments).env_remove("CREDENTIALS_DIRECTORY").envs(plan.env).envs(secrets);
        command.current_dir(self.directory);
        if *archive_bytes > 0 {
            source.unpack(input.by_ref().take(*archive_bytes))?;
            command.current_dir(&source.path);
        } else if matches!(step, Step::Deploy { .. } | Step::Restart) {
            source.make_room(0);
        }
        // If the gate has gone, the next job may have looked for this family before it had a member, and so would not
        // end the command.
        let peeked = recv(input.get_ref(), &mut [0; 1], RecvFlags::PEEK | RecvFlags::DONTWAIT);
        if matches!(peeked, Ok((0, _))) {
            return Err(Ending::not_started("the gate has gone"));
        }
        let ending = command::run(command, plan.limit, Some(input), output);
        if let Ending::Failed(how) = &ending
            && let Err(survivors) = leftovers::end(&[family])
        {
            eprintln!("mcp-sandbox-gate: a command {}, and has left {survivors}", clip(how, 200));
        }
        Ok(if matches!(step, Step::Deploy { .. }) { source.clear_up(ending) } else { ending })
    }
}
