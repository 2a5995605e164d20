//! One member of a classic group.

use bytes::Bytes;
use indexmap::IndexMap;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{JoinGroupRequest, SyncGroupResponse};

use super::refuse_join;
use crate::WaiterId;
use crate::groups::{Caller, Scope};

/// Each protocol that a member offers, best first, with its metadata.
pub(in crate::groups) type Protocols = IndexMap<String, Bytes>;

#[derive(Default)]
pub(in crate::groups) struct ClassicMember {
    pub instance_id: Option<String>,
    pub client_id: String,
    pub host: String,
    pub session_timeout_ms: i32,
    pub rebalance_timeout_ms: i32,
    pub protocols: Protocols,
    pub assignment: Bytes,
    pub session_ends_ms: u64,
    /// Until it has asked for this generation's assignment: the time by which it must.
    pub sync_by_ms: Option<u64>,
    /// Its JoinGroup, while that waits.
    pub joining: Option<WaiterId>,
    /// Its SyncGroup, while that waits.
    pub syncing: Option<WaiterId>,
}

impl ClassicMember {
    pub fn new(caller: Caller<'_>, request: &JoinGroupRequest) -> Self {
        let mut protocols = Protocols::new();
        for protocol in &request.protocols {
            let metadata = || Bytes::copy_from_slice(&protocol.metadata);
            protocols.entry(protocol.name.to_string()).or_insert_with(metadata);
        }
        Self {
            instance_id: request.group_instance_id.as_deref().map(str::to_owned),
            client_id: caller.client_id.to_owned(),
            host: caller.host.to_owned(),
            session_timeout_ms: request.session_timeout_ms,
            rebalance_timeout_ms: match caller.version {
                0 => request.session_timeout_ms,
                _ => request.rebalance_timeout_ms,
            },
            protocols,
            ..Self::default()
        }
    }

    pub fn renew_session(&mut self, now_ms: u64) {
        self.session_ends_ms = now_ms + self.session_timeout_ms.max(0) as u64;
    }

    /// When it is dropped. One that waits for an answer can't send heartbeats, and is kept.
    pub fn deadline_ms(&self) -> Option<u64> {
        let waits = self.joining.is_some() || self.syncing.is_some();
        (!waits).then(|| self.session_ends_ms.min(self.sync_by_ms.unwrap_or(u64::MAX)))
    }

    pub fn metadata(&self, protocol: Option<&str>) -> Bytes {
        protocol.and_then(|name| self.protocols.get(name)).cloned().unwrap_or_default()
    }

    /// About how much of it is kept, apart from its assignment.
    pub fn size(&self) -> usize {
        const FIXED_BYTES: usize = 256;
        let names = self.client_id.len() + self.instance_id.as_ref().map_or(0, String::len);
        let protocols = self.protocols.iter().map(|(name, data)| name.len() + data.len() + 64);
        FIXED_BYTES + 2 * names + protocols.sum::<usize>()
    }

    /// Answers whatever it waits for with an error.
    pub fn fail_requests(&mut self, scope: &mut Scope<'_>, id: &str, error: ResponseError) {
        if let Some(waiter) = self.joining.take() {
            scope.outbox.reply(waiter, refuse_join(id, error));
        }
        if let Some(waiter) = self.syncing.take() {
            scope.outbox.reply(waiter, SyncGroupResponse::default().with_error_code(error.code()));
            self.renew_session(scope.cx.monotonic_ms);
        }
    }
}
