//! ApiVersions.

use std::ops::RangeInclusive;

use bytes::Bytes;
use evenkeel_metadata::FormatLevel;
use evenkeel_protocol::{CodecError, decode_request, encode_response};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::api_versions_response::{
    ApiVersion, FinalizedFeatureKey, SupportedFeatureKey,
};
use kafka_protocol::messages::{ApiKey, ApiVersionsRequest, ApiVersionsResponse};

use super::SERVED;
use super::admin::features;
use crate::call::Call;

pub(super) fn answer(call: &Call, correlation_id: i32, body: Bytes) -> Result<Bytes, CodecError> {
    let ours = SERVED.iter().filter(|(key, _)| *key == ApiKey::ApiVersions);
    if !ours.clone().any(|(_, versions)| versions.contains(&call.version)) {
        // Every client can read version 0, and learns from it which version to try next.
        let response = ApiVersionsResponse::default()
            .with_error_code(ResponseError::UnsupportedVersion.code())
            .with_api_keys(ours.map(advertise).collect());
        return encode_response(correlation_id, 0, &response);
    }
    let request: ApiVersionsRequest = decode_request(body, call.version)?;
    let names_are_valid = is_software_name(&request.client_software_name)
        && is_software_name(&request.client_software_version);
    let response = if call.version >= 3 && !names_are_valid {
        ApiVersionsResponse::default().with_error_code(ResponseError::InvalidRequest.code())
    } else {
        let mut apis: Vec<_> = SERVED.iter().map(advertise).collect();
        apis.sort_by_key(|api| api.api_key);
        with_features(
            ApiVersionsResponse::default().with_api_keys(apis),
            call.broker.control.format_level(),
        )
    };
    encode_response(correlation_id, call.version, &response)
}

/// Whether a request comes from librdkafka, or from a binding that has put its own name there.
pub fn names_librdkafka(version: i16, body: Bytes) -> bool {
    decode_request(body, version).is_ok_and(|request: ApiVersionsRequest| {
        ["rdkafka", "confluent-kafka"].iter().any(|it| request.client_software_name.contains(it))
    })
}

fn with_features(response: ApiVersionsResponse, level: FormatLevel) -> ApiVersionsResponse {
    let supported = features::all(level).map(|feature| {
        SupportedFeatureKey::default()
            .with_name(feature.name.into())
            .with_min_version(*feature.supported.start())
            .with_max_version(*feature.supported.end())
    });
    let finalized = features::all(level).map(|feature| {
        FinalizedFeatureKey::default()
            .with_name(feature.name.into())
            .with_min_version_level(feature.finalized)
            .with_max_version_level(feature.finalized)
    });
    response
        .with_supported_features(supported.into())
        .with_finalized_features(finalized.into())
        // Clients believe the highest epoch, and only this level ever changes.
        .with_finalized_features_epoch(level.into())
}

fn advertise((key, versions): &(ApiKey, RangeInclusive<i16>)) -> ApiVersion {
    ApiVersion::default()
        .with_api_key(*key as i16)
        .with_min_version(*versions.start())
        .with_max_version(*versions.end())
}

/// Kafka's rule: letters and digits, with dots and dashes inside.
fn is_software_name(name: &str) -> bool {
    let alphanumeric = |c: char| c.is_ascii_alphanumeric();
    name.starts_with(alphanumeric)
        && name.ends_with(alphanumeric)
        && name.chars().all(|c| alphanumeric(c) || c == '.' || c == '-')
}
