//! Decides which pod to restart next, and how many evictions to allow meanwhile.

use std::{collections::BTreeSet, time::Duration};

use evenkeel_planner::{BrokerId, Gate};

use super::{
    facts::{Brokers, Leaving, View},
    pod_state::PodState,
};

/// A node that refuses a pod fails it at once, and would do so to its replacement too.
const REPLACE_FINISHED_AFTER: Duration = Duration::from_secs(10);

/// The next step of a roll.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Roll {
    /// Every pod is current.
    Done,
    /// These brokers are down already, so restarting them takes nothing away.
    RestartDown(Vec<BrokerId>),
    /// The gate lets this one stop. `unprotected` names what no restart could spare.
    Restart { id: BrokerId, unprotected: Option<String> },
    /// Another broker has to be back first, or the cluster can't be seen.
    Wait,
    /// The gate refuses, for this reason.
    Refused { id: BrokerId, why: String },
}

pub fn next(brokers: &Brokers, outdated: &BTreeSet<BrokerId>, view: Option<&View>) -> Roll {
    if outdated.is_empty() {
        return Roll::Done;
    }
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
    let down: Vec<_> = outdated.iter().copied().filter(is_down).collect();
    if !down.is_empty() && !new_spec_fails {
        return Roll::RestartDown(down);
    }

    let Some(view) = view else { return Roll::Wait };
    let is_back = |id: &BrokerId| {
        let is_dead_and_leaving = brokers[id].leaving.is_some() && !view.is_up(*id);
        outdated.contains(id) || is_dead_and_leaving || (is_ready(id) && view.is_up(*id))
    };
    if !down.is_empty() || !brokers.keys().all(is_back) {
        return Roll::Wait;
    }
    // Unready ones first, and the controller last, so that a roll costs one election.
    let turn = |id: &BrokerId| (is_ready(id), view.controller == Some(*id));
    let first_turn = outdated.iter().map(turn).min();
    let mut refusal = Roll::Wait;
    for &id in outdated.iter().filter(|id| Some(turn(id)) == first_turn) {
        match view.brokers.get(&id).map(|member| member.gate.clone()) {
            Some(Gate::Open { unprotected }) => return Roll::Restart { id, unprotected },
            Some(Gate::Closed(why)) if refusal == Roll::Wait => refusal = Roll::Refused { id, why },
            _ => {}
        }
    }
    refusal
}

/// The pods that will never run again, and are replaced even while the cluster is suspended.
pub fn finished(brokers: &Brokers) -> Vec<BrokerId> {
    let is_due = |pod: &PodState| matches!(pod, PodState::Finished { age } if *age >= REPLACE_FINISHED_AFTER);
    brokers.iter().filter(|(_, broker)| is_due(&broker.pod)).map(|(id, _)| *id).collect()
}

/// What the PodDisruptionBudget should say.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Budget {
    pub min_available: i32,
    /// Whether pods that are not ready may be evicted regardless. One that is still catching up on
    /// some partitions may be what keeps others at their minimum ISR.
    pub evict_unready: bool,
}

/// A budget only counts ready pods and can't tell one from another, so it allows one eviction while
/// any broker may stop, and otherwise none.
pub fn budget(brokers: &Brokers, view: Option<&View>, restarting: bool) -> Budget {
    let may_stop = |id: &BrokerId| {
        view.is_some_and(|view| {
            view.brokers.get(id).is_none_or(|member| matches!(member.gate, Gate::Open { .. }))
        }) && !brokers[id].pod_holds_deleted_claim()
    };
    let counted =
        brokers.values().filter(|broker| broker.leaving != Some(Leaving::Stopping)).count();
    // A pod that is about to stop still counts as ready, and must not make room for another.
    let stopping =
        brokers.values().any(|b| b.leaving == Some(Leaving::Stopping) && b.pod.is_present());
    let one_may_go = !restarting && brokers.keys().all(may_stop);
    let mut unready = brokers.iter().filter(|(_, broker)| broker.pod != PodState::Ready);
    Budget {
        min_available: (counted + usize::from(stopping)).saturating_sub(one_may_go.into()) as i32,
        evict_unready: unready.all(|(id, broker)| !broker.pod.runs_broker() || may_stop(id)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{cluster::facts::healthy, conditions::Cause};

    fn set_pod(brokers: &mut Brokers, id: BrokerId, pod: PodState) {
        brokers.get_mut(&id).unwrap().pod = pod;
    }

    fn close(view: &mut View, id: BrokerId) {
        view.brokers.get_mut(&id).unwrap().gate = Gate::Closed("orders-0".into());
    }

    fn restart(id: BrokerId) -> Roll {
        Roll::Restart { id, unprotected: None }
    }

    const CATCHING_UP: PodState = PodState::Unready { age: Duration::ZERO, broker_running: true };

    fn failing() -> PodState {
        PodState::Failing { cause: Cause::new("PodNotStarting", ""), broker_running: false }
    }

    #[test]
    fn brokers_restart_in_order_with_the_controller_last() {
        let (brokers, view) = healthy(3);
        assert_eq!(next(&brokers, &[0, 1, 2].into(), Some(&view)), restart(1));
        assert_eq!(next(&brokers, &[0, 2].into(), Some(&view)), restart(2));
        assert_eq!(next(&brokers, &[0].into(), Some(&view)), restart(0));
        assert_eq!(next(&brokers, &[].into(), None), Roll::Done);
    }

    #[test]
    fn the_next_restart_waits_until_the_last_broker_has_caught_up() {
        for state in
            [PodState::Terminating { overdue: Duration::ZERO }, PodState::Missing, CATCHING_UP]
        {
            let (mut brokers, view) = healthy(5);
            set_pod(&mut brokers, 1, state);
            assert_eq!(next(&brokers, &[0, 2].into(), Some(&view)), Roll::Wait);
        }
    }

    #[test]
    fn a_refused_broker_is_passed_over_but_not_for_the_controller() {
        let (brokers, mut view) = healthy(3);
        close(&mut view, 1);
        assert_eq!(next(&brokers, &[0, 1, 2].into(), Some(&view)), restart(2));
        assert_eq!(
            next(&brokers, &[0, 1].into(), Some(&view)),
            Roll::Refused { id: 1, why: "orders-0".into() }
        );
    }

    #[test]
    fn a_bad_spec_stops_at_the_first_broker_and_a_corrected_one_heals_it() {
        let (mut brokers, view) = healthy(3);
        set_pod(&mut brokers, 1, failing());
        assert_eq!(next(&brokers, &[0, 2].into(), Some(&view)), Roll::Wait);
        assert_eq!(next(&brokers, &[0, 1, 2].into(), Some(&view)), Roll::RestartDown(vec![1]));
    }

    #[test]
    fn a_bad_spec_does_not_spread_to_a_broker_that_crashed_once() {
        let (mut brokers, view) = healthy(3);
        set_pod(&mut brokers, 1, failing());
        set_pod(&mut brokers, 2, PodState::Unready { age: Duration::ZERO, broker_running: false });
        assert_eq!(next(&brokers, &[0, 2].into(), Some(&view)), Roll::Wait);
    }

    #[test]
    fn a_cluster_that_cannot_be_seen_is_restarted_only_if_none_of_it_is_ready() {
        let (mut brokers, _) = healthy(2);
        set_pod(&mut brokers, 0, CATCHING_UP);
        assert_eq!(next(&brokers, &[0, 1].into(), None), Roll::Wait);
        set_pod(&mut brokers, 1, CATCHING_UP);
        assert_eq!(next(&brokers, &[0, 1].into(), None), Roll::RestartDown(vec![0, 1]));
    }

    #[test]
    fn one_eviction_is_allowed_only_while_any_broker_may_stop() {
        let (brokers, mut view) = healthy(3);
        assert_eq!(budget(&brokers, Some(&view), false).min_available, 2);
        assert_eq!(budget(&brokers, Some(&view), true).min_available, 3);
        assert_eq!(budget(&brokers, None, false).min_available, 3);
        close(&mut view, 2);
        assert_eq!(budget(&brokers, Some(&view), false).min_available, 3);
    }

    #[test]
    fn no_eviction_is_allowed_while_one_would_let_a_deleted_claim_go() {
        let (mut brokers, view) = healthy(3);
        brokers.get_mut(&1).unwrap().claim = crate::cluster::facts::ClaimState::Terminating;
        assert_eq!(budget(&brokers, Some(&view), false).min_available, 3);
    }

    #[test]
    fn an_unready_pod_that_a_partition_depends_on_is_not_evicted() {
        let (mut brokers, mut view) = healthy(3);
        close(&mut view, 2);
        set_pod(&mut brokers, 2, CATCHING_UP);
        assert!(!budget(&brokers, Some(&view), false).evict_unready);
        set_pod(&mut brokers, 2, failing());
        assert!(budget(&brokers, Some(&view), false).evict_unready);
    }
}
