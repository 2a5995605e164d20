//! Files as people paste them: placements in every form, snapshots, and Java's `.properties`.

use std::collections::BTreeSet;

use evenkeel_protocol::properties;
use kubectl_evenkeel::reassignment::{Half, read, read_snapshot};

pub fn check(input: &[u8]) -> bool {
    check_properties(input);
    check_placements(input, Half::Proposed)
        | check_placements(input, Half::Current)
        | check_snapshot(input)
}

fn check_snapshot(input: &[u8]) -> bool {
    let Ok((snapshot, _)) = read_snapshot(input) else { return false };
    let clean = serde_json::to_vec(&snapshot).expect("it is plain data");
    assert_eq!(read_snapshot(&clean), Ok((snapshot, Vec::new())));
    true
}

/// A refusal points into the input. What is accepted is valid, and reads the same as clean JSON.
fn check_placements(input: &[u8], half: Half) -> bool {
    let placements = match read(input, half) {
        Ok(found) => found.spec.partitions,
        Err(refusal) => {
            assert!((1..=input.len() + 2).contains(&refusal.position.line), "{refusal}");
            assert!((1..=input.len() + 2).contains(&refusal.position.column), "{refusal}");
            assert!(!refusal.cause.contains('\x1b'), "a terminal would obey {refusal:?}");
            return false;
        }
    };
    for placement in &placements {
        let brokers: BTreeSet<_> = placement.replicas.iter().filter(|id| **id >= 0).collect();
        assert!(!brokers.is_empty() && brokers.len() == placement.replicas.len(), "{placement:?}");
    }
    if !placements.is_empty() {
        let clean = serde_json::json!({"version": 1, "partitions": placements}).to_string();
        let again = read(clean.as_bytes(), Half::Proposed);
        assert_eq!(again.map(|found| found.spec.partitions), Ok(placements));
    }
    true
}

fn check_properties(input: &[u8]) {
    for property in properties::parse(input).unwrap_or_default() {
        let [key, value] = [&property.key, &property.value].map(|text| properties::escape(text));
        let again = properties::parse(format!("{key}={value}").as_bytes());
        assert_eq!(again, Ok(vec![properties::Property { line: 1, ..property }]));
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let json = r#"{"version":1,"partitions":[{"topic":"piers","partition":0,"replicas":[3,4],"log_dirs":["any","any"]}]}"#;
    let current = format!("Current partition replica assignment\n{json}\n\n");
    let texts = [
        json.to_owned(),
        json.replace(r#""any"]"#, r#""/data/1"]"#),
        "{brokers: [{id: 0, Rack: a, disks: [{path: '/a', freeBytes: '7'}]}], partitions: [\
         {topic: piers, partition: 0, replicas: [0], sizeBytes: 1, logDirs: {'0': '/a'}, copiedBytes: [[0, 1]]}]}"
            .to_owned(),
        format!("```json\n$ cat plan.json\n// moved\n/* twice */ {}\n```", json.replace('"', "'")),
        format!("{current}Proposed partition reassignment configuration\n{json}"),
        format!(
            "{current}Save this to use as the --reassignment-json-file option during rollback\n\
             Successfully started partition reassignment for piers-0"
        ),
        "Topic: docks\tPartitionCount: 1\tReplicationFactor: 2\tConfigs: a=b\n\
         \tTopic: docks\tPartition: 0\tLeader: 1\tReplicas: 1,2\tIsr: 1,2\n"
            .to_owned(),
        "- topic: piers\n  partition: 0\n  replicas: [1, 2]\n".to_owned(),
        include_str!("../../../examples/plan.yaml").to_owned(),
    ];
    let utf16 = "\u{feff}".encode_utf16().chain(json.encode_utf16()).flat_map(u16::to_le_bytes);
    texts.map(String::into_bytes).into_iter().chain([utf16.collect()]).collect()
}
