//! The requests of transactions, from producers in every state and with every wrong identity.

use anyhow::{Result, ensure};
use evenkeel_e2e::client::{Generation, Producer, text, topic_name};
use kafka_protocol::messages::add_partitions_to_txn_request::AddPartitionsToTxnTransaction;
use kafka_protocol::messages::write_txn_markers_request::{
    WritableTxnMarker, WritableTxnMarkerTopic,
};
use kafka_protocol::messages::{
    AddOffsetsToTxnRequest, AddPartitionsToTxnRequest, DescribeTransactionsRequest, EndTxnRequest,
    FindCoordinatorRequest, InitProducerIdRequest, ListTransactionsRequest, ProduceRequest,
    TxnOffsetCommitRequest, WriteTxnMarkersRequest,
};
use kafka_protocol::protocol::Request;

use super::groups::id;
use super::run::{Run, as_is};

const TOPIC: &str = "ledger";
const GROUP: &str = "ledger";
const STATES: [&str; 4] = ["new", "open", "committed", "aborted"];

/// Broker 0 coordinates every transaction and, since the groups' script, every group.
pub async fn all(run: &mut Run) -> Result<()> {
    run.client.create_topic_on(TOPIC, &[&[0], &[0], &[1]], &[]).await?;
    run.client.create_topic_on("__transaction_state", &[&[0]], &[]).await?;
    run.settle().await?;
    Producer::start(&run.client, "first", Generation::First).await?;
    find_coordinator(run).await?;
    list_and_describe(run).await?;
    init_producer_id(run).await?;
    add_partitions(run).await?;
    add_offsets(run).await?;
    produce(run).await?;
    commit_offsets(run).await?;
    end(run).await?;
    write_markers(run).await?;
    run.client.delete_topic(TOPIC).await?;
    run.settle().await
}

/// A producer of its own for each case. Its epoch is above 0, so that there is an earlier one.
async fn producer_in(run: &Run, state: &str, name: &str, second: bool) -> Result<Producer> {
    let generation = if second { Generation::Second } else { Generation::First };
    Producer::start(&run.client, name, generation).await?;
    let mut producer = Producer::start(&run.client, name, generation).await?;
    if state != "new" {
        producer.write(TOPIC, 0).await?;
    }
    if matches!(state, "committed" | "aborted") {
        ensure!(producer.end(state == "committed").await? == 0, "{name} could not end");
    }
    Ok(producer)
}

/// The producer with one thing wrong, in each way, and then as it is.
fn impostors(producer: &Producer) -> [(&'static str, Producer); 6] {
    let with = |change: fn(&mut Producer)| {
        let mut impostor = producer.clone();
        change(&mut impostor);
        impostor
    };
    [
        ("no transactional id", with(|it| it.name = text("").into())),
        ("an unknown transactional id", with(|it| it.name = text("nobody").into())),
        ("another producer id", with(|it| it.id += 1_000_000)),
        ("an earlier epoch", with(|it| it.epoch -= 1)),
        ("a later epoch", with(|it| it.epoch += 1)),
        ("its own epoch", producer.clone()),
    ]
}

/// Notes where a request has left a producer.
async fn note_state<R: Request>(
    run: &mut Run,
    case: &str,
    version: i16,
    producer: &Producer,
) -> Result<()> {
    let state = producer.state().await?;
    let mut topics: Vec<_> = state.topics.into_iter().map(|it| (it.topic, it.partitions)).collect();
    topics.sort();
    topics.iter_mut().for_each(|(_, partitions)| partitions.sort_unstable());
    let found = (state.transaction_state, state.producer_epoch, topics);
    run.note::<R>(&format!("the state after {case}"), version, found);
    Ok(())
}

async fn find_coordinator(run: &mut Run) -> Result<()> {
    for version in run.versions::<FindCoordinatorRequest>().skip(1) {
        let request = FindCoordinatorRequest::default().with_key_type(1);
        let request = match version {
            ..4 => request.with_key(text("first")),
            _ => request.with_coordinator_keys(vec![text("first")]),
        };
        run.ask("a transactional id", version, &request, as_is).await?;
    }
    Ok(())
}

async fn list_and_describe(run: &mut Run) -> Result<()> {
    let mut ids = Vec::new();
    for state in STATES {
        ids.push(producer_in(run, state, state, false).await?.id);
    }
    for version in run.versions::<ListTransactionsRequest>() {
        let all = ListTransactionsRequest::default;
        let cases = [
            (0, "all", all()),
            (
                0,
                "by state",
                all().with_state_filters(vec![text("Ongoing"), text("Empty"), text("Odd")]),
            ),
            (0, "by an unknown state", all().with_state_filters(vec![text("Odd")])),
            (0, "by producer", all().with_producer_id_filters(vec![ids[2].into(), (-5).into()])),
            (
                1,
                "long ones",
                all().with_duration_filter(3_600_000).with_state_filters(vec![text("Ongoing")]),
            ),
            (2, "by pattern", all().with_transactional_id_pattern(Some(text(".*ted|ope")))),
            (2, "by an empty pattern", all().with_transactional_id_pattern(Some(text("")))),
            (2, "by a bad pattern", all().with_transactional_id_pattern(Some(text("(")))),
        ];
        for (_, case, request) in cases.iter().filter(|case| case.0 <= version) {
            run.ask(case, version, request, |answer| {
                answer.transaction_states.sort_by_key(|it| it.transactional_id.clone());
                answer.transaction_states.iter_mut().for_each(|it| hide(&mut it.producer_id.0));
            })
            .await?;
        }
    }
    for version in run.versions::<DescribeTransactionsRequest>() {
        for name in STATES.into_iter().chain(["nobody", ""]) {
            let request = DescribeTransactionsRequest::default()
                .with_transactional_ids(vec![text(name).into()]);
            run.ask(&format!("{name:?}"), version, &request, |answer| {
                for state in &mut answer.transaction_states {
                    hide(&mut state.producer_id.0);
                    hide(&mut state.transaction_start_time_ms);
                }
            })
            .await?;
        }
    }
    Ok(())
}

/// Leaves of an id or a time only whether there is one.
fn hide(number: &mut i64) {
    *number = (*number).min(0);
}

async fn init_producer_id(run: &mut Run) -> Result<()> {
    type Init = InitProducerIdRequest;
    let tidy = |answer: &mut <Init as Request>::Response| hide(&mut answer.producer_id.0);
    for version in run.versions::<Init>() {
        for state in STATES {
            let name = format!("init-{version}-{state}");
            let producer = producer_in(run, state, &name, false).await?;
            let anew =
                producer.init_request().with_producer_id((-1).into()).with_producer_epoch(-1);
            let case = format!("a successor of one that is {state}");
            run.ask(&case, version, &anew, tidy).await?;
            note_state::<Init>(run, &case, version, &producer).await?;
        }
        let producer = producer_in(run, "new", &format!("init-{version}"), false).await?;
        let anew = producer.init_request().with_producer_id((-1).into()).with_producer_epoch(-1);
        for timeout_ms in [-1, 0, 900_001] {
            let request = anew.clone().with_transaction_timeout_ms(timeout_ms);
            run.ask(&format!("a timeout of {timeout_ms}"), version, &request, tidy).await?;
        }
        if version >= 3 {
            for (case, impostor) in impostors(&producer).into_iter().skip(2) {
                run.ask(case, version, &impostor.init_request(), tidy).await?;
            }
            run.ask("its own epoch again", version, &producer.init_request(), tidy).await?;
        }
    }
    Ok(())
}

async fn add_partitions(run: &mut Run) -> Result<()> {
    for version in run.versions::<AddPartitionsToTxnRequest>() {
        let producer = producer_in(run, "new", &format!("add-{version}"), false).await?;
        let mut cases = vec![
            ("an unknown topic", producer.enrol_request("absent", &[0])),
            ("one unknown partition", producer.enrol_request(TOPIC, &[0, 9])),
        ];
        cases.extend(
            impostors(&producer).map(|(case, it)| (case, it.enrol_request(TOPIC, &[0, 2]))),
        );
        cases.push(("again", producer.enrol_request(TOPIC, &[0])));
        for (case, request) in cases {
            let request = if version < 4 { request } else { batched(request) };
            run.ask(case, version, &request, |answer| {
                let batches =
                    answer.results_by_transaction.iter_mut().map(|it| &mut it.topic_results);
                for topic in batches.chain([&mut answer.results_by_topic_v3_and_below]).flatten() {
                    topic.results_by_partition.sort_by_key(|it| it.partition_index);
                }
            })
            .await?;
        }
        note_state::<AddPartitionsToTxnRequest>(run, "all", version, &producer).await?;
    }
    Ok(())
}

/// The layout of versions 4 and later.
fn batched(request: AddPartitionsToTxnRequest) -> AddPartitionsToTxnRequest {
    let transaction = AddPartitionsToTxnTransaction::default()
        .with_transactional_id(request.v3_and_below_transactional_id)
        .with_producer_id(request.v3_and_below_producer_id)
        .with_producer_epoch(request.v3_and_below_producer_epoch)
        .with_topics(request.v3_and_below_topics);
    AddPartitionsToTxnRequest::default().with_transactions(vec![transaction])
}

async fn add_offsets(run: &mut Run) -> Result<()> {
    for version in run.versions::<AddOffsetsToTxnRequest>() {
        let producer = producer_in(run, "new", &format!("offsets-{version}"), false).await?;
        for (case, impostor) in impostors(&producer) {
            run.ask(case, version, &impostor.enrol_group_request(GROUP), as_is).await?;
        }
        note_state::<AddOffsetsToTxnRequest>(run, "all", version, &producer).await?;
    }
    Ok(())
}

async fn produce(run: &mut Run) -> Result<()> {
    for version in run.versions::<ProduceRequest>().filter(|&version| version >= 3) {
        let producer =
            producer_in(run, "new", &format!("produce-{version}"), version >= 12).await?;
        producer.enrol(TOPIC, 0).await?;
        let mut cases = vec![(
            "a null transactional id",
            producer.produce_request(TOPIC, 0).with_transactional_id(None),
        )];
        cases.extend(impostors(&producer).map(|(case, it)| (case, it.produce_request(TOPIC, 0))));
        cases.push(("a partition that is not enrolled", producer.produce_request(TOPIC, 1)));
        for (case, request) in cases {
            let answer = run.connection.send_at(version, &request).await?;
            let code = answer.responses[0].partition_responses[0].error_code;
            run.note::<ProduceRequest>(&format!("in a transaction, {case}"), version, code);
        }
        note_state::<ProduceRequest>(run, "a transaction", version, &producer).await?;
    }
    Ok(())
}

async fn commit_offsets(run: &mut Run) -> Result<()> {
    for version in run.versions::<TxnOffsetCommitRequest>() {
        let mut producer =
            producer_in(run, "new", &format!("commit-{version}"), version >= 5).await?;
        let good = producer.offset_request(GROUP, TOPIC, version.into());
        run.ask("a group that is not enrolled", version, &good, as_is).await?;
        producer.enrol_group(GROUP).await?;
        let mut wordy = good.clone();
        wordy.topics[0].partitions[0].committed_metadata = Some(text(&"x".repeat(5000)));
        let mut cases = vec![
            ("an unknown topic", producer.offset_request(GROUP, "absent", 1)),
            ("long metadata", wordy),
        ];
        if version >= 3 {
            let member = good.clone().with_member_id(text("nobody")).with_generation_id(1);
            cases.push(("an unknown member", member.clone()));
            cases.push(("a member of an unknown group", member.with_group_id(id("missing"))));
        }
        let offset = |it: Producer| it.offset_request(GROUP, TOPIC, version.into());
        cases.extend(impostors(&producer).map(|(case, it)| (case, offset(it))));
        for (case, request) in cases {
            run.ask(case, version, &request, as_is).await?;
        }
        ensure!(producer.end(true).await? == 0, "the offsets could not be committed");
        let committed = run.client.committed_offsets(GROUP, TOPIC).await?;
        run.note::<TxnOffsetCommitRequest>("the offsets afterwards", version, committed);
    }
    Ok(())
}

async fn end(run: &mut Run) -> Result<()> {
    let tidy = |answer: &mut <EndTxnRequest as Request>::Response| hide(&mut answer.producer_id.0);
    for version in run.versions::<EndTxnRequest>() {
        let states = if version >= 4 { &STATES[..] } else { &["open"] };
        for (state, commit) in states.iter().flat_map(|state| [(state, true), (state, false)]) {
            let wish = format!("{} when {state}", if commit { "a commit" } else { "an abort" });
            let producer =
                producer_in(run, state, &format!("{wish}, {version}"), version >= 5).await?;
            for (case, impostor) in impostors(&producer) {
                run.ask(
                    &format!("{wish}, with {case}"),
                    version,
                    &impostor.end_request(commit),
                    tidy,
                )
                .await?;
            }
            note_state::<EndTxnRequest>(run, &wish, version, &producer).await?;
        }
    }
    Ok(())
}

async fn write_markers(run: &mut Run) -> Result<()> {
    for version in run.versions::<WriteTxnMarkersRequest>() {
        let mut producer = producer_in(run, "new", &format!("markers-{version}"), false).await?;
        producer.write(TOPIC, 1).await?;
        let cases = [
            ("an unknown topic", "absent", 0, producer.epoch, 5),
            ("a partition that is elsewhere", TOPIC, 2, producer.epoch, 5),
            ("an earlier epoch", TOPIC, 1, producer.epoch - 1, 5),
            ("an abort", TOPIC, 1, producer.epoch, 5),
            ("an earlier coordinator", TOPIC, 1, producer.epoch, 4),
        ];
        for (case, topic, index, epoch, coordinator_epoch) in cases {
            let topic = WritableTxnMarkerTopic::default().with_name(topic_name(topic));
            let marker = WritableTxnMarker::default()
                .with_producer_id(producer.id.into())
                .with_producer_epoch(epoch)
                .with_coordinator_epoch(coordinator_epoch)
                .with_topics(vec![topic.with_partition_indexes(vec![index])]);
            let request = WriteTxnMarkersRequest::default().with_markers(vec![marker]);
            run.ask(case, version, &request, |answer| {
                answer.markers.iter_mut().for_each(|it| hide(&mut it.producer_id.0));
            })
            .await?;
        }
    }
    Ok(())
}
