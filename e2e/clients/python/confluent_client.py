"""librdkafka, through confluent-kafka. e2e/src/stock.rs describes the commands."""

import signal
import sys
import threading
import time
from collections.abc import Callable

from confluent_kafka import Consumer, KafkaError, KafkaException, Message, Producer, TopicPartition


def show(message: Message) -> None:
    # A write that is known to be stored only because a later one was acknowledged has no offset.
    offset = -1 if message.offset() is None else message.offset()
    print(message.partition(), offset, (message.value() or b"").decode(), flush=True)


def produce(bootstrap: str, topic: str, codec: str, *settings: str) -> None:
    config = dict(setting.split("=", 1) for setting in settings)
    producer = Producer(
        {"bootstrap.servers": bootstrap, "acks": "all", "enable.idempotence": True, "compression.type": codec, **config}
    )
    failures: list[KafkaError] = []
    ended = threading.Event()

    def delivered(error: KafkaError | None, message: Message) -> None:
        if error is None:
            show(message)
        else:
            failures.append(error)

    def report_deliveries() -> None:
        while not ended.is_set() or len(producer) > 0:
            producer.poll(0.05)

    reporter = threading.Thread(target=report_deliveries)
    reporter.start()
    try:
        for line in sys.stdin:
            value = line.rstrip("\n")
            producer.produce(topic, key=value, value=value, on_delivery=delivered)
    finally:
        ended.set()
        reporter.join()
    if failures:
        sys.exit(f"{len(failures)} writes failed, the first with {failures[0]}")


def transact(bootstrap: str, topic: str, name: str, *options: str) -> None:
    group = Consumer({"group.id": name, "log_level": 0}).consumer_group_metadata()
    producer = None
    for line in sys.stdin:
        wish, value = line.split()
        outcome = "failed"
        try:
            if producer is None:
                producer = Producer({"bootstrap.servers": bootstrap, "transactional.id": name})
                producer.init_transactions()
            producer.begin_transaction()
            for partition in range(3):
                producer.produce(topic, value=value, partition=partition)
            producer.flush()
            if "without-offsets" not in options:
                producer.send_offsets_to_transaction([TopicPartition(topic, 0, int(value.rsplit("-")[-1]))], group)
            if wish == "commit":
                outcome = "unknown"
                producer.commit_transaction()
                outcome = "committed"
            else:
                producer.abort_transaction()
                outcome = "aborted"
        except KafkaException as error:
            print(value, error, file=sys.stderr)
            producer = None
        print(outcome, value, flush=True)


def consume(bootstrap: str, topic: str, group: str, *settings: str) -> None:
    stopped = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stopped.set())
    consumer = Consumer(
        {
            "bootstrap.servers": bootstrap,
            "group.id": group,
            "auto.offset.reset": "earliest",
            "auto.commit.interval.ms": 200,
            **dict(setting.split("=", 1) for setting in settings),
        }
    )
    consumer.subscribe([topic])
    while not stopped.is_set():
        message = consumer.poll(0.1)
        if message is None:
            continue
        if message.error() is None:
            show(message)
        else:
            print(message.error(), file=sys.stderr)
    consumer.close()


def member(bootstrap: str, topic: str, group: str, *settings: str) -> None:
    stopped, stuck = threading.Event(), threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stopped.set())
    signal.signal(signal.SIGUSR1, lambda *_: stuck.set())
    owned: set[str] = set()

    def gain(_: Consumer, partitions: list[TopicPartition]) -> None:
        owned.update(f"{it.topic}-{it.partition}" for it in partitions)
        print(time.time_ns() // 1000, *owned, flush=True)

    def lose(_: Consumer, partitions: list[TopicPartition]) -> None:
        owned.difference_update(f"{it.topic}-{it.partition}" for it in partitions)
        print(time.time_ns() // 1000, *owned, flush=True)

    config = dict(setting.split("=", 1) for setting in settings)
    consumer = Consumer({"bootstrap.servers": bootstrap, "group.id": group, **config})
    consumer.subscribe([topic], on_assign=gain, on_revoke=lose, on_lost=lose)
    while not stopped.is_set():
        if stuck.is_set():
            time.sleep(0.1)
        elif (message := consumer.poll(0.1)) is not None and message.error() is not None:
            print(message.error(), file=sys.stderr)
    consumer.close()


if __name__ == "__main__":
    commands: list[Callable[..., None]] = [produce, transact, consume, member]
    {command.__name__: command for command in commands}[sys.argv[1]](*sys.argv[2:])
