//! Reconciles a KafkaCluster. `reconcile` has the order of a pass, and `executor` carries out what
//! [`evenkeel_planner::pods`] decides about pods.

mod addresses;
mod admission;
mod api;
mod backup;
mod broker_pods;
mod claims;
mod config;
mod executor;
mod expose;
mod format_level;
mod healing;
mod kafka;
mod loss;
mod names;
mod nodes;
mod objects;
mod pass;
mod pod;
mod pod_state;
mod provision;
mod provisioner;
mod quorum;
mod readiness;
mod reconcile;
mod security;
mod spread;
mod status;
mod stop;
mod volumes;

pub use reconcile::Reconciler;
