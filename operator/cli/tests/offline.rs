//! The program as users run it, with files in place of a cluster.

use std::io::Write;
use std::process::{Command, Stdio};

use serde_json::{Value, json};

const REASSIGNMENT: &str =
    r#"{"version":1,"partitions":[{"topic":"no","partition":0,"replicas":[3,1]}]}"#;

struct Ran {
    code: Option<i32>,
    stdout: String,
    stderr: String,
}

fn program(args: &str) -> Command {
    let mut command = Command::new(
        std::env::var_os("CARGO_BIN_EXE_kubectl-evenkeel").expect("cargo runs the tests"),
    );
    command
        .args(args.split(' '))
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    command
}

fn run(args: &str, input: impl ToString) -> Ran {
    let mut child = program(args).spawn().expect("the program is built");
    // A command that refuses its options doesn't read its input.
    let _ = child.stdin.take().expect("it is piped").write_all(input.to_string().as_bytes());
    let output = child.wait_with_output().expect("it was started");
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    Ran { code: output.status.code(), stdout, stderr }
}

#[track_caller]
fn assert_fails(args: &str, input: impl ToString, message: &str) {
    let ran = run(args, input);
    assert!(ran.stderr.contains(message), "{}", ran.stderr);
    assert_eq!((ran.code, ran.stdout.as_str()), (Some(1), ""));
}

/// Twelve partitions on brokers 0 to 2, and an empty broker 3.
fn snapshot() -> Value {
    let partition = |at: i32| json!({"topic": "orders", "partition": at, "replicas": [at % 3, (at + 1) % 3, (at + 2) % 3], "sizeBytes": 1 << 30});
    json!({"brokers": [{"id": 0}, {"id": 1}, {"id": 2}, {"id": 3}], "partitions": Value::from_iter((0..12).map(partition))})
}

#[test]
fn import_prints_a_once_plan_that_keeps_names_as_text() {
    let ran = run("import - --cluster demo --name move -n shop", REASSIGNMENT);
    let plan = r#"apiVersion: evenkeel.dev/v1alpha1
kind: PartitionPlan
metadata:
  name: move
  namespace: shop
spec:
  cluster: demo
  mode: Once
  partitions:
    - partition: 0
      replicas: [3, 1]
      topic: "no"
"#;
    assert_eq!((ran.stdout.as_str(), ran.stderr.as_str()), (plan, ""));
    assert_eq!(run("import -o json", plan).stdout.trim_end(), REASSIGNMENT);
}

#[test]
fn import_says_what_it_repaired_on_standard_error() {
    let ran = run("import -o json", format!("# moved\n{REASSIGNMENT}"));
    assert_eq!(
        (ran.stdout.trim_end(), ran.stderr.as_str()),
        (REASSIGNMENT, "note: ignored comments\n")
    );
}

#[test]
fn a_refusal_names_the_file_the_place_and_the_cause() {
    let twice = REASSIGNMENT.replace("3,1", "3,3");
    assert_fails(
        "import --cluster demo",
        twice,
        "error: standard input: line 1, column 70: no-0 lists broker 3 twice",
    );
    assert_fails("import", REASSIGNMENT, "pass --cluster NAME");
    assert_fails("import missing.json", "", "can't read missing.json");
}

#[test]
fn a_file_over_256_mib_is_refused_unread() -> std::io::Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    file.as_file().set_len(1 << 40)?;
    assert_fails(&format!("import {}", file.path().display()), "", "larger than 256MiB");
    Ok(())
}

#[test]
fn a_long_plan_is_printed_in_parts_that_read_back_whole() {
    let entry = |at| json!({"topic": "orders", "partition": at, "replicas": [1]});
    let file = json!({"version": 1, "partitions": Value::from_iter((0..2001).map(entry))});
    let plans = run("import --cluster demo", &file).stdout;
    assert_eq!(plans.matches("kind: PartitionPlan").count(), 2);
    assert_eq!(run("import -o json", plans).stdout.parse::<Value>().ok(), Some(file));
}

#[test]
fn plan_fills_a_new_broker_and_then_has_nothing_to_change() -> serde_json::Result<()> {
    let ran = run("plan --snapshot - -o json", snapshot());
    assert!(
        ran.stderr.contains("copying 9GiB") && ran.stderr.contains("0B -> 9GiB"),
        "{}",
        ran.stderr
    );
    let mut after = snapshot();
    for change in ran.stdout.parse::<Value>()?["partitions"].as_array().into_iter().flatten() {
        let at = serde_json::from_value::<usize>(change["partition"].clone())?;
        after["partitions"][at]["replicas"] = change["replicas"].clone();
    }
    assert_eq!(
        run("plan --snapshot - -o json", &after).stdout,
        "{\"version\":1,\"partitions\":[]}\n"
    );
    let again = run("plan --snapshot -", &after);
    assert!(
        again.code == Some(0)
            && again.stdout.is_empty()
            && again.stderr.contains("Nothing to change")
    );
    Ok(())
}

#[test]
fn plan_refuses_a_removal_that_cannot_be_done() {
    assert_fails(
        "plan --snapshot - --remove-brokers 0,1",
        snapshot(),
        "orders-0 needs 3 replicas, but only 2 brokers",
    );
    assert_fails("plan --snapshot - --remove-brokers 9", snapshot(), "the brokers are 0, 1, 2, 3");
    assert_fails("plan --snapshot - --topics order", snapshot(), "no topic matches \"order\"");
}

#[test]
fn a_broken_snapshot_is_refused_with_its_cause() {
    let mut repeated = snapshot();
    repeated["partitions"][1]["partition"] = 0.into();
    assert_fails("status --snapshot -", repeated, "orders-0 is listed twice");
    assert_fails("plan --snapshot -", REASSIGNMENT, "this is a plan or a reassignment");
    assert_fails("status", "", "say which cluster");
}

#[test]
fn status_is_plain_when_piped_and_says_why_replicas_lag() {
    let mut cluster = snapshot();
    cluster["partitions"][0]["outOfSync"] = json!([2]);
    cluster["partitions"][1]["bytesInPerSecond"] = json!(1 << 20);
    let text = run("status --snapshot -", &cluster).stdout;
    assert!(
        text.is_ascii() && text.contains("orders-0 on broker 2: it is catching up, 1GiB behind"),
        "{text}"
    );
    assert!(text.contains("orders-1 is hot"), "{text}");
    let status: Value =
        run("status --snapshot - -o json", &cluster).stdout.parse().unwrap_or_default();
    assert_eq!(
        (&status["brokers"][0]["leaders"], &status["laggingReplicas"][0]["broker"]),
        (&json!(4), &json!(2))
    );
}

/// One broker, whose first disk has all four partitions.
fn three_disks() -> Value {
    let disk = |path, used: u64| json!({"path": path, "capacityBytes": 10_u64 << 30, "freeBytes": (10 - used) << 30});
    let partition = |at| json!({"topic": "orders", "partition": at, "replicas": [0], "sizeBytes": 1 << 30, "logDirs": {"0": "/a"}});
    json!({
        "brokers": [{"id": 0, "disks": [disk("/a", 4), disk("/b", 0), disk("/c", 10)]}],
        "partitions": Value::from_iter((0..4).map(partition)),
    })
}

#[test]
fn plan_evens_out_disks_and_empties_one() {
    let moved_to_b = |args| {
        let ran = run(args, three_disks());
        assert!(!ran.stdout.contains("/c") && !ran.stderr.contains("note"), "{}", ran.stderr);
        ran.stdout.matches(r#""log_dirs":["/b"]"#).count()
    };
    assert_eq!(moved_to_b("plan --snapshot - -o json"), 2);
    assert_eq!(moved_to_b("plan --snapshot - -o json --remove-log-dirs 0:/a/"), 4);
    assert_fails(
        "plan --snapshot - --remove-log-dirs 0:/a,0:/b",
        three_disks(),
        "has room for 4 replicas",
    );
    assert_fails("plan --snapshot - --remove-log-dirs 0:/d", three_disks(), "it has /a, /b, /c");
}

#[test]
fn status_has_a_row_for_each_disk() {
    let text = run("status --snapshot -", three_disks()).stdout;
    let rows =
        Vec::from_iter(text.lines().map(|line| Vec::from_iter(line.split_whitespace()).join(" ")));
    for row in ["0 /a up 4 4GiB 6GiB 40%", "0 /c full 0 0B 0B 100%"] {
        assert!(rows.iter().any(|it| it == row), "{text}");
    }
}

#[test]
fn a_closed_pipe_is_no_failure() -> std::io::Result<()> {
    let (reader, writer) = std::io::pipe()?;
    drop(reader);
    let output = program("completion bash").stdout(writer).output()?;
    assert!(output.status.success() && output.stderr.is_empty());
    assert!(run("completion zsh", "").stdout.contains("--remove-brokers"));
    Ok(())
}
