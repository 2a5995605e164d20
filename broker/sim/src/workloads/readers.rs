//! Consumers. All that they are shown goes into the history.

use rand::seq::IndexedRandom;

use super::Shift;
use crate::client::{Client, TopicPartition, rest};

/// Follows a partition on one replica after another, and now and then reads some of it again.
pub async fn follow(
    mut client: Client,
    partition: TopicPartition,
    only_committed: bool,
    shift: Shift,
) {
    let mut offset = 0;
    while shift.goes_on() {
        let (leader, placement) = client.placement(partition).await;
        let broker = *placement.replicas.choose(&mut rand::rng()).unwrap_or(&leader);
        let from = if rand::random_ratio(1, 5) {
            rand::random_range((offset - 20).max(0)..=offset)
        } else {
            offset
        };
        match client.fetch(broker, partition, from, only_committed).await {
            Some(fetched) => {
                offset = offset.max(fetched.next_offset);
                let values =
                    fetched.records.iter().filter_map(|(_, record)| record.value.as_deref());
                values
                    .filter(|_| only_committed)
                    .for_each(|it| client.history.borrow().transactions.check_read(it));
            }
            None => client.forget(),
        }
        rest(10..150).await;
    }
}

/// Asks the leader where the partition ends, which must never go back.
pub async fn watch_end(mut client: Client, partition: TopicPartition, shift: Shift) {
    while shift.goes_on() {
        check_end(&mut client, partition).await;
        rest(10..100).await;
    }
}

pub async fn check_end(client: &mut Client, partition: TopicPartition) {
    let (leader, placement) = client.placement(partition).await;
    let least = client.history.borrow_mut().ledger(partition).least_end(placement.leader_epoch);
    let Some(end) = client.list_offset(leader, partition, -1, placement.leader_epoch).await else {
        return client.forget();
    };
    let mut history = client.history.borrow_mut();
    let ledger = history.ledger(partition);
    assert!(
        end >= least || ledger.is_excused,
        "the end of {partition} went back from {least} to {end}"
    );
    ledger.note_end(placement.leader_epoch, end);
}
