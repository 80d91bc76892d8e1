//! Sandboxes' files on this host: plain directories at first, and overlays of shared layers once they need those.
//!
//! The runner makes, moves and removes whole directories, and never opens a file inside: it would follow the sandbox's
//! links. What has to look inside runs in the helper.

mod collection;
mod freed;
mod helper;
mod images;
mod layers;
mod part;
mod quota;
mod reserve;
mod stack;
mod volume;

pub use helper::measure_directory;
pub use images::Images;
pub use layers::Layers;
pub use part::Part;
pub use volume::LocalVolume;
