//! UpdateFeatures. The levels of `metadata.version` are each broker's own.

use anyhow::Result;
use evenkeel_e2e::client::text;
use kafka_protocol::messages::UpdateFeaturesRequest;
use kafka_protocol::messages::update_features_request::FeatureUpdateKey;

use super::run::{Run, as_is};

pub async fn update(run: &mut Run) -> Result<()> {
    let cases: [(&str, &[(&str, i16)]); 7] = [
        ("nothing", &[]),
        ("the present level", &[("transaction.version", 2)]),
        ("an upgrade to a lower level", &[("transaction.version", 1)]),
        ("too high", &[("metadata.version", 999)]),
        ("negative", &[("metadata.version", -1)]),
        ("unknown", &[("no.such.version", 1)]),
        ("one of two is refused", &[("transaction.version", 2), ("group.version", 99)]),
    ];
    for version in run.versions::<UpdateFeaturesRequest>() {
        for (case, levels) in cases {
            let updates = levels.iter().map(|&(name, level)| {
                FeatureUpdateKey::default().with_feature(text(name)).with_max_version_level(level)
            });
            let request = UpdateFeaturesRequest::default().with_feature_updates(updates.collect());
            run.ask(case, version, &request, as_is).await?;
        }
    }
    Ok(())
}
