//! What each client, link or source may use.

pub mod deadline;
pub mod reservation;
pub mod semaphores;
pub mod throttle;
