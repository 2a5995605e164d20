//! Finds a broker that is alive, but far slower than its peers.

use std::time::Duration;

use itertools::Itertools;

use super::{Circumstances, Healing, Outage, Phase};
use crate::{BrokerId, Observed};

/// Over any distance between zones, so that a broker that is only far away is not slow.
const SLOW_ANSWER: Duration = Duration::from_millis(250);
const TIMES_THE_MEDIAN: u32 = 10;
/// How long every answer must be slow, unless the grace period is shorter.
const SLOW_FOR: Duration = Duration::from_secs(60);
/// Without its leaderships a broker may seem well at once, so it must prove that for longer.
const TIMES_AS_LONG_WELL: u32 = 5;

/// Since when a broker's answers have all been slow, or none has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Streak {
    is_slow: bool,
    since: i64,
}

impl Healing {
    /// Demotes one broker at most: if several are slow, the cause is unlikely to be theirs.
    pub(super) fn watch_speed(&mut self, observed: &Observed, now: &Circumstances, may_act: bool) {
        let Some(slow_for) = now.after.map(|after| after.min(SLOW_FOR)) else { return };
        let times = &observed.answer_times;
        let median = times.values().sorted().nth(times.len() / 2).copied().unwrap_or_default();
        let limit = (median * TIMES_THE_MEDIAN).max(SLOW_ANSWER);
        let streak = |(&id, &time): (&BrokerId, &Duration)| {
            let fresh = Streak { is_slow: time >= limit, since: now.now };
            let going_on = self.streaks.get(&id).filter(|it| it.is_slow == fresh.is_slow);
            (id, going_on.copied().unwrap_or(fresh))
        };
        self.streaks = times.iter().map(streak).collect();

        for id in self.brokers_in(&[Phase::Slow]) {
            let well_for = slow_for * TIMES_AS_LONG_WELL;
            let streak = self.streaks.get(&id);
            if streak.is_some_and(|it| !it.is_slow && now.has_lasted(it.since, well_for)) {
                self.outages.remove(&id);
            }
        }
        let slow = self.streaks.iter().filter(|(_, streak)| streak.is_slow);
        if let Ok((&id, streak)) = slow.exactly_one()
            && may_act
            && now.has_lasted(streak.since, slow_for)
            && self.brokers_in(&[Phase::Slow]).is_empty()
            && let Some(broker) = observed.snapshot.broker(id)
        {
            let (rack, node) = (broker.rack.clone(), broker.node.clone());
            let outage = Outage { phase: Phase::Slow, since: now.now, rack, node, pool: None };
            self.outages.entry(id).or_insert(outage);
        }
    }
}
