//! What passes between the gate and a helper.
//!
//! The gate sends a JSON line, then the step's input if it has one. The helper sends frames: a kind, a 4-byte length,
//! and output or the ending. Both are the same program, so neither knows any other version of this.

use serde::{Deserialize, Serialize};

use crate::gate::leftovers::Family;
use crate::gate::step::Step;

pub const OUTPUT: u8 = b'o';
/// The names of the processes that a successful command left, and that end with its helper's unit.
pub const ENDED: u8 = b'k';
pub const ENDING: u8 = b'e';
pub const MAX_FRAME: u32 = 1 << 20;

/// The gate's request to a helper.
#[derive(Serialize, Deserialize)]
pub struct Order {
    pub target: String,
    pub step: Step,
    /// The size of the commit's archive, which follows.
    pub archive_bytes: u64,
    /// Marks the step's processes, so that the gate can find them later.
    pub family: Option<Family>,
    pub source: Option<SourceOrder>,
}

/// Where a commit is unpacked.
#[derive(Clone, Serialize, Deserialize)]
pub struct SourceOrder {
    pub name: String,
    /// The other directories that must stay.
    pub keep: Vec<String>,
    /// The directory is there from an earlier deploy of this commit.
    pub is_reused: bool,
}

impl Order {
    pub fn new(target: &str, step: Step) -> Self {
        Self { target: target.into(), step, archive_bytes: 0, family: None, source: None }
    }
}
