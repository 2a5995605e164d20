//! Calls to other brokers, over connections that are kept.

use std::collections::HashMap;
use std::sync::Arc;

use evenkeel_metadata::BrokerId;
use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use parking_lot::Mutex;

use crate::peers::{PeerId, Peers};
use crate::previous_release;
use crate::rpc::{CallError, Rpc, RpcConnection};

type Dialling<R> = Shared<BoxFuture<'static, Result<RpcConnection<R>, CallError>>>;

/// One connection to each peer, opened when first needed and again after it ends.
pub struct Links<R: Rpc> {
    peers: Arc<Peers>,
    links: Mutex<HashMap<PeerId, Dialling<R>>>,
}

impl<R: Rpc> Links<R> {
    pub fn new(peers: Arc<Peers>) -> Self {
        Self { peers, links: Mutex::default() }
    }

    /// Calls the broker that is registered under this id.
    pub async fn call_broker(
        &self,
        broker: BrokerId,
        request: R,
    ) -> Result<R::Response, CallError> {
        self.call(self.peers.registered_as(broker)?, request).await
    }

    pub async fn call(&self, peer: PeerId, request: R) -> Result<R::Response, CallError> {
        let level = self.peers.format_level();
        if previous_release::may_be_running(level) && previous_release::has_single_calls(R::CHANNEL)
        {
            let stream = self.peers.open_at(level, peer, R::CHANNEL).await?;
            return previous_release::call_once(stream, request).await;
        }
        self.link(peer).await?.call(request).await
    }

    fn link(&self, peer: PeerId) -> Dialling<R> {
        let usable = |link: &Dialling<R>| match link.clone().now_or_never() {
            Some(dialled) => dialled.is_ok_and(|connection| !connection.is_closed()),
            None => true,
        };
        let mut links = self.links.lock();
        if let Some(link) = links.get(&peer).filter(|link| usable(link)) {
            return link.clone();
        }
        links.retain(|_, link| usable(link));
        // In a task, because a heartbeat's caller waits for less time than a dial may take.
        let peers = self.peers.clone();
        let task =
            tokio::spawn(async move { peers.open(peer, R::CHANNEL).await.map(RpcConnection::new) });
        let ended = |error: tokio::task::JoinError| Err(CallError::NotSent(error.to_string()));
        let link = task.map(move |dialled| dialled.unwrap_or_else(ended)).boxed().shared();
        links.insert(peer, link.clone());
        link
    }
}
