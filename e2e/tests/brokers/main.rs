//! Broker processes, driven through the raw protocol.

mod admin;
mod bad_disks;
mod clocks;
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
mod nodes;
mod power_cuts;
mod protocol;
mod quorum;
mod replication;
mod restores;
mod security;
mod stalls;
mod storage;
mod tiering;
mod tls;
mod transactions;
mod upgrade;
