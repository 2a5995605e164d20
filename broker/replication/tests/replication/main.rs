//! Three replicas of one partition, wired together by hand. The test plays the controller.

mod commits;
mod compaction;
mod divergence;
mod durability;
mod group;
mod handover;
mod isr;
mod transactions;
