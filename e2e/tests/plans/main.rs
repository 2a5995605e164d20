//! Plans carried out on Evenkeel's brokers and on Apache Kafka's, without Kubernetes.
