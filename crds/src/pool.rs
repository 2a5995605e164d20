//! Brokers that differ from the rest of their cluster in size, class or nodes.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::{KafkaCluster, Storage, bytes, schema};

/// Brokers of one shape. What it leaves out is as in the rest of the spec.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Pool {
    /// Its name, which labels its pods and claims. Another name is another pool.
    #[schemars(length(max = 63), regex(pattern = "^[a-z0-9]([-a-z0-9]*[a-z0-9])?$"))]
    pub name: String,

    /// How many brokers it has.
    #[schemars(range(min = 0, max = 1000))]
    pub brokers: i32,

    /// Their volumes. Load is divided among the brokers of all pools by these sizes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub storage: Option<PoolStorage>,

    /// Their CPU and memory, instead of spec.resources.
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    #[schemars(schema_with = "schema::resources")]
    pub resources: Map<String, Value>,

    /// A pod template that is merged over spec.podTemplate.
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    #[schemars(schema_with = "schema::any_object")]
    pub pod_template: Map<String, Value>,
}

/// How a pool's volumes differ from spec.storage.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct PoolStorage {
    /// Their size. It can grow, where the class allows, and never shrinks.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "schema::volume_size")]
    pub size: Option<String>,

    /// The StorageClass of new claims. Empty means the default class.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub storage_class_name: Option<String>,
}

impl KafkaCluster {
    /// A pool of the spec, or one that has left it and still has brokers.
    pub fn pool(&self, name: Option<&str>) -> Option<&Pool> {
        let earlier = self.status.iter().flat_map(|status| &status.pools);
        self.spec.pools.iter().chain(earlier).find(|pool| Some(pool.name.as_str()) == name)
    }

    /// The volume of each broker in a pool, or with `None` in none.
    pub fn storage(&self, pool: Option<&str>) -> Storage {
        let base = self.spec.storage.clone().unwrap_or_default();
        let own = self.pool(pool).and_then(|pool| pool.storage.clone()).unwrap_or_default();
        Storage {
            size: own.size.unwrap_or(base.size),
            storage_class_name: own.storage_class_name.unwrap_or(base.storage_class_name),
            delete_claims: base.delete_claims,
        }
    }

    /// What load is divided by: each broker's volume size. Without pools, all count the same.
    pub fn weights<'a>(
        &self,
        pools: impl Iterator<Item = (i32, Option<&'a str>)>,
    ) -> BTreeMap<i32, u64> {
        let weight = |(id, pool)| Some((id, bytes::parse(&self.storage(pool).size).ok()?));
        pools.filter(|_| !self.spec.pools.is_empty()).filter_map(weight).collect()
    }
}
