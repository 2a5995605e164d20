import java.time.Duration;
import java.time.Instant;
import java.time.temporal.ChronoUnit;
import java.util.Collection;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.TreeSet;
import java.util.concurrent.CountDownLatch;
import org.apache.kafka.clients.consumer.ConsumerRebalanceListener;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.consumer.SubscriptionPattern;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.errors.WakeupException;
import org.apache.kafka.common.serialization.StringDeserializer;

/** The command `member`: a consumer that prints what it owns. */
final class Member implements ConsumerRebalanceListener {
    private final Set<String> owned = new TreeSet<>();

    static void run(String bootstrap, String topic, String group, List<String> settings) {
        Map<String, Object> config = new HashMap<>(Map.of("bootstrap.servers", bootstrap, "group.id", group));
        settings.stream().map(setting -> setting.split("=", 2)).forEach(pair -> config.put(pair[0], pair[1]));
        var closed = new CountDownLatch(1);
        try (var consumer = new KafkaConsumer<>(config, new StringDeserializer(), new StringDeserializer())) {
            Runtime.getRuntime().addShutdownHook(new Thread(() -> JavaClient.stop(consumer, closed)));
            if (topic.startsWith("^")) {
                consumer.subscribe(new SubscriptionPattern(topic), new Member());
            } else {
                consumer.subscribe(List.of(topic), new Member());
            }
            while (true) {
                consumer.poll(Duration.ofMillis(100));
            }
        } catch (WakeupException stopped) {
            // SIGTERM, and the consumer has left its group.
        } finally {
            closed.countDown();
        }
    }

    @Override
    public void onPartitionsAssigned(Collection<TopicPartition> partitions) {
        partitions.forEach(partition -> owned.add(partition.toString()));
        report();
    }

    @Override
    public void onPartitionsRevoked(Collection<TopicPartition> partitions) {
        partitions.forEach(partition -> owned.remove(partition.toString()));
        report();
    }

    private void report() {
        System.out.println(ChronoUnit.MICROS.between(Instant.EPOCH, Instant.now()) + " " + String.join(" ", owned));
    }
}
