//! Builds a broker's pod, and the ConfigMap that it waits for.

mod config_map;
mod manifest;
mod overrides;
mod scheduling;
mod sidecar;
mod template;
#[cfg(test)]
mod tests;

pub use config_map::config_map;
pub use manifest::{USER, manifest};
pub use overrides::Overrides;
pub use scheduling::insist_on_spreading;
pub use template::{PodTemplate, digest};
