//! Runs the commands that change production, and keeps the ledger true while they do.
//!
//! The ledger says "not known" from before `deploy` starts until it has succeeded. It goes on saying so if a process
//! of an earlier, failed run could not be ended, since that may yet change what is live.

use std::time::Duration;

use crate::base::text::one_line;
use crate::gate::command::Ending;
use crate::gate::config::Config;
use crate::gate::git::{Archive, Repository};
use crate::gate::helper::{self, Call, Order, SourceOrder};
use crate::gate::ledger::{Ledger, LockedLedger, Source, Unsettled};
use crate::gate::leftovers::Family;
use crate::gate::step::Step;

const ARCHIVE_LIMIT: Duration = Duration::from_secs(600);
/// How many healthy revisions keep their unpacked files, beside the one that is being deployed.
const KEPT_HEALTHY: usize = 2;

pub struct Switch<'a> {
    pub config: &'a Config,
    pub target: &'a str,
    /// The processes that could not be ended before the last run.
    pub survivors: Option<String>,
    /// The processes that the last command left in the background, and that ended with its helper.
    pub ended: Option<String>,
}

impl Switch<'_> {
    /// Runs `deploy`. A failure comes as a whole sentence.
    pub fn to(&mut self, revision: &str, is_going_back: bool, output: &mut dyn FnMut(&[u8])) -> anyhow::Result<Ending> {
        let has_repository = self.config.has_repository(self.target);
        let archive =
            has_repository.then(|| Archive::new(Repository::open(self.config, self.target, ARCHIVE_LIMIT)?, revision));
        let archive = match archive.transpose() {
            Ok(archive) => archive,
            Err(error) => {
                let cause = one_line(&format!("{error:#}"), 600);
                return Ok(Ending::NotStarted(format!("The commit's files could not be read: {cause}.")));
            }
        };
        let ledger = self.ledger()?;
        let keep = kept_sources(&ledger, revision, is_going_back);
        let source = SourceOrder { name: helper::new_source_name(), keep, is_reused: false };
        let mut ending = self.deploy(revision, archive.as_ref(), source.clone(), output)?;
        if is_going_back
            && matches!(ending, Ending::NoRoom { .. })
            && let Some(name) = ledger.source_of(revision)
        {
            output(b"== the disk is full, so it runs in the directory of its earlier deploy\n");
            let again =
                self.deploy(revision, archive.as_ref(), SourceOrder { name, is_reused: true, ..source }, output)?;
            if !again.has_changed_nothing() || ending.has_changed_nothing() {
                ending = again;
            }
        }
        Ok(match (ending.failure().map(|how| format!("The deploy command {how}.")), ending.has_changed_nothing()) {
            (None, _) => Ending::Succeeded,
            (Some(failure), true) => Ending::NotStarted(failure),
            (Some(failure), false) => Ending::Failed(failure),
        })
    }

    /// Runs a restart or an action. If it fails, returns how, and ends what it has left running.
    pub fn run_step(&mut self, step: Step, output: &mut dyn FnMut(&[u8])) -> Option<String> {
        let mut call = match Call::connect(self.config, self.target, &step) {
            Ok(call) => call,
            Err(ending) => return ending.failure().map(Into::into),
        };
        let family = call.family();
        call.send(&Order { family: Some(family.clone()), ..Order::new(self.target, step) }, |_| Ok(()));
        let how = call.finish_and_name(output, &mut self.ended).failure()?.to_owned();
        Some(match self.end(vec![family]) {
            Some(survivors) => format!("{how}, and may have left processes: {survivors}"),
            None => how,
        })
    }

    /// Ends the processes of earlier runs of `deploy` that did not pass the health check.
    pub fn end_leftovers(&mut self) -> anyhow::Result<()> {
        let families: Vec<Family> = self.ledger()?.unsettled.into_iter().map(|run| run.family).collect();
        if families.is_empty() {
            self.survivors = None;
            return Ok(());
        }
        self.survivors = self.end(families);
        if self.survivors.is_none() { self.update(|ledger| ledger.unsettled.clear()) } else { Ok(()) }
    }

    /// The last run of `deploy` has passed the health check, so its processes are meant to stay.
    pub fn keep_last_processes(&self) -> anyhow::Result<()> {
        self.update(|ledger| {
            ledger.unsettled.pop();
        })
    }

    pub fn ledger(&self) -> anyhow::Result<Ledger> {
        Ledger::read(self.config, self.target)
    }

    pub fn update(&self, change: impl FnOnce(&mut Ledger)) -> anyhow::Result<()> {
        let mut locked = LockedLedger::open(self.config, self.target)?;
        change(&mut locked.ledger);
        locked.save()
    }

    fn deploy(
        &mut self,
        revision: &str,
        archive: Option<&Archive>,
        mut source: SourceOrder,
        output: &mut dyn FnMut(&[u8]),
    ) -> anyhow::Result<Ending> {
        self.end_leftovers()?;
        let step = Step::Deploy { revision: revision.into() };
        let mut call = match Call::connect(self.config, self.target, &step) {
            Ok(call) => call,
            Err(ending) => return Ok(ending),
        };
        let family = call.family();
        let name = source.name.clone();
        let mut was_live = None;
        self.update(|ledger| {
            was_live = ledger.live.take();
            source.keep.extend(ledger.unsettled.iter().filter_map(|run| run.source.clone()));
            ledger.unsettled.push(Unsettled { family: family.clone(), source: Some(name.clone()) });
        })?;
        let archive_bytes = archive.map_or(0, |archive| archive.size);
        let order =
            Order { archive_bytes, family: Some(family), source: Some(source), ..Order::new(self.target, step) };
        call.send(&order, |input| archive.map_or(Ok(()), |archive| archive.write(input)));
        let ending = call.finish_and_name(output, &mut self.ended);
        if ending.has_changed_nothing() {
            self.update(|ledger| {
                ledger.live = was_live;
                ledger.unsettled.pop();
            })?;
        } else if ending.failure().is_none() {
            self.update(|ledger| {
                ledger.live = self.survivors.is_none().then(|| revision.into());
                if archive.is_some() {
                    ledger.sources.push(Source { revision: revision.into(), name });
                }
            })?;
        }
        Ok(ending)
    }

    /// Has the helper end these families. Returns the processes that live on, or why that is not known.
    fn end(&self, families: Vec<Family>) -> Option<String> {
        match helper::run(self.config, self.target, &Step::Sweep { families }, &mut |_| ()) {
            Ending::Succeeded => None,
            Ending::Failed(survivors) => Some(survivors),
            other => Some(format!("the search for them {}", other.failure().unwrap_or_default())),
        }
    }
}

/// The directories that a deploy must not remove: those of the newest healthy revisions, and the one in use. When going
/// back, that of the revision to go to takes the place of the one in use.
fn kept_sources(ledger: &Ledger, revision: &str, is_going_back: bool) -> Vec<String> {
    let healthy = ledger.history.iter().rev().take(KEPT_HEALTHY).map(String::as_str);
    let mut names: Vec<String> = healthy.filter_map(|revision| ledger.source_of(revision)).collect();
    names.extend(if is_going_back {
        ledger.source_of(revision)
    } else {
        ledger.sources.last().map(|source| source.name.clone())
    });
    names.sort();
    names.dedup();
    names
}
