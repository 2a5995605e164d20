//! What the operator keeps of a plan's last edit, for `kubectl evenkeel undo`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// The placements from before a plan's last edit. It is stored as JSON in a ConfigMap.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct UndoRecord {
    /// A digest of what the plan asks for, its mode aside.
    pub edit: String,
    /// Replica lists, by topic and partition.
    pub placements: BTreeMap<String, BTreeMap<i32, Vec<i32>>>,
    /// More partitions were moved than a ConfigMap holds.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_incomplete: bool,
}

impl UndoRecord {
    /// Its key in the ConfigMap.
    pub const KEY: &str = "undo.json";

    /// The ConfigMap's name. A plan's own name may be too long, and a later plan may have it too.
    pub fn config_map(plan_uid: &str) -> String {
        format!("evenkeel-undo-{plan_uid}")
    }
}
