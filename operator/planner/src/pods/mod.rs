//! Every decision about a cluster's pods, as actions whose order is the safety argument.
//!
//! A restart closes the disruption budget, looks at brokers and pods again, and only then deletes.
//! So an eviction is either refused, or seen by that look. In each pass the caller must:
//!
//! 1. Carry out [`provision`], which needs no broker to answer, and then [`decide`].
//! 2. Finish each action, and those that it leads to, before the next; and stop at a failure.
//! 3. Read pods and claims from the API server, never from a cache.
//!
//! It may die between any two actions. What must outlast it is on the claims and in the budget.

mod action;
mod budget;
mod facts;
mod leave;
mod membership;
mod order;
mod roll;
#[cfg(test)]
mod tests;

pub use action::{Action, Deletion, Intent, Notice, ProvisionAction};
pub use budget::Budget;
pub use facts::{
    BrokerView, ClaimState, Drift, Facts, Instance, Instances, Leaving, Membership, PodState,
    PoolSizes, View,
};
pub use membership::membership;
pub use order::{confirm, decide, provision};
