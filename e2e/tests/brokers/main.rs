//! Broker processes, driven through the raw protocol.

mod disk_faults;
mod lifecycle;
mod storage;
mod protocol;
mod replication;
