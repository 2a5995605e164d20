//! The log through its public API, on the disk in memory unless a test says otherwise.
#![allow(clippy::unwrap_used)]

mod appends;
mod batches;
mod clocks;
mod compaction;
mod damage;
mod journal;
mod model;
mod recovery;
mod retention;
mod retries;
mod support;
mod table_model;
mod transactions;
