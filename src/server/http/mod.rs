//! HTTP without any route: listening, bodies, forms, the frame of a page, and outgoing requests.

pub mod body;
pub mod client;
pub mod forms;
pub mod headers;
pub mod listen;
pub mod page;
pub mod status;
