//! The owner of a broker's disk.
//!
//! Every file of a data directory, Raft's too, is opened through its one [`Volume`]. So the volume
//! sees every call that fails or hangs, keeps the reserve, bounds the open files, and runs the syncs.

mod activity;
mod data_dir;
mod health;
mod monitor;
mod open_files;
mod volume;

pub use data_dir::DataDir;
pub use health::{Failure, Health, Room};
pub use volume::Volume;
