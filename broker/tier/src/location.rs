//! `--remote-url`, with the login that goes with it.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::{BackoffConfig, Certificate, ClientOptions, ObjectStore, RetryConfig};

/// An object store, and the folder in it. Opening one sends no request.
#[derive(Clone)]
pub struct Location {
    pub url: String,
    pub(crate) objects: Arc<dyn ObjectStore>,
    pub(crate) prefix: Path,
    /// If it is a directory.
    pub(crate) directory: Option<PathBuf>,
}

impl std::fmt::Debug for Location {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.url)
    }
}

impl Location {
    /// The whole of a store that is open already.
    pub fn of(objects: Arc<dyn ObjectStore>) -> Self {
        Self { url: objects.to_string(), objects, prefix: Path::default(), directory: None }
    }

    /// `environment` has the `AWS_*` variables. The platform is asked for credentials only with
    /// `workload_identity`.
    pub fn open(
        url: &str,
        workload_identity: bool,
        environment: impl IntoIterator<Item = (String, String)>,
    ) -> anyhow::Result<Self> {
        let (objects, prefix, directory): (Arc<dyn ObjectStore>, _, _) = match url.split_once("://")
        {
            Some(("s3", rest)) => {
                let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
                let is_legal = |it: u8| it.is_ascii_alphanumeric() || b".-_".contains(&it);
                ensure!(
                    bucket.len() >= 3 && bucket.bytes().all(is_legal),
                    "s3:// must be followed by a bucket's name. A server goes in AWS_ENDPOINT, \
                     and keys in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
                );
                ensure!(!prefix.contains('?'), "it takes no options; those are AWS_* variables");
                let prefix = Path::parse(prefix).context("its prefix is no key")?;
                let builder = s3(workload_identity, environment)?.with_bucket_name(bucket);
                (Arc::new(builder.build()?), prefix, None)
            }
            Some(("file", path)) if path.starts_with('/') => {
                ensure!(!workload_identity, "a directory needs no --remote-workload-identity");
                // It is not made here: a share that failed to mount would become a local folder.
                ensure!(std::path::Path::new(path).is_dir(), "{path} is not a directory");
                let files = LocalFileSystem::new_with_prefix(path)?.with_fsync(true);
                (Arc::new(files.with_automatic_cleanup(true)), Path::default(), Some(path.into()))
            }
            _ => bail!("it must be s3://BUCKET/PREFIX or file:///PATH"),
        };
        Ok(Self { url: url.into(), objects, prefix, directory })
    }
}

fn s3(
    workload_identity: bool,
    environment: impl IntoIterator<Item = (String, String)>,
) -> anyhow::Result<AmazonS3Builder> {
    use AmazonS3ConfigKey::{AccessKeyId, Endpoint, S3Endpoint, SecretAccessKey};

    // The client takes the process's provider, and panics if there is none.
    #[allow(deprecated, reason = "it is the provider that the listeners use")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let (mut options, mut settings) = (ClientOptions::new().with_timeout_disabled(), Vec::new());
    for (name, value) in environment.into_iter().filter(|(name, _)| name.starts_with("AWS_")) {
        // A Secret that is made from a file ends with a newline.
        let value = value.trim().to_owned();
        match name.to_ascii_lowercase().parse() {
            _ if value.is_empty() => {}
            _ if name == "AWS_CA_BUNDLE" => options = trusting(options, &value)?,
            Ok(key @ (Endpoint | S3Endpoint)) => {
                let is_plain = value.starts_with("http://");
                let has_host = value.parse::<reqwest::Url>().is_ok_and(|url| url.has_host());
                ensure!(
                    has_host && (is_plain || value.starts_with("https://")),
                    "{name} must be a URL that begins with https:// or http://"
                );
                options = options.with_allow_http(is_plain);
                settings.push((key, value));
            }
            Ok(key) => settings.push((key, value)),
            Err(_) => {}
        }
    }
    let keys = [AccessKeyId, SecretAccessKey].map(|key| settings.iter().any(|it| it.0 == key));
    match (workload_identity, keys) {
        (true, [false, false]) | (false, [true, true]) => {}
        (true, _) => bail!("--remote-workload-identity can't be used together with AWS keys"),
        (false, _) => bail!(
            "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or give --remote-workload-identity"
        ),
    }
    let is_plain = |(_, value): &(_, String)| !value.contains(char::is_control) && value.is_ascii();
    if let Some((key, _)) = settings.iter().find(|setting| !is_plain(setting)) {
        bail!("{} has a character that no request can carry", key.as_ref().to_ascii_uppercase());
    }
    // Every caller tries again for itself, and says meanwhile that the store is in trouble.
    let backoff = BackoffConfig { max_backoff: Duration::from_secs(1), ..BackoffConfig::default() };
    let retry = RetryConfig { backoff, max_retries: 3, retry_timeout: Duration::from_secs(10) };
    let builder = AmazonS3Builder::new().with_client_options(options).with_retry(retry);
    Ok(settings.into_iter().fold(builder, |builder, (key, value)| builder.with_config(key, value)))
}

fn trusting(options: ClientOptions, path: &str) -> anyhow::Result<ClientOptions> {
    let read = || Ok(Certificate::from_pem_bundle(&std::fs::read(path)?)?);
    let read: anyhow::Result<_> = read();
    let certificates = read.with_context(|| format!("cannot read AWS_CA_BUNDLE {path}"))?;
    ensure!(!certificates.is_empty(), "AWS_CA_BUNDLE {path} has no certificate");
    Ok(certificates.into_iter().fold(options, ClientOptions::with_root_certificate))
}

#[cfg(test)]
mod tests {
    use super::*;

    const KEYS: &str = "AWS_ACCESS_KEY_ID=id AWS_SECRET_ACCESS_KEY=hunter2";

    fn open(url: &str, workload_identity: bool, variables: &str) -> Result<Location, String> {
        let pairs = variables.split(' ').filter_map(|it| it.split_once('='));
        let environment = pairs.map(|(name, value)| (name.into(), value.into()));
        Location::open(url, workload_identity, environment).map_err(|error| format!("{error:#}"))
    }

    #[test]
    fn a_prefix_is_the_same_however_it_ends() {
        for url in ["s3://bucket/a/b", "s3://bucket/a/b/"] {
            let location = open(url, false, &format!("{KEYS}\n")).unwrap();
            assert_eq!(location.prefix.as_ref(), "a/b");
            assert_eq!(format!("{location:?}"), url);
        }
        assert_eq!(open("s3://bucket", false, KEYS).unwrap().prefix.as_ref(), "");
    }

    #[test]
    fn a_mistake_is_named_and_no_key_is() {
        let with = |more: &str| format!("{KEYS} {more}");
        for (url, identity, variables, cause) in [
            ("s3://bucket", false, String::new(), "set AWS_ACCESS_KEY_ID"),
            ("s3://bucket", false, "AWS_ACCESS_KEY_ID=id AWS_SECRET_ACCESS_KEY=".into(), "set AWS"),
            ("s3://bucket", true, with(""), "together with AWS keys"),
            ("s3://bucket", false, with("AWS_ENDPOINT=minio:9000"), "AWS_ENDPOINT must be a URL"),
            ("s3://bucket", false, with("AWS_REGION=a\nb"), "AWS_REGION has a character"),
            ("s3://bucket", false, with("AWS_CA_BUNDLE=/absent"), "cannot read AWS_CA_BUNDLE"),
            ("s3://id:hunter2@bucket", false, with(""), "a bucket's name"),
            ("s3://bucket/a/../b", false, with(""), "its prefix"),
            ("s3://bucket/a?region=eu", false, with(""), "takes no options"),
            ("gs://bucket", false, with(""), "must be s3://"),
            ("file://relative", false, String::new(), "must be s3://"),
            ("file:///absent", false, String::new(), "is not a directory"),
        ] {
            let error = open(url, identity, &variables).unwrap_err();
            assert!(error.contains(cause) && !error.contains("hunter2"), "{url}: {error}");
        }
    }
}
