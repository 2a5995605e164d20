//! Kafka's rules for first placement and leader imbalance.
