//! Runs KafkaClusters on Kubernetes, and keeps their replicas and leaders where PartitionPlans say.
