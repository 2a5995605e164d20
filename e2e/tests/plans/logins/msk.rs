//! MSK's IAM login, beside AWS's own signer. The broker and the platform are stand-ins on loopback.

use std::collections::BTreeMap;
use std::fs;
use std::net::Ipv4Addr;
use std::process::Command;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use axum::Router;
use axum::http::{HeaderMap, StatusCode, Uri};
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use evenkeel_admin::msk::{AwsCredential, Presigned};
use evenkeel_e2e::{PATIENCE, Process, kafka_tool_command, tool};
use evenkeel_protocol::sasl::bearer_token;
use evenkeel_protocol::{FrameReader, decode_request, encode_response, parse_request};
use jiff::Timestamp;
use kafka_protocol::ResponseError::UnsupportedVersion;
use kafka_protocol::messages::api_versions_response::ApiVersion;
use kafka_protocol::messages::*;
use parking_lot::Mutex;
use serde_json::json;
use tempfile::TempDir;
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};

use super::snapshot;

const REGION: &str = "eu-west-1";
/// With the characters that must be escaped.
const SECRET_KEY: &str = "wJalr/K7MDENG+secret-key";
const SESSION_TOKEN: &str = "Fwo//GZXIv+YXdz==";
const IAM: &str = "security.protocol=SASL_PLAINTEXT
    sasl.mechanism=AWS_MSK_IAM
    sasl.client.callback.handler.class=software.amazon.msk.auth.iam.IAMClientCallbackHandler
    sasl.jaas.config=software.amazon.msk.auth.iam.IAMLoginModule required;";
const BEARER: &str = "security.protocol=SASL_PLAINTEXT
    sasl.mechanism=OAUTHBEARER
    sasl.login.callback.handler.class=software.amazon.msk.auth.iam.IAMOAuthBearerLoginCallbackHandler
    sasl.client.callback.handler.class=software.amazon.msk.auth.iam.IAMOAuthBearerLoginCallbackHandler
    sasl.jaas.config=org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule required;";

/// What a login says, by names in lower case, but for who sent it.
type Fields = BTreeMap<String, String>;
type Variables<'a> = &'a [(&'a str, &'a str)];

struct Aws {
    home: TempDir,
    platform: String,
    asked: Arc<Mutex<Vec<String>>>,
}

impl Aws {
    async fn start() -> Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let (platform, asked) = (format!("http://{}", listener.local_addr()?), Arc::default());
        let seen: Arc<Mutex<Vec<String>>> = Arc::clone(&asked);
        let routes = Router::new().fallback(async move |uri: Uri, headers: HeaderMap| {
            seen.lock().push(uri.path().to_owned());
            answer_as_platform(uri.path(), &headers).ok_or(StatusCode::FORBIDDEN)
        });
        tokio::spawn(axum::serve(listener, routes).into_future());
        Ok(Self { home: tempfile::tempdir()?, platform, asked })
    }

    /// Whatever else is set, the instance's address is the stand-in's.
    fn start_with(&self, mut command: Command, variables: Variables<'_>) -> Result<Process> {
        command.env("AWS_EC2_METADATA_SERVICE_ENDPOINT", &self.platform).env("AWS_REGION", REGION);
        command.envs(variables.iter().copied());
        Process::start(command)
    }

    /// The login of the client that `command` makes for a broker's address.
    async fn login_of(
        &self,
        command: impl FnOnce(&str) -> Result<Command>,
        variables: Variables<'_>,
    ) -> Result<Vec<u8>> {
        let broker = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let address = format!("localhost:{}", broker.local_addr()?.port());
        let mut client = self.start_with(command(&address)?, variables)?;
        tokio::select! {
            login = async { take_login(broker.accept().await?.0).await } => login,
            ended = client.wait_within(PATIENCE) => bail!("it ended ({}) with no login", ended?),
        }
        .with_context(|| client.stderr())
    }

    async fn ours(&self, settings: &str, variables: Variables<'_>) -> Result<Vec<u8>> {
        self.login_of(|address| snapshot(self.home.path(), address, settings), variables).await
    }

    async fn theirs(&self, settings: &str, variables: Variables<'_>) -> Result<Vec<u8>> {
        let file = self.home.path().join("java.properties");
        fs::write(&file, settings)?;
        let jars = [tool("kafka")?, tool("msk-iam")?].map(|dir| dir.join("libs/*"));
        let command = |address: &str| {
            let mut command =
                kafka_tool_command("TopicCommand", &["--list", "--bootstrap-server", address])?;
            command.arg("--command-config").arg(&file).env_clear().env("HOME", self.home.path());
            command
                .env("CLASSPATH", std::env::join_paths(jars)?)
                .env("AWS_EC2_METADATA_DISABLED", "true");
            Ok(command)
        };
        self.login_of(command, variables).await
    }

    async fn refuses(&self, settings: &str, variables: Variables<'_>, cause: &str) -> Result<()> {
        let command = snapshot(self.home.path(), &self.platform.replace("http://", ""), settings)?;
        let output = self.start_with(command, variables)?.finish().await?;
        ensure!(!output.status.success() && output.stderr.contains(cause), "{}", output.stderr);
        Ok(())
    }
}

/// As an EC2 instance (IMDSv2) and the agent of EKS Pod Identity do.
fn answer_as_platform(path: &str, headers: &HeaderMap) -> Option<String> {
    let keys = |id| {
        let expiry = "2999-01-01T00:00:00Z";
        json!({"AccessKeyId": id, "SecretAccessKey": SECRET_KEY, "Token": SESSION_TOKEN, "Expiration": expiry})
    };
    Some(match path.trim_start_matches("/latest/") {
        "/pod" if headers.get("authorization")? == "the-pods-token" => keys("POD").to_string(),
        "api/token" => "a-session".into(),
        _ if headers.get("x-aws-ec2-metadata-token")? != "a-session" => return None,
        "meta-data/iam/security-credentials/" => "role".into(),
        "meta-data/iam/security-credentials/role" => keys("INSTANCE").to_string(),
        _ => return None,
    })
}

/// Accepts any login, and returns its message once the client has gone on to its first request.
async fn take_login(socket: TcpStream) -> Result<Vec<u8>> {
    let (mut frames, mut login) = (FrameReader::new(socket, 1 << 20), Vec::new());
    loop {
        let (header, body) = parse_request(frames.next().await?.context("the client hung up")?)?;
        let (id, version) = (header.correlation_id, header.version);
        let answer = match header.api_key {
            ApiKey::ApiVersions => {
                let apis = [
                    ApiKey::ApiVersions,
                    ApiKey::SaslHandshake,
                    ApiKey::SaslAuthenticate,
                    ApiKey::Metadata,
                ];
                let offer = |api: ApiKey| {
                    ApiVersion::default()
                        .with_api_key(api as i16)
                        .with_max_version(api.valid_versions().max)
                };
                let answer = ApiVersionsResponse::default().with_api_keys(apis.map(offer).into());
                if version > ApiKey::ApiVersions.valid_versions().max {
                    encode_response(id, 0, &answer.with_error_code(UnsupportedVersion.code()))
                } else {
                    encode_response(id, version, &answer)
                }
            }
            ApiKey::SaslHandshake => {
                encode_response(id, version, &SaslHandshakeResponse::default())
            }
            ApiKey::SaslAuthenticate => {
                login = decode_request::<SaslAuthenticateRequest>(body, version)?.auth_bytes.into();
                let welcome = if login.starts_with(b"{") {
                    r#"{"version":"2020_10_22","request-id":"1"}"#
                } else {
                    ""
                };
                encode_response(
                    id,
                    version,
                    &SaslAuthenticateResponse::default().with_auth_bytes(welcome.into()),
                )
            }
            _ => return Ok(login),
        };
        frames.get_mut().write_all(&answer?).await?;
    }
}

fn fields_of_message(message: &[u8]) -> Result<Fields> {
    let mut fields: Fields = serde_json::from_slice(message)?;
    fields.remove("user-agent").context("it names no agent")?;
    Ok(fields)
}

/// The values stay escaped.
fn fields_of_token(token: &str) -> Result<Fields> {
    let url = String::from_utf8(BASE64_URL_SAFE_NO_PAD.decode(token)?)?;
    let (place, query) = url.split_once('?').context("it has no query")?;
    let pairs = query.split('&').filter_map(|pair| pair.split_once('='));
    let mut fields =
        Fields::from_iter(pairs.map(|(name, value)| (name.to_lowercase(), value.into())));
    fields.remove("user-agent").context("it names no agent")?;
    fields.insert("place".into(), place.into());
    Ok(fields)
}

/// Fails unless our signer, with these keys and at the login's own time, writes the same.
fn check_login(login: &[u8], key_id: &str, token: Option<&str>) -> Result<()> {
    let bearer = bearer_token(login).ok();
    let found =
        bearer.map_or_else(|| fields_of_message(login), |(token, _)| fields_of_token(token))?;
    let start = found["x-amz-date"].parse::<Timestamp>()?.as_second();
    let seconds = start..start + found["x-amz-expires"].parse::<i64>()?;
    ensure!(seconds.contains(&Timestamp::now().as_second()), "it is valid during {seconds:?}");
    let (secret_key, token) = (SECRET_KEY.into(), token.map(Into::into));
    let keys = AwsCredential { key_id: key_id.into(), secret_key, token };
    let sign = |host: &str| Presigned::new(host, REGION, &keys, seconds.clone());
    let expected = match bearer {
        Some(_) => fields_of_token(&sign(&Presigned::regional_host(REGION)).token())?,
        None => fields_of_message(&sign("localhost").message())?,
    };
    ensure!(found == expected, "{found:#?}\nis not\n{expected:#?}");
    Ok(())
}

#[tokio::test]
async fn the_plugin_signs_as_awss_own_signer_does() -> Result<()> {
    let aws = Aws::start().await?;
    for (settings, token) in
        [(IAM, None), (IAM, Some(SESSION_TOKEN)), (BEARER, Some(SESSION_TOKEN))]
    {
        let mut variables =
            vec![("AWS_ACCESS_KEY_ID", "KEY"), ("AWS_SECRET_ACCESS_KEY", SECRET_KEY)];
        variables.extend(token.map(|token| ("AWS_SESSION_TOKEN", token)));
        check_login(&aws.theirs(settings, &variables).await?, "KEY", token).context("AWS's")?;
        check_login(&aws.ours(settings, &variables).await?, "KEY", token).context("ours")?;
    }
    ensure!(aws.asked.lock().is_empty());
    Ok(())
}

#[tokio::test]
async fn the_platform_is_asked_for_credentials_only_when_the_settings_say_so() -> Result<()> {
    let aws = Aws::start().await?;
    let with = |option: &str| IAM.replace("required;", &format!("required {option};"));
    let willing = with("awsAddDefaultProviders=\"true\"");
    aws.refuses(IAM, &[], "add awsAddDefaultProviders").await?;
    aws.refuses(&willing, &[("AWS_EC2_METADATA_DISABLED", "True")], "METADATA_DISABLED").await?;
    aws.refuses(&willing, &[("AWS_PROFILE", "sso")], "no keys for profile \"sso\"").await?;
    aws.refuses(&willing, &[("AWS_ACCESS_KEY_ID", "KEY")], "only one is set").await?;
    aws.refuses(&with("awsRoleArn=\"arn:aws:iam::1:role/a\""), &[], "assuming a role").await?;

    let token = aws.home.path().join("token");
    fs::write(&token, "the-pods-token")?;
    let pod = [
        ("AWS_CONTAINER_CREDENTIALS_FULL_URI", &*format!("{}/pod", aws.platform)),
        ("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", &*token.to_string_lossy()),
    ];
    let profiles = aws.home.path().join(".aws");
    fs::create_dir(&profiles)?;
    let profile = |name, id| {
        format!("[{name}]\r\naws_access_key_id = {id}\r\naws_secret_access_key={SECRET_KEY}\r\n")
    };
    fs::write(
        profiles.join("credentials"),
        profile("shop", "SHOP") + &profile("default", "USUAL"),
    )?;
    check_login(&aws.ours(&willing, &pod).await?, "USUAL", None)?;
    check_login(&aws.ours(&with("awsProfileName=\"shop\""), &[]).await?, "SHOP", None)?;
    check_login(&aws.ours(IAM, &[("AWS_PROFILE", "shop")]).await?, "SHOP", None)?;
    fs::remove_dir_all(profiles)?;
    assert_eq!(*aws.asked.lock(), [""; 0]);

    check_login(&aws.ours(IAM, &pod).await?, "POD", Some(SESSION_TOKEN))?;
    assert_eq!(*aws.asked.lock(), ["/pod"]);
    check_login(&aws.ours(&willing, &[]).await?, "INSTANCE", Some(SESSION_TOKEN))
}
