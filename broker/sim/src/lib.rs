//! The broker's metadata, replication and log code on a faulty network and disk.
