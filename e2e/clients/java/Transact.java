import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.util.Map;
import org.apache.kafka.clients.consumer.ConsumerGroupMetadata;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.consumer.OffsetAndMetadata;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.KafkaException;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.apache.kafka.common.serialization.StringSerializer;

/** The command `transact`: one transaction for each line of the input. */
final class Transact {
    static void run(String bootstrap, String topic, String id) throws IOException {
        Map<String, Object> config = Map.of("bootstrap.servers", bootstrap, "transactional.id", id);
        var group = group(bootstrap, id);
        KafkaProducer<String, String> producer = null;
        var input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        for (String line = input.readLine(); line != null; line = input.readLine()) {
            String value = line.split(" ")[1];
            var offset = new OffsetAndMetadata(Long.parseLong(value.substring(value.lastIndexOf('-') + 1)));
            String outcome = "failed";
            try {
                if (producer == null) {
                    producer = new KafkaProducer<>(config, new StringSerializer(), new StringSerializer());
                    producer.initTransactions();
                }
                producer.beginTransaction();
                for (int partition = 0; partition < 3; partition++) {
                    producer.send(new ProducerRecord<>(topic, partition, null, value));
                }
                producer.flush();
                producer.sendOffsetsToTransaction(Map.of(new TopicPartition(topic, 0), offset), group);
                if (line.startsWith("commit")) {
                    outcome = "unknown";
                    producer.commitTransaction();
                    outcome = "committed";
                } else {
                    producer.abortTransaction();
                    outcome = "aborted";
                }
            } catch (KafkaException error) {
                System.err.println(value + " " + error + " " + error.getCause());
                producer.close(Duration.ZERO);
                producer = null;
            }
            System.out.println(outcome + " " + value);
        }
        if (producer != null) {
            producer.close();
        }
    }

    private static ConsumerGroupMetadata group(String bootstrap, String id) {
        Map<String, Object> config = Map.of("bootstrap.servers", bootstrap, "group.id", id);
        try (var consumer = new KafkaConsumer<>(config, new StringDeserializer(), new StringDeserializer())) {
            return consumer.groupMetadata();
        }
    }
}
