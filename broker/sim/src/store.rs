//! An object store that fails, delays and loses answers, for each broker in its own way.

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt, TryStreamExt};
use object_store::memory::InMemory;
use object_store::path::Path;
use object_store::{
    CopyOptions, Error, GetOptions, GetResult, GetResultPayload, ListResult, MultipartUpload,
    ObjectMeta, ObjectStore, ObjectStoreExt, PutMultipartOptions, PutOptions, PutPayload,
    PutResult, Result,
};
use parking_lot::Mutex;

use crate::client::rest;
use crate::network::HostId;

/// What becomes of one broker's requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StoreFault {
    Refuses,
    /// Until the fault ends, and then they are carried out.
    Hangs,
    Slow,
    /// A third of them are carried out, and fail all the same.
    LosesAnswers,
    /// A third of the writes fail, and are carried out when the fault ends.
    WritesLate,
    /// Downloads have a byte inverted.
    Garbles,
}

use StoreFault::*;

pub const STORE_FAULTS: &[StoreFault] = &[Refuses, Hangs, Slow, LosesAnswers, WritesLate, Garbles];

/// Clones share it.
#[derive(Clone, Debug, Default)]
pub struct Bucket {
    objects: Arc<InMemory>,
    state: Arc<Mutex<State>>,
}

#[derive(Debug, Default)]
struct State {
    faults: BTreeMap<HostId, StoreFault>,
    late_writes: Vec<(HostId, Path, PutPayload)>,
    requests: u64,
}

impl Bucket {
    /// The store as one host reaches it.
    pub fn seen_by(&self, host: HostId) -> Arc<dyn ObjectStore> {
        Arc::new(Gateway { bucket: self.clone(), host })
    }

    pub fn set_fault(&self, host: HostId, fault: StoreFault) {
        self.state.lock().faults.insert(host, fault);
    }

    pub fn repair(&self, host: HostId) {
        let state = &mut *self.state.lock();
        state.faults.remove(&host);
        for (_, path, payload) in state.late_writes.extract_if(.., |it| it.0 == host) {
            at_once(self.objects.put(&path, payload));
        }
    }

    pub fn requests(&self) -> u64 {
        self.state.lock().requests
    }

    pub fn keys(&self) -> Vec<String> {
        at_once(self.objects.list(None).map_ok(|object| object.location.to_string()).try_collect())
    }

    pub fn read(&self, key: &str) -> Bytes {
        at_once(async { self.objects.get(&key.into()).await?.bytes().await })
    }

    /// Another with the objects that this has now.
    pub fn copy(&self) -> Self {
        Self { objects: Arc::new(self.objects.fork()), state: Arc::default() }
    }
}

fn at_once<T>(request: impl Future<Output = Result<T>>) -> T {
    request.now_or_never().and_then(Result::ok).expect("the memory has it")
}

#[derive(Clone, Debug)]
struct Gateway {
    bucket: Bucket,
    host: HostId,
}

impl std::fmt::Display for Gateway {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("the bucket")
    }
}

fn failure(fault: StoreFault) -> Error {
    Error::Generic { store: "simulated", source: format!("{fault:?}").into() }
}

impl Gateway {
    fn fault(&self) -> Option<StoreFault> {
        self.bucket.state.lock().faults.get(&self.host).copied()
    }

    async fn pass<T>(&self, request: impl Future<Output = Result<T>>) -> Result<T> {
        self.bucket.state.lock().requests += 1;
        let most_ms = if self.fault() == Some(Slow) { 1500 } else { 10 };
        rest(0..most_ms).await;
        while self.fault() == Some(Hangs) {
            rest(50..100).await;
        }
        if self.fault() == Some(Refuses) {
            return Err(failure(Refuses));
        }
        let answer = request.await;
        rest(0..most_ms).await;
        match self.fault() {
            Some(LosesAnswers) if rand::random_ratio(1, 3) => Err(failure(LosesAnswers)),
            _ => answer,
        }
    }
}

#[async_trait]
impl ObjectStore for Gateway {
    async fn put_opts(
        &self,
        path: &Path,
        payload: PutPayload,
        options: PutOptions,
    ) -> Result<PutResult> {
        if self.fault() == Some(WritesLate) && rand::random_ratio(1, 3) {
            self.bucket.state.lock().late_writes.push((self.host, path.clone(), payload));
            return Err(failure(WritesLate));
        }
        self.pass(self.bucket.objects.put_opts(path, payload, options)).await
    }

    async fn put_multipart_opts(
        &self,
        _: &Path,
        _: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        panic!("an upload in parts leaves what no listing shows, if it is cut off")
    }

    async fn get_opts(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        let found = self.pass(self.bucket.objects.get_opts(path, options)).await?;
        if self.fault() != Some(Garbles) || found.range.is_empty() {
            return Ok(found);
        }
        let (meta, range) = (found.meta.clone(), found.range.clone());
        let mut bytes = found.bytes().await?.to_vec();
        // Often a batch's offset, which its own checksum leaves out.
        let at = if rand::random() {
            7.min(bytes.len() - 1)
        } else {
            rand::random_range(0..bytes.len())
        };
        bytes[at] ^= 1;
        let payload = GetResultPayload::Stream(stream::iter([Ok(bytes.into())]).boxed());
        Ok(GetResult {
            payload,
            meta,
            range,
            attributes: <_>::default(),
            extensions: <_>::default(),
        })
    }

    fn delete_stream(
        &self,
        paths: BoxStream<'static, Result<Path>>,
    ) -> BoxStream<'static, Result<Path>> {
        let this = self.clone();
        let delete = async move {
            this.pass(this.bucket.objects.delete_stream(paths).collect::<Vec<_>>().map(Ok)).await
        };
        stream::once(delete.map(|deleted| deleted.map(stream::iter))).try_flatten().boxed()
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        let (this, prefix) = (self.clone(), prefix.cloned());
        let list =
            async move { this.pass(async { Ok(this.bucket.objects.list(prefix.as_ref())) }).await };
        stream::once(list).try_flatten().boxed()
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.pass(self.bucket.objects.list_with_delimiter(prefix)).await
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        self.pass(self.bucket.objects.copy_opts(from, to, options)).await
    }
}
