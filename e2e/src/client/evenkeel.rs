//! What only Evenkeel has: its format level, and its list of lost records.

use anyhow::Result;
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::update_features_request::FeatureUpdateKey;
use kafka_protocol::messages::{ApiVersionsRequest, DescribeConfigsRequest, UpdateFeaturesRequest};

use super::{Client, check, text};

const FORMAT_FEATURE: &str = "metadata.version";
const BROKER_RESOURCE: i8 = 4;

impl Client {
    /// The finalized `metadata.version`. A broker of release 0.1 names none.
    pub async fn format_level(&self) -> Result<Option<i16>> {
        let request = ApiVersionsRequest::default()
            .with_client_software_name(text("test"))
            .with_client_software_version(text("0"));
        let features = self.connect().await?.send_at(4, &request).await?.finalized_features;
        Ok(features.iter().find(|it| &*it.name == FORMAT_FEATURE).map(|it| it.max_version_level))
    }

    /// Sets `metadata.version`, or only asks whether it could be set.
    pub async fn finalize(&self, level: i16, validate_only: bool) -> Result<()> {
        let update = FeatureUpdateKey::default().with_feature(text(FORMAT_FEATURE));
        let request = UpdateFeaturesRequest::default()
            .with_feature_updates(vec![update.with_max_version_level(level)])
            .with_validate_only(validate_only);
        let answer = self.connect().await?.send(&request).await?;
        check(answer.error_code, answer.error_message.as_ref())
    }

    /// The value of `lost.records`, if it is set.
    pub async fn lost_records(&self) -> Result<Option<String>> {
        let defaults = DescribeConfigsResource::default()
            .with_resource_type(BROKER_RESOURCE)
            .with_configuration_keys(Some(vec![text("lost.records")]));
        let request = DescribeConfigsRequest::default().with_resources(vec![defaults]);
        let results = self.connect().await?.send(&request).await?.results;
        results.iter().try_for_each(|it| check(it.error_code, it.error_message.as_ref()))?;
        let mut configs = results.iter().flat_map(|it| &it.configs);
        Ok(configs.find_map(|it| it.value.as_deref().map(Into::into)))
    }
}
