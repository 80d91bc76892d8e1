//! The layers that may be removed once no stack has them: those that a deletion, a restore or a merge has let go, and
//! new ones that have yet to be put into a stack. Any other layer is kept, even if nothing is known to need it.
//!
//! Each has an empty file beside it, so that the next runner finishes the removal after a crash.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::path::PathBuf;

use parking_lot::Mutex;

use super::stack::LayerId;

const PREFIX: &str = ".freed-";

pub struct Freed {
    directory: PathBuf,
    ids: Mutex<BTreeSet<LayerId>>,
}

impl Freed {
    /// `names` are the entries of the layers' directory.
    pub fn new(directory: PathBuf, names: &[String]) -> Self {
        let ids = names.iter().filter_map(|name| LayerId::try_from(name.strip_prefix(PREFIX)?.to_owned()).ok());
        Self { directory, ids: Mutex::new(ids.collect()) }
    }

    pub fn all(&self) -> BTreeSet<LayerId> {
        self.ids.lock().clone()
    }

    /// This works on a full disk too. A crash may then leave the layer behind, and `doctor` names it.
    pub fn add(&self, id: &LayerId) {
        if self.ids.lock().insert(id.clone())
            && let Err(error) = std::fs::create_dir_all(&self.directory).and_then(|()| File::create(self.file(id)))
        {
            tracing::debug!("the layer {} is not marked as freed: {error}", id.as_str());
        }
    }

    pub fn remove(&self, id: &LayerId) -> io::Result<()> {
        if !self.ids.lock().remove(id) {
            return Ok(());
        }
        match std::fs::remove_file(self.file(id)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            removed => removed,
        }
    }

    fn file(&self, id: &LayerId) -> PathBuf {
        self.directory.join(format!("{PREFIX}{}", id.as_str()))
    }
}
