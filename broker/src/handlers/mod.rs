//! The table of the APIs that this broker serves. Each has its handler in a module here.

use std::ops::RangeInclusive;

use bytes::Bytes;
use evenkeel_protocol::{CodecError, RequestHeader, decode_request, encode_response};
use futures::FutureExt;
use futures::future::{BoxFuture, ready};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::ApiKey;
use kafka_protocol::protocol::Request;

use crate::call::Call;
use crate::outgoing::Outgoing;

mod admin;
mod api_versions;
mod describe_quorum;
mod fetch;
mod groups;
mod leader_hint;
mod offsets;
pub mod produce;
mod storage;
mod transactions;

pub use api_versions::names_librdkafka;

/// A response frame in the making. Nothing happens until it is polled.
pub type PendingResponse = BoxFuture<'static, Result<Outgoing, CodecError>>;

type Outcome<T = ()> = Result<T, ResponseError>;

fn code<T>(outcome: &Outcome<T>) -> i16 {
    outcome.as_ref().err().map_or(0, ResponseError::code)
}

/// Lists the served APIs with their versions, and routes each to its handler.
macro_rules! apis {
    (own_framing { $($special:ident $special_versions:expr,)* }
     $($key:ident $versions:expr => $handler:path,)*) => {
        /// Every served API, as ApiVersions advertises it.
        pub const SERVED: &[(ApiKey, RangeInclusive<i16>)] =
            &[$((ApiKey::$special, $special_versions),)* $((ApiKey::$key, $versions),)*];

        /// Decodes a request that passed [`check_served`], other than a Produce or a login's.
        pub fn start(call: Call, header: &RequestHeader, body: Bytes) -> Result<PendingResponse, CodecError> {
            let id = header.correlation_id;
            match header.api_key {
                ApiKey::ApiVersions => {
                    let frame = api_versions::answer(&call, id, body)?;
                    Ok(ready(Ok(frame.into())).boxed())
                }
                ApiKey::Fetch => fetch::start(call, id, body),
                $(ApiKey::$key => run(call, id, body, $handler),)*
                other => Err(CodecError::UnknownApi(other as i16)),
            }
        }
    };
}

apis! {
    own_framing {
        // Versions below 3 are refused, but older librdkafka compresses only if 0 is advertised.
        Produce 0..=12,
        Fetch 4..=17,
        ApiVersions 0..=4,
        SaslHandshake 0..=1,
        SaslAuthenticate 0..=2,
    }
    ListOffsets 1..=10 => offsets::list,
    OffsetForLeaderEpoch 2..=4 => offsets::for_leader_epoch,
    DeleteRecords 0..=2 => storage::delete_records,
    DescribeLogDirs 1..=4 => storage::describe_log_dirs,
    DescribeProducers 0..=0 => storage::describe_producers,
    InitProducerId 0..=5 => transactions::producer::init,
    // Its later versions are for Kafka's brokers alone.
    AddPartitionsToTxn 0..=3 => transactions::producer::add_partitions,
    AddOffsetsToTxn 0..=4 => transactions::producer::add_offsets,
    EndTxn 0..=5 => transactions::producer::end,
    TxnOffsetCommit 0..=5 => transactions::offsets::commit,
    WriteTxnMarkers 1..=1 => transactions::admin::write_markers,
    DescribeTransactions 0..=0 => transactions::admin::describe,
    ListTransactions 0..=2 => transactions::admin::list,
    Metadata 0..=13 => admin::metadata::handle,
    CreateTopics 2..=7 => admin::topics::create,
    DeleteTopics 1..=6 => admin::topics::delete,
    CreatePartitions 0..=3 => admin::topics::add_partitions,
    DescribeTopicPartitions 0..=0 => admin::describe_partitions::handle,
    DescribeCluster 0..=2 => admin::cluster::describe,
    UnregisterBroker 0..=0 => admin::cluster::unregister,
    UpdateFeatures 0..=2 => admin::features::update,
    DescribeConfigs 1..=4 => admin::describe_configs::handle,
    ListConfigResources 0..=1 => admin::config_resources::list,
    IncrementalAlterConfigs 0..=1 => admin::alter_configs::incremental,
    AlterConfigs 0..=2 => admin::alter_configs::replace,
    AlterPartitionReassignments 0..=1 => admin::reassignments::alter,
    ListPartitionReassignments 0..=0 => admin::reassignments::list,
    ElectLeaders 0..=2 => admin::elect_leaders::handle,
    DescribeAcls 1..=3 => admin::acls::describe,
    CreateAcls 1..=3 => admin::acls::create,
    DeleteAcls 1..=3 => admin::acls::delete,
    DescribeUserScramCredentials 0..=0 => admin::users::describe,
    AlterUserScramCredentials 0..=0 => admin::users::alter,
    DescribeClientQuotas 0..=1 => admin::quotas::describe,
    AlterClientQuotas 0..=1 => admin::quotas::alter,
    FindCoordinator 0..=6 => admin::find_coordinator::handle,
    JoinGroup 0..=9 => groups::membership::join,
    SyncGroup 0..=5 => groups::membership::sync,
    Heartbeat 0..=4 => groups::membership::heartbeat,
    LeaveGroup 0..=5 => groups::membership::leave,
    ConsumerGroupHeartbeat 0..=1 => groups::membership::consumer_heartbeat,
    ConsumerGroupDescribe 0..=1 => groups::admin::describe_consumers,
    OffsetCommit 2..=9 => groups::offsets::commit,
    OffsetFetch 1..=9 => groups::offsets::fetch,
    OffsetDelete 0..=0 => groups::offsets::delete,
    ListGroups 0..=5 => groups::admin::list,
    DescribeGroups 0..=6 => groups::admin::describe,
    DeleteGroups 0..=2 => groups::admin::delete,
    DescribeQuorum 0..=2 => describe_quorum::handle,
}

/// A request that this broker can't parse an answer's layout from. As in Kafka, its connection closes.
#[derive(Debug, thiserror::Error)]
#[error("version {version} of {key:?} is not served")]
pub struct NotServed {
    key: ApiKey,
    version: i16,
}

/// Whether the API and its version are served. Any ApiVersions is: its answer names our versions.
pub fn check_served(header: &RequestHeader) -> Result<(), NotServed> {
    let (key, version) = (header.api_key, header.version);
    let listed = SERVED.iter().any(|(served, range)| *served == key && range.contains(&version));
    if key == ApiKey::ApiVersions || listed && key.valid_versions().min <= version {
        return Ok(());
    }
    Err(NotServed { key, version })
}

fn run<R, F>(
    call: Call,
    correlation_id: i32,
    body: Bytes,
    handler: fn(Call, R) -> F,
) -> Result<PendingResponse, CodecError>
where
    R: Request,
    F: Future<Output = R::Response> + Send + 'static,
{
    let version = call.version;
    let response = handler(call, decode_request(body, version)?);
    Ok(async move { Ok(encode_response(correlation_id, version, &response.await)?.into()) }.boxed())
}

#[cfg(test)]
mod tests {
    use super::SERVED;

    const DOCS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/compatibility.md");

    #[test]
    fn the_docs_list_every_served_api_with_its_versions() {
        let mut served = SERVED.to_vec();
        served.sort_by_key(|(key, _)| *key as i16);
        let mut table = String::from("| Key | API | Versions |\n|---|---|---|\n");
        for (key, versions) in served {
            let versions = match versions.into_inner() {
                (first, last) if first == last => first.to_string(),
                (first, last) => format!("{first} to {last}"),
            };
            table += &format!("| {} | {key:?} | {versions} |\n", key as i16);
        }
        let page = std::fs::read_to_string(DOCS).unwrap();
        let (before, rest) = page.split_once("<!-- apis -->").unwrap();
        let (_, after) = rest.split_once("<!-- /apis -->").unwrap();
        let expected = format!("{before}<!-- apis -->\n{table}<!-- /apis -->{after}");
        if std::env::var_os("UPDATE_DOCS").is_some() {
            return std::fs::write(DOCS, expected).unwrap();
        }
        assert!(page == expected, "stale: run UPDATE_DOCS=1 cargo test -p evenkeel-broker docs");
    }
}
