//! Everything that can keep a plan from its goal, in words that say what to do.

use std::collections::BTreeSet;

use crate::{BrokerId, Capability, Failure, FailureKind, Reason, Snapshot, words};

/// One cause. Its text holds no changing figure, so that it can be grouped and timed.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Problem {
    pub reason: Reason,
    /// It tends to clear by itself, so it stalls a plan only after a minute.
    pub transient: bool,
    pub text: String,
    /// It is about a broker that has yet to start for the first time.
    pub awaits_broker: bool,
    /// It is about a copy that gains nothing on the producers.
    pub is_outrun: bool,
}

impl Problem {
    pub fn persistent(reason: Reason, text: impl Into<String>) -> Self {
        Self { reason, transient: false, text: text.into(), awaits_broker: false, is_outrun: false }
    }

    pub fn transient(reason: Reason, text: impl Into<String>) -> Self {
        Self { transient: true, ..Self::persistent(reason, text) }
    }

    /// Why a broker can't take a replica, if it doesn't run or its disk has failed.
    pub fn with_broker(
        id: BrokerId,
        snapshot: &Snapshot,
        expected: &BTreeSet<BrokerId>,
    ) -> Option<Self> {
        match snapshot.broker(id) {
            Some(broker) if broker.has_failed() => Some(Self::disk_failed(id)),
            Some(broker) => broker.down.then(|| Self::broker_down(id)),
            None if expected.contains(&id) => Some(Self::not_joined(id)),
            None => {
                let known = words::brokers(snapshot.brokers.iter().map(|broker| broker.id));
                let text = format!(
                    "broker {id} is not in the cluster, which has {known}; correct the plan, or \
                     add that broker"
                );
                Some(Self::persistent(Reason::UnknownBroker, text))
            }
        }
    }

    pub fn disk_failed(id: BrokerId) -> Self {
        let text = format!(
            "the disk of broker {id} is full or has failed; repair it, or do without that broker"
        );
        Self::transient(Reason::DiskFailed, text)
    }

    pub fn log_dir_failed(id: BrokerId, path: &str) -> Self {
        let text = format!(
            "log directory {path} of broker {id} has failed; replace that disk and restart the \
             broker, or do without that replica"
        );
        Self::transient(Reason::DiskFailed, text)
    }

    pub fn no_room(id: BrokerId, path: Option<&str>) -> Self {
        let text = match path {
            Some(path) => format!(
                "log directory {path} of broker {id} lacks the space; free some or choose another, or \
                 wait a minute if replicas have just left it"
            ),
            None => format!(
                "broker {id} lacks the disk space; grow its disk, free some, or choose another broker"
            ),
        };
        Self::persistent(Reason::NotEnoughDisk, text)
    }

    pub fn unsupported(capability: Capability) -> Self {
        Self::persistent(Reason::Unsupported, capability.consequence())
    }

    /// Why the snapshot lacks a topic.
    pub fn missing_topic(topic: &str, snapshot: &Snapshot) -> Self {
        if snapshot.is_hidden(topic) {
            let text = "this login may not describe the topic; grant it that permission";
            return Self::persistent(Reason::NotAuthorized, text);
        }
        let text = "the topic doesn't exist; correct its name, or list it under topics with \
                    partitions to create it";
        Self::persistent(Reason::UnknownTopic, text)
    }

    pub fn broker_down(id: BrokerId) -> Self {
        let text =
            format!("broker {id} is down; bring it back, or change the plan to do without it");
        Self::transient(Reason::BrokerDown, text)
    }

    pub fn not_joined(id: BrokerId) -> Self {
        let text =
            format!("broker {id} has not joined the cluster yet; see why it is not starting");
        Self { awaits_broker: true, ..Self::transient(Reason::BrokerDown, text) }
    }

    pub fn leaderless(replicas: &[BrokerId]) -> Self {
        let holders = words::brokers(replicas.iter().copied());
        let text = format!("there is no leader; bring back {holders}");
        Self::transient(Reason::BrokerDown, text)
    }

    pub fn silent(id: BrokerId) -> Self {
        let text = format!(
            "broker {id} counts as live but doesn't answer; check that its advertised address can \
             be reached from here"
        );
        Self::transient(Reason::ClusterUnreachable, text)
    }

    pub fn disputed() -> Self {
        let text = "the brokers' metadata doesn't agree yet; if this lasts, look for a broker that \
                    is cut off from the controller";
        Self::transient(Reason::ClusterUnreachable, text)
    }

    pub fn unread_settings() -> Self {
        let text = "the topic's settings could not be read; if this lasts, check that the login \
                    may describe its configs";
        Self::transient(Reason::ClusterUnreachable, text)
    }

    pub fn owned_by(what: &str, plan: &str) -> Self {
        let text = format!("the older plan {plan} sets {what}; remove it from one of the two");
        Self::persistent(Reason::Conflict, text)
    }

    pub fn foreign_move() -> Self {
        let text = "a move that another tool started is not advancing; let it finish, or cancel it \
                    with that tool";
        Self::persistent(Reason::Conflict, text)
    }

    pub fn listed_twice() -> Self {
        Self::persistent(Reason::InvalidConfig, "the plan lists this twice; remove one")
    }

    pub fn undone(what: &str) -> Self {
        let text = format!(
            "another tool keeps undoing {what}; stop that tool or change the plan, which otherwise \
             tries again every five minutes"
        );
        Self::persistent(Reason::Conflict, text)
    }

    /// A cluster refuses a cancel while the old replicas are behind, which no edit of a plan cures.
    pub fn failed_cancel(failure: &Failure) -> Self {
        if failure.kind != FailureKind::Refused {
            return Self::failed("cancel the move", failure, Reason::Refused);
        }
        let said = failure.message.trim_end_matches('.');
        let text = format!(
            "the move is not cancelled, since the cluster refuses ({said}); bring back its old \
             replicas, or let it finish"
        );
        Self::transient(Reason::BrokerDown, text)
    }

    /// `doing` completes "could not …". `refusal` is the reason if the cluster said no.
    pub fn failed(doing: &str, failure: &Failure, refusal: Reason) -> Self {
        let said = failure.message.trim_end_matches('.');
        match failure.kind {
            FailureKind::Transient => Self::transient(
                Reason::ClusterUnreachable,
                format!("could not {doing} ({said}); trying again"),
            ),
            FailureKind::Refused => Self::persistent(
                refusal,
                format!("the cluster refuses to {doing} ({said}); correct the plan"),
            ),
            FailureKind::Denied => Self::persistent(
                Reason::NotAuthorized,
                format!("this login may not {doing} ({said}); grant it that permission"),
            ),
        }
    }
}
