//! MSK's IAM login: whose credentials sign it.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use evenkeel_protocol::client::{TokenError, TokenFuture, TokenLogin};
use evenkeel_protocol::properties::Property;
use evenkeel_protocol::sasl::{Mechanism, bearer_message};
use jiff::Timestamp;
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey, AwsCredential, AwsCredentialProvider};
use object_store::{RetryConfig, StaticCredentialProvider};

use super::surroundings::ReadFile;
use super::{ClientProperties, ClientPropertiesError, invalid, value};
use crate::msk::{Presigned, region_in};

pub(super) const MECHANISM: &str = "AWS_MSK_IAM";
const VALID_SECONDS: i64 = 900;
const EXPORT: &str = "`aws configure export-credentials --format env` prints them";
/// The variables by which a platform says where to ask it. AWS's SDKs put the first set before the
/// default profile, and the others after it.
const WEB_IDENTITY: [&str; 2] = ["AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN"];
const CONTAINERS: [&[&str]; 2] = [
    &["AWS_CONTAINER_CREDENTIALS_RELATIVE_URI"],
    &["AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"],
];
/// It says where the instance is asked, not whether.
const INSTANCE_ENDPOINT: &str = "AWS_EC2_METADATA_SERVICE_ENDPOINT";

pub(super) struct IamLogin {
    credentials: Credentials,
    region: Option<String>,
    is_bearer: bool,
}

enum Credentials {
    /// It renews what the platform gives before that expires.
    Provided(AwsCredentialProvider),
    /// Read at each login, since something else renews it.
    Profile { name: String, path: String, read_file: ReadFile },
}

impl ClientProperties<'_> {
    /// By the mechanism of that name, or `is_bearer` as a token of OAUTHBEARER.
    pub(super) fn iam(
        &self,
        mechanism: &Property,
        is_bearer: bool,
    ) -> Result<IamLogin, ClientPropertiesError> {
        if let Some(role) = self.option(&["awsRoleArn"]) {
            return Err(invalid(
                role,
                format!("assuming a role is not supported: give its credentials instead; {EXPORT}"),
            ));
        }
        let region = self.variable("AWS_REGION").or(self.variable("AWS_DEFAULT_REGION"));
        let credentials = self.aws_credentials().map_err(|why| invalid(mechanism, why))?;
        Ok(IamLogin { credentials, region, is_bearer })
    }

    fn variable(&self, name: &str) -> Option<String> {
        self.surroundings.variables.get(name).cloned()
    }

    fn aws_credentials(&self) -> Result<Credentials, String> {
        let named = self.option(&["awsProfileName"]).map(|it| value(it).to_owned());
        match (self.variable("AWS_ACCESS_KEY_ID"), self.variable("AWS_SECRET_ACCESS_KEY")) {
            (Some(key_id), Some(secret_key))
                if named.is_none() || self.profile(named.clone()).is_err() =>
            {
                let keys =
                    AwsCredential { key_id, secret_key, token: self.variable("AWS_SESSION_TOKEN") };
                return Ok(Credentials::Provided(Arc::new(StaticCredentialProvider::new(keys))));
            }
            (Some(_), None) | (None, Some(_)) => {
                return Err(
                    "of AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, only one is set".into()
                );
            }
            _ => {}
        }
        if let Some(name) = named.or(self.variable("AWS_PROFILE")) {
            return self.profile(Some(name));
        }
        let is_set = |names: &[&str]| names.iter().all(|name| self.variable(name).is_some());
        let is_true = |text: &str| text.eq_ignore_ascii_case("true");
        let asks_instance =
            self.option(&["awsAddDefaultProviders"]).map(value).is_some_and(is_true);
        let is_disabled = self.variable("AWS_EC2_METADATA_DISABLED").is_some_and(|it| is_true(&it));
        match self.profile(None) {
            _ if is_set(&WEB_IDENTITY) => platform(&self.surroundings.variables),
            Err(_) if CONTAINERS.into_iter().any(is_set) => platform(&self.surroundings.variables),
            Err(_) if !self.surroundings.lends_identity => Err(
                "AWS IAM needs the keys AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY in the Secret, \
                 or its namespace in the chart's workloadIdentity.namespaces".into(),
            ),
            Err(_) if is_disabled => Err(format!(
                "AWS IAM needs AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY ({EXPORT}), since \
                 AWS_EC2_METADATA_DISABLED is true"
            )),
            Err(_) if asks_instance => platform(&self.surroundings.variables),
            Err(_) => Err(format!(
                "AWS IAM needs AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY ({EXPORT}); to ask the \
                 EC2 instance, add awsAddDefaultProviders=\"true\" to sasl.jaas.config"
            )),
            profile => profile,
        }
    }

    fn profile(&self, name: Option<String>) -> Result<Credentials, String> {
        let usual = || std::env::home_dir().unwrap_or_default().join(".aws/credentials");
        let path = self
            .variable("AWS_SHARED_CREDENTIALS_FILE")
            .unwrap_or_else(|| usual().display().to_string());
        let (name, read_file) =
            (name.unwrap_or("default".into()), self.surroundings.read_file.clone());
        keys_of_profile(&name, &path, &read_file)?;
        Ok(Credentials::Profile { name, path, read_file })
    }
}

fn keys_of_profile(name: &str, path: &str, read_file: &ReadFile) -> Result<AwsCredential, String> {
    let bytes = read_file(path).unwrap_or_default();
    let (text, heading) = (encoding_rs::UTF_8.decode(&bytes).0, format!("[{name}]"));
    let section =
        text.lines().map(str::trim).skip_while(|line| !line.starts_with(&heading)).skip(1);
    let pairs =
        section.take_while(|line| !line.starts_with('[')).filter_map(|line| line.split_once('='));
    let mut values = BTreeMap::from_iter(
        pairs.map(|(key, value)| (key.trim().to_lowercase(), value.trim().to_owned())),
    );
    let Some((key_id, secret_key)) =
        values.remove("aws_access_key_id").zip(values.remove("aws_secret_access_key"))
    else {
        return Err(format!(
            "{path} has no keys for profile {name:?}; for SSO or a role, {EXPORT}"
        ));
    };
    Ok(AwsCredential { key_id, secret_key, token: values.remove("aws_session_token") })
}

/// The S3 client knows every platform's way, and is built only for its credentials.
fn platform(variables: &BTreeMap<String, String>) -> Result<Credentials, String> {
    // It takes the process's provider, and panics if there is none.
    #[allow(deprecated, reason = "it is the provider that brokers are dialled with")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let retry = RetryConfig {
        max_retries: 1,
        retry_timeout: Duration::from_secs(5),
        ..RetryConfig::default()
    };
    let mut builder = AmazonS3Builder::new().with_bucket_name("none").with_retry(retry);
    for (name, value) in variables {
        let key = (name == INSTANCE_ENDPOINT).then_some(AmazonS3ConfigKey::MetadataEndpoint);
        if let Some(key) = key.or(name.to_ascii_lowercase().parse().ok()) {
            builder = builder.with_config(key, value.trim_end_matches('/'));
        }
    }
    let client = builder.build().map_err(|error| format!("the AWS_* variables: {error}"))?;
    Ok(Credentials::Provided(client.credentials().clone()))
}

impl TokenLogin for IamLogin {
    fn mechanism(&self) -> &'static str {
        if self.is_bearer { Mechanism::OAuthBearer.name() } else { MECHANISM }
    }

    fn message<'a>(&'a self, host: &'a str) -> TokenFuture<'a> {
        Box::pin(async move {
            let unknown =
                || TokenError::Refused(format!("{host} names no region of AWS; set AWS_REGION"));
            let region = region_in(host).or(self.region.as_deref()).ok_or_else(unknown)?;
            let keys = match &self.credentials {
                Credentials::Provided(provider) => (provider.get_credential().await)
                    .map_err(|error| format!("the platform gives no AWS credentials: {error}")),
                Credentials::Profile { name, path, read_file } => {
                    keys_of_profile(name, path, read_file).map(Arc::new)
                }
            };
            let (keys, now) =
                (keys.map_err(TokenError::Unavailable)?, Timestamp::now().as_second());
            let sign = |host: &str| Presigned::new(host, region, &keys, now..now + VALID_SECONDS);
            Ok(match self.is_bearer {
                true => bearer_message(&sign(&Presigned::regional_host(region)).token(), &[]),
                false => sign(host).message(),
            })
        })
    }
}

impl fmt::Debug for IamLogin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("IamLogin").finish_non_exhaustive()
    }
}
