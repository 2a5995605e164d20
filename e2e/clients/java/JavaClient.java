import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.atomic.AtomicReference;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.errors.WakeupException;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.apache.kafka.common.serialization.StringSerializer;

/** Apache Kafka's own client. e2e/src/stock.rs describes the commands. */
public final class JavaClient {
    public static void main(String[] args) throws IOException {
        var settings = List.of(args).subList(Math.min(4, args.length), args.length);
        switch (args[0]) {
            case "produce" -> produce(args[1], args[2], args[3], settings);
            case "consume" -> consume(args[1], args[2], args[3], settings);
            case "member" -> Member.run(args[1], args[2], args[3], settings);
            case "transact" -> Transact.run(args[1], args[2], args[3]);
            case "count" -> WordCount.run(args[1], args[2], args[3], args[4]);
            case "connect" -> Connects.run();
            default -> throw new IllegalArgumentException("unknown command " + args[0]);
        }
    }

    private static Map<String, Object> with(List<String> settings, Map<String, Object> defaults) {
        var config = new HashMap<>(defaults);
        settings.stream().map(setting -> setting.split("=", 2)).forEach(pair -> config.put(pair[0], pair[1]));
        return config;
    }

    private static void show(int partition, long offset, String value) {
        System.out.println(partition + " " + offset + " " + value);
    }

    private static void produce(String bootstrap, String topic, String codec, List<String> settings)
            throws IOException {
        var config = with(settings, Map.of("bootstrap.servers", bootstrap, "compression.type", codec));
        var failure = new AtomicReference<Exception>();
        try (var producer = new KafkaProducer<>(config, new StringSerializer(), new StringSerializer());
                var input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8))) {
            input.lines().forEach(value -> producer.send(new ProducerRecord<>(topic, value, value), (written, error) -> {
                if (error == null) {
                    show(written.partition(), written.offset(), value);
                } else {
                    failure.compareAndSet(null, error);
                }
            }));
        }
        if (failure.get() != null) {
            throw new IOException("a write failed", failure.get());
        }
    }

    private static void consume(String bootstrap, String topic, String group, List<String> settings) {
        var config = with(settings, Map.of(
                "bootstrap.servers", bootstrap,
                "group.id", group,
                "auto.offset.reset", "earliest",
                "auto.commit.interval.ms", 200));
        var closed = new CountDownLatch(1);
        try (var consumer = new KafkaConsumer<>(config, new StringDeserializer(), new StringDeserializer())) {
            Runtime.getRuntime().addShutdownHook(new Thread(() -> stop(consumer, closed)));
            consumer.subscribe(List.of(topic));
            while (true) {
                consumer.poll(Duration.ofMillis(100)).forEach(read -> show(read.partition(), read.offset(), read.value()));
            }
        } catch (WakeupException stopped) {
            // SIGTERM, and the consumer has left its group.
        } finally {
            closed.countDown();
        }
    }

    /** The JVM ends when this hook returns. */
    static void stop(KafkaConsumer<?, ?> consumer, CountDownLatch closed) {
        consumer.wakeup();
        try {
            closed.await();
        } catch (InterruptedException interrupted) {
            Thread.currentThread().interrupt();
        }
    }
}
