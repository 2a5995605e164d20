//! Observes a Kafka cluster into a snapshot, and carries out steps on it.
