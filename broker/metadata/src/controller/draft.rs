//! What has been decided and is not yet committed, and the outputs that must wait for it.

use std::collections::VecDeque;
use std::mem;

use super::{Notice, Output, RequestId};
use crate::{ClusterState, Entry, MetadataRecord, Partition, Reply, Topic};

#[derive(Debug)]
pub(super) struct DraftState {
    /// The committed state, with the proposed entry and `records` replayed on top.
    state: ClusterState,
    committed_version: u64,
    /// While an entry is proposed: what waits for it.
    proposed: Option<Vec<Output>>,
    /// The next entry, and what waits for that.
    records: Vec<MetadataRecord>,
    held: Vec<Output>,
    ready: VecDeque<Output>,
}

impl DraftState {
    pub fn new(state: ClusterState) -> Self {
        Self {
            committed_version: state.version(),
            state,
            proposed: None,
            records: Vec::new(),
            held: Vec::new(),
            ready: VecDeque::new(),
        }
    }

    pub fn state(&self) -> &ClusterState {
        &self.state
    }

    pub fn committed_version(&self) -> u64 {
        self.committed_version
    }

    /// The version that will hold everything decided so far.
    pub fn version(&self) -> u64 {
        self.committed_version
            + u64::from(self.proposed.is_some())
            + u64::from(!self.records.is_empty())
    }

    pub fn write(&mut self, record: MetadataRecord) {
        assert!(self.may_follow(&record), "the controller broke an invariant: {record:?}");
        self.state.replay(&record);
        assert!(record.since() <= self.state.format_level(), "too new for the cluster: {record:?}");
        self.records.push(record);
    }

    /// Checked before a record is proposed, since a panic in applying it would stop every broker.
    fn may_follow(&self, record: &MetadataRecord) -> bool {
        let state = &self.state;
        match record {
            MetadataRecord::Partition(id, new) => {
                let old = state.partition(*id);
                let was_in_isr = |broker| old.is_some_and(|old| old.isr.contains(broker));
                let follows = |old: &Partition| {
                    new.partition_epoch > old.partition_epoch
                        && new.leader_epoch
                            >= old.leader_epoch + i32::from(new.leader != old.leader)
                };
                let next_index = state.topic(id.topic).map(Topic::partition_count);
                old.map_or(next_index == Some(id.index as usize), follows)
    && new.isr.iter().all(|broker| was_in_isr(broker) || state.is_active(*broker))
    // A flaw that was stored is not this decision's.
    && (new.is_consistent() || old.is_some_and(|old| !old.is_consistent()))
            }
            MetadataRecord::Broker(new) => {
                state.broker(new.id()).is_none_or(|old| new.epoch >= old.epoch)
            }
            MetadataRecord::NextProducerId(next) => *next > state.next_producer_id(),
            MetadataRecord::FormatLevel(level) => *level >= state.format_level(),
            _ => true,
        }
    }

    /// Even a refusal waits, since it may rest on a decision that is never committed.
    pub fn reply(&mut self, request_id: RequestId, reply: Reply) {
        self.after_commit(Output::Reply { request_id, reply, version: self.version() });
    }

    pub fn notice(&mut self, notice: Notice) {
        self.after_commit(Output::Notice(notice));
    }

    pub fn after_commit(&mut self, output: Output) {
        match &mut self.proposed {
            _ if !self.records.is_empty() => self.held.push(output),
            Some(waiting) => waiting.push(output),
            None => self.ready.push_back(output),
        }
    }

    pub fn at_once(&mut self, output: Output) {
        self.ready.push_back(output);
    }

    pub fn committed(&mut self) {
        let waiting = self.proposed.take().expect("only a proposed entry can be committed");
        self.committed_version += 1;
        self.ready.extend(waiting);
    }

    pub fn poll(&mut self) -> Option<Output> {
        if let Some(output) = self.ready.pop_front() {
            return Some(output);
        }
        if self.proposed.is_some() || self.records.is_empty() {
            return None;
        }
        self.proposed = Some(mem::take(&mut self.held));
        let records = mem::take(&mut self.records);
        Some(Output::Propose(Entry { base_version: self.committed_version, records }))
    }
}
