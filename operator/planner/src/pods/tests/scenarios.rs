//! One rule in each test.

use std::time::Duration;

use super::ready;
use crate::{
    BrokerId, Gate,
    pods::{Action::*, ProvisionAction::*, *},
};

const CATCHING_UP: PodState = PodState::Unready { age: Duration::ZERO, broker_running: true };
const CRASHED: PodState = PodState::Unready { age: Duration::ZERO, broker_running: false };
const TERMINATING: PodState = PodState::Terminating(Duration::ZERO);
const FAILING: PodState =
    PodState::Failing { reason: "PodNotStarting", message: String::new(), broker_running: false };
const NEW_SPEC: Drift = Drift { spec: true, bootstrap: false, protection: false, file: false };

impl Facts {
    /// `count` ready, empty brokers; the first three vote, any may stop, and 0 is the controller.
    fn healthy(count: BrokerId) -> Self {
        let broker = BrokerView { up: true, replicas: 0, gate: Gate::Open { unprotected: None } };
        let view = View {
            brokers: (0..count).map(|id| (id, broker.clone())).collect(),
            controller: Some(0),
            voters: Some((0..count.min(3)).collect()),
            agreed: true,
        };
        Self {
            brokers: (0..count).map(|id| (id, ready())).collect(),
            membership: Membership { staying: (0..count).collect(), ..Membership::default() },
            view: Some(view),
            formed: true,
            knows_dynamic_config: true,
            ..Self::default()
        }
    }

    fn outdated(self, ids: &[BrokerId]) -> Self {
        Self { drift: ids.iter().map(|id| (*id, NEW_SPEC)).collect(), ..self }
    }

    fn with(mut self, id: BrokerId, change: impl FnOnce(&mut Instance)) -> Self {
        change(self.brokers.get_mut(&id).unwrap());
        self
    }

    fn pod(self, id: BrokerId, pod: PodState) -> Self {
        self.with(id, |broker| broker.pod = pod)
    }

    fn seen(mut self, id: BrokerId, change: impl FnOnce(&mut BrokerView)) -> Self {
        change(self.view.as_mut().unwrap().brokers.get_mut(&id).unwrap());
        self
    }

    fn needed(self, id: BrokerId) -> Self {
        self.seen(id, |broker| broker.gate = Gate::Closed("orders-0".into()))
    }

    /// The broker is to leave, and if it has a mark it is also cordoned.
    fn leaving(mut self, id: BrokerId, mark: Option<Leaving>) -> Self {
        self.membership.staying.remove(&id);
        self.membership.leaving.insert(id);
        self.cordoned.extend(mark.map(|_| id));
        self.with(id, |broker| broker.leaving = mark)
    }

    fn budget(&self) -> Budget {
        let set = |action| if let SetBudget(budget) = action { Some(budget) } else { None };
        decide(self.clone()).into_iter().find_map(set).unwrap()
    }

    /// What a pass changes besides the budget, if a second look shows the same as the first.
    fn changes(&self) -> Vec<Action> {
        self.follow(decide(self.clone()))
    }

    fn follow(&self, actions: Vec<Action>) -> Vec<Action> {
        let changes = actions.into_iter().flat_map(|action| match action {
            SetBudget(_) | Report(_) => Vec::new(),
            DryRun(then) => self.follow(then),
            LookAgain(intent) => self.follow(confirm(intent, self)),
            change => vec![change],
        });
        changes.collect()
    }
}

fn restart(id: BrokerId) -> Action {
    DeletePod(id, Deletion::Outdated)
}

#[test]
fn a_restart_closes_the_budget_then_tries_the_new_pod_then_looks_again_and_only_then_deletes() {
    let facts = Facts::healthy(3).outdated(&[1]);
    assert_eq!(
        decide(facts.clone()),
        [
            SetBudget(Budget { min_available: 3, evict_unready: true }),
            DryRun(vec![LookAgain(Intent::Restart)]),
            Report(Notice::Rolling([1].into())),
        ]
    );
    assert_eq!(confirm(Intent::Restart, &facts), [restart(1)]);
    assert_eq!(confirm(Intent::Restart, &facts.clone().pod(2, TERMINATING)), []);
    assert_eq!(confirm(Intent::Restart, &facts.needed(1)), []);
}

#[test]
fn brokers_restart_in_order_with_unready_ones_first_and_the_controller_last() {
    let next = |ids: &[BrokerId]| Facts::healthy(3).outdated(ids).changes();
    assert_eq!([next(&[0, 1, 2]), next(&[0, 2]), next(&[0])], [1, 2, 0].map(|id| [restart(id)]));
    assert_eq!(next(&[]), []);
    assert_eq!(Facts::healthy(3).outdated(&[1, 2]).pod(2, CATCHING_UP).changes(), [restart(2)]);
}

#[test]
fn the_next_restart_waits_until_the_last_broker_has_caught_up() {
    for state in [TERMINATING, PodState::Missing, CATCHING_UP] {
        assert_eq!(Facts::healthy(5).outdated(&[0, 2]).pod(1, state).changes(), []);
    }
}

#[test]
fn a_dead_broker_that_is_leaving_does_not_hold_a_roll() {
    let dead = Facts::healthy(4).outdated(&[1]).seen(3, |it| (it.up, it.replicas) = (false, 1));
    assert_eq!(dead.changes(), []);
    assert_eq!(dead.leaving(3, Some(Leaving::Draining)).changes(), [restart(1)]);
}

#[test]
fn a_refused_broker_is_passed_over_but_not_for_the_controller() {
    let facts = Facts::healthy(3).needed(1);
    assert_eq!(facts.clone().outdated(&[0, 1, 2]).changes(), [restart(2)]);
    let refusal = Report(Notice::RollRefused([0, 1].into(), 1, "orders-0".into()));
    assert_eq!(decide(facts.outdated(&[0, 1]))[1..], [refusal]);
}

#[test]
fn what_no_restart_could_spare_is_named_before_the_pod_goes() {
    let gate = Gate::Open { unprotected: Some("lone-0".into()) };
    let facts = Facts::healthy(3).outdated(&[1]).seen(1, |broker| broker.gate = gate);
    let warning = Report(Notice::Unprotected(1, "lone-0".into()));
    assert_eq!(confirm(Intent::Restart, &facts), [warning, restart(1)]);
}

#[test]
fn a_bad_spec_stops_at_the_first_broker_and_a_corrected_one_heals_it() {
    let facts = Facts::healthy(3).pod(1, FAILING);
    assert_eq!(facts.clone().outdated(&[0, 2]).changes(), []);
    assert_eq!(facts.outdated(&[0, 1, 2]).changes(), [restart(1)]);
}

#[test]
fn a_bad_spec_does_not_spread_to_a_broker_that_crashed_once() {
    assert_eq!(Facts::healthy(3).outdated(&[0, 2]).pod(1, FAILING).pod(2, CRASHED).changes(), []);
}

#[test]
fn a_cluster_that_cannot_be_seen_is_restarted_only_if_none_of_it_is_ready() {
    let seen = Facts::healthy(2).outdated(&[0, 1]).pod(0, CATCHING_UP);
    let unseen = Facts { view: None, ..seen.clone() };
    for facts in [unseen, Facts { knows_dynamic_config: false, ..seen }] {
        assert_eq!(facts.changes(), []);
        assert_eq!(facts.pod(1, CATCHING_UP).changes(), [restart(0), restart(1)]);
    }
}

#[test]
fn each_kind_of_drift_restarts_only_the_brokers_that_it_harms() {
    let staying = Facts::healthy(4).seen(3, |broker| broker.replicas = 1);
    let draining = staying.clone().leaving(3, Some(Leaving::Draining));
    let failing = staying.clone().pod(3, FAILING);
    let none_ready = (0..4).fold(staying.clone(), |facts, id| facts.pod(id, CRASHED));
    let doomed = staying.clone().with(3, |broker| broker.claim = ClaimState::Terminating);
    for (drift, expected) in [
        (NEW_SPEC, [true, false, true, true, false]),
        (Drift { protection: true, ..Drift::default() }, [true, true, true, true, false]),
        (Drift { file: true, ..Drift::default() }, [false, false, true, false, false]),
        (Drift { bootstrap: true, ..Drift::default() }, [false, false, false, true, false]),
    ] {
        let restarts = [&staying, &draining, &failing, &none_ready, &doomed].map(|facts| {
            Facts { drift: [(3, drift)].into(), ..facts.clone() }.changes() == [restart(3)]
        });
        assert_eq!(restarts, expected, "{drift:?}");
    }
}

#[test]
fn a_held_roll_restarts_nothing_and_leaves_the_budget_open() {
    let facts = Facts::healthy(3).outdated(&[1]);
    let suspended = Facts { suspended: true, ..facts.clone() };
    for held in [suspended, Facts { template_is_invalid: true, ..facts }] {
        assert_eq!((held.changes(), held.budget().min_available), (vec![], 2));
    }
}

#[test]
fn a_finished_pod_is_replaced_after_a_pause_even_while_nothing_else_happens() {
    let suspended = Facts { suspended: true, ..Facts::healthy(4).leaving(3, None) };
    let after =
        |seconds| suspended.clone().pod(1, PodState::Finished(Duration::from_secs(seconds)));
    assert_eq!(after(9).changes(), []);
    assert_eq!(after(10).changes(), [DeletePod(1, Deletion::Finished)]);
}

#[test]
fn a_lost_pod_is_made_again_only_on_a_claim_that_stays() {
    let lost = Facts::healthy(1).pod(0, PodState::Missing);
    let provided = |facts: Facts| provision(&facts.brokers, None);
    assert_eq!(provided(lost.clone()), [UpdateClaim(0), CreatePod(0)]);
    assert_eq!(provided(lost.clone().pod(0, TERMINATING)), [UpdateClaim(0)]);
    for claim in [ClaimState::Missing, ClaimState::Terminating] {
        assert_eq!(provided(lost.clone().with(0, |broker| broker.claim = claim)), []);
    }
    assert_eq!(provided(lost.leaving(0, Some(Leaving::Stopping))), []);
}

#[test]
fn the_budget_counts_a_new_broker_before_its_pod_is_made() {
    let brokers = Facts::healthy(4).pod(3, PodState::Missing).brokers;
    assert_eq!(provision(&brokers, Some(2))[0], RaiseBudget(3));
    assert_eq!(provision(&brokers, Some(3))[0], UpdateClaim(0));
}

#[test]
fn one_eviction_is_allowed_only_while_any_broker_may_stop() {
    let facts = Facts::healthy(3);
    assert_eq!(facts.budget().min_available, 2);
    for closed in [
        facts.clone().outdated(&[0]),
        facts.clone().needed(2),
        facts.clone().with(1, |broker| broker.claim = ClaimState::Terminating),
        Facts { view: None, ..facts },
    ] {
        assert_eq!(closed.budget().min_available, 3, "{closed:?}");
    }
}

#[test]
fn the_pods_of_drained_brokers_make_no_room_for_evictions() {
    let stopping = Some(Leaving::Stopping);
    let facts = Facts::healthy(5).leaving(3, stopping).leaving(4, stopping);
    assert_eq!(facts.budget().min_available, 4);
    assert_eq!(facts.pod(3, TERMINATING).pod(4, TERMINATING).budget().min_available, 2);
}

#[test]
fn an_unready_pod_that_a_partition_depends_on_is_not_evicted() {
    let facts = Facts::healthy(3).needed(2);
    assert!(!facts.clone().pod(2, CATCHING_UP).budget().evict_unready);
    assert!(facts.pod(2, FAILING).budget().evict_unready);
}

#[test]
fn a_broker_is_marked_then_cordoned_then_drained_then_stopped_and_only_then_removed() {
    let at = |mark| Facts::healthy(4).leaving(3, mark);
    let (draining, stopping) = (Some(Leaving::Draining), Some(Leaving::Stopping));
    assert_eq!(at(None).changes(), [Mark(3, draining)]);
    assert_eq!(Facts { cordoned: [].into(), ..at(draining) }.changes(), [Cordon(3, true)]);
    assert_eq!(at(draining).changes(), [Mark(3, stopping)]);
    assert_eq!(at(stopping).changes(), [DeletePod(3, Deletion::Drained)]);
    assert_eq!(at(stopping).pod(3, TERMINATING).changes(), []);
    assert_eq!(at(stopping).pod(3, PodState::Missing).changes(), [Unregister(3), DeleteClaim(3)]);
}

#[test]
fn a_broker_is_neither_stopped_nor_removed_on_any_doubt() {
    let doubts: [fn(&mut View); 4] = [
        |view| view.brokers.get_mut(&3).unwrap().replicas = 1,
        |view| view.voters = Some([3].into()),
        |view| view.voters = None,
        |view| view.agreed = false,
    ];
    for doubt in doubts {
        let mut facts = Facts::healthy(4).leaving(3, Some(Leaving::Draining));
        doubt(facts.view.as_mut().unwrap());
        assert_eq!(facts.changes(), []);
        let stopped = facts.leaving(3, Some(Leaving::Stopping)).pod(3, PodState::Missing);
        assert_eq!(confirm(Intent::Remove(3), &stopped), []);
    }
}

#[test]
fn a_stopped_broker_that_was_given_a_replica_comes_back() {
    let stopped = Facts::healthy(4).leaving(3, Some(Leaving::Stopping)).pod(3, PodState::Missing);
    let changes = stopped.seen(3, |broker| broker.replicas = 1).changes();
    assert_eq!(changes, [Mark(3, Some(Leaving::Draining))]);
}

#[test]
fn a_draining_broker_that_is_wanted_again_loses_its_cordon_before_its_mark() {
    let facts = Facts::healthy(4).with(3, |broker| broker.leaving = Some(Leaving::Draining));
    assert_eq!(facts.changes(), [Cordon(3, false), Mark(3, None)]);
}

#[test]
fn one_of_three_keeps_its_vote_until_its_replacement_has_joined() {
    let mut facts = Facts::healthy(4).leaving(2, Some(Leaving::Draining));
    facts.cordoned.clear();
    assert_eq!(facts.changes(), [Cordon(2, true)]);
    facts.view.as_mut().unwrap().brokers.remove(&3);
    assert_eq!(facts.changes(), []);
}

#[test]
fn an_unseen_cluster_loses_only_claims_that_nothing_ran_on() {
    let stopped = Facts::healthy(4).leaving(3, Some(Leaving::Stopping)).pod(3, PodState::Missing);
    let used = Facts { view: None, formed: false, ..stopped };
    assert_eq!(used.changes(), []);
    assert_eq!(used.with(3, |broker| broker.rack = None).changes(), [DeleteClaim(3)]);
}

#[test]
fn a_broker_that_healing_has_paused_is_left_alone_even_on_the_last_look() {
    let gone = Facts::healthy(4).leaving(3, Some(Leaving::Stopping)).pod(3, PodState::Missing);
    assert_eq!(confirm(Intent::Remove(3), &gone), [Unregister(3), DeleteClaim(3)]);
    let paused = Facts { paused: [3].into(), ..gone };
    assert_eq!(confirm(Intent::Remove(3), &paused), []);
    assert_eq!(paused.changes(), []);
}
