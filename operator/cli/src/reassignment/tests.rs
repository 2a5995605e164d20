use proptest::prelude::*;

use super::*;

const OLD: &str = r#"{"version":1,"partitions":[{"topic":"piers","partition":0,"replicas":[1,2],"log_dirs":["/a","/b"]}]}"#;
const NEW: &str = r#"{"version":1,"partitions":[{"topic":"piers","partition":0,"replicas":[3,4],"log_dirs":["any","any"]}]}"#;

const PLAN: &str = "apiVersion: evenkeel.dev/v1alpha1
kind: PartitionPlan
metadata: {name: piers}
spec:
  cluster: demo
  partitions:
    - {topic: piers, partition: 0, replicas: [3, 1]}
";

fn generated(gap: &str) -> String {
    format!(
        "Current partition replica assignment{gap}{OLD}{gap}Proposed partition reassignment configuration{gap}{NEW}"
    )
}

fn executed(ending: &str) -> String {
    format!(
        "Current partition replica assignment\n\n{OLD}\n\n\
         Save this to use as the --reassignment-json-file option during rollback\n{ending}\n"
    )
}

fn with_replicas(replicas: &str) -> String {
    format!(
        r#"{{"version":1,"partitions":[{{"topic":"piers","partition":0,"replicas":{replicas}}}]}}"#
    )
}

/// The placements and the notes, or the refusal.
fn outcome(input: impl AsRef<[u8]>, half: Half) -> String {
    match read(input.as_ref(), half) {
        Err(refusal) => refusal.to_string(),
        Ok(Reassignment { spec, notes }) => {
            let placements = spec
                .partitions
                .iter()
                .map(|p| format!("{}-{} = {:?}", p.topic, p.partition, p.replicas));
            placements.chain(notes).collect::<Vec<_>>().join("; ")
        }
    }
}

#[track_caller]
fn assert_gives(input: impl AsRef<[u8]>, start: &str) {
    let outcome = outcome(input, Half::Proposed);
    assert!(outcome.starts_with(start), "expected {start:?}, but got {outcome:?}");
}

#[test]
fn clean_json_is_read_without_notes() {
    assert_eq!(outcome(NEW, Half::Proposed), "piers-0 = [3, 4]");
}

#[test]
fn generate_output_gives_its_proposed_half_in_any_layout() {
    for gap in ["\n", "\n\n", " ", "", ":\n"] {
        assert_gives(generated(gap), "piers-0 = [3, 4]; used the proposed half");
    }
    assert_gives(
        format!("[user@host ~]$ ./run.sh\n{}\n[user@host ~]$", generated("\n")),
        "piers-0 = [3, 4]",
    );
}

#[test]
fn two_objects_or_two_runs_are_refused() {
    assert_gives(format!("{NEW}\n{NEW}"), "line 2, column 1: a second JSON value");
    assert_gives(format!("{}\n{NEW}", generated("\n")), "line 5, column 1: a second JSON value");
    assert_gives(
        format!("{0}\n{0}", generated("\n")),
        "line 5, column 1: the output of a second run",
    );
}

#[test]
fn an_execute_transcript_is_read_only_as_a_rollback() {
    let transcript = executed("Successfully started partition reassignment for piers-0");
    let headless = transcript.split_once('\n').unwrap().1;
    for text in [&transcript, headless] {
        assert!(outcome(text, Half::Proposed).contains("this is the old placement"));
        assert!(outcome(text, Half::Current).starts_with("piers-0 = [1, 2]; used the old"));
    }
    assert!(outcome(NEW, Half::Current).contains("leave --rollback out"));
}

#[test]
fn an_old_execute_transcript_also_tells_its_target() {
    let transcript = executed(&format!("Successfully started reassignment of partitions {NEW}"));
    assert_gives(&transcript, "piers-0 = [3, 4]; used the target");
    assert!(outcome(&transcript, Half::Current).starts_with("piers-0 = [1, 2]"));
}

#[test]
fn comments_are_ignored_outside_strings_only() {
    let text = "// moved\n{\"version\": 1, # \"one\n/* a\nb */ \"partitions\": [{\"topic\": \"piers\", \"partition\": 0, \"replicas\": [2, 1#two\n]}]}";
    assert_gives(text, "piers-0 = [2, 1]; ignored comments");
    assert_gives(NEW.replace("piers", "a#b"), "line 1, column 37: \"a#b\" is no topic name");
    assert_gives("/* {}", "line 1, column 1: this comment is never closed");
}

#[test]
fn a_trailing_comma_is_repaired_but_a_hole_among_replicas_is_not() {
    assert_gives(
        with_replicas("[1,2]").replace("}]}", "},\n]}"),
        "piers-0 = [1, 2]; ignored a trailing comma",
    );
    assert_gives(with_replicas("[1,2,]"), "line 1, column 75: a value is missing");
    assert_gives(with_replicas("[1,,3]"), "line 1, column 73: a value is missing");
    assert_gives(with_replicas("[,3]"), "line 1, column 71: a value is missing");
    assert_gives(with_replicas("[]"), "line 1, column 28: piers-0 has no replicas");
}

#[test]
fn any_quotes_are_read_as_straight_ones() {
    let curly = "{“version”:1,“partitions”:[{“topic”:”piers”,”partition\":0,”replicas”:[0,1]}]}";
    assert_gives(curly, "piers-0 = [0, 1]; read curly quotes");
    assert_gives(NEW.replace('"', "'"), "piers-0 = [3, 4]; read single quotes");
    assert_gives(NEW.replace('"', ""), "piers-0 = [3, 4]; read words without quotes");
}

#[test]
fn log_dirs_are_kept_in_every_form() {
    let dirs =
        |text: &str, half| read(text.as_bytes(), half).unwrap().spec.partitions.remove(0).log_dirs;
    assert_eq!(dirs(OLD, Half::Proposed), ["/a", "/b"]);
    assert_eq!(dirs(&generated("\n"), Half::Current), ["/a", "/b"]);
    assert_eq!(
        dirs(&PLAN.replace("1]}", "1], logDirs: [/a/, ANY]}"), Half::Proposed),
        ["/a", "any"]
    );
    assert!(dirs(NEW, Half::Proposed).is_empty());
}

#[test]
fn log_dirs_may_have_the_wrong_length_only_without_a_path() {
    assert_gives(NEW.replace("[3,4]", "[3,4,5]"), "piers-0 = [3, 4, 5]; ignored `log_dirs`");
    assert_gives(
        OLD.replace("[1,2]", "[1,2,5]"),
        "line 1, column 89: `log_dirs` lists 2, but `replicas` 3",
    );
    assert_gives(OLD.replace("/a", "a"), "line 1, column 88: a log directory is an absolute path");
    let entry =
        |dir| format!("- {{topic: piers, partition: 0, replicas: [1], log_dirs: [{dir}]}}\n");
    assert_gives(entry("/a") + &entry("/b"), "line 2, column 3: piers-0 has other log directories");
}

#[test]
fn what_changes_the_meaning_is_never_ignored() {
    for slip in ["log_dir", "logs_dirs"] {
        assert!(
            outcome(OLD.replace("log_dirs", slip), Half::Proposed)
                .ends_with("did you mean `log_dirs`?")
        );
    }
    let row = "Topic: docks Partition: 0 Leader: 1 Replicas: 1,2 Isr: 1 Offline: Observers: ";
    assert_gives(format!("{row}\n"), "docks-0 = [1, 2]");
    assert_gives(format!("{row}2\n"), "line 1, column 78: observers are not supported");
}

#[test]
fn a_path_needs_no_quotes() {
    let text =
        "{partitions: [{topic: a, partition: 0, replicas: [1, 2], log_dirs: [any, /d/1]}]} // x";
    assert_eq!(
        read(text.as_bytes(), Half::Proposed).unwrap().spec.partitions[0].log_dirs,
        ["any", "/d/1"]
    );
}

#[test]
fn the_output_of_other_commands_is_named() {
    let kcat = "Metadata for all topics (from broker 1: a:9092/1):\n 1 brokers:\n  broker 1 at a:9092\n \
        1 topics:\n  topic \"piers\" with 1 partitions:\n    partition 0, leader 1, replicas: 1, isrs: 1\n";
    assert_gives(kcat, "line 1, column 1: this looks like the output of `kcat -L`");
    let listed =
        "Current partition reassignments:\na-0: replicas: 1,2,3. adding: 3. removing: 1.\n";
    assert_gives(listed, "line 1, column 1: this looks like the output of `kafka-reassign");
    assert_gives("\x1b[1;39m{\x1b[0m}", "line 1, column 1: this looks like output for a terminal");
    assert_gives(
        "__consumer_offsets\npiers\n",
        "line 1, column 1: this looks like a list of topics",
    );
}

#[test]
fn a_snapshot_gets_the_same_repairs_and_no_field_of_it_is_dropped() {
    let read = |broker: &str| {
        let text = format!("// edited\n{{'brokers': [{broker},], partitions: []}}");
        read_snapshot(text.as_bytes()).map_err(|refusal| refusal.to_string())
    };
    let (snapshot, notes) = read(r#"{"id": "1", "Rack": "b", "node": null}"#).unwrap();
    assert_eq!((snapshot.brokers[0].id, snapshot.brokers[0].rack.as_deref()), (1, Some("b")));
    assert!(notes.contains(&"read \"Rack\" as `rack`".to_owned()), "{notes:?}");
    let yaml = read_snapshot(b"brokers:\n- {id: 1, rack: b}\npartitions: []\n");
    assert_eq!(yaml, Ok((snapshot, Vec::new())));
    for (broker, refusal) in [
        (
            "{id: 1, capacity: 7}",
            "line 2, column 22: unknown field \"capacity\"; did you mean `capacityBytes`?",
        ),
        ("{id: 1, zone: a}", "line 2, column 22: unknown field \"zone\"; expected one of id, rack"),
        ("{id: 1, ID: 2}", "line 2, column 22: \"ID\" appears twice"),
        ("{id: 1, freeBytes: -1}", "line 2, column 33: -1 is out of range"),
        ("{id: 1.0, weight: 1.5}", "line 2, column 32: expected a whole number, not 1.5"),
        ("{rack: a}", "line 2, column 14: missing field `id`"),
    ] {
        assert!(read(broker).unwrap_err().starts_with(refusal), "{:?}", read(broker));
    }
}

#[test]
fn the_version_may_be_missing_or_last_but_must_be_one() {
    let entry = r#"{"replicas":[2,1],"partition":1,"topic":"piers"}"#;
    assert_gives(format!(r#"{{"partitions":[{entry}],"version":1}}"#), "piers-1 = [2, 1]");
    assert_gives(format!(r#"{{"partitions":[{entry}]}}"#), "piers-1 = [2, 1]; it has no version");
    assert_gives(entry, "piers-1 = [2, 1]; read a lone entry");
    assert_gives(format!("[{entry}]"), "piers-1 = [2, 1]; read a bare list");
    assert_gives(
        NEW.replace("\"version\":1", "\"version\":2"),
        "line 1, column 12: version 2 is unknown",
    );
}

#[test]
fn numbers_may_be_quoted_but_must_be_whole_and_fit() {
    assert_gives(
        with_replicas(r#"["5",2147483647]"#),
        "piers-0 = [5, 2147483647]; read quoted numbers",
    );
    for bad in
        ["2.0", "-1", "1.5", "1e3", "2147483648", "010", "\"\"", "null", "<broker>", "$ID", "[1]"]
    {
        assert_gives(with_replicas(&format!("[{bad}]")), "line 1, column 71: a broker id must be");
    }
}

#[test]
fn a_repeat_is_merged_only_if_it_says_the_same() {
    assert_gives(with_replicas("[7,9,9]"), "line 1, column 75: piers-0 lists broker 9 twice");
    let twice = |second| {
        format!(
            "- {{topic: piers, partition: 0, replicas: [1, 2]}}\n- {{topic: piers, partition: 0, replicas: {second}}}"
        )
    };
    assert!(outcome(twice("[1, 2]"), Half::Proposed).ends_with("merged them"));
    assert_gives(
        twice("[2, 1]"),
        "line 2, column 3: piers-0 is [2, 1] here, but [1, 2] at line 1, column 3",
    );
    assert_gives(
        with_replicas(r#"[1],"replicas":[2]"#),
        "line 1, column 74: \"replicas\" appears twice",
    );
}

#[test]
fn the_wrong_kind_of_file_is_named() {
    assert_gives(
        r#"{"topics":[{"topic":"piers"}],"version":1}"#,
        "line 1, column 1: this lists topics without placements",
    );
    assert_gives(r#"{"brokers":[],"partitions":[]}"#, "line 1, column 1: this is a snapshot");
    assert_gives(r#"{"version":1,"partitions":[]}"#, "line 1, column 1: it lists no partitions");
    assert_gives("", "line 1, column 1: it lists no partitions");
    assert_gives("hello there", "line 1, column 1: this is neither");
    assert_gives(
        format!("My plan\n{NEW}"),
        "line 1, column 1: remove the text before the JSON on line 2",
    );
    assert_gives(&NEW[..74], "line 1, column 75: expected `,` or `}`, but the file ends");
}

#[test]
fn windows_encodings_are_read() {
    let text = format!("\u{feff}{}", generated("\r\n"));
    assert_gives(&text, "piers-0 = [3, 4]");
    for to_bytes in [u16::to_le_bytes, u16::to_be_bytes] {
        let bytes: Vec<u8> = text.encode_utf16().flat_map(to_bytes).collect();
        assert_gives(&bytes, "piers-0 = [3, 4]");
        assert!(outcome(&bytes[2..], Half::Proposed).contains("save the file as UTF-8"));
    }
}

/// As Windows-1252 saves it, for characters up to U+00FF.
fn latin1(text: impl AsRef<str>) -> Vec<u8> {
    text.as_ref().chars().map(|character| character as u8).collect()
}

#[test]
fn a_value_that_does_not_decode_is_refused_by_its_line() {
    let config = format!("{PLAN}  topics:\n  - name: piers\n    config:\n      note: ");
    let row = "Topic: docks Partition: 0 Replicas: 1,2 Isr: 1\u{a0}Removing Replicas: 2";
    for (text, position) in [
        (NEW.replace("piers", "pi\u{e9}rs"), "line 1, column 40"),
        (NEW.replace("log_dirs", "log_dirs\u{a0}"), "line 1, column 85"),
        (format!("{config}caf\u{e9}"), "line 11, column 16"),
        (format!("{config}>\n        a\n        caf\u{e9}"), "line 13, column 12"),
        (format!("{PLAN}\u{a0}\u{a0}mode: DryRun"), "line 8, column 1"),
        (row.into(), "line 1, column 47"),
    ] {
        assert_gives(latin1(text), &format!("{position}: this line is not valid UTF-8"));
    }
    assert!(outcome(b"{\n \x93", Half::Proposed).contains("save the file as UTF-8"));
}

#[test]
fn bytes_that_do_not_decode_are_harmless_in_text_that_is_ignored() {
    for text in [
        format!("// caf\u{e9}\n{NEW}"),
        format!("ren\u{e9}@host:~$ ./run.sh\n{}", generated("\n")),
        NEW.replacen('{', "{\"by\":\"Ren\u{e9}\",", 1),
        format!("# caf\u{e9}\n{}", PLAN.replace("name: piers", "name: caf\u{e9}")),
        "Topic: piers PartitionCount: 1 Configs: a=\u{e9}\n\
         Topic: piers Partition: 0 Replicas: 3,4 Isr: 3"
            .into(),
    ] {
        assert_gives(latin1(text), "piers-0 = [3, ");
    }
}

#[test]
fn fences_and_prompts_are_ignored() {
    assert_gives(
        format!("```json\n$ cat plan.json\n{NEW}\n```\n"),
        "piers-0 = [3, 4]; ignored code fences",
    );
}

#[test]
fn describe_output_gives_replicas_and_the_targets_of_moves() {
    let text = "Topic:docks  PartitionCount:4  ReplicationFactor:2  Configs:\n\
        \tTopic: docks\tPartition: 0\tLeader: none\tReplicas: 1,2\tIsr: \tElr: \tLastKnownElr: N/A\n\
        \tTopic: docks\tPartition: 1\tLeader: 3\tReplicas: 4,2,3\tIsr: 2,3\tAdding Replicas: 4\tRemoving Replicas: 3\n  \
        Topic: docks  Partition: 2  Leader: 1  Replicas: 1, 2, 5  Isr: 1,2  Adding Replicas: 5  Removing Replicas: \n";
    assert_eq!(
        outcome(text, Half::Proposed),
        "docks-0 = [1, 2]; docks-1 = [4, 2]; docks-2 = [1, 2, 5]; docks-1 was moving; used its target; \
         docks-2 was moving; used its target; topic \"docks\" has 4 partitions, but only 3 are listed"
    );
}

#[test]
fn a_damaged_describe_row_is_refused() {
    let row = "Topic: docks Partition: 0 Leader: 1";
    assert_gives(format!("{row} Replicas: 1,2"), "line 1, column 47: the row ends before `Isr:`");
    assert_gives(format!("{row} Replicas: 1,,2 Isr: 1"), "line 1, column 49: a broker id must be");
    assert_gives(
        format!("{row}\nReplicas: 1,2 Isr: 1"),
        "line 1, column 1: this row has no `Replicas:`",
    );
}

#[test]
fn yaml_is_read_and_refused_by_line() {
    let yaml = "version: 1\npartitions:\n- topic: no\n  partition: 0\n  replicas:\n  - 1\n  - 2\n";
    assert_eq!(outcome(yaml, Half::Proposed), "no-0 = [1, 2]");
    assert_gives(yaml.replace(' ', "\u{a0}"), "no-0 = [1, 2]; read no-break spaces");
    assert_gives(yaml.replace("- 2", "-"), "line 7, column 4: a broker id must be");
    assert_gives(yaml.replace("no", "1.10"), "line 3, column 10: a topic must be a name in quotes");
    assert_gives(yaml.replace("  replicas", " replicas"), "line 5, column 2: invalid YAML");
}

#[test]
fn the_parts_of_a_plan_add_up() {
    let second = PLAN.replace("partition: 0", "partition: 1");
    assert_eq!(
        outcome(format!("{PLAN}---\n{second}---\n"), Half::Proposed),
        "piers-0 = [3, 1]; piers-1 = [3, 1]"
    );
    assert_gives(
        format!("{PLAN}---\n{}", second.replace("demo", "other")),
        "line 13, column 3: this plan has another cluster",
    );
}

#[test]
fn a_plan_keeps_its_topics_and_refuses_misspelt_fields() {
    let plan = format!(
        "{PLAN}  topics: [{{name: piers, replicationFactor: 2, config: {{retention.ms: 5}}}}]\n"
    );
    let spec = read(plan.as_bytes(), Half::Proposed).unwrap().spec;
    assert_eq!((spec.cluster.as_str(), spec.topics[0].replication_factor), ("demo", Some(2)));
    let in_lower_case = read(plan.replace("Factor", "factor").as_bytes(), Half::Proposed);
    assert_eq!(in_lower_case.unwrap().spec, spec);
    assert_gives(
        plan.replace("Factor", "Facter"),
        "line 8, column 26: unknown field \"replicationFacter\"; did you mean `replicationFactor`?",
    );
}

#[test]
fn nesting_stops_at_64() {
    let nested = |depth: usize| {
        NEW.replacen(
            '{',
            &format!("{{\"x\":{}{},", "[".repeat(depth - 1), "]".repeat(depth - 1)),
            1,
        )
    };
    assert_gives(nested(64), "piers-0 = [3, 4]");
    let indented: String = (0..70).map(|depth| format!("{}a:\n", " ".repeat(depth))).collect();
    for deep in [
        nested(65),
        "[".repeat(1 << 20),
        format!("a: {}", "[".repeat(1 << 20)),
        "- ".repeat(1 << 20),
        indented,
    ] {
        assert!(outcome(deep, Half::Proposed).ends_with("nested deeper than 64 levels"));
    }
}

#[test]
fn yaml_aliases_cannot_blow_up() {
    let mut bomb = "a0: &a0 [x, x]\n".to_owned();
    bomb.extend((1..50).map(|n| format!("a{n}: &a{n} [*a{0}, *a{0}]\n", n - 1)));
    assert!(outcome(bomb, Half::Proposed).contains("invalid YAML"));
    let repeated = format!("a: &a {}\nb: [{}]", "x".repeat(1 << 20), "*a, ".repeat(100));
    assert!(outcome(repeated, Half::Proposed).contains("too many values"));
}

#[test]
fn one_anchor_may_serve_every_partition() {
    let mut yaml = "- {topic: piers, partition: 0, replicas: &all [1, 2]}\n".to_owned();
    yaml.extend((1..500).map(|n| format!("- {{topic: piers, partition: {n}, replicas: *all}}\n")));
    assert!(outcome(yaml, Half::Proposed).contains("piers-499 = [1, 2]"));
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 2000,
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn damaged_input_is_refused_or_gives_valid_placements(
        sample in 0..4_usize,
        edits in prop::collection::vec((any::<prop::sample::Index>(), 0..6_usize, "[\\]\\[{}\",:#/*\\\\ \n0-9a“é-]{0,3}"), 1..4),
    ) {
        let describe = "Topic: docks\tPartition: 1\tReplicas: 4,2\tIsr: 2\tRemoving Replicas: 2\n";
        let mut text: Vec<char> = [NEW, &generated("\n"), PLAN, describe][sample].chars().collect();
        for (at, length, inserted) in edits {
            let at = at.index(text.len());
            text.splice(at..(at + length).min(text.len()), inserted.chars());
        }
        let text = String::from_iter(text);
        match read(text.as_bytes(), Half::Proposed) {
            Err(refusal) => prop_assert!(refusal.position.line <= text.lines().count() + 1),
            Ok(read) => for placement in read.spec.partitions {
                let distinct: std::collections::BTreeSet<_> = placement.replicas.iter().collect();
                prop_assert!(distinct.first().is_some_and(|&&id| id >= 0));
                prop_assert_eq!(distinct.len(), placement.replicas.len());
            },
        }
    }
}
