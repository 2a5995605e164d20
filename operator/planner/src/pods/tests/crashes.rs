//! The operator dies between any two actions, while pods are evicted and fail and the spec changes.

use std::collections::BTreeSet;

use rand::Rng;

use super::world::{Checked, Phase, Pod, World};
use crate::{
    BrokerId,
    pods::{Action::*, ProvisionAction::*, *},
};

const SEEDS: u64 = 300;
/// Each begins with a settled cluster and an edit, since only then is the budget open as a roll starts.
const EPISODES: usize = 6;
const MOST_TROUBLED_PASSES: usize = 16;
const MOST_CALM_PASSES: usize = 100;

/// A step that is out of order or left out, which the properties must notice.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Mistake {
    BudgetClosedLast,
    BudgetNotRaised,
    RestartOnTheFirstLook,
    RemovalOnTheFirstLook,
    ClaimDeletedFirst,
    MarkRemovedFirst,
}

/// Why a pass ended early.
enum Halt {
    Died,
    Violation(String),
}

impl From<String> for Halt {
    fn from(violation: String) -> Self {
        Self::Violation(violation)
    }
}

struct Run {
    world: World,
    mistake: Option<Mistake>,
    is_troubled: bool,
    /// The chance that the operator dies between two calls.
    mortality: f64,
    /// All that the operator remembers.
    cordoned: BTreeSet<BrokerId>,
}

impl Run {
    /// The time between two calls of the operator.
    fn gap(&mut self) -> Result<(), Halt> {
        while self.is_troubled && self.world.random.random_bool(0.5) {
            self.world.disturb()?;
        }
        let dies = self.is_troubled && self.world.random.random_bool(self.mortality);
        if dies { Err(Halt::Died) } else { Ok(()) }
    }

    fn read_pods(&self) -> Facts {
        let World { wanted, retire, revision, suspended, pods, .. } = &self.world;
        let mut brokers = self.world.instances();
        let membership =
            membership(&brokers, [(None, *wanted)].into(), retire, &Default::default());
        for id in &membership.staying {
            brokers.entry(*id).or_default();
        }
        let drift = |pod: &Pod| Drift { spec: pod.revision != *revision, ..Drift::default() };
        Facts {
            brokers,
            membership,
            drift: pods.iter().map(|(id, pod)| (*id, drift(pod))).collect(),
            cordoned: self.cordoned.clone(),
            formed: true,
            knows_dynamic_config: true,
            suspended: *suspended,
            ..Facts::default()
        }
    }

    fn look(&mut self, brokers_first: bool) -> Result<Facts, Halt> {
        let (pods, view) = (self.read_pods(), self.world.view());
        self.gap()?;
        Ok(match brokers_first {
            true => Facts { view, ..self.read_pods() },
            false => Facts { view: self.world.view(), ..pods },
        })
    }

    fn provision(&mut self) -> Result<(), Halt> {
        for id in self.read_pods().membership.staying {
            let blank = Instance { claim: ClaimState::Present, ..Instance::default() };
            self.world.claims.entry(id).or_insert(blank);
        }
        let mut actions =
            provision(&self.read_pods().brokers, Some(self.world.budget.min_available));
        if self.mistake == Some(Mistake::BudgetNotRaised) {
            actions.retain(|action| !matches!(action, RaiseBudget(_)));
        }
        for action in actions.into_iter().filter(|action| !matches!(action, UpdateClaim(_))) {
            let world = &mut self.world;
            match action {
                RaiseBudget(least) => world.budget.min_available = least,
                CreatePod(id) => {
                    let pod = Pod { phase: Phase::AwaitingConfig, revision: world.revision };
                    world.pods.insert(id, pod);
                }
                ConfigurePod(id) => match world.pods.get_mut(&id) {
                    Some(pod) if pod.phase == Phase::AwaitingConfig => {
                        pod.phase = Phase::Starting;
                        world.claims.get_mut(&id).unwrap().rack = Some(String::new());
                    }
                    _ => continue,
                },
                UpdateClaim(_) => {}
            }
            self.gap()?;
        }
        Ok(())
    }

    fn execute(&mut self, mut actions: Vec<Action>, first_look: &Facts) -> Result<(), Halt> {
        actions.sort_by_key(|action| {
            matches!(
                (self.mistake, action),
                (Some(Mistake::BudgetClosedLast), SetBudget(_))
                    | (Some(Mistake::ClaimDeletedFirst), Unregister(_))
                    | (Some(Mistake::MarkRemovedFirst), Cordon(_, false))
            )
        });
        for action in actions {
            self.gap()?;
            match action {
                SetBudget(budget) => self.world.budget = budget,
                DryRun(then) => self.execute(then, first_look)?,
                LookAgain(intent) => {
                    let facts = match (self.mistake, intent) {
                        (Some(Mistake::RestartOnTheFirstLook), Intent::Restart)
                        | (Some(Mistake::RemovalOnTheFirstLook), Intent::Remove(_)) => {
                            first_look.clone()
                        }
                        _ => self.look(true)?,
                    };
                    self.execute(confirm(intent, &facts), first_look)?;
                }
                DeletePod(id, _) => self.world.delete_pod(id)?,
                Mark(id, mark) => self.world.claims.get_mut(&id).unwrap().leaving = mark,
                Cordon(id, on) => {
                    for set in [&mut self.cordoned, &mut self.world.cordoned] {
                        if on {
                            set.insert(id)
                        } else {
                            set.remove(&id)
                        };
                    }
                }
                Unregister(id) => {
                    self.world.registered.remove(&id);
                    self.world.cordoned.remove(&id);
                }
                DeleteClaim(id) => {
                    self.cordoned.remove(&id);
                    self.world.delete_claim(id)?;
                }
                Report(_) => {}
            }
        }
        Ok(())
    }

    fn pass(&mut self) -> Result<(), Halt> {
        self.provision()?;
        // Provisioning runs again whenever a pod changes while the plans are being worked on.
        if self.world.random.random() {
            self.provision()?;
        }
        self.world.changed.clear();
        // Pods are read before the brokers answer, and again while they are slow to.
        let (brokers_first, is_slow) = self.world.random.random::<(bool, bool)>();
        let early = self.world.view();
        for _ in 0..if is_slow { 16 } else { 0 } {
            self.gap()?;
        }
        let mut facts = self.look(brokers_first)?;
        if brokers_first {
            facts.view = early;
        }
        self.execute(decide(facts.clone()), &facts)
    }

    /// Runs a pass, and if the operator dies in it lets time go by without one.
    fn survive_pass(&mut self) -> Checked {
        match self.pass() {
            Ok(()) => Ok(()),
            Err(Halt::Violation(violation)) => Err(violation),
            Err(Halt::Died) => {
                self.cordoned.clear();
                (0..self.world.random.random_range(0..60)).try_for_each(|_| self.world.disturb())
            }
        }
    }

    fn settle(&mut self) -> Checked {
        for _ in 0..MOST_CALM_PASSES {
            self.survive_pass()?;
            if self.is_settled() {
                return Ok(());
            }
            self.world.advance();
        }
        Err(format!("never settled: {:?}", self.read_pods()))
    }

    fn is_settled(&self) -> bool {
        let World { wanted, revision, pods, claims, registered, cordoned, budget, .. } =
            &self.world;
        pods.len() == *wanted
            && pods.values().all(|pod| pod.phase == Phase::Serving && pod.revision == *revision)
            && pods.keys().eq(claims.keys())
            && pods.keys().eq(registered)
            && claims.values().all(|claim| claim.leaving.is_none())
            && cordoned.is_empty()
            && budget.min_available == *wanted as i32 - 1
    }
}

fn run(seed: u64, mistake: Option<Mistake>) -> Checked {
    let (world, mortality) = (World::new(seed), [0.01, 0.04, 0.2][seed as usize % 3]);
    let mut run = Run { world, mistake, is_troubled: false, mortality, cordoned: [].into() };
    for _ in 0..EPISODES {
        run.is_troubled = true;
        for pass in 0..run.world.random.random_range(1..=MOST_TROUBLED_PASSES) {
            if pass == 0 || run.world.random.random_bool(0.1) {
                run.world.edit();
            }
            run.survive_pass()?;
            if run.world.random.random() {
                run.world.advance();
            }
        }
        (run.is_troubled, run.world.suspended) = (false, false);
        run.settle()?;
    }
    Ok(())
}

#[test]
fn no_two_brokers_are_down_by_our_doing_no_data_is_deleted_and_the_cluster_settles() {
    for seed in 0..SEEDS {
        assert_eq!(run(seed, None), Ok(()), "seed {seed}");
    }
}

#[test]
fn each_wrong_order_is_noticed() {
    for (mistake, harm) in [
        (Mistake::BudgetClosedLast, "two down"),
        (Mistake::BudgetNotRaised, "two down"),
        (Mistake::RestartOnTheFirstLook, "two down"),
        (Mistake::RemovalOnTheFirstLook, "data lost"),
        (Mistake::ClaimDeletedFirst, "never settled"),
        (Mistake::MarkRemovedFirst, "never settled"),
    ] {
        let does_harm = |seed| run(seed, Some(mistake)).is_err_and(|it| it.starts_with(harm));
        assert!((0..SEEDS).any(does_harm), "{mistake:?} went unnoticed");
    }
}
