//! Runs Python and JavaScript, as a program of its own or as a cell of a session.

mod driver;
mod made;
mod program;
mod run;
mod session;

pub use run::Code;
