//! The chart, the operator and brokers on the local Kubernetes.

mod demo;
mod faults;
mod main_job;
mod operator;
mod plans;
mod plugin;
mod restarts;
mod scaling;
mod schema;
mod sidecar;
mod stock;
