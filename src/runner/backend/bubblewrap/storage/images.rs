//! The stored images. Each is one layer, and `images.json` has the names under which they were pulled.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures_util::TryStreamExt;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::io::AsyncWriteExt;
use tokio::sync::Notify;

use super::helper::Helper;
use super::layers::{Hold, Layers};
use super::stack::{LayerId, read_json};
use crate::base::disk::space;
use crate::base::fs::replace_file;
use crate::base::time::{Time, now};
use crate::protocol::error::{Error, Result};
use crate::protocol::image::{Image, ImageId, ImportImage};
use crate::protocol::runner::SandboxSettings;
use crate::protocol::stream::Stream;
use crate::runner::helper::{Order, Unpack};
use crate::runner::machine;

const FILE: &str = "images.json";
const MAX_NAMES: usize = 500;
/// When the disk is short, an unused image goes after this long. A sandbox that is being made may need it until then.
const GRACE_SECONDS: Time = 60;
/// A server that sends nothing for this long has hung.
const STALL: Duration = Duration::from_secs(120);

pub struct Images {
    layers: Arc<Layers>,
    named: Mutex<BTreeMap<String, Named>>,
    /// The bytes so far and in all, for each image that is being imported.
    progress: Mutex<HashMap<ImageId, (u64, u64)>>,
    cancelled: Notify,
}

struct Named {
    stored: Stored,
    _hold: Hold,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    image: Image,
    last_use: Time,
}

impl Images {
    /// The list of names is a cache: without it, an image is found again by its id when it is next pulled.
    pub fn load(layers: Arc<Layers>) -> Self {
        let images = Self { layers, named: Mutex::default(), progress: Mutex::default(), cancelled: Notify::new() };
        let stored: Vec<Stored> = match read_json(&images.file()) {
            Ok(stored) => stored.unwrap_or_default(),
            Err(error) => {
                tracing::warn!("the list of images cannot be read, so they will be pulled again: {error}");
                Vec::new()
            }
        };
        *images.named.lock() = stored.into_iter().map(|stored| images.named(stored)).collect();
        images
    }

    pub fn find(&self, name: &str, now: Time) -> Option<Image> {
        let mut named = self.named.lock();
        let stored = &mut named.get_mut(name).filter(|found| self.has(&found.stored.image.id))?.stored;
        let image = stored.image.clone();
        let before = std::mem::replace(&mut stored.last_use, now);
        if now - before > GRACE_SECONDS {
            self.save(&named);
        }
        Some(image)
    }

    /// How far the pull of an image is, unless that is stored.
    pub fn progress(&self, image: &Image) -> Option<String> {
        let megabytes = |bytes| bytes as f64 / f64::from(1 << 20);
        if self.has(&image.id) {
            return None;
        }
        match self.progress.lock().get(&image.id) {
            Some(&(done, all)) => {
                Some(format!("pulling {}: {:.1} of {:.1} MB", image.name, megabytes(done), megabytes(all)))
            }
            None => Some(format!("waiting to pull {}", image.name)),
        }
    }

    /// Stores the image under its name. Its layers are read from `stream`, unless it is stored already.
    pub async fn import(&self, request: ImportImage, settings: &SandboxSettings, mut stream: Stream) {
        let hold = self.layers.hold(LayerId::of_image(&request.image.id));
        let mut stored = Ok(());
        if !self.has(&request.image.id) {
            stored = self.receive(&request, settings, &mut stream).await;
            self.progress.lock().remove(&request.image.id);
        }
        if stored.is_ok() {
            let (name, entry) = self.named(Stored { image: request.image, last_use: now() });
            let mut named = self.named.lock();
            named.insert(name, entry);
            if named.len() > MAX_NAMES {
                let oldest = named.iter().min_by_key(|(_, entry)| entry.stored.last_use).map(|(name, _)| name.clone());
                named.remove(&oldest.unwrap_or_default());
            }
            self.save(&named);
        }
        drop(hold);
        // What a failure has left goes, and so does the image that had this name before.
        self.layers.collect().await;
        stream.answer::<ImportImage>(stored.map(|()| false));
    }

    /// Ends all imports, for the owner's Pause.
    pub fn cancel_imports(&self) {
        self.cancelled.notify_waiters();
    }

    /// Removes those that no sandbox has used for a while.
    pub fn tidy(&self, in_use: impl FnOnce() -> Vec<ImageId>, settings: &SandboxSettings, now: Time) {
        if self.named.lock().is_empty() {
            return;
        }
        let is_short = space(&self.layers.root).is_ok_and(|disk| disk.free < 2 * settings.floor(disk.total));
        let max_age = settings.unused_image_seconds.min(if is_short { GRACE_SECONDS } else { Time::MAX });
        let in_use = in_use();
        let mut named = self.named.lock();
        let before = named.len();
        named.retain(|name, Named { stored, .. }| {
            if in_use.contains(&stored.image.id) {
                stored.last_use = now;
            }
            let stays = now - stored.last_use <= max_age;
            if !stays {
                tracing::info!("removed the image {name}: it was not used for {max_age} s");
            }
            stays
        });
        if named.len() < before {
            self.save(&named);
            self.layers.collect_later();
        }
    }

    async fn receive(&self, request: &ImportImage, settings: &SandboxSettings, stream: &mut Stream) -> Result<()> {
        let cannot_store = |error: io::Error| Error::unavailable(format!("It cannot be stored: {error}."));
        let cut_off = || Error::unavailable("Its transfer was cut off.");
        let cancelled = self.cancelled.notified();
        let staging = self.layers.new_layer();
        let directory = self.layers.path(&staging.id);
        std::fs::create_dir_all(&directory).map_err(cannot_store)?;
        let order = Order::Unpack(Unpack {
            layers: request.layers.clone(),
            keeps_owners: request.image.has_owners,
            max_mb: settings.max_image_mb,
            floor: self.layers.floor(),
            files: machine::files_for_images(),
            links: machine::links_for_images(),
        });
        let (helper, mut input) = Helper::start(self.layers.helper(&directory)?, &order).await?;
        stream.proceed::<ImportImage>(true).map_err(|_| cut_off())?;

        let mut done = 0;
        let all = request.layers.iter().map(|layer| layer.bytes).sum();
        let transfer = async {
            loop {
                self.progress.lock().insert(request.image.id.clone(), (done, all));
                match tokio::time::timeout(STALL, stream.reader.try_next()).await {
                    Ok(Ok(Some(bytes))) if input.write_all(&bytes).await.is_ok() => done += bytes.len() as u64,
                    Ok(Ok(None)) => break done == all,
                    _ => break false,
                }
            }
        };
        let is_whole = tokio::select! {
            is_whole = transfer => Some(is_whole),
            () = cancelled => None,
        };
        // Its files can be removed only once it has ended.
        drop(input);
        let unpacked = helper.result::<()>().await;
        let is_whole = is_whole.ok_or_else(|| Error::unavailable("The owner stopped that."))?;
        unpacked?;
        if !is_whole {
            return Err(cut_off());
        }
        match std::fs::rename(&directory, self.layers.path(&LayerId::of_image(&request.image.id))) {
            // Another server has pulled it meanwhile.
            Err(_) if self.has(&request.image.id) => Ok(()),
            moved => moved.map_err(cannot_store),
        }
    }

    fn has(&self, id: &ImageId) -> bool {
        self.layers.path(&LayerId::of_image(id)).exists()
    }

    fn named(&self, stored: Stored) -> (String, Named) {
        let _hold = self.layers.hold(LayerId::of_image(&stored.image.id));
        (stored.image.name.clone(), Named { stored, _hold })
    }

    fn save(&self, named: &BTreeMap<String, Named>) {
        let stored: Vec<&Stored> = named.values().map(|entry| &entry.stored).collect();
        let saved = serde_json::to_vec(&stored).map_err(io::Error::from);
        if let Err(error) = saved.and_then(|content| replace_file(&self.file(), &content)) {
            tracing::warn!("the list of images cannot be saved: {error}");
        }
    }

    fn file(&self) -> PathBuf {
        self.layers.directory().join(FILE)
    }
}
