//! The chart, the operator and brokers on the local Kubernetes.
