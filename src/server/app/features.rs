//! The list of features, and the settings of all.

use std::path::Path;
use std::sync::Arc;

use anyhow::Context;
use serde::de::DeserializeOwned;

use crate::server::config::Config;
use crate::server::config::file::ConfigFile;
use crate::server::feature::Feature;
use crate::server::workspaces;
use crate::server::workspaces::settings::Setup;

type Reader = fn(&mut ConfigFile) -> anyhow::Result<Arc<dyn Feature>>;

/// The features, in the order of their tools. Those of `workspaces` come first.
const FEATURES: &[Reader] = &[
    read::<crate::server::sandboxes::settings::Settings>,
    read::<crate::server::links::settings::Settings>,
    read::<crate::server::git::settings::Settings>,
    read::<crate::server::production::settings::Settings>,
];

/// All that the configuration file has.
pub struct AllSettings {
    pub config: Config,
    pub workspaces: workspaces::settings::Settings,
    pub features: Vec<Arc<dyn Feature>>,
}

impl AllSettings {
    /// Opens no other file than this one.
    pub fn read(file: &mut ConfigFile) -> anyhow::Result<Self> {
        let config = Config::read(file)?;
        let workspaces = workspaces::settings::Settings::read(file)?;
        let features: Vec<_> = FEATURES.iter().map(|read| read(file)).collect::<anyhow::Result<_>>()?;
        file.check_each_key_is_read_once()?;
        let checked =
            workspaces.check().and_then(|()| features.iter().try_for_each(|feature| feature.check(&workspaces)));
        checked.with_context(|| file.path().unwrap_or(Path::new("")).display().to_string())?;
        Ok(Self { config, workspaces, features })
    }

    pub fn setup(&self) -> Setup {
        let mut setup = Setup::new(&self.config, self.workspaces.clone());
        for feature in &self.features {
            feature.set_up(&self.config, &mut setup);
        }
        setup
    }
}

fn read<F: Feature + DeserializeOwned + 'static>(file: &mut ConfigFile) -> anyhow::Result<Arc<dyn Feature>> {
    Ok(Arc::new(file.read(F::paths)?))
}
