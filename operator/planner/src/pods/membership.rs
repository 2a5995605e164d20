//! Decides which brokers stay, which leave, and which are new.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;

use super::facts::{Instances, Membership, PoolSizes};
use crate::{
    BrokerId,
    healing::{Healing, Phase},
};

/// Keeps the `wanted` brokers. A new one takes the lowest id that is neither in use nor in `retire`.
pub fn membership(
    brokers: &Instances,
    mut wanted: PoolSizes,
    retire: &[BrokerId],
    healing: &Healing,
) -> Membership {
    for outage in healing.outages.values().filter(|it| it.phase == Phase::Spreading) {
        wanted.entry(outage.pool.clone()).and_modify(|size| *size += usize::from(*size > 0));
    }
    let mut retire = BTreeSet::from_iter(retire.iter().copied());
    retire.extend(healing.given_up());
    let must_leave = |id: &BrokerId| retire.contains(id) || brokers[id].is_stopping();
    let (mut leaving, mut staying): (BTreeSet<_>, BTreeSet<_>) =
        brokers.keys().copied().partition(must_leave);
    let returned = healing.brokers_in(&[Phase::Returned]);
    let mut sizes = staying.iter().counts_by(|id| &brokers[id].pool);
    while let Some(id) = next_to_leave(brokers, &staying, &returned, |pool| {
        sizes[pool] > wanted.get(pool).copied().unwrap_or(0)
    }) {
        sizes.entry(&brokers[&id].pool).and_modify(|size| *size -= 1);
        staying.remove(&id);
        leaving.insert(id);
    }
    let lacking = wanted.iter().flat_map(|(pool, size)| {
        std::iter::repeat_n(pool.clone(), size - sizes.get(pool).unwrap_or(&0))
    });
    let free = (0..).filter(|id| !brokers.contains_key(id) && !retire.contains(id));
    let new: BTreeMap<_, _> = free.zip(lacking).collect();
    staying.extend(new.keys());
    Membership { staying, leaving, new }
}

/// One that is already draining, so that the choice holds; else one that never started, which
/// undoes a scale-up that found no room; else one that shares its node, since the others then span
/// as many nodes and racks as before. Among equals, the highest id in the fullest rack. One that has
/// `returned` is still marked as draining, and goes last.
fn next_to_leave(
    brokers: &Instances,
    staying: &BTreeSet<BrokerId>,
    returned: &BTreeSet<BrokerId>,
    has_surplus: impl Fn(&Option<String>) -> bool,
) -> Option<BrokerId> {
    let rack_sizes = staying.iter().counts_by(|id| &brokers[id].rack);
    staying.iter().copied().filter(|id| has_surplus(&brokers[id].pool)).max_by_key(|id| {
        let broker = &brokers[id];
        let is_neighbour =
            |other: &&BrokerId| broker.node.is_some() && brokers[*other].node == broker.node;
        let on_node = staying.iter().filter(is_neighbour).count();
        let crowding = (on_node > 1, rack_sizes[&broker.rack], on_node.max(1));
        (!returned.contains(id), broker.leaving.is_some(), broker.rack.is_none(), crowding, *id)
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pods::{Instance, Leaving, tests::ready};

    fn in_racks(racks: &[(BrokerId, &str)]) -> Instances {
        racks
            .iter()
            .map(|&(id, rack)| (id, Instance { rack: Some(rack.into()), ..ready() }))
            .collect()
    }

    fn lists(brokers: &Instances, wanted: usize, retire: &[BrokerId]) -> [Vec<BrokerId>; 2] {
        let Membership { staying, leaving, .. } =
            membership(brokers, [(None, wanted)].into(), retire, &Healing::default());
        [staying, leaving].map(Vec::from_iter)
    }

    #[test]
    fn a_new_broker_takes_the_lowest_id_that_is_neither_used_nor_retired() {
        assert_eq!(lists(&in_racks(&[(0, "a"), (3, "b")]), 4, &[1]), [vec![0, 2, 3, 4], vec![]]);
    }

    #[test]
    fn each_pool_keeps_its_own_count_and_one_that_is_gone_is_drained() {
        let pool = |name: &str| Some(name.to_owned());
        let mut brokers = in_racks(&[(0, "a"), (1, "b"), (2, "a"), (3, "b")]);
        for (id, name) in [(2, "old"), (3, "kept")] {
            brokers.get_mut(&id).unwrap().pool = pool(name);
        }
        let wanted = [(None, 1), (pool("kept"), 1), (pool("new"), 1)].into();
        let Membership { staying, leaving, new } =
            membership(&brokers, wanted, &[3], &Healing::default());
        assert_eq!(new, [(4, pool("kept")), (5, pool("new"))].into());
        assert_eq!((staying, leaving), ([0, 4, 5].into(), [1, 2, 3].into()));
    }

    #[test]
    fn a_retired_broker_is_replaced_to_keep_the_count() {
        let brokers = in_racks(&[(0, "a"), (1, "b"), (2, "c")]);
        assert_eq!(lists(&brokers, 3, &[1]), [vec![0, 2, 3], vec![1]]);
        assert_eq!(lists(&brokers, 2, &[1]), [vec![0, 2], vec![1]]);
    }

    #[test]
    fn removing_a_finished_entry_from_retire_changes_nothing() {
        let brokers = in_racks(&[(0, "a"), (2, "c"), (3, "b")]);
        assert_eq!(lists(&brokers, 3, &[]), lists(&brokers, 3, &[1]));
    }

    #[test]
    fn scaling_down_takes_the_highest_id_in_the_fullest_rack() {
        let brokers = in_racks(&[(0, "a"), (1, "a"), (2, "b"), (3, "b"), (4, "c")]);
        assert_eq!(lists(&brokers, 4, &[])[1], [3]);
        assert_eq!(lists(&brokers, 3, &[])[1], [1, 3]);
    }

    #[test]
    fn scaling_down_leaves_the_brokers_on_as_many_nodes_and_racks_as_it_can() {
        let places = ["a1", "a2", "a3", "b1", "c1"];
        for layout in 0..places.len().pow(5) {
            let place = |id: BrokerId| places[layout / places.len().pow(id as u32) % places.len()];
            let broker = |id| {
                let (rack, node) = (Some(place(id)[..1].into()), Some(place(id).into()));
                (id, Instance { rack, node, ..ready() })
            };
            let brokers: Instances = (0..5).map(broker).collect();
            let span = |ids: &[BrokerId], letters| {
                BTreeSet::from_iter(ids.iter().map(|&id| &place(id)[..letters])).len()
            };
            for (wanted, letters) in [(3, 1), (3, 2), (4, 1), (4, 2)] {
                let [staying, _] = lists(&brokers, wanted, &[]);
                let most = span(&[0, 1, 2, 3, 4], letters).min(wanted);
                assert_eq!(span(&staying, letters), most, "{staying:?} of {brokers:?}");
            }
        }
    }

    #[test]
    fn a_broker_that_never_started_leaves_before_one_with_data() {
        let mut brokers = in_racks(&[(0, "a"), (1, "a")]);
        brokers.insert(2, Instance::default());
        assert_eq!(lists(&brokers, 2, &[])[1], [2]);
    }

    #[test]
    fn a_draining_broker_stays_chosen_and_can_be_kept_until_it_is_stopped() {
        let mut brokers = in_racks(&[(0, "a"), (1, "b"), (2, "c")]);
        brokers.get_mut(&0).unwrap().leaving = Some(Leaving::Draining);
        assert_eq!(lists(&brokers, 2, &[])[1], [0]);
        assert_eq!(lists(&brokers, 3, &[]), [vec![0, 1, 2], vec![]]);
        brokers.get_mut(&0).unwrap().leaving = Some(Leaving::Stopping);
        assert_eq!(lists(&brokers, 3, &[]), [vec![1, 2, 3], vec![0]]);
    }
}
