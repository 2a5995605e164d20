"""kafka-python. e2e/src/stock.rs describes the commands."""

import signal
import sys
import threading
from functools import partial
from typing import Any

from kafka import KafkaConsumer, KafkaProducer


def show(value: bytes, position: Any) -> None:
    print(position.partition, position.offset, value.decode(), flush=True)


def produce(bootstrap: str, topic: str, codec: str) -> None:
    producer = KafkaProducer(
        bootstrap_servers=bootstrap.split(","),
        acks="all",
        enable_idempotence=True,
        compression_type=None if codec == "none" else codec,
    )
    failures: list[Exception] = []
    for line in sys.stdin.buffer:
        value = line.rstrip(b"\n")
        producer.send(topic, key=value, value=value).add_callback(partial(show, value)).add_errback(failures.append)
    producer.flush()
    producer.close()
    if failures:
        sys.exit(f"{len(failures)} writes failed, the first with {failures[0]!r}")


def consume(bootstrap: str, topic: str, group: str) -> None:
    stopped = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stopped.set())
    consumer = KafkaConsumer(
        topic,
        bootstrap_servers=bootstrap.split(","),
        group_id=group,
        auto_offset_reset="earliest",
        auto_commit_interval_ms=200,
    )
    while not stopped.is_set():
        # If a poll ends in the middle of a rejoin, 3.0.12 never takes up the assignment.
        timeout_ms = 100 if consumer.assignment() else 30_000
        for records in consumer.poll(timeout_ms=timeout_ms).values():
            for record in records:
                show(record.value, record)
    consumer.close()


if __name__ == "__main__":
    {"produce": produce, "consume": consume}[sys.argv[1]](*sys.argv[2:])
