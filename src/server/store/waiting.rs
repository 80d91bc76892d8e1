//! The owner's stops that the database had no room for. Each is an empty file, which needs no block, and which every
//! process sees at once. For a disk that has run out of inodes too, there are spare files to rename.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use crate::base::crypto::sha256;
use crate::base::encoding::hex;
use crate::base::fs::create_private_directory;

const SPARES: usize = 32;

#[derive(Clone)]
pub struct WaitingStops(PathBuf);

#[derive(Clone, PartialEq)]
pub enum Stop {
    Pause,
    /// Revokes the client whose id has this hash. An id can be a URL, and so cannot be a file's name.
    Client(String),
    /// Ends the link with this id.
    Link(String),
}

impl Stop {
    pub fn client(id: &str) -> Self {
        Self::Client(hex(sha256(id).split_at(16).0))
    }

    fn file_name(&self) -> String {
        match self {
            Self::Pause => "pause".into(),
            Self::Client(hash) => format!("client-{hash}"),
            Self::Link(id) => format!("link-{id}"),
        }
    }

    fn parse(file_name: &str) -> Option<Self> {
        match file_name.split_once('-') {
            Some(("client", hash)) => Some(Self::Client(hash.into())),
            Some(("link", id)) => Some(Self::Link(id.into())),
            _ => (file_name == "pause").then_some(Self::Pause),
        }
    }
}

impl WaitingStops {
    pub fn new(state_dir: &Path) -> Self {
        Self(state_dir.join("stops"))
    }

    pub fn make_spares(&self) -> io::Result<()> {
        create_private_directory(&self.0)?;
        self.spares().filter(|spare| !spare.exists()).try_for_each(|spare| File::create(spare).map(drop))
    }

    pub fn add(&self, stop: &Stop) -> io::Result<()> {
        let file = self.0.join(stop.file_name());
        File::create(&file).map(drop).or_else(|error| {
            let spare = self.spares().find(|spare| spare.exists()).ok_or(error)?;
            std::fs::rename(spare, file)
        })
    }

    pub fn has(&self, stop: &Stop) -> bool {
        self.0.join(stop.file_name()).exists()
    }

    pub fn all(&self) -> Vec<Stop> {
        let entries = self.0.read_dir().into_iter().flatten().flatten();
        entries.filter_map(|entry| Stop::parse(entry.file_name().to_str()?)).collect()
    }

    /// Returns whether it was still there. Another process may have removed it.
    pub fn remove(&self, stop: &Stop) -> io::Result<bool> {
        match std::fs::remove_file(self.0.join(stop.file_name())) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
            removed => removed.map(|()| true),
        }
    }

    fn spares(&self) -> impl Iterator<Item = PathBuf> {
        (0..SPARES).map(|number| self.0.join(format!("spare-{number}")))
    }
}
