//! How far leadership is from the preferred replicas.

use std::collections::BTreeMap;

use crate::BrokerId;

/// One broker's leadership, against what replica order prefers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Imbalance {
    /// Partitions of which it holds a replica.
    pub held: usize,
    /// Partitions whose first replica it is.
    pub preferred: usize,
    /// Partitions that it leads without being preferred.
    pub borrowed: usize,
    /// Partitions that prefer it, and that it does not lead.
    pub lent: usize,
}

impl Imbalance {
    /// The larger of `borrowed` over `held` and `lent` over `preferred`. The first alone misses one
    /// idle broker in a large cluster.
    pub fn percent(&self) -> f64 {
        let percent = |part: usize, whole: usize| 100.0 * part as f64 / whole.max(1) as f64;
        percent(self.borrowed, self.held).max(percent(self.lent, self.preferred))
    }

    /// Whether either ratio is above the limit.
    pub fn is_over(&self, limit_percent: u32) -> bool {
        self.percent() > f64::from(limit_percent)
    }
}

/// The imbalance of each broker that holds a replica, from each partition's replicas and leader.
pub fn imbalance<'a>(
    partitions: impl IntoIterator<Item = (&'a [BrokerId], Option<BrokerId>)>,
) -> BTreeMap<BrokerId, Imbalance> {
    let mut brokers = BTreeMap::<BrokerId, Imbalance>::new();
    for (replicas, leader) in partitions {
        for (position, &id) in replicas.iter().enumerate() {
            let (preferred, leads) = (position == 0, leader == Some(id));
            let broker = brokers.entry(id).or_default();
            broker.held += 1;
            broker.preferred += usize::from(preferred);
            broker.borrowed += usize::from(leads && !preferred);
            broker.lent += usize::from(preferred && !leads);
        }
    }
    brokers
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_broker_that_stands_in_for_one_of_its_three_partitions_reads_33_percent() {
        let table = [[0, 1, 2], [1, 2, 3], [2, 3, 4], [3, 4, 0], [4, 0, 1]];
        let brokers = imbalance(table.iter().zip([0, 1, 2, 3, 0]).map(|(p, l)| (&p[..], Some(l))));
        let percents: Vec<_> = brokers.values().map(|b| b.percent().round()).collect();
        assert_eq!(percents, [33.0, 0.0, 0.0, 0.0, 100.0]);
        assert!(brokers[&0].is_over(33) && !brokers[&0].is_over(34));
        assert!(!brokers[&1].is_over(0));
    }
}
