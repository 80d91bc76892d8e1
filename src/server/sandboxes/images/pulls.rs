//! Decides whether an image has to be pulled, and pulls each once, however many calls want it.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use oci_client::secrets::RegistryAuth;
use parking_lot::Mutex;
use url::Url;

use super::passwords::read_passwords;
use super::registry::{Description, Registry};
use crate::base::address::AddressRule;
use crate::base::text::list;
use crate::protocol::error::{Error, Kind, Result};
use crate::protocol::image::{FindImage, Image, ImageId, ImportImage};
use crate::protocol::stream::Stream;
use crate::server::limits::deadline::Deadline;
use crate::server::limits::semaphores::Semaphores;
use crate::server::redact::Redactor;
use crate::server::sandboxes::settings::Settings;
use crate::server::sandboxes::settings::image_name::ImageName;
use crate::server::sandboxes::shared_task::{self, SharedTask};
use crate::server::store::Store;
use crate::server::workspaces::runner::client::Runner;

const MAX_AT_ONCE: usize = 3;
/// With this limit, a registry that stalls leaves room for the others.
const MAX_OF_ONE_REGISTRY: usize = 2;
/// Counting those that wait for their turn.
const MAX_PULLS: usize = 10;
/// The time limit for one pull, including its wait for its turn.
const PULL_TIME: Duration = Duration::from_secs(3600);
/// How long the registry may take to say what a name stands for.
const LOOKUP_TIME: Duration = Duration::from_secs(25);
/// The shorter time for a lookup where there is a stored image to fall back on.
const CHECK_TIME: Duration = Duration::from_secs(5);

pub struct Images {
    settings: Arc<Settings>,
    runner: Arc<Runner>,
    store: Store,
    /// The password of each registry.
    passwords: BTreeMap<String, RegistryAuth>,
    pulls: Mutex<HashMap<ImageId, SharedTask<()>>>,
    running: Semaphores,
    /// The digest that its registry last gave for each name, and when.
    checked: Mutex<HashMap<String, (String, Instant)>>,
}

/// An image that is stored, or that can be pulled.
pub struct Wanted {
    pub image: Image,
    /// Why the stored image is used although the registry has not confirmed it.
    pub note: Option<String>,
    source: Option<(Registry, Description)>,
}

impl Images {
    pub fn open(
        settings: Arc<Settings>,
        runner: Arc<Runner>,
        store: Store,
        redactor: &Redactor,
    ) -> anyhow::Result<Arc<Self>> {
        let passwords = read_passwords(&settings, redactor)?;
        Ok(Arc::new(Self {
            settings,
            runner,
            store,
            passwords,
            pulls: Mutex::default(),
            running: Semaphores::default(),
            checked: Mutex::default(),
        }))
    }

    /// A name from a client, if the owner allows it.
    pub fn allowed(&self, name: &str) -> Result<ImageName> {
        let name = ImageName::try_from(name.to_owned()).map_err(|reason| Error::invalid(format!("{reason}.")))?;
        let patterns = &self.settings.sandboxes.images;
        if !patterns.iter().any(|pattern| pattern.covers(&name)) {
            return Err(Error::invalid(format!(
                "The owner does not allow the image {name}. The setting is sandboxes.images, and it allows: {}.",
                list(patterns.iter().map(ToString::to_string))
            )));
        }
        Ok(name)
    }

    /// Asks the registry, unless the image is stored, and its name has a digest or has just been asked about.
    pub async fn find(&self, name: &ImageName, deadline: Deadline) -> Result<Wanted> {
        let stored = self.runner.ask(&FindImage(name.to_string()), deadline).await?;
        let as_stored = |image, note| Wanted { image, note, source: None };
        let max_age = Duration::from_secs(self.settings.sandboxes.image_check_seconds.0 as u64);
        self.checked.lock().retain(|_, (_, time)| time.elapsed() < max_age);
        let checked = self.checked.lock().get(&name.to_string()).map(|(digest, _)| digest.clone());
        // A copy that has lost its owners or its command serves only while the registry is down.
        let has_owners = !self.runner.has_one_user().await;
        let whole = stored.as_ref().filter(|image| image.start.is_some() && image.has_owners == has_owners);
        if let Some(image) = whole.filter(|image| name.0.digest().is_some() || checked == Some(image.digest.clone())) {
            return Ok(as_stored(image.clone(), None));
        }
        let check = async {
            let registry = self.registry(name).await?;
            let is_current = match whole {
                Some(image) => registry.digest().await.is_ok_and(|digest| digest == image.digest),
                None => false,
            };
            Ok((registry, is_current))
        };
        let lookup = async {
            let max_wait = if stored.is_some() { CHECK_TIME } else { LOOKUP_TIME };
            let (registry, is_current) =
                deadline.within(max_wait).limit(check).await.unwrap_or_else(|| Err(silent()))?;
            if is_current && let Some(image) = whole {
                return Ok(as_stored(image.clone(), None));
            }
            let description = registry.describe(has_owners).await?;
            Ok(Wanted { image: description.import.image.clone(), note: None, source: Some((registry, description)) })
        };
        match (deadline.within(LOOKUP_TIME).limit(lookup).await.unwrap_or_else(|| Err(silent())), stored.clone()) {
            (Err(error), Some(image)) if matches!(error.kind, Kind::Unavailable | Kind::Limit { .. }) => {
                let note = format!("It has the stored copy of its image, which may be out of date: {error}");
                Ok(as_stored(image, Some(note)))
            }
            (Err(error), _) => Err(not_pulled(&name.to_string(), error)),
            (Ok(found), _) => {
                self.checked.lock().insert(name.to_string(), (found.image.digest.clone(), Instant::now()));
                Ok(found)
            }
        }
    }

    /// Returns once the runner has it. The pull goes on if this is dropped.
    pub async fn pull(self: &Arc<Self>, wanted: Wanted) -> Result<()> {
        let Wanted { image, source: Some((registry, description)), .. } = wanted else { return Ok(()) };
        let naming = ImportImage { image: image.clone(), layers: Vec::new() };
        let (pull, is_shared) = {
            let mut pulls = self.pulls.lock();
            if pulls.len() >= MAX_PULLS && !pulls.contains_key(&image.id) {
                return Err(Error::retry_after(
                    60,
                    format!("{MAX_PULLS} images are being pulled, which is the limit."),
                ));
            }
            let is_shared = pulls.contains_key(&image.id);
            let begin = || shared_task::spawn(self.clone().run(registry, description));
            (pulls.entry(image.id.clone()).or_insert_with(begin).clone(), is_shared)
        };
        pull.await.map_err(|error| not_pulled(&image.name, error))?;
        // That pull may have been for another name of the same image. The layers are there now, so this only adds ours.
        if is_shared {
            self.runner.begin(&naming, Deadline::usual()).await?;
        }
        Ok(())
    }

    async fn run(self: Arc<Self>, registry: Registry, description: Description) -> Result<()> {
        let Image { name, digest, id, .. } = &description.import.image;
        let late = || Err(Error::unavailable("That took over an hour."));
        let pulled = Deadline::after(PULL_TIME).limit(self.send(&registry, &description)).await.unwrap_or_else(late);
        match &pulled {
            Ok(()) => tracing::info!("pulled the image {name}, at {digest}"),
            Err(error) => tracing::warn!("the image {name} was not pulled: {error}"),
        }
        self.pulls.lock().remove(id);
        pulled
    }

    async fn send(&self, registry: &Registry, Description { import, digests }: &Description) -> Result<()> {
        let max_mb = self.settings.sandboxes.max_image_mb.0 as u64;
        if import.layers.iter().map(|layer| layer.bytes).sum::<u64>() > max_mb << 20 {
            return Err(Error::limit(format!(
                "It is over {max_mb} MB. Use a smaller image, or have the owner raise sandboxes.max_image_mb."
            )));
        }
        let _running = self.running.acquire(&[(registry.host(), MAX_OF_ONE_REGISTRY), ("", MAX_AT_ONCE)]).await;
        if self.store.is_paused() {
            return Err(Error::unavailable("The owner stopped that."));
        }
        let (is_needed, mut stream) = self.runner.begin(import, Deadline::usual()).await?;
        if !is_needed {
            return Ok(());
        }
        let sent = send_layers(registry, import, digests, &mut stream).await;
        // After a failure, the layers end too early, and the runner's reply comes once it has removed what it has.
        // If the stream is broken, reading that reply fails too.
        let _ = stream.writer.finish();
        sent.and(runners_reply(&mut stream).await)
    }

    async fn registry(&self, ImageName(reference): &ImageName) -> Result<Registry> {
        let owner = &self.settings.sandboxes;
        let name = reference.registry();
        let listed = owner.registries.iter().find(|(listed, _)| listed.0 == name).map(|(_, registry)| registry);
        let mut private_hosts = owner.private_hosts.clone();
        private_hosts.extend(listed.iter().flat_map(|registry| registry.private_hosts.clone()));
        let mut templates = owner.templates.values().filter_map(|template| template.image.as_ref());
        let is_named = listed.is_some()
            || owner.images.iter().any(|pattern| pattern.names(name))
            || templates.any(|image| image.0.registry() == name);
        // A registry that the owner has named may be at a private address.
        if is_named && let Ok(url) = Url::parse(&format!("https://{name}")) {
            let host = url.host_str().unwrap_or_default();
            let ports = url.port().map_or(vec![443, 80], |port| vec![port]);
            private_hosts.extend(ports.into_iter().map(|port| format!("{host}:{port}")));
        }
        let rules = AddressRule { private_hosts, allow_documentation_addresses: owner.allow_documentation_addresses };
        let auth = self.passwords.get(name).cloned().unwrap_or(RegistryAuth::Anonymous);
        Registry::open(reference.clone(), auth, rules).await
    }
}

/// Each piece is held back until the next has come. So a layer is never complete before its digest has been checked.
async fn send_layers(registry: &Registry, import: &ImportImage, digests: &[String], stream: &mut Stream) -> Result<()> {
    for (layer, digest) in import.layers.iter().zip(digests) {
        let Some(blob) = unless_abandoned(stream, registry.blob(digest, layer.bytes)).await else {
            return runners_reply(stream).await;
        };
        let mut blob = blob?;
        let mut held = Bytes::new();
        let mut has_ended = false;
        while !has_ended && let Some(next) = unless_abandoned(stream, blob.next()).await.transpose()? {
            has_ended = next.is_none();
            if next.as_ref().is_some_and(Bytes::is_empty) {
                continue;
            }
            if stream.writer.write(std::mem::replace(&mut held, next.unwrap_or_default())).await.is_err() {
                break;
            }
        }
        if !has_ended {
            let reply = runners_reply(stream).await;
            // If the layer cannot be unpacked, the rest is read too: a wrong digest would be the better explanation.
            while reply.as_ref().is_err_and(|error| error.kind == Kind::Invalid) && blob.next().await?.is_some() {}
            return reply;
        }
    }
    Ok(())
}

/// `None` if the runner stops listening first.
async fn unless_abandoned<T>(stream: &mut Stream, work: impl Future<Output = T>) -> Option<T> {
    tokio::select! {
        biased;
        done = work => Some(done),
        () = stream.writer.abandoned() => None,
    }
}

async fn runners_reply(stream: &mut Stream) -> Result<()> {
    stream.reply_to::<ImportImage>().await.map(drop).map_err(|error| match error.kind {
        Kind::OutcomeUnknown => Error::unavailable("The runner was lost meanwhile. Try again."),
        _ => error,
    })
}

fn not_pulled(name: &str, error: Error) -> Error {
    error.prefix(&format!("The image {name} cannot be pulled."))
}

fn silent() -> Error {
    Error::unavailable("Its registry does not answer.")
}
