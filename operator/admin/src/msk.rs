//! The proof that Amazon MSK takes for an IAM login: a request to connect, presigned by AWS's
//! Signature Version 4.

use std::collections::BTreeMap;
use std::ops::Range;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use itertools::Itertools;
use jiff::Timestamp;
pub use object_store::aws::AwsCredential;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use ring::{digest, hmac};

const ALGORITHM: &str = "AWS4-HMAC-SHA256";
const USER_AGENT: &str = concat!("evenkeel/", env!("CARGO_PKG_VERSION"));
const ENCODED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

/// A signed request. It is as good as a password while it is valid.
pub struct Presigned {
    host: String,
    query: BTreeMap<&'static str, String>,
}

impl Presigned {
    /// For the broker `host`, and valid during `seconds` of Unix time.
    pub fn new(host: &str, region: &str, keys: &AwsCredential, seconds: Range<i64>) -> Self {
        let time = Timestamp::from_second(seconds.start).unwrap_or_default();
        let (day, time) = (time.strftime("%Y%m%d").to_string(), time.strftime("%Y%m%dT%H%M%SZ"));
        let scope = [&day, region, "kafka-cluster", "aws4_request"];
        let mut query = BTreeMap::from([
            ("Action", "kafka-cluster:Connect".to_owned()),
            ("X-Amz-Algorithm", ALGORITHM.to_owned()),
            ("X-Amz-Credential", format!("{}/{}", keys.key_id, scope.join("/"))),
            ("X-Amz-Date", time.to_string()),
            ("X-Amz-Expires", (seconds.end - seconds.start).to_string()),
            ("X-Amz-SignedHeaders", "host".to_owned()),
        ]);
        query.extend(keys.token.clone().map(|token| ("X-Amz-Security-Token", token)));

        let hash = |text: &str| hex(digest::digest(&digest::SHA256, text.as_bytes()).as_ref());
        let request = format!("GET\n/\n{}\nhost:{host}\n\nhost\n{}", encode(&query), hash(""));
        let signed = format!("{ALGORITHM}\n{time}\n{}\n{}", scope.join("/"), hash(&request));
        let sign = |key: Vec<u8>, text: &str| {
            hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key), text.as_bytes()).as_ref().to_vec()
        };
        let key = scope.into_iter().fold(format!("AWS4{}", keys.secret_key).into_bytes(), sign);
        query.insert("X-Amz-Signature", hex(&sign(key, &signed)));
        Self { host: host.to_owned(), query }
    }

    /// The host that a token for OAUTHBEARER is signed for.
    pub fn regional_host(region: &str) -> String {
        format!("kafka.{region}.amazonaws.com")
    }

    /// The message of the mechanism AWS_MSK_IAM.
    pub fn message(&self) -> Vec<u8> {
        let query = self.query.iter().map(|(name, value)| (name.to_lowercase(), value.as_str()));
        let more = [("version", "2020_10_22"), ("host", &self.host), ("user-agent", USER_AGENT)];
        let fields = query.chain(more.map(|(name, value)| (name.to_owned(), value)));
        serde_json::Value::from_iter(fields).to_string().into_bytes()
    }

    /// The token for OAUTHBEARER.
    pub fn token(&self) -> String {
        let (query, agent) = (encode(&self.query), utf8_percent_encode(USER_AGENT, ENCODED));
        BASE64_URL_SAFE_NO_PAD.encode(format!("https://{}?{query}&User-Agent={agent}", self.host))
    }
}

/// The region in the name of one of MSK's brokers.
pub(crate) fn region_in(host: &str) -> Option<&str> {
    let is_region = |label: &&str| {
        let (place, number) = label.rsplit_once('-').unwrap_or_default();
        let is_place =
            place.contains('-') && place.bytes().all(|it| it.is_ascii_lowercase() || it == b'-');
        is_place && number.parse::<u8>().is_ok()
    };
    let labels = host.split('.').tuple_windows();
    labels
        .filter(|(service, _)| service.starts_with("kafka"))
        .map(|it| it.1)
        .filter(is_region)
        .last()
}

fn encode(query: &BTreeMap<&str, String>) -> String {
    query
        .iter()
        .map(|(name, value)| format!("{name}={}", utf8_percent_encode(value, ENCODED)))
        .join("&")
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

#[cfg(test)]
mod tests {
    use super::region_in;

    #[test]
    fn a_brokers_name_gives_its_region() {
        for (host, region) in [
            ("b-1.kafka-eu-west-9.x7.c2.kafka.us-east-1.amazonaws.com", Some("us-east-1")),
            ("boot-1.c3.kafka-serverless.us-gov-west-1.amazonaws.com", Some("us-gov-west-1")),
            ("b-2.shop.c1.kafka.cn-north-1.amazonaws.com.cn", Some("cn-north-1")),
            ("kafka.example.com", None),
        ] {
            assert_eq!(region_in(host), region);
        }
    }
}
