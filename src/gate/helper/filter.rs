//! What the gate does to a step's output. A helper masks only its own project's secrets, but its command may print any.

use crate::base::text::one_line;
use crate::gate::command::Ending;
use crate::gate::config::Config;
use crate::gate::secrets::{Mask, Scrubber};
use crate::gate::step::Step;

pub enum Filter {
    None,
    Mask(Box<Scrubber>),
    /// The secrets are not known, so nothing is shown but this notice.
    Hide(Vec<u8>),
}

impl Filter {
    /// An error of `secrets_of` completes "The search for its secrets …".
    pub fn of(
        config: &Config,
        target: &str,
        step: &Step,
        secrets_of: impl Fn(&str) -> Result<Vec<String>, String>,
    ) -> Result<Self, Ending> {
        if matches!(step, Step::Secrets | Step::Probe | Step::Sweep { .. } | Step::ReadFile { .. }) {
            return Ok(Self::None);
        }
        let serves = step.helper(config, target).name;
        let others = config
            .projects
            .iter()
            .filter(|(name, project)| project.env_file.is_some() && format!("project:{}", name.as_str()) != serves);
        let mut values = Vec::new();
        for (name, _) in others {
            match secrets_of(name) {
                Ok(secrets) => values.extend(secrets),
                Err(how) if name.as_str() == target => return Err(Ending::NotStarted(how)),
                Err(how) if config.action(target).is_some() => {
                    return Ok(Self::hide(&format!("the search for the secrets of {} {how}", name.as_str())));
                }
                // One project's broken helper must not take the logs of all others away.
                Err(how) => {
                    tracing::warn!(
                        "the secrets of {} are not masked for {target}: the search for them {how}",
                        name.as_str()
                    )
                }
            }
        }
        Ok(match Mask::new(&values) {
            Ok(mask) if mask.is_empty() => Self::None,
            Ok(mask) => Self::Mask(Scrubber::new(&mask).into()),
            Err(fault) => Self::hide(&fault),
        })
    }

    fn hide(cause: &str) -> Self {
        Self::Hide(
            format!("[The output is not shown, since it could not be masked: {}.]\n", one_line(cause, 400)).into(),
        )
    }

    pub fn push(&mut self, bytes: Vec<u8>) -> Vec<u8> {
        match self {
            Self::None => bytes,
            Self::Mask(scrubber) => scrubber.push(&bytes),
            Self::Hide(notice) => std::mem::take(notice),
        }
    }

    pub fn finish(&mut self) -> Vec<u8> {
        if let Self::Mask(scrubber) = self { scrubber.finish() } else { Vec::new() }
    }
}
