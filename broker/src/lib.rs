//! A replicated log that speaks Kafka's protocol.
