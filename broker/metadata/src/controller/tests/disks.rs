use super::*;

const FULL: DiskReport = DiskReport::Bad(DiskFault::Full);
const UNUSABLE: DiskReport = DiskReport::Bad(DiskFault::Unusable);

impl Cluster {
    /// Each of these brokers repeats its report for this long.
    fn report_disks(&mut self, reports: &[(BrokerId, DiskReport)], millis: u64) {
        for _ in 0..millis / 200 {
            for &(broker, report) in reports {
                let broker_epoch = self.epoch(broker);
                assert_eq!(self.ask(Request::Disk { broker, broker_epoch, report }), Reply::Done);
            }
            self.pass(200);
        }
    }
}

#[test]
fn a_leader_with_a_bad_disk_is_replaced_and_returns_only_once_that_works() {
    let mut cluster = Cluster::with_partition(3, &[0, 1, 2]);
    cluster.report_disks(&[(0, UNUSABLE)], 1000);
    assert_eq!((cluster.p().leader, &cluster.p().isr[..]), (Some(1), &[1, 2][..]));
    assert!(cluster.state.is_active(0));

    cluster.report_disks(&[(0, DiskReport::Doubtful)], 1000);
    cluster.fail_over();
    assert_eq!(cluster.set_isr(&[0, 1, 2]), Err(ResponseError::IneligibleReplica));
    cluster.report_disks(&[(0, DiskReport::Sound)], 200);
    assert_eq!(cluster.set_isr(&[0, 1, 2]), Ok(()));
}

#[test]
fn the_last_replica_stays_until_a_healthy_one_is_in_sync() {
    let mut cluster = Cluster::with_partition(3, &[0, 1, 2]);
    cluster.pass(1000);
    cluster.report_disks(&[(0, FULL), (1, FULL), (2, FULL)], 1000);
    assert_eq!((cluster.p().leader, &cluster.p().isr[..]), (Some(2), &[2][..]));

    cluster.report_disks(&[(0, DiskReport::Sound)], 200);
    cluster.set_isr(&[2, 0]).unwrap();
    cluster.report_disks(&[(2, FULL)], 200);
    assert_eq!((cluster.p().leader, &cluster.p().isr[..]), (Some(0), &[0][..]));
}

#[test]
fn a_stall_that_all_share_deposes_nobody_even_under_a_new_controller() {
    let mut cluster = Cluster::with_partition(3, &[0, 1, 2]);
    let before = cluster.p().clone();
    let doubtful = DiskReport::Doubtful;
    cluster.report_disks(&[(1, doubtful), (2, doubtful), (0, UNUSABLE)], 2000);
    cluster.fail_over();
    cluster.report_disks(&[(0, UNUSABLE), (1, doubtful), (2, UNUSABLE)], 2000);
    assert_eq!(*cluster.p(), before);
}

#[test]
fn a_full_disk_keeps_its_offsets_so_that_groups_can_read_and_an_unusable_one_does_not() {
    let mut cluster = Cluster::new(3);
    cluster.create(topic(CONSUMER_OFFSETS_TOPIC)).unwrap();
    cluster.report_disks(&[(1, FULL)], 1000);
    assert!(cluster.p().isr.contains(&1));
    cluster.report_disks(&[(1, UNUSABLE)], 200);
    assert!(!cluster.p().isr.contains(&1));
}

#[test]
fn a_voter_whose_disk_stays_unusable_is_replaced() {
    let mut cluster = Cluster::new(4);
    let voter =
        |broker| Voter { broker, disk: cluster.state.broker(broker).unwrap().registration.disk };
    let (old, new) = (BTreeSet::from([0, 1, 2].map(voter)), BTreeSet::from([0, 2, 3].map(voter)));
    cluster.controller.handle_voters(old.clone());
    cluster.report_disks(&[(1, UNUSABLE)], 20_000);
    assert_eq!(cluster.controller.wanted_voters(), old);
    cluster.report_disks(&[(1, UNUSABLE)], 11_000);
    assert_eq!(cluster.controller.wanted_voters(), new);
}

#[test]
fn a_new_topic_avoids_a_bad_disk_while_it_can() {
    let mut cluster = Cluster::new(4);
    cluster.report_disks(&[(1, FULL)], 200);
    cluster.create(sized("three", 8, 3)).unwrap();
    assert!(!cluster.placement("three").concat().contains(&1));
    cluster.create(sized("four", 1, 4)).unwrap();
    assert_eq!(cluster.placement("four")[0][3], 1);

    cluster.report_disks(&[(0, FULL), (2, FULL), (3, FULL)], 200);
    assert_eq!(cluster.create(topic(CONSUMER_OFFSETS_TOPIC)), Ok(()));
}
