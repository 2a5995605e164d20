//! ApiVersions.

use std::ops::RangeInclusive;

use bytes::Bytes;
use evenkeel_wire::{CodecError, decode_request, encode_response};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::api_versions_response::{
    ApiVersion, FinalizedFeatureKey, SupportedFeatureKey,
};
use kafka_protocol::messages::{ApiKey, ApiVersionsRequest, ApiVersionsResponse};

use super::SERVED;
use crate::call::Call;

/// Kafka's features, each at the one level that it has here.
const FEATURES: &[(&str, i16)] = &[("group.version", 1), ("transaction.version", 2)];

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
        with_features(ApiVersionsResponse::default().with_api_keys(apis))
    };
    encode_response(correlation_id, call.version, &response)
}

fn with_features(response: ApiVersionsResponse) -> ApiVersionsResponse {
    let supported = FEATURES.iter().map(|&(name, level)| {
        SupportedFeatureKey::default()
            .with_name(name.into())
            .with_min_version(level)
            .with_max_version(level)
    });
    let finalized = FEATURES.iter().map(|&(name, level)| {
        FinalizedFeatureKey::default()
            .with_name(name.into())
            .with_min_version_level(level)
            .with_max_version_level(level)
    });
    response
        .with_supported_features(supported.collect())
        .with_finalized_features(finalized.collect())
        .with_finalized_features_epoch(0)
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
