//! Broker processes, driven through the raw protocol.

mod lifecycle;
