//! What the decisions about a cluster are made from: Kubernetes' side, and Kafka's.

use std::collections::{BTreeMap, BTreeSet};

use evenkeel_planner::{BrokerId, Gate};

use super::pod_state::PodState;

/// Every broker that exists, as Kubernetes has it.
pub type Brokers = BTreeMap<BrokerId, Broker>;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Broker {
    pub pod: PodState,
    pub claim: ClaimState,
    /// `None` until it has been let start; empty if its node has no rack.
    pub rack: Option<String>,
    /// The node of its pod, or else of its last pod.
    pub node: Option<String>,
    pub leaving: Option<Leaving>,
}

impl Broker {
    /// Whether its claim is deleted and only its pod holds it, so that a restart would lose its data.
    pub fn pod_holds_deleted_claim(&self) -> bool {
        self.claim == ClaimState::Terminating && self.pod.is_present()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ClaimState {
    #[default]
    Missing,
    Present,
    Terminating,
}

/// How far a broker has got in leaving. It is kept on the claim, so it outlasts the operator.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Leaving {
    /// It may be cordoned. It keeps its pod, and a changed spec may still keep it.
    Draining,
    /// It was seen empty and without a vote, and its pod does not return.
    Stopping,
}

impl Leaving {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Draining => "draining",
            Self::Stopping => "stopping",
        }
    }

    pub fn parse(text: &str) -> Option<Self> {
        [Self::Draining, Self::Stopping].into_iter().find(|phase| phase.as_str() == text)
    }
}

/// The cluster as its brokers describe it.
#[derive(Clone, Debug, Default)]
pub struct View {
    /// Those that are registered or named in a replica list.
    pub brokers: BTreeMap<BrokerId, Member>,
    pub controller: Option<BrokerId>,
    /// `None` if the quorum could not be read.
    pub voters: Option<BTreeSet<BrokerId>>,
    /// Every live broker answered, and all said the same.
    pub agreed: bool,
}

#[derive(Clone, Debug)]
pub struct Member {
    pub up: bool,
    pub replicas: usize,
    /// Whether it may stop now.
    pub gate: Gate,
}

impl View {
    pub fn is_up(&self, id: BrokerId) -> bool {
        self.brokers.get(&id).is_some_and(|member| member.up)
    }
}

#[cfg(test)]
impl Broker {
    pub fn ready() -> Self {
        Self {
            pod: PodState::Ready,
            claim: ClaimState::Present,
            rack: Some(String::new()),
            node: None,
            leaving: None,
        }
    }
}

/// `count` ready, empty brokers; all vote, any may stop, and 0 is the controller.
#[cfg(test)]
pub fn healthy(count: BrokerId) -> (Brokers, View) {
    let member = Member { up: true, replicas: 0, gate: Gate::Open { unprotected: None } };
    let view = View {
        brokers: (0..count).map(|id| (id, member.clone())).collect(),
        controller: Some(0),
        voters: Some((0..count).collect()),
        agreed: true,
    };
    ((0..count).map(|id| (id, Broker::ready())).collect(), view)
}
