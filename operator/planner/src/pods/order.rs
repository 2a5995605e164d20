//! Puts the decisions of one pass in order.

use std::time::Duration;

use super::{
    action::{Action, Deletion, Intent, Notice, ProvisionAction},
    budget::{budget, min_available},
    facts::{ClaimState, Facts, Instances, PodState},
    leave,
    roll::{self, Roll},
};

/// A node that refuses a pod fails it at once, and would do so to its replacement too.
const REPLACE_FINISHED_AFTER: Duration = Duration::from_secs(10);

/// Gives a pod to each broker that has a claim, and has not been stopped for good. `budgeted` is
/// the `minAvailable` in force, which rises first: a pod beyond it would allow a second eviction.
pub fn provision(brokers: &Instances, budgeted: Option<i32>) -> Vec<ProvisionAction> {
    let least = min_available(brokers, true);
    let raise = budgeted.filter(|now| *now < least).map(|_| ProvisionAction::RaiseBudget(least));
    let mut actions = Vec::from_iter(raise);
    // A new pod would hold on to a deleted claim, or without a claim mount someone else's.
    let has_claim = brokers.iter().filter(|(_, broker)| broker.claim == ClaimState::Present);
    for (&id, broker) in has_claim.filter(|(_, broker)| !broker.is_stopping()) {
        actions.push(ProvisionAction::UpdateClaim(id));
        match broker.pod {
            PodState::Missing => actions.push(ProvisionAction::CreatePod(id)),
            PodState::Terminating(_) | PodState::Finished(_) => {}
            _ => actions.push(ProvisionAction::ConfigurePod(id)),
        }
    }
    actions
}

/// Replaces finished pods, sets the budget, and takes the next step of a roll and of each removal.
pub fn decide(mut facts: Facts) -> Vec<Action> {
    let mut actions = Vec::new();
    for (&id, broker) in &mut facts.brokers {
        // Even while suspended, since such a pod will never run again.
        if matches!(broker.pod, PodState::Finished(age) if age >= REPLACE_FINISHED_AFTER) {
            actions.push(Action::DeletePod(id, Deletion::Finished));
            broker.pod = PodState::Terminating(Duration::ZERO);
        }
        // The spec wants a draining broker again. Its mark goes last, as only that recalls the cordon.
        if let Some(view) = facts.view.as_ref().filter(|_| facts.membership.staying.contains(&id))
            && broker.leaving.take().is_some()
        {
            actions.extend(view.brokers.get(&id).map(|_| Action::Cordon(id, false)));
            actions.push(Action::Mark(id, None));
        }
    }

    let (outdated, is_held) =
        (roll::outdated(&facts), facts.suspended || facts.template_is_invalid);
    actions.push(Action::SetBudget(budget(&facts, !is_held && !outdated.is_empty())));
    match roll::next(&facts, &outdated) {
        _ if outdated.is_empty() => {}
        _ if is_held => actions.push(Action::Report(Notice::RollSuspended(outdated))),
        Roll::Refused(id, why) => {
            actions.push(Action::Report(Notice::RollRefused(outdated, id, why)))
        }
        Roll::Wait => actions.push(Action::Report(Notice::Rolling(outdated))),
        Roll::Restart(_) => actions.extend([
            Action::DryRun(vec![Action::LookAgain(Intent::Restart)]),
            Action::Report(Notice::Rolling(outdated)),
        ]),
    }

    for &id in facts.membership.leaving.difference(&facts.paused) {
        let is_terminating = matches!(facts.brokers[&id].pod, PodState::Terminating(_));
        match leave::next(&facts, id) {
            // A dead node keeps its pods until it returns or is deleted, which nobody need wait for.
            Err(_) if is_terminating && facts.given_up.contains(&id) => {}
            _ if facts.suspended => actions.push(Action::Report(Notice::LeavingSuspended(id))),
            Ok(action) => actions.extend([action, Action::Report(Notice::Leaving(id, None))]),
            Err(awaited) => actions.push(Action::Report(Notice::Leaving(id, Some(awaited)))),
        }
    }
    actions
}

/// What follows [`Action::LookAgain`]: nothing, unless the fresh `facts` still call for `intent`.
pub fn confirm(intent: Intent, facts: &Facts) -> Vec<Action> {
    match intent {
        Intent::Restart => match roll::next(facts, &roll::outdated(facts)) {
            Roll::Restart(actions) => actions,
            Roll::Wait | Roll::Refused(..) => Vec::new(),
        },
        // The claim goes last, since it is what tells the next operator to finish the removal.
        Intent::Remove(id)
            if facts.membership.leaving.contains(&id)
                && !facts.paused.contains(&id)
                && leave::next(facts, id) == Ok(Action::LookAgain(intent)) =>
        {
            vec![Action::Unregister(id), Action::DeleteClaim(id)]
        }
        Intent::Remove(_) => Vec::new(),
    }
}
