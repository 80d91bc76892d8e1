//! `setup`: makes a systemd host what the gate's file needs, as the NixOS module does. It is safe to repeat.

mod host;
mod keys;
mod run;
mod sshd;
mod units;

pub use run::run;
