//! Stand-ins for services that differ from Apache Kafka: proxies on loopback, in front of Evenkeel's
//! brokers, that give those services' answers.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use anyhow::{Context, Result, ensure};
use bytes::{Bytes, BytesMut};
use evenkeel_admin::{Admin, Dial};
use evenkeel_e2e::{Client, Cluster};
use evenkeel_protocol::client::{self, ClientConfig, Connection};
use futures::future::BoxFuture;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_configs_response::{
    DescribeConfigsResourceResult, DescribeConfigsResult,
};
use kafka_protocol::messages::incremental_alter_configs_response::AlterConfigsResourceResponse;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::{Decodable, Encodable, decode_request_header_from_buffer};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

const TOPIC_RESOURCE: i8 = 2;
const BROKER_RESOURCE: i8 = 4;
const CONSTRAINTS: &str = r#"{"version":2,"replicas":[{"count":2,"constraints":{"rack":"east"}}],
    "observers":[{"count":1,"constraints":{"rack":"west"}}]}"#;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Service {
    /// Names its listener as `KafkaBrokerConfigurationBuilder` does.
    Strimzi,
    /// Takes throttle rates for secrets (KAFKA-9625).
    Kafka24,
    ZooKeeper,
    /// After its `kafka/server/handlers/`.
    Redpanda,
    /// MSK's guide names no error code for a refused move, so this one is a guess.
    MskExpress,
    MskServerless,
    ConfluentCloud,
    /// The last replica of every partition is an observer.
    ConfluentObservers,
}

/// It stops listening when it is dropped.
pub struct StandIn {
    pub proxy: Arc<Proxy>,
    _listeners: JoinSet<()>,
}

pub struct Proxy {
    service: Service,
    /// By broker.
    ports: BTreeMap<i32, u16>,
    cluster: Client,
    /// Whether MSK's own rebalancing is paused.
    pub is_paused: AtomicBool,
    /// How many topics' settings have been read.
    pub topics_described: AtomicUsize,
}

impl StandIn {
    pub async fn start(service: Service, cluster: &Cluster) -> Result<Self> {
        let (mut sockets, mut ports) = (Vec::new(), BTreeMap::new());
        for id in cluster.ids() {
            let socket = TcpListener::bind("127.0.0.1:0").await?;
            ports.insert(id, socket.local_addr()?.port());
            sockets.push((socket, cluster.broker(id).address()));
        }
        let (cluster, (is_paused, topics_described)) = (cluster.client(), Default::default());
        let proxy = Arc::new(Proxy { service, ports, cluster, is_paused, topics_described });
        let mut listeners = JoinSet::new();
        for (socket, broker) in sockets {
            let proxy = Arc::clone(&proxy);
            listeners.spawn(async move {
                while let Ok((stream, _)) = socket.accept().await {
                    tokio::spawn(Arc::clone(&proxy).serve(stream, broker.clone()));
                }
            });
        }
        Ok(Self { proxy, _listeners: listeners })
    }

    /// Not for a program, if the service is MSK's: its brokers' names are not this machine's.
    pub fn bootstrap(&self) -> String {
        format!("127.0.0.1:{}", self.proxy.ports[&0])
    }

    pub fn admin(&self) -> Admin {
        Admin::new(vec![self.bootstrap()], Arc::new(Loopback(ClientConfig::default())))
    }
}

/// Dials loopback, whatever the host.
struct Loopback(ClientConfig);

impl Dial for Loopback {
    fn dial<'a>(&'a self, address: &'a str) -> BoxFuture<'a, Result<Connection, client::Error>> {
        let (_, port) = address.rsplit_once(':').expect("an address has a port");
        Box::pin(async move { Connection::connect(&format!("127.0.0.1:{port}"), &self.0).await })
    }
}

impl Proxy {
    async fn serve(self: Arc<Self>, mut client: TcpStream, broker: String) -> Result<()> {
        let mut broker = TcpStream::connect(broker).await?;
        loop {
            let frame = read_frame(&mut client).await?;
            let mut request = frame.clone();
            let header = decode_request_header_from_buffer(&mut request)?;
            let api = ApiKey::try_from(header.request_api_key).ok().context("an unknown API")?;
            ensure!(self.offers(api), "{api:?} was not offered");
            let version = header.request_api_version;
            let header_version = api.response_header_version(version);
            let body = match self.refusal(api, version, request)? {
                Some(refusal) => refusal,
                None => {
                    write_frame(&mut broker, &[&frame]).await?;
                    let mut answer = read_frame(&mut broker).await?;
                    ResponseHeader::decode(&mut answer, header_version)?;
                    self.rewrite(api, version, answer).await?
                }
            };
            let header = ResponseHeader::default().with_correlation_id(header.correlation_id);
            write_frame(&mut client, &[&encode(&header, header_version)?, &body]).await?;
        }
    }

    fn offers(&self, api: ApiKey) -> bool {
        use ApiKey::*;
        let lacking: &[_] = match self.service {
            Service::Kafka24 => &[DescribeQuorum, DescribeCluster],
            Service::ZooKeeper => &[DescribeQuorum],
            Service::Redpanda => &[DescribeQuorum, ElectLeaders, AlterReplicaLogDirs],
            Service::MskServerless => {
                &[DescribeQuorum, DescribeLogDirs, AlterPartitionReassignments, ElectLeaders]
            }
            _ => &[],
        };
        !lacking.contains(&api)
    }

    /// The answer to a request that never reaches a broker.
    fn refusal(&self, api: ApiKey, version: i16, mut request: Bytes) -> Result<Option<Bytes>> {
        let denied = ResponseError::ClusterAuthorizationFailed.code();
        let refusal = match (self.service, api) {
            (Service::Redpanda | Service::ConfluentCloud, ApiKey::IncrementalAlterConfigs) => {
                let asked = IncrementalAlterConfigsRequest::decode(&mut request, version)?;
                let first = &asked.resources[0];
                if first.resource_type != BROKER_RESOURCE {
                    return Ok(None);
                }
                let message = "Setting broker properties on named brokers is unsupported";
                let (code, message) = match self.service {
                    Service::Redpanda => {
                        (ResponseError::InvalidConfig.code(), Some(message.into()))
                    }
                    _ => (denied, None),
                };
                let result = AlterConfigsResourceResponse::default()
                    .with_resource_type(BROKER_RESOURCE)
                    .with_resource_name(first.resource_name.clone())
                    .with_error_code(code)
                    .with_error_message(message);
                let answer = IncrementalAlterConfigsResponse::default();
                encode(&answer.with_responses(vec![result]), version)
            }
            (Service::MskExpress, ApiKey::AlterPartitionReassignments)
                if !self.is_paused.load(Relaxed) =>
            {
                let answer = AlterPartitionReassignmentsResponse::default();
                encode(&answer.with_error_code(ResponseError::PolicyViolation.code()), version)
            }
            (Service::ConfluentCloud, ApiKey::AlterPartitionReassignments) => {
                let answer = AlterPartitionReassignmentsResponse::default();
                encode(&answer.with_error_code(denied), version)
            }
            (Service::ConfluentCloud, ApiKey::DescribeLogDirs) => {
                encode(&DescribeLogDirsResponse::default().with_error_code(denied), version)
            }
            _ => return Ok(None),
        };
        refusal.map(Some)
    }

    async fn rewrite(&self, api: ApiKey, version: i16, answer: Bytes) -> Result<Bytes> {
        let is_redpanda = self.service == Service::Redpanda;
        match api {
            ApiKey::ApiVersions => edit(answer, version, |it: &mut ApiVersionsResponse| {
                let is_offered = |key| ApiKey::try_from(key).is_ok_and(|api| self.offers(api));
                it.api_keys.retain(|it| is_offered(it.api_key));
            }),
            ApiKey::Metadata => {
                let mut moves = ListPartitionReassignmentsResponse::default();
                if is_redpanda {
                    let request = ListPartitionReassignmentsRequest::default().with_topics(None);
                    moves = self.cluster.connect().await?.send(&request).await?;
                }
                edit(answer, version, |it| self.metadata(it, &moves))
            }
            ApiKey::DescribeConfigs => edit(answer, version, |it: &mut DescribeConfigsResponse| {
                it.results.iter_mut().for_each(|result| self.configs(result));
            }),
            ApiKey::ListPartitionReassignments if is_redpanda => {
                edit(answer, version, |it: &mut ListPartitionReassignmentsResponse| {
                    for moving in it.topics.iter_mut().flat_map(|topic| &mut topic.partitions) {
                        as_redpanda_lists(&mut moving.replicas, &moving.removing_replicas);
                    }
                })
            }
            ApiKey::DescribeLogDirs if is_redpanda => {
                edit(answer, version, |it: &mut DescribeLogDirsResponse| {
                    (it.results[0].total_bytes, it.results[0].usable_bytes) = (-1, -1);
                    let mut bucket = it.results[0].clone().with_log_dir("remote://bucket".into());
                    let replicas = bucket.topics.iter_mut().flat_map(|topic| &mut topic.partitions);
                    replicas.for_each(|replica| replica.partition_size = 1 << 40);
                    it.results.push(bucket);
                })
            }
            _ => Ok(answer),
        }
    }

    fn metadata(&self, answer: &mut MetadataResponse, moves: &ListPartitionReassignmentsResponse) {
        for broker in &mut answer.brokers {
            broker.port = self.ports[&broker.node_id.0].into();
            if matches!(self.service, Service::MskExpress | Service::MskServerless) {
                broker.host = "b-1.demo.c2.kafka.eu-west-1.amazonaws.com.invalid".into();
            }
        }
        if self.service == Service::Redpanda {
            answer.cluster_id = Some("redpanda.5c3b1f0e".into());
        }
        for topic in &mut answer.topics {
            let listed = moves.topics.iter().filter(|it| Some(&it.name) == topic.name.as_ref());
            let listed = Vec::from_iter(listed.flat_map(|it| &it.partitions));
            for it in &mut topic.partitions {
                if self.service == Service::Redpanda {
                    let moving = listed.iter().find(|m| m.partition_index == it.partition_index);
                    let removing = moving.map_or(&[][..], |moving| &moving.removing_replicas);
                    as_redpanda_lists(&mut it.replica_nodes, removing);
                    it.isr_nodes.clone_from(&it.replica_nodes);
                } else if self.service == Service::ConfluentObservers {
                    it.isr_nodes.retain(|id| Some(id) != it.replica_nodes.last());
                }
            }
        }
    }

    fn configs(&self, result: &mut DescribeConfigsResult) {
        let entry = |name: &'static str, value: &'static str| {
            let named = DescribeConfigsResourceResult::default().with_name(name.into());
            named.with_value(Some(value.into()))
        };
        let is_topic = result.resource_type == TOPIC_RESOURCE;
        self.topics_described.fetch_add(is_topic.into(), Relaxed);
        match (self.service, is_topic) {
            (Service::Strimzi, false) => {
                result.configs.push(entry("inter.broker.listener.name", "REPLICATION-9091"));
            }
            (Service::Kafka24, false) => {
                for it in result.configs.iter_mut().filter(|it| it.name.contains("throttled")) {
                    (it.value, it.is_sensitive) = (None, true);
                }
            }
            // They have none of the settings that plans ask a broker for.
            (Service::Redpanda | Service::MskServerless, false) => result.configs.clear(),
            (Service::ConfluentObservers, true) => {
                result.configs.push(entry("confluent.placement.constraints", CONSTRAINTS));
            }
            _ => {}
        }
    }
}

/// Only a move's target, and in an order of its allocator's choosing.
fn as_redpanda_lists(replicas: &mut Vec<BrokerId>, removing: &[BrokerId]) {
    replicas.retain(|id| !removing.contains(id));
    replicas.sort_by_key(|id| (id.0 % 2, -id.0));
}

fn edit<T: Decodable + Encodable>(
    mut answer: Bytes,
    version: i16,
    change: impl FnOnce(&mut T),
) -> Result<Bytes> {
    let mut message = T::decode(&mut answer, version)?;
    change(&mut message);
    encode(&message, version)
}

fn encode(message: &impl Encodable, version: i16) -> Result<Bytes> {
    let mut bytes = BytesMut::new();
    message.encode(&mut bytes, version)?;
    Ok(bytes.freeze())
}

async fn read_frame(stream: &mut TcpStream) -> Result<Bytes> {
    let mut frame = vec![0; stream.read_u32().await? as usize];
    stream.read_exact(&mut frame).await?;
    Ok(frame.into())
}

async fn write_frame(stream: &mut TcpStream, parts: &[&[u8]]) -> Result<()> {
    let frame = parts.concat();
    let length = u32::try_from(frame.len())?.to_be_bytes();
    Ok(stream.write_all(&[&length[..], &frame].concat()).await?)
}
