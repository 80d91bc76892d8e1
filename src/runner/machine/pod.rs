//! What a pod gets. Its system is an image's, which only the cluster has seen, so the rest is worked out in the pod.

use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::exit::Exit;
use super::files::settings_files;
use super::image::{CERTIFICATES, certificates, inherited, with_image};
use super::user::{NAME, User};
use super::variables::{SANDBOX_HOME, SETTINGS, Variables, basics, first_programs, for_network, variables};
use crate::protocol::cluster::SUPPLIES;
use crate::protocol::runner::{Settings, Spec};
use crate::runner::role::Role;

#[derive(Serialize, Deserialize)]
pub struct PodSetup {
    owners: Variables,
    first_programs: Vec<String>,
    certificates: Option<String>,
    is_installer: bool,
}

impl PodSetup {
    pub fn new(settings: &Settings, spec: &Spec, role: &Role) -> io::Result<Self> {
        let mut owners = if *role == Role::Host { settings.env.clone() } else { inherited(settings) };
        owners.remove("SSL_CERT_FILE");
        let certificates = certificates(settings).map(std::fs::read_to_string).transpose()?;
        Ok(Self {
            owners,
            first_programs: first_programs(spec, SANDBOX_HOME),
            certificates,
            is_installer: *role == Role::Installer,
        })
    }

    /// Each with its content.
    pub fn files(self) -> Vec<(PathBuf, String)> {
        let settings = settings_files(&variables([("HOME", SANDBOX_HOME)]), Exit::Proxy);
        let settings = settings.into_iter().chain(self.certificates.map(|text| (CERTIFICATES, text)));
        let users = User::current().files(SANDBOX_HOME.as_ref(), "/bin/sh");
        let users = users.map(|(path, text)| (format!("{SUPPLIES}{path}").into(), text));
        settings.map(|(name, text)| (Path::new(SETTINGS).join(name), text)).chain(users).collect()
    }

    /// The worker's variables, and those that only its jobs get. `image` has the image's own, as `NAME=value`.
    pub fn variables(self, image: Vec<String>) -> (Variables, Vec<String>) {
        let mut env = basics(NAME, SANDBOX_HOME, SETTINGS.as_ref());
        env.insert("NPM_CONFIG_PREFIX".into(), format!("{SANDBOX_HOME}/.local"));
        let (mut env, for_jobs) =
            with_image(env, &image, self.owners, self.first_programs, self.certificates.is_some());
        env.extend(for_network(Exit::Proxy, self.is_installer));
        (env, for_jobs)
    }
}
