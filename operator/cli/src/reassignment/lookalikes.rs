//! Names the output of other commands, which people give by mistake.

const DESCRIBE: &str = "give the output of `kafka-topics --describe`";

/// What the text looks like, and what to give instead.
pub(super) fn recognise(text: &str) -> Option<String> {
    let lines = || text.lines().map(str::trim).filter(|line| !line.is_empty());
    let has_line =
        |start: &str, part: &str| lines().any(|it| it.starts_with(start) && it.contains(part));
    let is_topic = |line: &str| {
        line.starts_with(|c: char| c != '-')
            && super::check_topic_name(line.trim_end_matches(" - marked for deletion")).is_ok()
    };
    let (what, advice) = if has_line("Metadata for ", "(from broker")
        || has_line("partition ", ", replicas: ")
        || text.contains("\"originating_broker\"")
    {
        ("the output of `kcat -L`, which doesn't show running moves", DESCRIBE)
    } else if has_line("Querying brokers for log directories", "") || text.contains("\"logDir\":") {
        ("the output of `kafka-log-dirs`, which doesn't give the replicas' order", DESCRIBE)
    } else if has_line("GROUP ", " CURRENT-OFFSET ") {
        ("the output of `kafka-consumer-groups`", DESCRIBE)
    } else if has_line("Status of partition reassignment", "") {
        ("the output of `kafka-reassign-partitions --verify`", "give the file that it verified")
    } else if has_line("Current partition reassignments", "") {
        ("the output of `kafka-reassign-partitions --list`", DESCRIBE)
    } else if text.contains("\x1b[") {
        ("output for a terminal, with its colours", "save it without them")
    } else if lines().next().is_some() && lines().all(is_topic) {
        (
            "a list of topics, as from `kafka-topics --list`, with no placements",
            "give the output of `kafka-topics --describe`, or run `kubectl evenkeel plan --topics NAME,...`",
        )
    } else {
        return None;
    };
    Some(format!("this looks like {what}; {advice}"))
}
