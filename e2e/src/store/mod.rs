//! A real S3 server, MinIO, with one bucket and keys of its own.

mod proxy;

use std::collections::BTreeMap;
use std::fs;
use std::process::Command;

use anyhow::{Result, ensure};
use futures::TryStreamExt;
use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::{Certificate, ClientOptions, ObjectMeta, ObjectStore};
use tempfile::TempDir;

pub use self::proxy::{StoreProxy, Weather};
use crate::authority::Authority;
use crate::paths::tool;
use crate::port::Port;
use crate::process::Process;
use crate::wait::eventually;

const BUCKET: &str = "records";

/// A running MinIO. Dropping it ends it, and removes its objects.
#[derive(Debug)]
pub struct Minio {
    _process: Process,
    endpoint: String,
    authority: Option<Authority>,
    _files: TempDir,
    _port: Port,
}

impl Minio {
    /// A `--remote-url` in its bucket.
    pub const URL: &str = "s3://records/kafka";
    /// Its `AWS_ACCESS_KEY_ID`.
    pub const KEY_ID: &str = "evenkeel-test";
    /// Its `AWS_SECRET_ACCESS_KEY`.
    pub const KEY: &str = "the-stores-own-words";

    /// On loopback, without TLS.
    pub async fn start() -> Result<Self> {
        Self::start_on("127.0.0.1", None).await
    }

    /// On an address of a network namespace that the tests made, and with TLS under an `authority`.
    pub async fn start_on(host: &str, authority: Option<Authority>) -> Result<Self> {
        let (files, port) = (tempfile::tempdir()?, Port::reserve()?);
        let (data, certificates) = (files.path().join("data"), files.path().join("certificates"));
        fs::create_dir_all(data.join(BUCKET))?;
        fs::create_dir(&certificates)?;
        if let Some(issued) = authority.as_ref().map(|it| it.issue(host)).transpose()? {
            fs::write(certificates.join("public.crt"), issued.certificate)?;
            fs::write(certificates.join("private.key"), issued.key)?;
        }
        let address = format!("{host}:{}", port.number());
        let mut command = Command::new(tool("minio")?.join("bin/minio"));
        command.args(["server", "--address", &address, "--certs-dir"]).arg(certificates).arg(data);
        command.envs([("MINIO_ROOT_USER", Self::KEY_ID), ("MINIO_ROOT_PASSWORD", Self::KEY)]);
        // It would ask its makers for news of a release.
        command.envs([("MINIO_UPDATE", "off"), ("MINIO_BROWSER", "off")]);
        let process = Process::start_logging_to(command, &files.path().join("log"))?;
        let scheme = if authority.is_some() { "https" } else { "http" };
        let endpoint = format!("{scheme}://{address}");
        let minio = Self { _process: process, endpoint, authority, _files: files, _port: port };
        eventually("MinIO answers", async || minio.objects("").await).await?;
        Ok(minio)
    }

    /// The `AWS_*` variables by which a broker logs in.
    pub fn login(&self) -> BTreeMap<String, String> {
        let pairs = [
            ("AWS_ACCESS_KEY_ID", Self::KEY_ID),
            ("AWS_SECRET_ACCESS_KEY", Self::KEY),
            ("AWS_ENDPOINT", &self.endpoint),
        ];
        pairs.map(|(name, value)| (name.into(), value.into())).into()
    }

    /// Its `AWS_ENDPOINT`.
    pub fn endpoint(&self) -> &str {
        &self.endpoint
    }

    /// The CA of its certificate, if it has TLS.
    pub fn ca(&self) -> Option<&str> {
        self.authority.as_ref().map(Authority::pem)
    }

    /// A client of its bucket.
    pub fn bucket(&self) -> Result<AmazonS3> {
        self.bucket_at(&self.endpoint)
    }

    /// The same through a [`StoreProxy`].
    pub fn bucket_at(&self, endpoint: &str) -> Result<AmazonS3> {
        #[allow(deprecated, reason = "it is the provider that the brokers use")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let mut options = ClientOptions::new().with_allow_http(true);
        if let Some(pem) = self.ca() {
            options = options.with_root_certificate(Certificate::from_pem(pem.as_bytes())?);
        }
        let builder = AmazonS3Builder::new().with_client_options(options).with_endpoint(endpoint);
        let builder = builder.with_access_key_id(Self::KEY_ID).with_secret_access_key(Self::KEY);
        Ok(builder.with_bucket_name(BUCKET).build()?)
    }

    /// The objects whose keys hold `part`, in the order of their keys.
    pub async fn objects(&self, part: &str) -> Result<Vec<ObjectMeta>> {
        let mut all: Vec<_> = self.bucket()?.list(None).try_collect().await?;
        all.retain(|object| object.location.as_ref().contains(part));
        Ok(all)
    }

    /// Waits until no key holds `part`.
    pub async fn wait_until_gone(&self, part: &str) -> Result<()> {
        eventually(&format!("no object is in {part}"), async || {
            let left = self.objects(part).await?;
            ensure!(left.is_empty(), "{left:?}");
            Ok(())
        })
        .await
    }
}
