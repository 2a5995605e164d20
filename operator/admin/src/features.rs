//! Reads and raises the format level of Evenkeel's brokers.

use std::time::Duration;

use futures::future::try_join_all;
use kafka_protocol::messages::{
    ApiVersionsRequest, ApiVersionsResponse, UpdateFeaturesRequest,
    update_features_request::FeatureUpdateKey,
};

use crate::{Admin, Error, error::check, pool::SERVER_TIMEOUT_MS};

const FEATURE: &str = "metadata.version";
/// The level of the release that lists no such feature.
const FIRST_LEVEL: i16 = 1;
/// A broker answers from memory.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(2);

/// Where a cluster stands in an upgrade.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FormatLevels {
    /// The level that it writes.
    pub finalized: i16,
    /// The highest that every live broker supports.
    pub supported: i16,
}

impl Admin {
    /// Asks every live broker, and fails unless all answer.
    pub async fn format_levels(&self) -> Result<FormatLevels, Error> {
        let request = ApiVersionsRequest::default()
            .with_client_software_name("evenkeel".into())
            .with_client_software_version(env!("CARGO_PKG_VERSION").into());
        let nodes = self.pool.nodes();
        let asking: Vec<_> = nodes
            .iter()
            .map(|node| self.pool.ask_within(RESPONSE_TIMEOUT, node, &request))
            .collect();
        let answers = try_join_all(asking).await?;
        answers.iter().try_for_each(|response| check(response.error_code, None))?;
        let together = |a: FormatLevels, b: FormatLevels| FormatLevels {
            finalized: a.finalized.max(b.finalized),
            supported: a.supported.min(b.supported),
        };
        answers.iter().map(levels_in).reduce(together).ok_or(Error::NoBrokers)
    }

    /// Raises the format level, for good.
    pub async fn finalize(&self, level: i16) -> Result<(), Error> {
        let update =
            FeatureUpdateKey::default().with_feature(FEATURE.into()).with_max_version_level(level);
        let request = UpdateFeaturesRequest::default()
            .with_timeout_ms(SERVER_TIMEOUT_MS)
            .with_feature_updates(vec![update]);
        let response = self.pool.ask_controller(&request).await?;
        check(response.error_code, response.error_message.as_ref())?;
        response.results.iter().try_for_each(|it| check(it.error_code, it.error_message.as_ref()))
    }
}

fn levels_in(response: &ApiVersionsResponse) -> FormatLevels {
    let finalized = response.finalized_features.iter().find(|it| it.name.as_str() == FEATURE);
    let supported = response.supported_features.iter().find(|it| it.name.as_str() == FEATURE);
    FormatLevels {
        finalized: finalized.map_or(FIRST_LEVEL, |it| it.max_version_level),
        supported: supported.map_or(FIRST_LEVEL, |it| it.max_version),
    }
}
