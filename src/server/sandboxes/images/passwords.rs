//! Reads the registries' passwords.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::ensure;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use oci_client::secrets::RegistryAuth;

use crate::base::toml::read_text;
use crate::server::redact::Redactor;
use crate::server::sandboxes::settings::Settings;

/// Reads the password of each registry.
pub fn read_passwords(settings: &Settings, redactor: &Redactor) -> anyhow::Result<BTreeMap<String, RegistryAuth>> {
    let files =
        settings.sandboxes.registries.iter().filter_map(|(name, listed)| Some((name, listed.auth_file.as_ref()?)));
    files.map(|(name, file)| Ok((name.0.clone(), read_password(file, redactor)?))).collect()
}

fn read_password(file: &Path, redactor: &Redactor) -> anyhow::Result<RegistryAuth> {
    let text = read_text(file)?;
    let line = text.trim();
    let (user, password) = line.split_once(':').unwrap_or_default();
    // A line that starts with a brace is JSON, such as Docker's config.json.
    ensure!(
        !user.is_empty() && !password.is_empty() && !line.starts_with('{') && !line.contains(char::is_control),
        "{} must hold user:password, on one line",
        file.display()
    );
    redactor.add(password);
    redactor.add(&STANDARD.encode(line));
    Ok(RegistryAuth::Basic(user.into(), password.into()))
}
