//! Answers the admin requests of an idle Kafka cluster that uses ZooKeeper, on loopback.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use anyhow::{Context, Result, bail};
use bytes::{Bytes, BytesMut};
use kafka_protocol::messages::{
    api_versions_response::ApiVersion,
    describe_configs_response::{DescribeConfigsResourceResult, DescribeConfigsResult},
    describe_log_dirs_response::{
        DescribeLogDirsPartition, DescribeLogDirsResult, DescribeLogDirsTopic,
    },
    list_offsets_response::{ListOffsetsPartitionResponse, ListOffsetsTopicResponse},
    metadata_response::{MetadataResponseBroker, MetadataResponsePartition, MetadataResponseTopic},
    *,
};
use kafka_protocol::protocol::{Decodable, Encodable, StrBytes, decode_request_header_from_buffer};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

const PARTITIONS_PER_TOPIC: i32 = 30;
const BROKER_RESOURCE: i8 = 4;

/// Each with the one version that is served. The last three tell the operator that it could act.
const APIS: [(ApiKey, i16); 10] = [
    (ApiKey::ApiVersions, 3),
    (ApiKey::Metadata, 12),
    (ApiKey::DescribeConfigs, 4),
    (ApiKey::DescribeLogDirs, 4),
    (ApiKey::ListPartitionReassignments, 0),
    (ApiKey::ListOffsets, 7),
    (ApiKey::ListGroups, 4),
    (ApiKey::AlterPartitionReassignments, 0),
    (ApiKey::ElectLeaders, 2),
    (ApiKey::IncrementalAlterConfigs, 1),
];

/// It stops listening when it is dropped.
pub struct StandIn {
    cluster: Arc<Cluster>,
    _listeners: JoinSet<()>,
}

struct Cluster {
    ports: Vec<u16>,
    topics: i32,
    /// Made once, so that the stand-in leaves the cores to the operator.
    all_metadata: Bytes,
    bytes_sent: AtomicU64,
    lists_of_moves: AtomicU64,
}

impl StandIn {
    pub async fn start(brokers: i32, partitions: i32) -> Result<Self> {
        let (mut sockets, mut ports) = (Vec::new(), Vec::new());
        for _ in 0..brokers {
            let socket = TcpListener::bind("127.0.0.1:0").await?;
            ports.push(socket.local_addr()?.port());
            sockets.push(socket);
        }
        let (all_metadata, bytes_sent, lists_of_moves) = Default::default();
        let topics = partitions / PARTITIONS_PER_TOPIC;
        let mut cluster = Cluster { ports, topics, all_metadata, bytes_sent, lists_of_moves };
        cluster.all_metadata = encode(&cluster.metadata(0..topics), 12)?;
        let (cluster, mut listeners) = (Arc::new(cluster), JoinSet::new());
        for (id, socket) in (0..).zip(sockets) {
            let cluster = Arc::clone(&cluster);
            listeners.spawn(async move {
                while let Ok((stream, _)) = socket.accept().await {
                    tokio::spawn(Arc::clone(&cluster).serve(id, stream));
                }
            });
        }
        Ok(Self { cluster, _listeners: listeners })
    }

    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.cluster.ports[0])
    }

    pub fn bytes_sent(&self) -> u64 {
        self.cluster.bytes_sent.load(Relaxed)
    }

    /// How many passes have begun. Each lists the moves at its start, and again later.
    pub fn passes(&self) -> u64 {
        self.cluster.lists_of_moves.load(Relaxed).div_ceil(2)
    }
}

impl Cluster {
    async fn serve(self: Arc<Self>, id: i32, mut stream: TcpStream) -> Result<()> {
        stream.set_nodelay(true)?;
        loop {
            let mut request = vec![0; stream.read_u32().await? as usize];
            stream.read_exact(&mut request).await?;
            let mut request = Bytes::from(request);
            let header = decode_request_header_from_buffer(&mut request)?;
            let version = header.request_api_version;
            let api = ApiKey::try_from(header.request_api_key).ok().context("an unknown API")?;
            let body = self.answer(id, api, version, &mut request)?;
            let header = ResponseHeader::default().with_correlation_id(header.correlation_id);
            let header = encode(&header, api.response_header_version(version))?;
            let length = u32::try_from(header.len() + body.len())?;
            self.bytes_sent.fetch_add(length.into(), Relaxed);
            stream.write_all(&[&length.to_be_bytes()[..], &header].concat()).await?;
            stream.write_all(&body).await?;
        }
    }

    fn answer(&self, id: i32, api: ApiKey, version: i16, request: &mut Bytes) -> Result<Bytes> {
        match api {
            ApiKey::ApiVersions => {
                let served = APIS.map(|(api, version)| {
                    let served = ApiVersion::default().with_api_key(api as i16);
                    served.with_min_version(version).with_max_version(version)
                });
                encode(&ApiVersionsResponse::default().with_api_keys(served.into()), version)
            }
            ApiKey::Metadata => {
                let Some(topics) = MetadataRequest::decode(request, version)?.topics else {
                    return Ok(self.all_metadata.clone());
                };
                let numbers = topics.iter().filter_map(|it| it.name.as_ref()?.parse().ok());
                encode(&self.metadata(numbers), version)
            }
            ApiKey::DescribeConfigs => {
                let asked = DescribeConfigsRequest::decode(request, version)?.resources;
                let results = asked.into_iter().map(|it| {
                    // A broker that describes nothing would be taken for a serverless one.
                    let setting = DescribeConfigsResourceResult::default()
                        .with_name("inter.broker.listener.name".into())
                        .with_value(None);
                    let settings = (it.resource_type == BROKER_RESOURCE).then_some(setting);
                    let result =
                        DescribeConfigsResult::default().with_configs(Vec::from_iter(settings));
                    result.with_resource_type(it.resource_type).with_resource_name(it.resource_name)
                });
                encode(&DescribeConfigsResponse::default().with_results(results.collect()), version)
            }
            ApiKey::DescribeLogDirs => encode(&self.log_dirs(id), version),
            ApiKey::ListPartitionReassignments => {
                self.lists_of_moves.fetch_add(1, Relaxed);
                encode(&ListPartitionReassignmentsResponse::default(), version)
            }
            ApiKey::ListOffsets => {
                encode(&offsets(ListOffsetsRequest::decode(request, version)?), version)
            }
            ApiKey::ListGroups => encode(&ListGroupsResponse::default(), version),
            _ => bail!("an idle cluster needs no {api:?}"),
        }
    }

    fn replicas(&self, topic: i32, partition: i32) -> [BrokerId; 3] {
        let first = topic * PARTITIONS_PER_TOPIC + partition;
        [0, 1, 2].map(|next| BrokerId((first + next) % self.ports.len() as i32))
    }

    fn metadata(&self, topics: impl Iterator<Item = i32>) -> MetadataResponse {
        let brokers = (0..).zip(&self.ports).map(|(id, &port)| {
            let broker = MetadataResponseBroker::default().with_node_id(BrokerId(id));
            broker.with_host("127.0.0.1".into()).with_port(port.into())
        });
        let topics = topics.map(|topic| {
            let partitions = (0..PARTITIONS_PER_TOPIC).map(|index| {
                let replicas = self.replicas(topic, index);
                MetadataResponsePartition::default()
                    .with_partition_index(index)
                    .with_leader_id(replicas[0])
                    .with_replica_nodes(replicas.into())
                    .with_isr_nodes(replicas.into())
            });
            let named = MetadataResponseTopic::default().with_name(Some(name(topic)));
            named.with_partitions(partitions.collect())
        });
        MetadataResponse::default()
            .with_cluster_id(Some("stand-in".into()))
            .with_controller_id(BrokerId(0))
            .with_brokers(brokers.collect())
            .with_topics(topics.collect())
    }

    fn log_dirs(&self, id: i32) -> DescribeLogDirsResponse {
        let topics = (0..self.topics).map(|topic| {
            let held = (0..PARTITIONS_PER_TOPIC)
                .filter(|&index| self.replicas(topic, index).contains(&BrokerId(id)));
            let partitions = held.map(|index| {
                let partition = DescribeLogDirsPartition::default().with_partition_index(index);
                partition.with_partition_size(1 << 20)
            });
            let named = DescribeLogDirsTopic::default().with_name(name(topic));
            named.with_partitions(partitions.collect())
        });
        let dir = DescribeLogDirsResult::default()
            .with_log_dir("/data".into())
            .with_total_bytes(1 << 42)
            .with_usable_bytes(1 << 41)
            .with_topics(topics.filter(|topic| !topic.partitions.is_empty()).collect());
        DescribeLogDirsResponse::default().with_results(vec![dir])
    }
}

fn offsets(request: ListOffsetsRequest) -> ListOffsetsResponse {
    let topics = request.topics.into_iter().map(|topic| {
        let partitions = topic.partitions.iter().map(|asked| {
            let partition = ListOffsetsPartitionResponse::default().with_offset(0);
            partition.with_partition_index(asked.partition_index)
        });
        let named = ListOffsetsTopicResponse::default().with_name(topic.name.clone());
        named.with_partitions(partitions.collect())
    });
    ListOffsetsResponse::default().with_topics(topics.collect())
}

fn name(topic: i32) -> TopicName {
    TopicName(StrBytes::from_string(format!("{topic:020}")))
}

fn encode(message: &impl Encodable, version: i16) -> Result<Bytes> {
    let mut bytes = BytesMut::new();
    message.encode(&mut bytes, version)?;
    Ok(bytes.freeze())
}
