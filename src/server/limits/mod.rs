//! What each client, link or source may use.

pub mod quota;
pub mod reservation;
pub mod semaphores;
pub mod throttle;
