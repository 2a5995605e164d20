//! The KafkaCluster and PartitionPlan resources.
