//! The chart, the operator and brokers on the local Kubernetes.

mod attach;
mod certificates;
mod demo;
mod faults;
mod main_job;
mod monitoring;
mod operator;
mod plans;
mod plugin;
mod restarts;
mod scaling;
mod schema;
mod secrets;
mod security;
mod sidecar;
mod stock;
