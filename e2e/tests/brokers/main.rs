//! Broker processes, driven through the raw protocol.

mod disk_faults;
mod failover;
mod forming;
mod lifecycle;
mod limits;
mod protocol;
mod quorum;
mod replication;
mod storage;
mod limits;
