//! The chart, the operator and brokers on the local Kubernetes.

mod faults;
mod main_job;
mod stock;
