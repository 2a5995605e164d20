//! The parts of the schemas that can't be derived from a Rust type.

use schemars::{Schema, SchemaGenerator, json_schema};
use serde_json::{Map, Value, json};

use crate::{MAX_REPLICAS, OWNED_SETTINGS};

/// What Kafka allows in a topic's name.
pub const TOPIC_NAME: &str = r"^(\.{0,2}[a-zA-Z0-9_-][a-zA-Z0-9._-]*|\.{3}[a-zA-Z0-9._-]*)$";

/// A name that can also name a Service.
pub const CLUSTER_NAME: &str = "^[a-z]([-a-z0-9]{0,48}[a-z0-9])?$";

/// An object that the API server stores as it was written.
pub fn any_object(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"type": "object", "x-kubernetes-preserve-unknown-fields": true})
}

/// CEL can't see into a map of mixed values, so each refused key is a field that never validates.
pub fn broker_config(generator: &mut SchemaGenerator) -> Schema {
    let refused: Map<String, Value> = OWNED_SETTINGS
        .iter()
        .map(|&(name, owner)| {
            let mut field = json!({
                "description": format!("Refused. It is set by {owner}."),
                "x-kubernetes-validations":
                    [{"rule": "false", "message": format!("{name} is set by {owner}")}],
            });
            if name.ends_with(".enable") {
                field["type"] = "boolean".into();
            } else {
                field["x-kubernetes-int-or-string"] = true.into();
            }
            (name.to_owned(), field)
        })
        .collect();
    let mut schema = any_object(generator);
    schema.insert("properties".to_owned(), refused.into());
    schema
}

/// Requests and limits, with quantities that may be numbers, as in a Pod.
pub fn resources(_: &mut SchemaGenerator) -> Schema {
    let quantities = |description: &str| {
        json!({
            "description": description,
            "type": "object",
            "additionalProperties": {"x-kubernetes-preserve-unknown-fields": true},
        })
    };
    json_schema!({
        "type": "object",
        "properties": {
            "requests": quantities("What the scheduler reserves, such as cpu and memory."),
            "limits": quantities("The most that the broker may use."),
        },
    })
}

pub fn volume_size(_: &mut SchemaGenerator) -> Schema {
    json_schema!({
        "type": "string",
        "maxLength": 32,
        "x-kubernetes-validations": [{
            "rule": "self.matches('^([1-9][0-9]{0,17}|[1-9][0-9]{0,5}([.][0-9]{1,3})?(k|Ki|[MGT]i?))$')",
            "message": "write a size as Kubernetes does, such as 100Gi or 100G, with no B and no space",
        }],
    })
}

pub fn max_throttle(_: &mut SchemaGenerator) -> Schema {
    crate::bytes::rate_schema("unlimited")
}

fn broker_id() -> Value {
    json!({"type": "integer", "format": "int32", "minimum": 0, "maximum": i32::MAX})
}

/// Broker ids in no particular order.
pub fn broker_set(_: &mut SchemaGenerator) -> Schema {
    json_schema!({
        "type": "array",
        "items": broker_id(),
        "maxItems": 1000,
        "x-kubernetes-list-type": "set",
    })
}

/// Topics' names, each of which may end in `*`.
pub fn topic_patterns(_: &mut SchemaGenerator) -> Schema {
    patterns(r"^([a-zA-Z0-9._-]+\*?|\*)$")
}

/// Ids of groups or transactions, each of which may end in `*`.
pub fn id_patterns(_: &mut SchemaGenerator) -> Schema {
    patterns(r"^([^*]+\*?|\*)$")
}

fn patterns(pattern: &str) -> Schema {
    json_schema!({
        "type": "array",
        "items": {"type": "string", "maxLength": 250, "pattern": pattern},
        "maxItems": 200,
    })
}

/// Atomic, because merging two appliers' lists would give a placement that neither asked for.
pub fn replicas(_: &mut SchemaGenerator) -> Schema {
    json_schema!({
        "type": "array",
        "items": broker_id(),
        "minItems": 1,
        "maxItems": MAX_REPLICAS,
        "x-kubernetes-list-type": "atomic",
        "x-kubernetes-validations": [{
            "rule": "self.all(a, self.exists_one(b, a == b))",
            "message": "a broker is listed twice",
        }],
    })
}
