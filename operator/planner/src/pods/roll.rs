//! Decides which pods must restart, and which is next.

use std::collections::BTreeSet;

use super::{
    action::{Action, Deletion, Notice},
    facts::{Facts, PodState},
};
use crate::{BrokerId, Gate};

/// The next step of a roll.
pub enum Roll {
    Restart(Vec<Action>),
    /// Another broker has to be back first, the cluster can't be seen, or no pod is outdated.
    Wait,
    /// This broker is next and may not stop, for this reason.
    Refused(BrokerId, String),
}

/// The brokers whose pods must restart. One that would lose its claim is spared.
pub fn outdated(Facts { brokers, membership, drift, .. }: &Facts) -> BTreeSet<BrokerId> {
    let none_ready = brokers.values().all(|broker| broker.pod != PodState::Ready);
    let outdated = brokers.iter().filter(|(id, broker)| {
        let drift = drift.get(id).copied().unwrap_or_default();
        let is_due = (drift.spec && membership.staying.contains(id))
            || (drift.bootstrap && none_ready)
            // Even a draining broker, which would hold up the switch for as long as it drains.
            || (drift.protection && !broker.is_stopping())
            // No dynamic setting reaches a broker that refuses its file.
            || ((drift.spec || drift.file) && matches!(broker.pod, PodState::Failing { .. }));
        is_due && broker.pod.is_present() && !broker.pod_holds_deleted_claim()
    });
    outdated.map(|(id, _)| *id).collect()
}

pub fn next(facts: &Facts, outdated: &BTreeSet<BrokerId>) -> Roll {
    let (brokers, delete) = (&facts.brokers, |id| Action::DeletePod(id, Deletion::Outdated));
    // Until the brokers have said which settings are dynamic, any change seems to need a restart.
    let view = facts.view.as_ref().filter(|_| facts.knows_dynamic_config);
    let is_ready = |id: &BrokerId| brokers[id].pod == PodState::Ready;
    let none_ready = !brokers.keys().any(is_ready);
    let is_down = |id: &BrokerId| {
        !brokers[id].pod.runs_broker()
            || (!is_ready(id) && view.map_or(none_ready, |view| !view.is_up(*id)))
    };
    // A broker that is down for a moment must not be handed a spec that is known not to start.
    let new_spec_fails = brokers.iter().any(|(id, broker)| {
        !outdated.contains(id) && matches!(broker.pod, PodState::Failing { .. })
    });
    // Restarting brokers that are down already takes nothing away.
    let down: Vec<_> = outdated.iter().copied().filter(is_down).map(delete).collect();
    if !down.is_empty() {
        return if new_spec_fails { Roll::Wait } else { Roll::Restart(down) };
    }

    let Some(view) = view else { return Roll::Wait };
    let is_back = |id: &BrokerId| {
        let is_dead_and_leaving = brokers[id].leaving.is_some() && !view.is_up(*id);
        outdated.contains(id) || is_dead_and_leaving || (is_ready(id) && view.is_up(*id))
    };
    if !brokers.keys().all(is_back) {
        return Roll::Wait;
    }
    // Unready ones first, and the controller last, so that a roll costs one election.
    let turn = |id: &BrokerId| (is_ready(id), view.controller == Some(*id));
    let first_turn = outdated.iter().map(turn).min();
    let mut refusal = None;
    for &id in outdated.iter().filter(|id| Some(turn(id)) == first_turn) {
        match view.brokers.get(&id).map(|broker| broker.gate.clone()) {
            Some(Gate::Open { unprotected }) => {
                let warning = unprotected.map(|what| Action::Report(Notice::Unprotected(id, what)));
                return Roll::Restart(warning.into_iter().chain([delete(id)]).collect());
            }
            Some(Gate::Closed(why)) => refusal = refusal.or(Some(Roll::Refused(id, why))),
            None => {}
        }
    }
    refusal.unwrap_or(Roll::Wait)
}
