//! The faults that are too large to heal without a person.

use std::collections::BTreeSet;

use crate::{Broker, Observed, safety::has_racks, words};

/// What fails as one. With fewer than three racks, a rack holds too many copies to count as that.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum FailureDomain<'a> {
    Rack(&'a str),
    Node(&'a str),
    Broker(i32),
}

/// Why nothing may be healed now, as what follows "while".
pub fn obstacle(observed: &Observed) -> Option<String> {
    let snapshot = &observed.snapshot;
    let Some(quorum) = &observed.quorum else {
        return Some("the metadata quorum can't be read".into());
    };
    let caught_up = quorum.voters.iter().filter(|voter| voter.caught_up).count();
    if !quorum.voters.is_empty() && 2 * caught_up <= quorum.voters.len() {
        return Some("the metadata quorum has no majority".into());
    }

    let works = |it: &&Broker| snapshot.is_sound(it.id) && !observed.silent.contains_key(&it.id);
    let (working, mut missing): (Vec<_>, Vec<_>) = snapshot.brokers.iter().partition(works);
    missing.retain(|broker| snapshot.replicas_on(broker.id) > 0);
    let names = words::brokers(missing.iter().map(|broker| broker.id));
    if missing.len() >= working.len() {
        return Some(format!("half of the brokers or more are missing ({names})"));
    }
    let has_racks = has_racks(snapshot);
    let domains = missing.iter().map(|broker| match (&broker.rack, &broker.node) {
        (Some(rack), _) if has_racks => FailureDomain::Rack(rack),
        (_, Some(node)) => FailureDomain::Node(node),
        _ => FailureDomain::Broker(broker.id),
    });
    (BTreeSet::from_iter(domains).len() > 1)
        .then(|| format!("{names} are missing, in more than one failure domain"))
}
