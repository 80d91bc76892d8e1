//! The runner's helper: a short process that measures, copies or unpacks the files of sandboxes and images.
//!
//! It runs under bubblewrap, as root of a user namespace, so that no file's mode or owner stops it. Its working directory is all
//! that it can change. It reads an [`Order`] from the first line of its input, and prints the result.

mod flatten;
mod measure;
mod tree;
mod unpack;

use std::io::{self, BufRead};
use std::os::unix::fs::{MetadataExt, lchown};
use std::path::PathBuf;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::{Deserialize, Serialize};

use crate::protocol::error::{Error, Result};
pub use flatten::Flatten;
pub use measure::{Measure, Measured};
pub use unpack::Unpack;

/// Where the helper is shown an overlay, for [`Order::TryOverlay`].
pub const OVERLAY: &str = "/overlay";
const MAX_MEMORY: u64 = 2 << 30;

#[derive(Serialize, Deserialize)]
pub enum Order {
    Measure(Measure),
    Flatten(Flatten),
    /// The layers follow the order.
    Unpack(Unpack),
    /// Gives a directory the owner and the group of another.
    CopyOwner {
        from: PathBuf,
        to: PathBuf,
    },
    /// Replaces the lower layer's directory of this name. That fails on a file system without extended attributes.
    TryOverlay(String),
}

pub fn main() -> anyhow::Result<()> {
    // An archive chooses how much of its headers is kept in memory.
    setrlimit(Resource::Data, Rlimit { current: Some(MAX_MEMORY), maximum: Some(MAX_MEMORY) })?;
    let descriptors = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: descriptors, maximum: descriptors })?;

    let mut input = io::stdin().lock();
    let mut line = String::new();
    input.read_line(&mut line)?;
    match serde_json::from_str(&line)? {
        Order::Measure(measure) => print(measure.run().map_err(|error| failure("measured", &error))),
        Order::Flatten(flatten) => print(flatten.run().map_err(|error| failure("copied", &error))),
        Order::Unpack(unpack) => print(unpack.run(input)),
        Order::CopyOwner { from, to } => {
            let given = from.symlink_metadata().and_then(|model| lchown(to, Some(model.uid()), Some(model.gid())));
            print(given.map_err(|error| failure("given their owner", &error)))
        }
        Order::TryOverlay(name) => {
            let directory = format!("{OVERLAY}/{name}");
            let replaced = std::fs::remove_dir_all(&directory).and_then(|()| std::fs::create_dir(&directory));
            print(replaced.map_err(|error| failure("replaced", &error)))
        }
    }
}

fn print<T: Serialize>(result: Result<T>) -> anyhow::Result<()> {
    Ok(serde_json::to_writer(io::stdout(), &result)?)
}

fn failure(verb: &str, error: &io::Error) -> Error {
    Error::unavailable(format!("The sandbox's files cannot be {verb}: {error}."))
}
