//! The chart, the operator and brokers on the local Kubernetes.

// Tests start in the order of their names. These run alone, so they come first: later on, they
// would idle a thread until the test beside them had ended.
mod a_backup;
mod accidents;
mod an_outage;
mod an_upgrade;
mod attach;
mod certificates;
mod closed;
mod demo;
mod losses;
mod main_job;
mod monitoring;
mod operator;
mod plans;
mod platforms;
mod plugin;
mod pools;
mod prometheus;
mod restarts;
mod scaling;
mod schema;
mod secrets;
mod security;
mod sidecar;
mod spreading;
mod stock;
mod topics;
mod volumes;
