//! Broker processes, driven through the raw protocol.

mod admin;
mod differential;
mod disk_faults;
mod external;
mod failover;
mod forming;
mod groups;
mod lifecycle;
mod limits;
mod member;
mod monitoring;
mod protocol;
mod quorum;
mod replication;
mod security;
mod storage;
mod tls;
mod transactions;
