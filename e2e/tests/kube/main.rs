//! The chart, the operator and brokers on the local Kubernetes.

mod demo;
mod faults;
mod main_job;
mod operator;
mod plugin;
mod plans;
mod restarts;
mod scaling;
mod schema;
mod sidecar;
mod stock;
