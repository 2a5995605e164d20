//! What the decisions about pods are made from: Kubernetes' side, and Kafka's.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use crate::{BrokerId, Gate, Observed, may_stop};

/// All that one pass knows.
#[derive(Clone, Debug, Default)]
pub struct Facts {
    /// Has an entry for every id in `membership`.
    pub brokers: Instances,
    pub membership: Membership,
    /// `None` if the brokers did not answer.
    pub view: Option<View>,
    pub drift: BTreeMap<BrokerId, Drift>,
    /// The brokers that this operator has cordoned lately.
    pub cordoned: BTreeSet<BrokerId>,
    /// Whether a claim records the cluster's id.
    pub formed: bool,
    /// Whether the brokers have said which of the spec's settings they take without a restart.
    pub knows_dynamic_config: bool,
    pub template_is_invalid: bool,
    pub suspended: bool,
    /// The leaving brokers that healing has given up.
    pub given_up: BTreeSet<BrokerId>,
    /// Those of them for which no step may be taken now.
    pub paused: BTreeSet<BrokerId>,
}

pub type Instances = BTreeMap<BrokerId, Instance>;

/// A broker as Kubernetes has it: its pod and its claim.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Instance {
    pub pod: PodState,
    pub claim: ClaimState,
    /// `None` until the broker has been let start; empty if its node has no rack.
    pub rack: Option<String>,
    /// The node of its pod, or else of its last pod.
    pub node: Option<String>,
    pub leaving: Option<Leaving>,
    pub pool: Option<String>,
}

impl Instance {
    /// Whether its claim is deleted and only its pod holds it, so that a restart would lose its data.
    pub fn pod_holds_deleted_claim(&self) -> bool {
        self.claim == ClaimState::Terminating && self.pod.is_present()
    }

    /// Whether it has been drained, and gets no new pod.
    pub fn is_stopping(&self) -> bool {
        self.leaving == Some(Leaving::Stopping)
    }
}

/// Where a pod is in its life.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum PodState {
    #[default]
    Missing,
    /// It has been deleted, and its grace period ended this long ago.
    Terminating(Duration),
    /// At this age it has ended or was evicted by its node, and will not run again.
    Finished(Duration),
    /// No node has been found for it.
    Unscheduled {
        age: Duration,
        why: String,
    },
    /// A container can't start, or keeps exiting.
    Failing {
        reason: &'static str,
        message: String,
        broker_running: bool,
    },
    /// It is starting or catching up, or its node has gone quiet.
    Unready {
        age: Duration,
        broker_running: bool,
    },
    Ready,
}

impl PodState {
    /// Whether there is a pod that has not been deleted.
    pub fn is_present(&self) -> bool {
        !matches!(self, Self::Missing | Self::Terminating(_))
    }

    /// Whether, as far as Kubernetes knows, a broker runs in a pod that is to stay.
    pub fn runs_broker(&self) -> bool {
        match self {
            Self::Failing { broker_running, .. } | Self::Unready { broker_running, .. } => {
                *broker_running
            }
            other => *other == Self::Ready,
        }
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
    /// As the claim's annotation has it.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Draining => "draining",
            Self::Stopping => "stopping",
        }
    }
}

/// The brokers of a cluster, by their future.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Membership {
    /// As many as the spec asks for, those still to be made included.
    pub staying: BTreeSet<BrokerId>,
    pub leaving: BTreeSet<BrokerId>,
    /// The pool of each that is still to be made.
    pub new: BTreeMap<BrokerId, Option<String>>,
}

/// How many brokers each pool is to have. Those in no pool count under `None`.
pub type PoolSizes = BTreeMap<Option<String>, usize>;

/// The ways in which a pod differs from the one that would be made now.
#[derive(Clone, Copy, Debug, Default)]
pub struct Drift {
    /// The cluster has yet to bootstrap, and the pod would do so with other peers.
    pub bootstrap: bool,
    /// It is at another step of a switch of TLS or logins, or goes by a name that the next
    /// certificate lacks.
    pub protection: bool,
    /// In something of the spec that only a restart changes.
    pub spec: bool,
    /// In its settings file, even if dynamic defaults override the difference.
    pub file: bool,
}

/// The cluster as its brokers describe it.
#[derive(Clone, Debug, Default)]
pub struct View {
    /// Those that are registered or named in a replica list.
    pub brokers: BTreeMap<BrokerId, BrokerView>,
    pub controller: Option<BrokerId>,
    /// `None` if the quorum could not be read.
    pub voters: Option<BTreeSet<BrokerId>>,
    /// Every live broker answered, and all said the same.
    pub agreed: bool,
}

#[derive(Clone, Debug)]
pub struct BrokerView {
    pub up: bool,
    pub replicas: usize,
    /// Whether it may stop now.
    pub gate: Gate,
}

impl View {
    pub fn of(observed: &Observed) -> Self {
        let (quorum, snapshot) = (observed.quorum.as_ref(), &observed.snapshot);
        let brokers = snapshot.brokers.iter().map(|broker| {
            let (id, gate) = (broker.id, may_stop(observed, quorum, broker.id));
            (id, BrokerView { up: !broker.down, replicas: snapshot.replicas_on(id), gate })
        });
        Self {
            brokers: brokers.collect(),
            controller: quorum.and_then(|quorum| quorum.leader).or(observed.controller),
            voters: quorum.map(|quorum| quorum.voters.iter().map(|voter| voter.id).collect()),
            agreed: observed.is_agreed(),
        }
    }

    pub fn is_up(&self, id: BrokerId) -> bool {
        self.brokers.get(&id).is_some_and(|broker| broker.up)
    }
}
