"""aiokafka. e2e/src/stock.rs describes the commands."""

import asyncio
import signal
import sys
from typing import Any

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer


def show(value: bytes, position: Any) -> None:
    print(position.partition, position.offset, value.decode(), flush=True)


async def produce(bootstrap: str, topic: str, codec: str) -> None:
    async def report(value: bytes, delivery: asyncio.Future[Any]) -> None:
        show(value, await delivery)

    producer = AIOKafkaProducer(
        bootstrap_servers=bootstrap.split(","),
        acks="all",
        enable_idempotence=True,
        compression_type=None if codec == "none" else codec,
    )
    async with producer, asyncio.TaskGroup() as reports:
        while line := await asyncio.to_thread(sys.stdin.buffer.readline):
            value = line.rstrip(b"\n")
            reports.create_task(report(value, await producer.send(topic, key=value, value=value)))


async def consume(bootstrap: str, topic: str, group: str) -> None:
    stopped = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopped.set)
    async with AIOKafkaConsumer(
        topic,
        bootstrap_servers=bootstrap.split(","),
        group_id=group,
        auto_offset_reset="earliest",
        auto_commit_interval_ms=200,
    ) as consumer:
        while not stopped.is_set():
            for records in (await consumer.getmany(timeout_ms=100)).values():
                for record in records:
                    show(record.value, record)


if __name__ == "__main__":
    asyncio.run({"produce": produce, "consume": consume}[sys.argv[1]](*sys.argv[2:]))
