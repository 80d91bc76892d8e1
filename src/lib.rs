//! The two programs of mcp-sandbox. `docs/architecture.md` has the map.
//!
//! Each of the four parts exports its `main` alone, so the compiler refuses an import from one into another.
//! They share only `protocol` and `base`. This library exists for the binaries and the fuzz targets, and is not a
//! stable API.

pub mod gate;
#[cfg(feature = "server")]
pub mod runner;
#[cfg(feature = "server")]
pub mod server;
#[cfg(feature = "server")]
pub mod worker;

mod base;
mod protocol;

#[cfg(any(test, feature = "fuzz"))]
#[path = "../fuzz/mod.rs"]
pub mod fuzz;
