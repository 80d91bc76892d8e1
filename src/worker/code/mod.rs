//! Runs Python and JavaScript, as a program of its own or as a cell of a session.
//!
//! The drivers depend on no package. The Node drivers parse code with Node's own parser, through `--expose-internals`.
//! They rewrite a cell instead of running it in the inspector's REPL mode: that mode has no `import`, rejects a name
//! that is declared again as another kind, and lets a cell's `const process` hide the global from every module.

mod driver;
mod made;
mod program;
mod run;
mod session;

pub use run::Code;
