//! Decides the next step of a leaving broker: mark, cordon, drain, stop, remove. None needs a timer.

use super::{
    action::{Action, Deletion, Intent},
    facts::{ClaimState, Facts, Leaving, PodState},
};
use crate::BrokerId;

/// With fewer brokers than this to take over, giving up a vote would shrink the quorum.
const SMALLEST_REDUNDANT_QUORUM: usize = 3;

/// The error says what the broker is waiting for.
pub fn next(facts: &Facts, id: BrokerId) -> Result<Action, String> {
    let (broker, wait) = (&facts.brokers[&id], |what: &str| Err(what.to_owned()));
    let has_claim = broker.claim == ClaimState::Present;
    if broker.claim == ClaimState::Terminating && broker.is_stopping() {
        return wait("its claim to go");
    }
    let stop_then = |last: Action| match &broker.pod {
        _ if has_claim && !broker.is_stopping() => Ok(Action::Mark(id, Some(Leaving::Stopping))),
        PodState::Missing => Ok(last),
        PodState::Terminating(_) => wait("its pod to go"),
        _ => Ok(Action::DeletePod(id, Deletion::Drained)),
    };
    // No broker ever ran on this claim, and there is no cluster to ask.
    if !facts.formed && broker.rack.is_none() {
        return stop_then(Action::DeleteClaim(id));
    }
    let Some(view) = facts.view.as_ref().filter(|_| facts.formed) else {
        return wait("the cluster to answer");
    };

    let registered = view.brokers.get(&id);
    let replicas = registered.map_or(0, |registered| registered.replicas);
    let votes = view.voters.as_ref().map(|voters| voters.contains(&id));
    let is_needed = replicas > 0 || votes == Some(true);
    if has_claim && (broker.leaving.is_none() || (is_needed && broker.is_stopping())) {
        return Ok(Action::Mark(id, Some(Leaving::Draining)));
    }
    if registered.is_some() && !facts.cordoned.contains(&id) {
        let staying = &facts.membership.staying;
        let joined = staying.iter().filter(|id| view.brokers.contains_key(id)).count();
        let enough = joined >= staying.len().min(SMALLEST_REDUNDANT_QUORUM);
        return if enough { Ok(Action::Cordon(id, true)) } else { wait("its replacement to join") };
    }
    match (replicas, votes) {
        (1.., _) => wait(&format!("its replicas to move ({replicas} left)")),
        (0, Some(true) | None) => wait("another broker to take its vote"),
        (0, Some(false)) if !view.agreed => wait("the brokers to agree that it is empty"),
        // The last look before data is deleted comes after the pod was seen to be gone.
        (0, Some(false)) => stop_then(Action::LookAgain(Intent::Remove(id))),
    }
}
