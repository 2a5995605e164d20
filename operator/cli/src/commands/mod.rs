//! One module for each command, with its options.

pub mod apply;
pub mod elect;
pub mod export;
pub mod import;
pub mod plan;
pub mod recover;
pub mod snapshot;
pub mod status;
pub mod undo;
pub mod watch;
