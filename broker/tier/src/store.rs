//! One cluster's objects, with a limit on each request's time and a note of what goes wrong.

use std::error::Error;
use std::io::Write;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use evenkeel_metadata::BrokerId;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use object_store::path::Path;
use object_store::{GetOptions, GetRange, GetResultPayload, ObjectStoreExt, PutPayload};
use parking_lot::Mutex;
use tokio::time::timeout;

use crate::buffers::Buffer;
use crate::encoding::{self, Unreadable};
use crate::{Key, Keys, Location, Segment};

/// A request may take this long, and longer by what its bytes need at the least speed.
const PATIENCE: Duration = Duration::from_secs(15);
const LEAST_BYTES_PER_SECOND: u64 = 256 << 10;
/// Few footers are longer.
const FOOTER_GUESS_BYTES: u64 = 4096;
const DELETED_TOGETHER: usize = 1000;
/// No write to a directory takes this long, so a draft of this age was left by a crash.
const DRAFT_AGE: Duration = Duration::from_secs(3600);

/// Why a request failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum StoreError {
    #[error("the object {0} is missing")]
    Missing(String),
    #[error("the object {0} can't be read: {1}")]
    Unreadable(String, Unreadable),
    #[error("{0}")]
    Failed(String),
}

/// What has been asked of the store, for metrics.
#[derive(Debug, Default)]
pub struct Requests {
    pub puts: AtomicU64,
    pub gets: AtomicU64,
    pub lists: AtomicU64,
    pub deletes: AtomicU64,
    pub failures: AtomicU64,
    pub uploaded_bytes: AtomicU64,
    pub downloaded_bytes: AtomicU64,
}

/// Clones share their notes.
#[derive(Clone)]
pub struct Store {
    location: Location,
    keys: Keys,
    notes: Arc<Notes>,
}

#[derive(Default)]
struct Notes {
    requests: Requests,
    /// The first since the last probe that passed.
    failure: Mutex<Option<String>>,
}

impl Store {
    pub fn new(location: Location, cluster_id: &str) -> Self {
        Self { keys: Keys::new(&location.prefix, cluster_id), location, notes: Arc::default() }
    }

    /// Another cluster's objects in the same place.
    pub(crate) fn of_cluster(&self, cluster_id: &str) -> Self {
        Self { keys: Keys::new(&self.location.prefix, cluster_id), ..self.clone() }
    }

    pub fn requests(&self) -> &Requests {
        &self.notes.requests
    }

    /// Why a request failed, until [`Self::probe`] passes.
    pub fn failure(&self) -> Option<String> {
        self.notes.failure.lock().clone()
    }

    /// The error that names this object as missing.
    pub fn missing(&self, key: &Key) -> StoreError {
        StoreError::Missing(self.keys.path(key).to_string())
    }

    /// Makes each kind of request that a broker needs.
    pub async fn probe(&self, broker: BrokerId) -> Result<(), StoreError> {
        let key = Key::Probe(broker);
        self.put(&key, vec![Bytes::new()]).await?;
        self.get(&key).await?;
        self.manifests().await?;
        self.delete(&[key]).await?;
        if self.notes.failure.lock().take().is_some() {
            tracing::info!("the object store works again");
        }
        Ok(())
    }

    /// In one request, so that no failure leaves parts behind that a listing wouldn't show.
    pub async fn put(&self, key: &Key, parts: Vec<Bytes>) -> Result<(), StoreError> {
        let (path, payload) = (self.keys.path(key), PutPayload::from_iter(parts));
        let bytes = payload.content_length() as u64;
        self.requests().puts.fetch_add(1, Relaxed);
        self.request("write to", bytes, self.location.objects.put(&path, payload)).await?;
        self.requests().uploaded_bytes.fetch_add(bytes, Relaxed);
        Ok(())
    }

    pub async fn get(&self, key: &Key) -> Result<Bytes, StoreError> {
        self.read(key, None).await
    }

    pub(crate) async fn get_range(
        &self,
        key: &Key,
        range: Range<u64>,
    ) -> Result<Bytes, StoreError> {
        self.read(key, Some(range.into())).await
    }

    /// What a segment's object says of itself.
    pub(crate) async fn footer(&self, key: &Key) -> Result<Segment, StoreError> {
        let mut tail = self.read(key, Some(GetRange::Suffix(FOOTER_GUESS_BYTES))).await?;
        let bytes = encoding::sealed_bytes(&tail).map_err(|why| self.unreadable(key, why))?;
        if bytes > tail.len() {
            tail = self.read(key, Some(GetRange::Suffix(bytes as u64))).await?;
        }
        encoding::unseal(&tail).map_err(|why| self.unreadable(key, why))
    }

    async fn read(&self, key: &Key, range: Option<GetRange>) -> Result<Bytes, StoreError> {
        let (path, options) = (self.keys.path(key), GetOptions { range, ..GetOptions::default() });
        self.requests().gets.fetch_add(1, Relaxed);
        let get = async { unless_missing(self.location.objects.get_opts(&path, options).await) };
        let found = self.request("read from", 0, get).await?.ok_or_else(|| missing(&path))?;
        let bytes = found.range.end - found.range.start;
        self.requests().downloaded_bytes.fetch_add(bytes, Relaxed);
        if matches!(found.payload, GetResultPayload::File(..)) {
            // As a stream, it would come in pieces of 8 KiB.
            return self.request("read from", bytes, found.bytes()).await;
        }
        let download = async {
            let (mut chunks, mut buffer) = (found.into_stream(), Buffer::new(bytes as usize));
            let mut filled = 0;
            while let Some(chunk) = chunks.try_next().await? {
                // An answer of another length fails its checksum.
                filled += (&mut buffer.bytes_mut()[filled..]).write(&chunk).unwrap_or(0);
            }
            Ok(buffer.freeze().slice(..filled))
        };
        self.request("read from", bytes, download).await
    }

    /// Has the store copy an object of another cluster to this one.
    pub(crate) async fn copy(&self, from: &Self, key: &Key, bytes: u64) -> Result<(), StoreError> {
        let (from, to) = (from.keys.path(key), self.keys.path(key));
        self.requests().puts.fetch_add(1, Relaxed);
        let copy = async { unless_missing(self.location.objects.copy(&from, &to).await) };
        self.request("copy within", bytes, copy).await?.ok_or_else(|| missing(&from))
    }

    pub async fn delete(&self, keys: &[Key]) -> Result<(), StoreError> {
        for keys in keys.chunks(DELETED_TOGETHER) {
            self.requests().deletes.fetch_add(1, Relaxed);
            let paths = Vec::from_iter(keys.iter().map(|key| Ok(self.keys.path(key))));
            let deleted = self.location.objects.delete_stream(stream::iter(paths).boxed());
            let all = deleted.map(unless_missing).try_for_each(async |_| Ok(()));
            self.request("delete from", 0, all).await?;
        }
        Ok(())
    }

    /// Every object of the cluster, in no order. It ends at its first error.
    pub fn list(&self) -> BoxStream<'static, Result<Key, StoreError>> {
        self.list_under(self.keys.root())
    }

    /// The manifests' names, oldest first.
    pub(crate) async fn manifests(&self) -> Result<Vec<Key>, StoreError> {
        let mut keys: Vec<_> = self.list_under(&self.keys.manifests()).try_collect().await?;
        keys.sort();
        Ok(keys)
    }

    /// The ids of all clusters that have objects in the same place.
    pub(crate) async fn clusters(&self) -> Result<Vec<String>, StoreError> {
        self.requests().lists.fetch_add(1, Relaxed);
        let list = self.location.objects.list_with_delimiter(Some(&self.location.prefix));
        let folders = self.request("list", 0, list).await?.common_prefixes;
        Ok(folders.iter().filter_map(|it| Some(it.filename()?.to_owned())).collect())
    }

    fn list_under(&self, prefix: &Path) -> BoxStream<'static, Result<Key, StoreError>> {
        self.requests().lists.fetch_add(1, Relaxed);
        let start = (self.clone(), self.location.objects.list(Some(prefix)));
        let keys = stream::try_unfold(start, async |(store, mut objects)| {
            while let Some(object) = store.request("list", 0, objects.try_next()).await? {
                if let Some(key) = store.keys.parse(&object.location) {
                    return Ok(Some((key, (store, objects))));
                }
            }
            Ok(None)
        });
        keys.boxed()
    }

    /// A directory has a draft for each write that a crash cut off, and no listing shows those.
    pub async fn remove_old_drafts(&self) {
        let Some(directory) = &self.location.directory else { return };
        let files = walkdir::WalkDir::new(directory.join(self.keys.root().as_ref()));
        let remove = move || {
            for file in files.into_iter().flatten() {
                let age = || file.metadata().ok()?.modified().ok()?.elapsed().ok();
                if file.file_name().as_encoded_bytes().contains(&b'#') && age() > Some(DRAFT_AGE) {
                    let _ = std::fs::remove_file(file.path());
                }
            }
        };
        let _ = evenkeel_host::spawn_blocking(remove).await;
    }

    pub(crate) fn unreadable(&self, key: &Key, why: Unreadable) -> StoreError {
        StoreError::Unreadable(self.keys.path(key).to_string(), why)
    }

    async fn request<T>(
        &self,
        what: &str,
        bytes: u64,
        request: impl Future<Output = object_store::Result<T>>,
    ) -> Result<T, StoreError> {
        let limit = PATIENCE + Duration::from_secs(bytes / LEAST_BYTES_PER_SECOND);
        let cause = match timeout(limit, request).await {
            Ok(Ok(answer)) => return Ok(answer),
            Ok(Err(error)) => cause_of(&error),
            Err(_) => format!("no answer came within {} s", limit.as_secs()),
        };
        let failure = format!("can't {what} {}: {cause}", self.location.url);
        self.requests().failures.fetch_add(1, Relaxed);
        self.notes.failure.lock().get_or_insert_with(|| {
            tracing::error!("{failure}; records stay on the brokers until it works again");
            failure.clone()
        });
        Err(StoreError::Failed(failure))
    }
}

fn missing(path: &Path) -> StoreError {
    StoreError::Missing(path.to_string())
}

fn unless_missing<T>(result: object_store::Result<T>) -> object_store::Result<Option<T>> {
    match result {
        Err(object_store::Error::NotFound { .. }) => Ok(None),
        other => other.map(Some),
    }
}

/// The innermost error. Of S3's XML only the code and the message: the rest repeats our signature.
fn cause_of(error: &(dyn Error + 'static)) -> String {
    let innermost = std::iter::successors(Some(error), |&error| error.source()).last();
    let text = innermost.unwrap_or(error).to_string();
    let element = |name: &str| text.split_once(&format!("<{name}>"))?.1.split('<').next();
    match element("Code").zip(element("Message")) {
        Some((code, message)) => format!("{code}: {message}"),
        None => format!("{:.300}", text.replace(char::is_control, " ")),
    }
}
