//! The shape of each message on the wire: its fields in order, with the versions that have them.
//!
//! A field without `since` or `until` is in every version of its parent. The tests hold each
//! entry against `kafka-protocol` at every version, and fail when an upgrade changes one.

use kafka_protocol::messages::ApiKey;

use super::layout::{Field, Layout, list, nested, optional};

const BOOL: Field = Field::fixed(1);
const I8: Field = Field::fixed(1);
const I16: Field = Field::fixed(2);
const I32: Field = Field::fixed(4);
const I64: Field = Field::fixed(8);
const F64: Field = Field::fixed(8);
const UUID: Field = Field::fixed(16);
const I32S: Field = Field::fixed_list(4);
const I64S: Field = Field::fixed_list(8);
const STR: Field = Field::STRING;
const STRS: Field = Field::STRING_LIST;
const BYTES: Field = Field::BYTES;

/// Every API that Evenkeel uses, the busiest first.
#[rustfmt::skip]
pub(super) static LAYOUTS: &[Layout] = &[
    Layout {
        api: ApiKey::Produce,
        request: &[STR, I16, I32, list(&[STR.until(12), UUID.since(13), list(&[I32, BYTES])])],
        response: &[list(&[STR.until(12), UUID.since(13), list(&[I32, I16, I64, I64,
            I64.since(5), list(&[I32, STR]).since(8), STR.since(8), nested(&[I32,
            I32]).since(10).tag(0)])]), I32, list(&[I32, STR, I32, STR]).since(10).tag(0)],
    },
    Layout {
        api: ApiKey::Fetch,
        request: &[I32.until(14), I32, I32, I32, I8, I32.since(7), I32.since(7),
            list(&[STR.until(12), UUID.since(13), list(&[I32, I32.since(9), I64, I32.since(12),
            I64.since(5), I32, UUID.since(17).tag(0), I64.since(18).tag(1)])]),
            list(&[STR.until(12), UUID.since(13), I32S]).since(7), STR.since(11), STR.tag(0),
            nested(&[I32, I64]).since(15).tag(1)],
        response: &[I32, I16.since(7), I32.since(7), list(&[STR.until(12), UUID.since(13),
            list(&[I32, I16, I64, I64, I64.since(5), list(&[I64, I64]), I32.since(11), BYTES,
            nested(&[I32.since(12), I64.since(12)]).tag(0), nested(&[I32.since(12),
            I32.since(12)]).tag(1), nested(&[I64, I32]).tag(2)])]), list(&[I32, STR, I32,
            STR]).since(16).tag(0)],
    },
    Layout {
        api: ApiKey::ListOffsets,
        request: &[I32, I8.since(2), list(&[STR, list(&[I32, I32.since(4), I64])]),
            I32.since(10)],
        response: &[I32.since(2), list(&[STR, list(&[I32, I16, I64, I64, I32.since(4)])])],
    },
    Layout {
        api: ApiKey::Metadata,
        request: &[list(&[UUID.since(10), STR]), BOOL.since(4), BOOL.since(8).until(10),
            BOOL.since(8)],
        response: &[I32.since(3), list(&[I32, STR, I32, STR.since(1)]), STR.since(2),
            I32.since(1), list(&[I16, STR, UUID.since(10), BOOL.since(1), list(&[I16, I32, I32,
            I32.since(7), I32S, I32S, I32S.since(5)]), I32.since(8)]), I32.since(8).until(10),
            I16.since(13)],
    },
    Layout {
        api: ApiKey::OffsetCommit,
        request: &[STR, I32, STR, STR.since(7), I64.until(4), list(&[STR, list(&[I32, I64,
            I32.since(6), STR])])],
        response: &[I32.since(3), list(&[STR.until(9), UUID.since(10), list(&[I32, I16])])],
    },
    Layout {
        api: ApiKey::OffsetFetch,
        request: &[STR.until(7), list(&[STR, I32S]).until(7), list(&[STR, STR.since(9),
            I32.since(9), list(&[STR, I32S])]).since(8), BOOL.since(7)],
        response: &[I32.since(3), list(&[STR, list(&[I32, I64, I32.since(5), STR,
            I16])]).until(7), I16.since(2).until(7), list(&[STR, list(&[STR.until(9),
            UUID.since(10), list(&[I32, I64, I32, STR, I16])]), I16]).since(8)],
    },
    Layout {
        api: ApiKey::FindCoordinator,
        request: &[STR.until(3), I8.since(1), STRS.since(4)],
        response: &[I32.since(1), I16.until(3), STR.since(1).until(3), I32.until(3),
            STR.until(3), I32.until(3), list(&[STR, I32, STR, I32, I16, STR]).since(4)],
    },
    Layout {
        api: ApiKey::JoinGroup,
        request: &[STR, I32, I32.since(1), STR, STR.since(5), STR, list(&[STR, BYTES]),
            STR.since(8)],
        response: &[I32.since(2), I16, I32, STR.since(7), STR, STR, BOOL.since(9), STR,
            list(&[STR, STR.since(5), BYTES])],
    },
    Layout {
        api: ApiKey::Heartbeat,
        request: &[STR, I32, STR, STR.since(3)],
        response: &[I32.since(1), I16],
    },
    Layout {
        api: ApiKey::LeaveGroup,
        request: &[STR, STR.until(2), list(&[STR, STR, STR.since(5)]).since(3)],
        response: &[I32.since(1), I16, list(&[STR, STR, I16]).since(3)],
    },
    Layout {
        api: ApiKey::SyncGroup,
        request: &[STR, I32, STR, STR.since(3), STR.since(5), STR.since(5), list(&[STR,
            BYTES])],
        response: &[I32.since(1), I16, STR.since(5), STR.since(5), BYTES],
    },
    Layout {
        api: ApiKey::DescribeGroups,
        request: &[STRS, BOOL.since(3)],
        response: &[I32.since(1), list(&[I16, STR.since(6), STR, STR, STR, STR, list(&[STR,
            STR.since(4), STR, STR, BYTES, BYTES]), I32.since(3)])],
    },
    Layout {
        api: ApiKey::ListGroups,
        request: &[STRS.since(4), STRS.since(5)],
        response: &[I32.since(1), I16, list(&[STR, STR, STR.since(4), STR.since(5)])],
    },
    Layout {
        api: ApiKey::SaslHandshake,
        request: &[STR],
        response: &[I16, STRS],
    },
    Layout {
        api: ApiKey::ApiVersions,
        request: &[STR.since(3), STR.since(3)],
        response: &[I16, list(&[I16, I16, I16]), I32.since(1), list(&[STR.since(3),
            I16.since(3), I16.since(3)]).tag(0), I64.tag(1), list(&[STR.since(3), I16.since(3),
            I16.since(3)]).tag(2), BOOL.tag(3)],
    },
    Layout {
        api: ApiKey::CreateTopics,
        request: &[list(&[STR, I32, I16, list(&[I32, I32S]), list(&[STR, STR])]), I32, BOOL],
        response: &[I32, list(&[STR, UUID.since(7), I16, STR, I32.since(5), I16.since(5),
            list(&[STR, STR, BOOL, I8, BOOL]).since(5), I16.tag(0)])],
    },
    Layout {
        api: ApiKey::DeleteTopics,
        request: &[list(&[STR, UUID]).since(6), STRS.until(5), I32],
        response: &[I32, list(&[STR, UUID.since(6), I16, STR.since(5)])],
    },
    Layout {
        api: ApiKey::DeleteRecords,
        request: &[list(&[STR, list(&[I32, I64])]), I32],
        response: &[I32, list(&[STR, list(&[I32, I64, I16])])],
    },
    Layout {
        api: ApiKey::InitProducerId,
        request: &[STR, I32, I64.since(3), I16.since(3)],
        response: &[I32, I16, I64, I16, I64.since(6), I16.since(6)],
    },
    Layout {
        api: ApiKey::OffsetForLeaderEpoch,
        request: &[I32.since(3), list(&[STR, list(&[I32, I32, I32])])],
        response: &[I32, list(&[STR, list(&[I16, I32, I32, I64])])],
    },
    Layout {
        api: ApiKey::AddPartitionsToTxn,
        request: &[list(&[STR, I64, I16, BOOL, list(&[STR, I32S])]).since(4), STR.until(3),
            I64.until(3), I16.until(3), list(&[STR, I32S]).until(3)],
        response: &[I32, I16.since(4), list(&[STR, list(&[STR, list(&[I32, I16])])]).since(4),
            list(&[STR, list(&[I32, I16])]).until(3)],
    },
    Layout {
        api: ApiKey::AddOffsetsToTxn,
        request: &[STR, I64, I16, STR],
        response: &[I32, I16],
    },
    Layout {
        api: ApiKey::EndTxn,
        request: &[STR, I64, I16, BOOL],
        response: &[I32, I16, I64.since(5), I16.since(5)],
    },
    Layout {
        api: ApiKey::WriteTxnMarkers,
        request: &[list(&[I64, I16, BOOL, list(&[STR, I32S]), I32])],
        response: &[list(&[I64, list(&[STR, list(&[I32, I16])])])],
    },
    Layout {
        api: ApiKey::TxnOffsetCommit,
        request: &[STR, STR, I64, I16, I32.since(3), STR.since(3), STR.since(3), list(&[STR,
            list(&[I32, I64, I32.since(2), STR])])],
        response: &[I32, list(&[STR, list(&[I32, I16])])],
    },
    Layout {
        api: ApiKey::DescribeAcls,
        request: &[I8, STR, I8, STR, STR, I8, I8],
        response: &[I32, I16, STR, list(&[I8, STR, I8, list(&[STR, STR, I8, I8])])],
    },
    Layout {
        api: ApiKey::CreateAcls,
        request: &[list(&[I8, STR, I8, STR, STR, I8, I8])],
        response: &[I32, list(&[I16, STR])],
    },
    Layout {
        api: ApiKey::DeleteAcls,
        request: &[list(&[I8, STR, I8, STR, STR, I8, I8])],
        response: &[I32, list(&[I16, STR, list(&[I16, STR, I8, STR, I8, STR, STR, I8, I8])])],
    },
    Layout {
        api: ApiKey::DescribeConfigs,
        request: &[list(&[I8, STR, STRS]), BOOL, BOOL.since(3)],
        response: &[I32, list(&[I16, STR, I8, STR, list(&[STR, STR, BOOL, I8, BOOL, list(&[STR,
            STR, I8]), I8.since(3), STR.since(3)])])],
    },
    Layout {
        api: ApiKey::AlterConfigs,
        request: &[list(&[I8, STR, list(&[STR, STR])]), BOOL],
        response: &[I32, list(&[I16, STR, I8, STR])],
    },
    Layout {
        api: ApiKey::AlterReplicaLogDirs,
        request: &[list(&[STR, list(&[STR, I32S])])],
        response: &[I32, list(&[STR, list(&[I32, I16])])],
    },
    Layout {
        api: ApiKey::ListConfigResources,
        request: &[Field::fixed_list(1).since(1)],
        response: &[I32, I16, list(&[STR, I8.since(1)])],
    },
    Layout {
        api: ApiKey::DescribeLogDirs,
        request: &[list(&[STR, I32S])],
        response: &[I32, I16.since(3), list(&[I16, STR, list(&[STR, list(&[I32, I64, I64,
            BOOL])]), I64.since(4), I64.since(4)])],
    },
    Layout {
        api: ApiKey::SaslAuthenticate,
        request: &[BYTES],
        response: &[I16, STR, BYTES, I64.since(1)],
    },
    Layout {
        api: ApiKey::CreatePartitions,
        request: &[list(&[STR, I32, list(&[I32S])]), I32, BOOL],
        response: &[I32, list(&[STR, I16, STR])],
    },
    Layout {
        api: ApiKey::DeleteGroups,
        request: &[STRS],
        response: &[I32, list(&[STR, I16])],
    },
    Layout {
        api: ApiKey::ElectLeaders,
        request: &[I8.since(1), list(&[STR, I32S]), I32],
        response: &[I32, I16.since(1), list(&[STR, list(&[I32, I16, STR])])],
    },
    Layout {
        api: ApiKey::IncrementalAlterConfigs,
        request: &[list(&[I8, STR, list(&[STR, I8, STR])]), BOOL],
        response: &[I32, list(&[I16, STR, I8, STR])],
    },
    Layout {
        api: ApiKey::AlterPartitionReassignments,
        request: &[I32, BOOL.since(1), list(&[STR, list(&[I32, I32S])])],
        response: &[I32, BOOL.since(1), I16, STR, list(&[STR, list(&[I32, I16, STR])])],
    },
    Layout {
        api: ApiKey::ListPartitionReassignments,
        request: &[I32, list(&[STR, I32S])],
        response: &[I32, I16, STR, list(&[STR, list(&[I32, I32S, I32S, I32S])])],
    },
    Layout {
        api: ApiKey::OffsetDelete,
        request: &[STR, list(&[STR, list(&[I32])])],
        response: &[I16, I32, list(&[STR, list(&[I32, I16])])],
    },
    Layout {
        api: ApiKey::DescribeClientQuotas,
        request: &[list(&[STR, I8, STR]), BOOL],
        response: &[I32, I16, STR, list(&[list(&[STR, STR]), list(&[STR, F64])])],
    },
    Layout {
        api: ApiKey::AlterClientQuotas,
        request: &[list(&[list(&[STR, STR]), list(&[STR, F64, BOOL])]), BOOL],
        response: &[I32, list(&[I16, STR, list(&[STR, STR])])],
    },
    Layout {
        api: ApiKey::DescribeUserScramCredentials,
        request: &[list(&[STR])],
        response: &[I32, I16, STR, list(&[STR, I16, STR, list(&[I8, I32])])],
    },
    Layout {
        api: ApiKey::AlterUserScramCredentials,
        request: &[list(&[STR, I8]), list(&[STR, I8, I32, BYTES, BYTES])],
        response: &[I32, list(&[STR, I16, STR])],
    },
    Layout {
        api: ApiKey::DescribeQuorum,
        request: &[list(&[STR, list(&[I32])])],
        response: &[I16, STR.since(2), list(&[STR, list(&[I32, I16, STR.since(2), I32, I32, I64,
            list(&[I32, UUID.since(2), I64, I64.since(1), I64.since(1)]), list(&[I32,
            UUID.since(2), I64, I64.since(1), I64.since(1)])])]), list(&[I32, list(&[STR, STR,
            I16])]).since(2)],
    },
    Layout {
        api: ApiKey::UpdateFeatures,
        request: &[I32, list(&[STR, I16, BOOL.until(0), I8.since(1)]), BOOL.since(1)],
        response: &[I32, I16, STR, list(&[STR, I16, STR]).until(1)],
    },
    Layout {
        api: ApiKey::DescribeCluster,
        request: &[BOOL, I8.since(1), BOOL.since(2)],
        response: &[I32, I16, STR, I8.since(1), STR, I32, list(&[I32, STR, I32, STR,
            BOOL.since(2)]), I32],
    },
    Layout {
        api: ApiKey::DescribeProducers,
        request: &[list(&[STR, I32S])],
        response: &[I32, list(&[STR, list(&[I32, I16, STR, list(&[I64, I32, I32, I64, I32,
            I64])])])],
    },
    Layout {
        api: ApiKey::UnregisterBroker,
        request: &[I32],
        response: &[I32, I16, STR],
    },
    Layout {
        api: ApiKey::DescribeTransactions,
        request: &[STRS],
        response: &[I32, list(&[I16, STR, STR, I32, I64, I64, I16, list(&[STR, I32S])])],
    },
    Layout {
        api: ApiKey::ListTransactions,
        request: &[STRS, I64S, I64.since(1), STR.since(2)],
        response: &[I32, I16, STRS, list(&[STR, I64, STR])],
    },
    Layout {
        api: ApiKey::ConsumerGroupHeartbeat,
        request: &[STR, STR, I32, STR, STR, I32, STRS, STR.since(1), STR, list(&[UUID, I32S])],
        response: &[I32, I16, STR, STR, I32, I32, optional(&[list(&[UUID, I32S])])],
    },
    Layout {
        api: ApiKey::ConsumerGroupDescribe,
        request: &[STRS, BOOL],
        response: &[I32, list(&[I16, STR, STR, STR, I32, I32, STR, list(&[STR, STR, STR, I32,
            STR, STR, STRS, STR, nested(&[list(&[UUID, STR, I32S])]), nested(&[list(&[UUID, STR,
            I32S])]), I8.since(1)]), I32])],
    },
    Layout {
        api: ApiKey::DescribeTopicPartitions,
        request: &[list(&[STR]), I32, optional(&[STR, I32])],
        response: &[I32, list(&[I16, STR, UUID, BOOL, list(&[I16, I32, I32, I32, I32S, I32S,
            I32S, I32S, I32S]), I32]), optional(&[STR, I32])],
    },
];
