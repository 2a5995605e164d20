use std::collections::BTreeSet;

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::*;

const MIB: u64 = 1 << 20;

/// One broker. Each disk has a capacity, its free space, and the sizes of its replicas, in MiB.
fn broker_with(disks: &[(u64, u64, &[u64])]) -> Snapshot {
    let mut snapshot = Snapshot { brokers: vec![Broker::default()], partitions: Vec::new() };
    for (number, (capacity, free, sizes)) in disks.iter().enumerate() {
        let path = format!("/{number}");
        for size in *sizes {
            snapshot.partitions.push(Partition {
                partition: snapshot.partitions.len() as i32,
                replicas: vec![0],
                size_bytes: size * MIB,
                log_dirs: [(0, path.clone())].into(),
                ..Partition::default()
            });
        }
        let (capacity_bytes, free_bytes) = (Some(capacity * MIB), Some(free * MIB));
        snapshot.brokers[0].disks.push(Disk {
            path,
            capacity_bytes,
            free_bytes,
            ..Disk::default()
        });
    }
    find_shared_volumes(&mut snapshot);
    snapshot
}

#[test]
fn equal_disks_add_up_and_directories_of_one_volume_do_not() {
    let capacity = |disks| broker_with(disks).brokers[0].disks_in_sum()[0].unwrap() / MIB;
    assert_eq!(capacity(&[(40, 40, &[]), (40, 40, &[]), (40, 40, &[])]), 120);
    assert_eq!(capacity(&[(40, 30, &[10]), (40, 30, &[10])]), 80);
    assert_eq!(capacity(&[(40, 20, &[10]), (40, 20, &[10])]), 40);
    assert_eq!(capacity(&[(40, 30, &[10]), (40, 30, &[]), (40, 40, &[])]), 80);
}

#[test]
fn moves_fit_empty_what_is_excluded_and_come_to_rest() {
    for seed in 0..300 {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let sizes: Vec<Vec<u64>> = (0..random.random_range(2..6))
            .map(|_| (0..random.random_range(0..30)).map(|_| random.random_range(0..30)).collect())
            .collect();
        let disks = sizes.iter().zip(1..).map(|(sizes, number)| {
            let capacity = 2000 + 500 * number;
            (capacity, capacity - sizes.iter().sum::<u64>(), &sizes[..])
        });
        let mut snapshot = broker_with(&Vec::from_iter(disks));
        let excluded = BTreeSet::from_iter(random.random_bool(0.5).then(|| (0, "/0".to_owned())));
        let wishes = Wishes {
            excluded: &excluded,
            tolerance_percent: Some(10),
            busy: &BTreeSet::new(),
            may_move: &|_, _| true,
        };
        let mut rounds = 0;
        loop {
            let before = snapshot.clone();
            let Arrangement { moves, blocked } = arrange(&before, &wishes);
            assert!(blocked.is_empty(), "seed {seed}");
            assert_eq!(BTreeSet::from_iter(moves.iter().map(|it| it.at)).len(), moves.len());
            if moves.is_empty() {
                break;
            }
            for Relocation { at, to, .. } in moves {
                snapshot.partitions[at].log_dirs.insert(0, to.to_owned());
            }
            rounds += 1;
            assert!(rounds <= 2, "seed {seed} doesn't come to rest");
        }
        let contents = contents(&snapshot);
        assert!(excluded.is_empty() || !contents.contains_key(&(0, "/0")), "seed {seed}");
        let fills =
            Vec::from_iter(snapshot.brokers[0].disks[excluded.len()..].iter().map(|disk| {
                let held = contents.get(&(0, &*disk.path)).map_or(0, |it| it.bytes);
                held as f64 / disk.capacity_bytes.unwrap() as f64
            }));
        let (least, most) = fills.iter().fold((1.0, 0.0), |(a, b), &it| (it.min(a), it.max(b)));
        assert!(most - least <= (0.2 * most).max(0.04), "seed {seed}: {fills:?}");
    }
}

#[test]
fn a_replica_that_fits_nowhere_else_is_blocked() {
    let snapshot = broker_with(&[(100, 45, &[50, 5]), (40, 40, &[])]);
    let excluded = [(0, "/0".to_owned())].into();
    let (busy, may_move) = (&BTreeSet::new(), &|_, _| true);
    let found = arrange(
        &snapshot,
        &Wishes { excluded: &excluded, tolerance_percent: None, busy, may_move },
    );
    assert_eq!(found.moves, [Relocation { at: 1, broker: 0, to: "/1" }]);
    assert_eq!(found.blocked, [(0, 0)]);
}
