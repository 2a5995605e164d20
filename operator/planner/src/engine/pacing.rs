//! Gathers, for each broker, the signals that its [`Pace`] follows.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    time::{Duration, Instant},
};

use super::{
    Engine, Memory,
    pace::{Pace, Signals},
    tally::Tally,
    track::MovePhase,
};
use crate::{BrokerId, Desired, PartitionKey, RateLimiter};

pub(super) const PROBE_WHILE_COPYING: Duration = Duration::from_millis(500);
/// So that the usual delay is known from before a move.
const PROBE_BEFORE_A_PLAN: Duration = Duration::from_secs(5);
const PROBE_AT_REST: Duration = Duration::from_secs(60);
/// A broker that waits between two waves of moves keeps its rate for this long.
const KEEP_IDLE: Duration = Duration::from_secs(30);

#[derive(Debug, Default)]
pub(super) struct Pacer {
    paces: BTreeMap<BrokerId, Pace>,
    /// When each broker last sent or received a replica.
    copied_at: BTreeMap<BrokerId, Instant>,
    probed_at: Option<Instant>,
    /// A probe that no decision has seen yet, and the time since the one before.
    delays: Option<(BTreeMap<BrokerId, Duration>, Duration)>,
    /// By partition and new replica.
    copies: HashMap<(PartitionKey, BrokerId), Copying>,
    /// The bytes that each broker has sent, and received, since the last probe.
    traffic: BTreeMap<BrokerId, [u64; 2]>,
    /// The replicas that were out of sync at the last probe, new ones aside.
    lagging: BTreeSet<(PartitionKey, BrokerId)>,
}

#[derive(Debug)]
struct Copying {
    leader: BrokerId,
    copied: u64,
    size: u64,
}

impl Pacer {
    pub fn is_copying(&self) -> bool {
        !self.copies.is_empty()
    }
}

impl Memory {
    /// Whether the next decision needs [`Memory::learn_delays`].
    pub fn wants_delays(&self, desired: &Desired, now: Instant) -> bool {
        let interval = match desired.plans.iter().any(|plan| plan.mode.acts() && !plan.ready) {
            _ if self.pacer.is_copying() => PROBE_WHILE_COPYING,
            true => PROBE_BEFORE_A_PLAN,
            false => PROBE_AT_REST,
        };
        let is_due = |at| now.saturating_duration_since(at) >= interval;
        desired.paces && !desired.plans.is_empty() && self.pacer.probed_at.is_none_or(is_due)
    }

    /// Takes in how long a write now waits, on each broker that answered.
    pub fn learn_delays(&mut self, delays: BTreeMap<BrokerId, Duration>, now: Instant) {
        let since = self.pacer.probed_at.replace(now).map(|at| now.saturating_duration_since(at));
        self.pacer.delays = Some((delays, since.unwrap_or(PROBE_AT_REST)));
    }
}

impl Engine<'_> {
    /// The rate for a broker's share of the moves. `None` is unlimited.
    pub(super) fn rate_of(&self, id: BrokerId) -> Option<u64> {
        let pace = self.memory.pacer.paces.get(&id).copied().unwrap_or(Pace::at_rest(None));
        self.desired
            .throttle
            .map(|most| if self.desired.paces { pace.rate.min(most) } else { most })
    }

    /// The lowest rate among the brokers that copy for a plan now, and what keeps it there.
    pub(super) fn slowest(&self, tally: &Tally) -> (Option<u64>, Option<(BrokerId, RateLimiter)>) {
        let pacer = &self.memory.pacer;
        let brokers = tally.inbound.keys().chain(tally.outbound.keys()).copied();
        let copying = brokers.filter(|id| pacer.copied_at.get(id) == Some(&self.now));
        match copying.min_by_key(|&id| self.rate_of(id)) {
            _ if !tally.throttled => (None, None),
            Some(id) => {
                (self.rate_of(id), pacer.paces.get(&id).and_then(|it| Some((id, it.limiter?))))
            }
            None => (self.desired.throttle, None),
        }
    }

    pub(super) fn pace(&mut self) {
        let Some(most) = self.desired.throttle.filter(|_| self.desired.paces) else {
            self.memory.pacer = Pacer::default();
            return;
        };
        let was_copying = self.memory.pacer.is_copying();
        let writes = self.meter_copies();
        let Some((delays, since)) = self.memory.pacer.delays.take() else { return };
        let shrunk = self.brokers_whose_isrs_shrank();
        let Pacer { paces, copied_at, traffic, .. } = &mut self.memory.pacer;
        let traffic = std::mem::take(traffic);
        copied_at.retain(|_, at| self.now.saturating_duration_since(*at) < KEEP_IDLE);
        for &id in self.observed.rates.keys() {
            let delay = delays.get(&id).copied();
            match (paces.get_mut(&id), writes.get(&id)) {
                (Some(pace), Some(writes)) if was_copying => {
                    let larger = |sides: &[u64; 2]| sides[0].max(sides[1]) as f64;
                    let speed = traffic.get(&id).map_or(0.0, larger) / since.as_secs_f64();
                    let isr_shrank = shrunk.contains(&id);
                    pace.adjust(Signals { delay, isr_shrank, speed, writes: larger(writes) }, most);
                }
                (Some(_), None) if copied_at.contains_key(&id) => {}
                _ => drop(paces.insert(id, Pace::at_rest(delay))),
            }
        }
    }

    /// Adds up what the moves have copied since the last pass. Returns the write rates of the
    /// replicas that each broker sends, and receives.
    fn meter_copies(&mut self) -> BTreeMap<BrokerId, [u64; 2]> {
        fn add(sums: &mut BTreeMap<BrokerId, [u64; 2]>, ends: [BrokerId; 2], amount: u64) {
            for (side, id) in ends.into_iter().enumerate() {
                sums.entry(id).or_default()[side] += amount;
            }
        }
        let (pacer, mut writes) = (&mut self.memory.pacer, BTreeMap::new());
        let mut before = std::mem::take(&mut pacer.copies);
        for (&at, tracked) in &self.tracked {
            let (partition, entry) = (&self.snapshot.partitions[at], &tracked.entry);
            let runs = matches!(tracked.phase, MovePhase::Running | MovePhase::Undoing);
            let Some(leader) = partition.leader.filter(|_| runs) else { continue };
            for id in entry.adding().filter(|&id| self.snapshot.is_up(id)) {
                let (key, size) = ((entry.key.clone(), id), partition.copy_bytes());
                let copied = size - partition.bytes_missing_on(id);
                let gained = before.remove(&key).map_or(0, |it| copied.saturating_sub(it.copied));
                add(&mut pacer.traffic, [leader, id], gained);
                add(&mut writes, [leader, id], partition.bytes_in_per_second);
                pacer.copies.insert(key, Copying { leader, copied, size });
            }
        }
        for ((_, id), ended) in before {
            add(&mut pacer.traffic, [ended.leader, id], ended.size - ended.copied);
        }
        pacer.copied_at.extend(writes.keys().map(|&id| (id, self.now)));
        writes
    }

    /// The leaders and followers that have lost each other since the last probe.
    fn brokers_whose_isrs_shrank(&mut self) -> BTreeSet<BrokerId> {
        let before = std::mem::take(&mut self.memory.pacer.lagging);
        let mut brokers = BTreeSet::new();
        for partition in &self.snapshot.partitions {
            let stays =
                |id: &&BrokerId| !partition.adding.contains(id) && !partition.removing.contains(id);
            for &id in partition.out_of_sync.iter().filter(stays) {
                let key = (partition.key(), id);
                let is_new = !before.contains(&key);
                // A move that ends between two requests shows its new replica as an old one that lags.
                if is_new && self.is_disputed(partition) {
                    continue;
                }
                if is_new && self.snapshot.is_sound(id) {
                    brokers.extend(partition.leader.into_iter().chain([id]));
                }
                self.memory.pacer.lagging.insert(key);
            }
        }
        brokers
    }
}
