//! UpdateFeatures, and the features that ApiVersions lists (KIP-584).

use std::ops::RangeInclusive;

use evenkeel_metadata::access::{Operation, Resource};
use evenkeel_metadata::{
    ApiError, FORMAT_FEATURE, FormatLevel, NEWEST_FORMAT_LEVEL, OLDEST_FORMAT_LEVEL, Request,
};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::update_features_request::FeatureUpdateKey;
use kafka_protocol::messages::update_features_response::UpdatableFeatureResult;
use kafka_protocol::messages::{UpdateFeaturesRequest, UpdateFeaturesResponse};

use super::{Forwarder, Outcome, code, distinct, invalid_request, message, permit};
use crate::call::Call;

/// An upgrade, a safe downgrade and an unsafe one.
const UPGRADE_TYPES: RangeInclusive<i8> = 1..=3;

/// One of Kafka's features, with its levels here.
pub struct Feature {
    pub name: &'static str,
    pub supported: RangeInclusive<i16>,
    pub finalized: i16,
}

/// Every feature, in a cluster at this format level.
pub fn all(format_level: FormatLevel) -> [Feature; 3] {
    let fixed = |name, level| Feature { name, supported: level..=level, finalized: level };
    let supported = OLDEST_FORMAT_LEVEL as i16..=NEWEST_FORMAT_LEVEL as i16;
    let format = Feature { name: FORMAT_FEATURE, supported, finalized: format_level as i16 };
    [fixed("group.version", 1), format, fixed("transaction.version", 2)]
}

/// As in Kafka 4, one refused feature fails the whole request.
pub async fn update(call: Call, request: UpdateFeaturesRequest) -> UpdateFeaturesResponse {
    let outcome = decide(&call, &request).await;
    let listed =
        request.feature_updates.into_iter().filter(|_| outcome.is_ok() && call.version < 2);
    let results = listed.map(|update| {
        UpdatableFeatureResult::default().with_feature(update.feature).with_error_message(None)
    });
    UpdateFeaturesResponse::default()
        .with_error_code(code(&outcome))
        .with_error_message(message(&outcome))
        .with_results(results.collect())
}

async fn decide(call: &Call, request: &UpdateFeaturesRequest) -> Outcome {
    permit(call, Operation::Alter, Resource::Cluster)?;
    let mut format_level = None;
    for (update, repeated) in distinct(request.feature_updates.clone(), |it| it.feature.clone()) {
        check(&update, call.broker.control.format_level())?;
        if repeated {
            return Err(invalid_request(format!("The request names {} twice.", update.feature)));
        }
        if update.feature.as_str() == FORMAT_FEATURE {
            format_level = Some(update.max_version_level as FormatLevel);
        }
    }
    let Some(level) = format_level else { return Ok(()) };
    let forwarder = Forwarder::new(call, request.timeout_ms);
    // Checked here too, because a controller of the release before could not read the request.
    let state = forwarder.fresh_state().await?;
    state.check_finalization(level)?;
    if level > state.format_level() {
        forwarder.ask(Request::Finalize { level, validate_only: request.validate_only }).await?;
    }
    Ok(())
}

fn check(update: &FeatureUpdateKey, format_level: FormatLevel) -> Outcome {
    let (name, level) = (update.feature.as_str(), update.max_version_level);
    let problem = match all(format_level).into_iter().find(|feature| feature.name == name) {
        None => format!("Evenkeel has no feature {name}."),
        Some(_) if !UPGRADE_TYPES.contains(&update.upgrade_type) => {
            format!("There is no upgrade type {}.", update.upgrade_type)
        }
        Some(Feature { supported, .. }) if !supported.contains(&level) => {
            let (oldest, newest) = supported.into_inner();
            format!("Evenkeel supports {name} from {oldest} to {newest}, and not {level}.")
        }
        Some(_) => return Ok(()),
    };
    Err(ApiError::new(ResponseError::InvalidUpdateVersion, problem))
}
