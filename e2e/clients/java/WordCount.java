import java.util.List;
import java.util.Properties;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.StreamsBuilder;
import org.apache.kafka.streams.kstream.Materialized;
import org.apache.kafka.streams.state.Stores;

/** The command `count`: Kafka Streams counts the words of `lines` into `counts`, and writes every step. */
final class WordCount {
    static void run(String bootstrap, String application, String instance, String stateDirectory) {
        var config = new Properties();
        config.put("bootstrap.servers", bootstrap);
        config.put("application.id", application);
        config.put("processing.guarantee", "exactly_once_v2");
        config.put("state.dir", stateDirectory);
        config.put("default.key.serde", Serdes.StringSerde.class);
        config.put("default.value.serde", Serdes.StringSerde.class);
        config.put("replication.factor", 3);
        // A killed instance's successor takes its place at once.
        config.put("group.instance.id", instance);
        config.put("heartbeat.interval.ms", 500);

        var builder = new StreamsBuilder();
        builder.<String, String>stream("lines")
                .flatMapValues(line -> List.of(line.split(" ")))
                .groupBy((key, word) -> word)
                .count(Materialized.<String, Long>as(Stores.inMemoryKeyValueStore("words")).withCachingDisabled())
                .toStream()
                .mapValues((word, count) -> word + "-" + count)
                .to("counts");
        var streams = new KafkaStreams(builder.build(), config);
        streams.setStateListener((now, before) -> System.out.println(now));
        streams.start();
    }
}
