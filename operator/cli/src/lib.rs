//! A kubectl plugin that shows, plans and moves a Kafka cluster's replicas.
