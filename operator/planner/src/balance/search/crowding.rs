//! Takes a busy topic's replicas off the brokers that hold too many.
//!
//! It comes first, while brokers still lack bytes, so that these copies also serve balance. No later
//! exchange crowds a topic again.

use super::delta::Replica;
use super::state::Search;

/// About how many moves are evaluated in all.
const BUDGET: usize = 2_000_000;

pub(super) fn relieve(search: &mut Search<3>) {
    let model = search.layout.model;
    let open: Vec<usize> = (0..model.nodes.len()).filter(|&b| model.nodes[b].open).collect();
    let mut crowds = Vec::new();
    let mut excess = 0;
    for (topic, range) in model.busy_topics.iter().enumerate() {
        for &broker in open.iter().filter(|&&broker| search.headroom(topic, broker) < 0) {
            excess += search.headroom(topic, broker).unsigned_abs() as usize;
            let replicas = search.movable(broker).iter().filter(|it| range.contains(&it.part));
            crowds.push((topic, broker, replicas.copied().collect::<Vec<_>>()));
        }
    }
    let sample = (BUDGET / (excess * open.len()).max(1)).clamp(1, 64);
    // Crowds take turns, so that none uses up the room of the brokers that lack most.
    while !crowds.is_empty() {
        crowds.retain_mut(|(topic, from, replicas)| {
            let first = replicas.len().saturating_sub(sample);
            match best_move(search, &replicas[first..], *topic, *from, &open) {
                Some((at, to)) => {
                    search.apply_move(replicas.swap_remove(first + at).part, *from, to)
                }
                None => replicas.truncate(first),
            }
            search.headroom(*topic, *from) < 0 && !replicas.is_empty()
        });
    }
}

/// The place of the replica to move, and where to, though it may be at a loss.
fn best_move(
    search: &Search<3>,
    replicas: &[Replica<3>],
    topic: usize,
    from: usize,
    open: &[usize],
) -> Option<(usize, usize)> {
    let (mut most, mut best) = (f64::NEG_INFINITY, None);
    for &to in open.iter().filter(|&&to| search.headroom(topic, to) > 0) {
        for (at, replica) in replicas.iter().enumerate() {
            let guess = replica.delta(!replica.may_be_home(to));
            if let Some(gain) = search.gain_or_loss(&guess, from, to).filter(|&gain| gain > most)
                && search.candidate(replica, from, to).is_some()
            {
                (most, best) = (gain, Some((at, to)));
            }
        }
    }
    best
}
