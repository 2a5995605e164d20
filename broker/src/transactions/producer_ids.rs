//! Producer ids, from blocks that the controller gives out.

use std::ops::Range;
use std::time::Duration;

use evenkeel_metadata::{BrokerId, Reply, Request};
use tokio::sync::Mutex;

use evenkeel_quorum::Control;

const ASK_TIMEOUT: Duration = Duration::from_secs(5);

/// What is left of this broker's block.
#[derive(Default)]
pub struct ProducerIds {
    block: Mutex<Range<i64>>,
}

impl ProducerIds {
    /// An id that was never given out before; `None` if that needs the controller and it is away.
    pub async fn next(&self, broker: BrokerId, control: &Control) -> Option<i64> {
        let take = async {
            let mut block = self.block.lock().await;
            if block.is_empty() {
                let request =
                    Request::AllocateProducerIds { broker, broker_epoch: control.broker_epoch()? };
                let Ok(Reply::ProducerIds(fresh)) = control.ask(request, ASK_TIMEOUT).await else {
                    return None;
                };
                *block = fresh;
            }
            block.next()
        };
        tokio::time::timeout(ASK_TIMEOUT, take).await.ok()?
    }
}
