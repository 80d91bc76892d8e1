//! What makes a workspace an ordinary Linux machine, standalone and on the appliance alike: its user, its variables,
//! and the settings with which the usual programs install into the home directory, and find the proxy where they must.

mod exit;
mod files;
mod image;
mod pod;
mod user;
mod variables;

pub use exit::Exit;
pub use files::{git_files, node_modules, settings_files, ssh_defaults};
pub use image::{CERTIFICATES, certificates, files_for_images, for_image, image_files, links_for_images};
pub use pod::PodSetup;
pub use user::{HOSTNAME, User, network_files};
pub use variables::{PROXY, SANDBOX_HOME, SETTINGS, Variables, is_own_name, on_host_system, unconfined};
