//! Where replicas should be, which steps come next, and whether a broker may stop.
