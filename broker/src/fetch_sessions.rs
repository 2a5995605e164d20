//! Fetch sessions (KIP-227): a consumer names its partitions once, and hears only of those that changed.

use std::sync::Arc;
use std::time::Duration;

use evenkeel_metadata::TopicId;
use indexmap::IndexMap;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::FetchRequest;
use parking_lot::Mutex;
use rand::Rng;
use rustc_hash::FxHashMap;
use tokio::time::Instant;

use crate::memory::LIMITS;

const FIRST_TOPIC_ID_VERSION: i16 = 13;
/// A request's epoch that asks for a new session, and one that asks for none.
const OPEN: i32 = 0;
const SESSIONLESS: i32 = -1;
/// A session unused for this long gives its slot to a new one.
const EVICTABLE_AFTER: Duration = Duration::from_secs(120);
/// What a session takes for each partition, besides its topic's name.
const BYTES_PER_PARTITION: usize = 128;

/// A topic as the request names it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum TopicKey {
    Name(Arc<str>),
    Id(TopicId),
}

pub type Key = (TopicKey, i32);

/// What a consumer wants of one partition.
#[derive(Clone, Copy, Debug, Default)]
pub struct Want {
    pub offset: i64,
    pub max_bytes: usize,
    pub leader_epoch: i32,
    pub last_fetched_epoch: i32,
    /// What it was last told, if that was no error.
    pub told: Option<LogOffsets>,
}

/// What a consumer is told of a partition besides its records.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LogOffsets {
    pub high_watermark: i64,
    pub last_stable: i64,
    pub log_start: i64,
}

/// The partitions of one request, or of a series of them.
pub struct Session {
    /// 0 until it has been cached.
    id: i32,
    /// What the next request must carry; `None` if there is to be none.
    next_epoch: Option<i32>,
    by_topic_id: bool,
    last_used: Instant,
    /// [`Self::bytes`], as of when it was cached.
    cached_bytes: usize,
    pub wants: IndexMap<Key, Want>,
}

/// The sessions that no request is using.
#[derive(Default)]
pub struct FetchSessions {
    cache: Mutex<Cache>,
}

#[derive(Default)]
struct Cache {
    sessions: FxHashMap<i32, Session>,
    bytes: usize,
}

impl Cache {
    fn remove(&mut self, id: i32) -> Option<Session> {
        self.sessions.remove(&id).inspect(|session| self.bytes -= session.cached_bytes)
    }

    fn make_room(&mut self, bytes: usize, slots: usize) -> bool {
        while self.sessions.len() >= slots || self.bytes + bytes > LIMITS.fetch_session_bytes() {
            let oldest = self.sessions.values().min_by_key(|session| session.last_used);
            match oldest.filter(|session| session.last_used.elapsed() >= EVICTABLE_AFTER) {
                Some(session) => self.remove(session.id),
                None => return false,
            };
        }
        true
    }
}

impl FetchSessions {
    /// The session that `request` opens or continues, with the request's changes made.
    pub fn check_out(
        &self,
        request: &FetchRequest,
        version: i16,
    ) -> Result<Session, ResponseError> {
        let by_topic_id = version >= FIRST_TOPIC_ID_VERSION;
        let mut session = if let OPEN | SESSIONLESS = request.session_epoch {
            if request.session_id != 0 {
                self.cache.lock().remove(request.session_id);
            }
            let next_epoch = (request.session_epoch == OPEN).then_some(OPEN);
            Session {
                id: 0,
                next_epoch,
                by_topic_id,
                last_used: Instant::now(),
                cached_bytes: 0,
                wants: IndexMap::new(),
            }
        } else {
            let mut cache = self.cache.lock();
            let known = cache
                .sessions
                .get(&request.session_id)
                .ok_or(ResponseError::FetchSessionIdNotFound)?;
            if known.next_epoch != Some(request.session_epoch) {
                return Err(ResponseError::InvalidFetchSessionEpoch);
            } else if known.by_topic_id != by_topic_id {
                return Err(ResponseError::FetchSessionTopicIdError);
            }
            cache.remove(request.session_id).ok_or(ResponseError::FetchSessionIdNotFound)?
        };
        session.next_epoch = session.next_epoch.map(|epoch| epoch.checked_add(1).unwrap_or(1));
        session.update(request);
        Ok(session)
    }

    /// Keeps a session if it is to go on and there is room. Returns its id, or else 0.
    pub fn check_in(&self, mut session: Session, slots: usize) -> i32 {
        if session.next_epoch.is_none() || session.wants.is_empty() {
            return 0;
        }
        session.cached_bytes = session.bytes();
        let mut cache = self.cache.lock();
        if !cache.make_room(session.cached_bytes, slots) {
            // Told of no session, the client names all its partitions again.
            return 0;
        }
        while session.id == 0 || cache.sessions.contains_key(&session.id) {
            session.id = rand::rng().random_range(1..=i32::MAX);
        }
        let id = session.id;
        session.last_used = Instant::now();
        cache.bytes += session.cached_bytes;
        cache.sessions.insert(id, session);
        id
    }
}

impl Session {
    /// About how much memory it takes.
    pub fn bytes(&self) -> usize {
        let names = self.wants.keys().map(|(topic, _)| match topic {
            TopicKey::Name(name) => name.len(),
            TopicKey::Id(_) => 0,
        });
        self.wants.capacity() * BYTES_PER_PARTITION + names.sum::<usize>()
    }

    fn update(&mut self, request: &FetchRequest) {
        let by_topic_id = self.by_topic_id;
        let key = |name: &str, id| {
            if by_topic_id { TopicKey::Id(id) } else { TopicKey::Name(name.into()) }
        };
        for topic in &request.topics {
            let topic_key = key(&topic.topic, topic.topic_id);
            for partition in &topic.partitions {
                let want = self.wants.entry((topic_key.clone(), partition.partition)).or_default();
                want.offset = partition.fetch_offset;
                want.max_bytes = partition.partition_max_bytes.max(0) as usize;
                want.leader_epoch = partition.current_leader_epoch;
                want.last_fetched_epoch = partition.last_fetched_epoch;
            }
        }
        for topic in request.forgotten_topics_data.iter().filter(|_| self.id != 0) {
            let topic_key = key(&topic.topic, topic.topic_id);
            for &index in &topic.partitions {
                self.wants.swap_remove(&(topic_key.clone(), index));
            }
        }
    }
}
