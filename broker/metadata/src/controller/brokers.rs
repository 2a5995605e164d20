//! A broker's life: registered, unfenced, fenced, stopping, removed.

use std::mem;
use std::time::{Duration, Instant};

use kafka_protocol::ResponseError;

use super::{Controller, Notice, RequestId, Review};
use crate::error::refuse;
use crate::{
    ApiError, BrokerEpoch, BrokerId, BrokerInfo, FORMAT_FEATURE, MetadataRecord, Partition,
    PartitionId, Registration, Reply,
};

/// How long a dead process's last heartbeat may still be on its way.
const LAST_HEARTBEAT_DELAY: Duration = Duration::from_secs(1);

/// A registration for an id that another process holds. It waits to see if that one is alive.
#[derive(Debug)]
pub(super) struct Contender {
    request_id: RequestId,
    registration: Registration,
    pub since: Instant,
}

impl Controller {
    pub(super) fn register(&mut self, request_id: RequestId, registration: Registration) {
        let contenders = &self.sessions.contenders;
        let earlier = contenders.iter().find(|c| c.registration == registration);
        let since = earlier.map_or(self.now, |earlier| earlier.since);
        self.contend(Contender { request_id, registration, since });
    }

    pub(super) fn settle_contenders(&mut self) {
        for contender in mem::take(&mut self.sessions.contenders) {
            self.contend(contender);
        }
    }

    fn contend(&mut self, contender: Contender) {
        let new = &contender.registration;
        let holder = self.state().broker(new.id).filter(|_| self.is_up(new.id));
        // A process on the same disk and the same address proves that the holder is gone.
        let rival = holder
            .map(|holder| &holder.registration)
            .filter(|old| (old.disk, &old.internal_address) != (new.disk, &new.internal_address));
        let patience = self.config.session_timeout + LAST_HEARTBEAT_DELAY;
        let result = match rival {
            None => self.admit(contender.registration).map(Reply::Registered),
            Some(_) if self.now.duration_since(contender.since) <= patience => {
                return self.sessions.contenders.push(contender);
            }
            Some(old) => Err(ApiError::new(
                ResponseError::DuplicateBrokerRegistration,
                format!(
                    "Another broker with id {} is running at {}. Give this one its own --node-id.",
                    old.id, old.client_address
                ),
            )),
        };
        self.draft.reply(contender.request_id, result.unwrap_or_else(Reply::Refused));
    }

    fn admit(&mut self, registration: Registration) -> Result<BrokerEpoch, ApiError> {
        let id = registration.id;
        let level = self.state().format_level();
        if registration.format_level < level {
            refuse!(
                UnsupportedVersion,
                "{FORMAT_FEATURE} is finalized at {level}, but broker {id} supports only up to \
                 {}. Run a newer release.",
                registration.format_level
            );
        }
        let old = self.state().broker(id).cloned();
        if let Some(old) = &old
            && old.registration.incarnation == registration.incarnation
        {
            return Ok(old.epoch);
        }
        let (disk, clean_since) = (registration.disk, registration.clean_since);
        let epoch = self.state().last_broker_epoch() + 1;
        self.put_broker(BrokerInfo { registration, epoch, fenced: true, stopping: false });
        self.sessions.start(id, true, self.draft.version(), self.now);
        match old {
            None => {}
            Some(old) if old.registration.disk != disk => {
                self.change_partitions_on(id, Partition::forget);
                self.draft.notice(Notice::Wiped(id));
            }
            Some(old) if clean_since != Some(old.epoch) => {
                // A clean-shutdown mark from an earlier epoch means that the disk was restored.
                self.restored.extend(clean_since.filter(|epoch| *epoch < old.epoch).map(|_| id));
                self.change_partitions_on(id, Partition::mark_unclean);
                self.draft.notice(Notice::UncleanRestart(id));
            }
            Some(_) => self.change_partitions_on(id, Partition::leave_isr),
        }
        Ok(epoch)
    }

    /// Refuses a request from any process but the one that is registered now.
    pub(super) fn check_epoch(&self, id: BrokerId, epoch: BrokerEpoch) -> Result<(), ApiError> {
        if epoch > self.state().last_broker_epoch() {
            refuse!(NotController, "Broker {id} was registered by a newer controller.");
        }
        match self.state().broker(id) {
            Some(broker) if broker.epoch == epoch => Ok(()),
            Some(_) => refuse!(StaleBrokerEpoch, "Another process has registered as broker {id}."),
            None => refuse!(BrokerIdNotRegistered, "Broker {id} was removed from the cluster."),
        }
    }

    pub(super) fn unfence(&mut self, id: BrokerId) {
        self.change_broker(id, |broker| broker.fenced = false);
        self.internal_topics = Review::Due;
        self.draft.notice(Notice::Unfenced(id));
    }

    pub(super) fn fence(&mut self, id: BrokerId) {
        if self.change_broker(id, |broker| broker.fenced = true) {
            self.change_partitions_on(id, Partition::leave_isr);
        }
        self.restored.remove(&id);
        self.end_session(id);
    }

    pub(super) fn stop(&mut self, id: BrokerId) -> Reply {
        if self.change_broker(id, |broker| broker.stopping = true) {
            self.change_partitions_on(id, |partition, id| {
                if partition.leader != Some(id) {
                    partition.leave_isr(id);
                }
            });
        }
        Reply::Done
    }

    pub(super) fn stopped(&mut self, id: BrokerId) -> Reply {
        self.change_broker(id, |broker| broker.stopping = true);
        self.fence(id);
        Reply::Done
    }

    pub(super) fn unregister(&mut self, id: BrokerId) -> Result<Reply, ApiError> {
        let state = self.state();
        if state.broker(id).is_none() && !state.awaited_voters().contains(&id) {
            refuse!(BrokerIdNotRegistered, "Broker {id} is not registered.");
        }
        if state.brokers().all(|broker| broker.id() == id) {
            refuse!(InvalidRequest, "Broker {id} is the cluster's only broker.");
        }
        self.write_and_form(MetadataRecord::BrokerRemoved(id));
        self.sessions.remove(id);
        self.change_partitions_on(id, Partition::forget);
        self.reopen_elections_on(id);
        self.internal_topics = Review::Due;
        self.draft.notice(Notice::Unregistered(id));
        Ok(Reply::Done)
    }

    pub(super) fn replicas_damaged(
        &mut self,
        broker: BrokerId,
        partitions: Vec<PartitionId>,
    ) -> Reply {
        for id in partitions {
            self.change(id, |partition| {
                if partition.replicas.contains(&broker) {
                    partition.mark_unclean(broker);
                    // The leader must forget how far this replica had come.
                    partition.leader_epoch += 1;
                }
            });
        }
        Reply::Done
    }

    pub(super) fn set_static_node(
        &mut self,
        broker: BrokerId,
        node: Option<String>,
    ) -> Result<Reply, ApiError> {
        self.state().require_format_level(2, "broker.node")?;
        if self.state().static_node(broker) != node.as_deref() {
            self.draft.write(MetadataRecord::StaticNode { broker, node });
        }
        Ok(Reply::Done)
    }

    /// Returns whether the edit changed anything.
    fn change_broker(&mut self, id: BrokerId, edit: impl FnOnce(&mut BrokerInfo)) -> bool {
        let Some(old) = self.state().broker(id) else { return false };
        let mut new = old.clone();
        edit(&mut new);
        let changed = new != *old;
        if changed {
            self.put_broker(new);
        }
        changed
    }

    fn put_broker(&mut self, broker: BrokerInfo) {
        let id = broker.id();
        self.write_and_form(MetadataRecord::Broker(Box::new(broker)));
        self.reopen_elections_on(id);
    }

    fn change_partitions_on(&mut self, broker: BrokerId, edit: fn(&mut Partition, BrokerId)) {
        let held: Vec<_> = self.state().partitions_on(broker).map(|(id, _)| id).collect();
        for id in held {
            self.change(id, |partition| edit(partition, broker));
        }
    }
}
