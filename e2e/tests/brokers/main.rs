//! Broker processes, driven through the raw protocol.

mod admin;
mod differential;
mod disk_faults;
mod failover;
mod forming;
mod lifecycle;
mod limits;
mod groups;
mod lifecycle;
mod member;
mod storage;
mod protocol;
mod quorum;
mod replication;
mod storage;
