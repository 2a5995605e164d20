// kafkajs. e2e/src/stock.rs describes the commands.

const readline = require("node:readline");
const { CompressionTypes, Kafka, Partitioners, logLevel } = require("kafkajs");

const [command, bootstrap, topic, argument] = process.argv.slice(2);
const kafka = new Kafka({
  brokers: bootstrap.split(","),
  retry: { retries: 30, maxRetryTime: 1000 },
  logLevel: logLevel.WARN,
  logCreator: () => (entry) => console.error(entry.log),
});

async function produce(codec) {
  const compression = { none: CompressionTypes.None, gzip: CompressionTypes.GZIP }[codec];
  const producer = kafka.producer({ createPartitioner: Partitioners.DefaultPartitioner });
  await producer.connect();
  for await (const value of readline.createInterface({ input: process.stdin })) {
    const [written] = await producer.send({ topic, acks: -1, compression, messages: [{ key: value, value }] });
    console.log(`${written.partition} ${written.baseOffset} ${value}`);
  }
  await producer.disconnect();
}

async function transact(transactionalId) {
  const producer = kafka.producer({ transactionalId, createPartitioner: Partitioners.DefaultPartitioner });
  await producer.connect();
  for await (const line of readline.createInterface({ input: process.stdin })) {
    const [wish, value] = line.split(" ");
    const transaction = await producer.transaction();
    await transaction.send({ topic, messages: [0, 1, 2].map((partition) => ({ partition, value })) });
    const partitions = [{ partition: 0, offset: value.split("-").pop() }];
    await transaction.sendOffsets({ consumerGroupId: transactionalId, topics: [{ topic, partitions }] });
    await transaction[wish]();
    console.log(`${wish === "commit" ? "committed" : "aborted"} ${value}`);
  }
  await producer.disconnect();
}

async function consume(groupId) {
  const consumer = kafka.consumer({ groupId, maxWaitTimeInMs: 500 });
  process.once("SIGTERM", () => consumer.disconnect());
  await consumer.connect();
  await consumer.subscribe({ topics: [topic], fromBeginning: true });
  await consumer.run({
    eachMessage: async ({ partition, message }) => console.log(`${partition} ${message.offset} ${message.value}`),
  });
}

({ produce, transact, consume })[command](argument);
