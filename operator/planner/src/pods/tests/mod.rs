mod crashes;
mod scenarios;
mod world;

use super::{ClaimState, Instance, PodState};

/// A broker that runs on its claim.
pub fn ready() -> Instance {
    Instance {
        pod: PodState::Ready,
        claim: ClaimState::Present,
        rack: Some(String::new()),
        ..Instance::default()
    }
}
