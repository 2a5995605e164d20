//! Kafka's frames, bounded decoding, client connections, SCRAM and TLS.
