//! Tests and benchmarks with real brokers, stock clients, Apache Kafka and Kubernetes.
