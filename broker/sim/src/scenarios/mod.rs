//! Known ways to lose data or stop serving, each played step by step.
//!
//! The checker watches a scenario as it does a random run. A scenario's own assertions show that it
//! reached the dangerous moment, and what came of it.

mod backups;
mod disks;
mod elections;
mod failover;
mod replica_manager;
mod replication;
mod sessions;
mod stage;
mod tiered_stage;
mod tiering;
mod transactions;
mod upkeep;

use crate::world::World;

/// A name, and a function that returns its world when it is done.
pub type Scenario = (&'static str, fn() -> World);

/// Lists functions under their names.
macro_rules! scenarios {
    ($($name:ident),* $(,)?) => { &[$((stringify!($name), $name)),*] };
}
use scenarios;

pub fn all() -> impl Iterator<Item = Scenario> + Send {
    let modules = [
        replication::ALL,
        elections::ALL,
        transactions::ALL,
        sessions::ALL,
        replica_manager::ALL,
        failover::ALL,
        disks::ALL,
        upkeep::ALL,
        tiering::ALL,
        backups::ALL,
    ];
    modules.into_iter().flatten().copied()
}
